"""From each step's logits to its tokens, and the record of those so far."""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnkit import functional as F
from nnkit.compiler.host import AnyArray

NAN = -1  # the token of logits that hold a NaN
NO_TOKEN = -2
MOST_TOKENS = 64  # in one compiled call, so that Ctrl-C is heard


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Rules:
    """How tokens are chosen, and which end a row. Without a key, the likeliest is taken."""

    key: Array | None
    temperature: float
    top_p: float | None
    stops: np.ndarray
    top_k: int | None = field(metadata={"static": True})


class Progress(NamedTuple):
    made: AnyArray  # the count of new tokens so far
    tokens: AnyArray  # the last of each row, which a row that has ended repeats
    ends: AnyArray  # the most new tokens that each row can have
    recent: AnyArray  # `(MOST_TOKENS, rows)`: new token `i` is at `i % MOST_TOKENS`

    @staticmethod
    def at_start(prompts: list[np.ndarray], count: int) -> "Progress":
        tokens = np.array([prompt[-1] for prompt in prompts], np.int32)
        recent = np.zeros((MOST_TOKENS, len(prompts)), np.int32)
        return Progress(np.zeros((), np.int32), tokens, np.full_like(tokens, count), recent)

    def goes_on(self) -> AnyArray:
        return (self.made < self.ends.max()) & (self.tokens != NAN).all()


def _choose(logits: Array, rules: Rules, count: AnyArray) -> Array:
    ids = logits.argmax(-1)  # that of a NaN, if there is one
    is_nan = jnp.isnan(jnp.take_along_axis(logits, ids[:, None], 1, mode="promise_in_bounds")[:, 0])
    if rules.key is not None:
        best, ids = jax.lax.top_k(logits, min(rules.top_k or logits.shape[1], logits.shape[1]))
        # Measured from the best, so that no temperature can make that one overflow.
        scores = jnp.where(best == best[:, :1], 0, (best - best[:, :1]) / rules.temperature)
        if rules.top_p is not None:
            shares = F.softmax(scores)
            scores = jnp.where(jnp.cumsum(shares, -1) - shares < rules.top_p, scores, -jnp.inf)
        choices = jax.random.categorical(jax.random.fold_in(rules.key, count), scores)
        ids = ids[jnp.arange(len(ids)), choices]
    return jnp.where(is_nan, NAN, ids).astype(jnp.int32)


@jax.jit
def extended(progress: Progress, logits: Array, rules: Rules) -> Progress:
    """The progress after one more token in each row."""
    count, tokens, ends, recent = progress
    tokens = jnp.where(count < ends, _choose(logits, rules, count), tokens)
    stopped = (tokens[:, None] == rules.stops[None]).any(1)
    ends = jnp.where(stopped, jnp.minimum(ends, count + 1), ends)
    recent = jax.lax.dynamic_update_index_in_dim(recent, tokens, count % MOST_TOKENS, 0)
    return Progress(count + 1, tokens, ends, recent)
