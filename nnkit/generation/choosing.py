"""From each step's logits to its tokens, and the record of those so far."""

from typing import NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnkit import functional as F
from nnkit.compiler.host import AnyArray
from nnkit.generation.rules import Rules

NAN = -1  # the token of logits that hold a NaN


class Text(NamedTuple):
    """Each row's prompt and new tokens, and zeros after them."""

    ids: AnyArray
    lengths: AnyArray

    @staticmethod
    def of(prompts: list[np.ndarray], width: int) -> "Text":
        ids = np.stack([np.pad(prompt, (0, width - len(prompt))) for prompt in prompts])
        return Text(ids.astype(np.int32), np.array([len(prompt) for prompt in prompts], np.int32))

    def last(self) -> AnyArray:
        return self.ids[np.arange(len(self.ids), dtype=np.int32), self.lengths - 1]

    def rows(self, places: AnyArray) -> "Text":
        return Text(self.ids[places], self.lengths[places])

    def followed_by(self, tokens: Array) -> "Text":
        columns = jnp.arange(self.ids.shape[1], dtype=jnp.int32)[None]
        ids = jnp.where(columns == self.lengths[:, None], tokens[:, None], self.ids)
        return Text(ids, self.lengths + 1)


class Search(Protocol):
    """Where the choice of tokens has come to."""

    @property
    def made(self) -> AnyArray:
        """The count of new tokens so far."""

    @property
    def text(self) -> Text:
        """The rows that the model is to continue."""

    def goes_on(self) -> AnyArray: ...

    def extended(self, logits: Array, rules: Rules) -> tuple[Self, Array | None]:
        """After one more token, and the row that each row continues, if that is another."""

    def result(self) -> Text:
        """One row for each prompt."""


def largest(scores: Array, count: int) -> tuple[Array, Array]:
    """The best of each row, and their places. If a slice of them meets `top_k`, XLA sorts all."""
    best, places = jax.lax.top_k(scores, min(count, scores.shape[1]))
    return jax.lax.optimization_barrier((best, places))


def _sampled(logits: Array, rules: Rules, key: Array) -> Array:
    best, ids = largest(logits, rules.top_k or logits.shape[1])
    # Measured from the best, so that no temperature can make that one overflow.
    scores = jnp.where(best == best[:, :1], 0, (best - best[:, :1]) / rules.temperature)
    if rules.top_p is not None:
        shares = F.softmax(scores)
        scores = jnp.where(jnp.cumsum(shares, -1) - shares < rules.top_p, scores, -jnp.inf)
    if rules.min_p is not None:
        scores = jnp.where(scores >= jnp.log(rules.min_p), scores, -jnp.inf)
    return ids[jnp.arange(len(ids)), jax.random.categorical(key, scores)]


def _choose(logits: Array, rules: Rules, count: AnyArray) -> Array:
    ids = logits.argmax(-1)  # that of a NaN, if there is one
    best = jnp.take_along_axis(logits, ids[:, None], 1, mode="promise_in_bounds")[:, 0]
    is_bad = jnp.isnan(best) if rules.process is None else ~(best > -jnp.inf)
    if rules.key is not None:
        ids = _sampled(logits, rules, jax.random.fold_in(rules.key, count))
    return jnp.where(is_bad, NAN, ids).astype(jnp.int32)


class Progress(NamedTuple):
    """The `Search` that takes one token for each row. A row that has ended repeats its last."""

    made: AnyArray
    text: Text
    ends: AnyArray  # the most new tokens that each row can have

    @staticmethod
    def at_start(prompts: Text, count: int) -> "Progress":
        return Progress(np.zeros((), np.int32), prompts, np.full_like(prompts.lengths, count))

    def goes_on(self) -> AnyArray:
        return (self.made < self.ends.max()) & (self.text.last() != NAN).all()

    def extended(self, logits: Array, rules: Rules) -> tuple["Progress", None]:
        count, text, ends = self
        chosen = _choose(rules.edited(logits, *map(jnp.asarray, text)), rules, count)
        tokens = jnp.where(count < ends, chosen, text.last())
        ends = jnp.where(rules.is_stop(tokens), jnp.minimum(ends, count + 1), ends)
        return Progress(count + 1, text.followed_by(tokens), ends), None

    def result(self) -> Text:
        return Text(self.text.ids, self.text.lengths - self.made + self.ends)
