"""Sampling: from the logits of each step to its tokens, and the record of the sequences so far."""

from typing import NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnkit.compiler.host import AnyArray
from nnkit.errors import NonFiniteError
from nnkit.generation.params import SamplingParams

NAN = -1  # the token of logits that hold a NaN
# A draw looks among so many of the likeliest tokens, before it sorts them all.
_CANDIDATES = (64, 2048)


class Sequences(NamedTuple):
    """Each row's prompt and new tokens, and zeros after them."""

    ids: AnyArray
    lengths: AnyArray

    @staticmethod
    def of(prompts: list[np.ndarray], width: int) -> "Sequences":
        ids = np.stack([np.pad(prompt, (0, width - len(prompt))) for prompt in prompts])
        return Sequences(
            ids.astype(np.int32), np.array([len(prompt) for prompt in prompts], np.int32)
        )

    def last(self) -> AnyArray:
        return self.ids[np.arange(len(self.ids), dtype=np.int32), self.lengths - 1]

    def rows(self, places: AnyArray) -> "Sequences":
        return Sequences(self.ids[places], self.lengths[places])

    def followed_by(self, tokens: Array) -> "Sequences":
        columns = jnp.arange(self.ids.shape[1], dtype=jnp.int32)[None]
        ids = jnp.where(columns == self.lengths[:, None], tokens[:, None], self.ids)
        return Sequences(ids, self.lengths + 1)


class Search(Protocol):
    """The state of sampling or of beam search, as a pytree that the decoding loop carries."""

    @property
    def generated(self) -> AnyArray:
        """The count of new tokens so far."""

    @property
    def sequences(self) -> Sequences:
        """The rows that the model is to continue."""

    def goes_on(self) -> AnyArray: ...

    def extended(self, logits: Array, params: SamplingParams) -> tuple[Self, Array | None]:
        """After one more token, and the row that each row continues, if that is another."""

    def result(self) -> Sequences:
        """One row for each prompt."""


def largest(scores: Array, count: int) -> tuple[Array, Array]:
    """The best of each row, and their places. If a slice of them meets `top_k`, XLA sorts all."""
    best, places = jax.lax.top_k(scores, min(count, scores.shape[1]))
    return jax.lax.optimization_barrier((best, places))


def _sampled(logits: Array, params: SamplingParams, key: Array) -> Array:
    """Lay the kept tokens' probabilities end to end, the likeliest first, and pick a random point."""
    rows, vocabulary = logits.shape
    top = logits.max(1, keepdims=True)
    point = jax.random.uniform(key, (rows, 1), jnp.float32).astype(logits.dtype)
    keeps_all = params.top_k >= vocabulary

    def weight(logits: Array) -> Array:
        # Measured from the best, so that no temperature can make that one overflow.
        return jnp.exp(jnp.where(logits == top, 0, (logits - top) / params.temperature))

    whole = weight(logits).sum(1, keepdims=True)

    def draw(count: int, *more: int) -> Array:
        best, ids = largest(logits, count)
        weights = jnp.where(jnp.arange(count)[None] < params.top_k, weight(best), 0)
        ends = jnp.cumsum(weights, 1)
        total = jnp.where(keeps_all, whole, ends[:, -1:])
        is_kept = (ends - weights < params.top_p * total) | (params.top_p >= 1)
        is_kept &= (weights > 0) & (weights >= params.min_p)
        goes_on = is_kept[:, -1:] & (count < params.top_k) & bool(more)  # past the candidates
        kept = jnp.where(goes_on, whole, jnp.where(is_kept, ends, 0).max(1, keepdims=True))
        place = (is_kept & (ends <= point * kept)).sum(1, keepdims=True)
        token = jnp.take_along_axis(ids, place.clip(max=is_kept.sum(1, keepdims=True) - 1), 1)[:, 0]
        if not more:
            return token
        is_uncut = keeps_all & (params.top_p >= 1) & (params.min_p <= 0)
        is_found = (~goes_on | (is_uncut & (place < count))).all()
        knows_total = keeps_all | (params.top_k <= count)
        return jax.lax.cond(is_found & knows_total, lambda: token, lambda: draw(*more))

    return draw(*(count for count in _CANDIDATES if 4 * count < vocabulary), vocabulary)


def choose(logits: Array, params: SamplingParams, count: AnyArray) -> Array:
    """Each row's next token after `count` new ones. It is `NAN` where the logits allow none."""
    ids = logits.argmax(-1)  # that of a NaN, if there is one
    best = jnp.take_along_axis(logits, ids[:, None], 1, mode="promise_in_bounds")[:, 0]
    if params.key is not None:
        ids = _sampled(logits, params, jax.random.fold_in(params.key, count))
    return jnp.where(best > -jnp.inf, ids, NAN).astype(jnp.int32)


def no_token_error(number: int, is_edited: bool) -> NonFiniteError:
    cause = ", or process has ruled out every token" if is_edited else ""
    return NonFiniteError(f"The logits for new token {number} hold a NaN{cause}.")


class SamplingSearch(NamedTuple):
    """The `Search` that takes one token for each row. A row that has ended repeats its last."""

    generated: AnyArray
    sequences: Sequences
    ends: AnyArray  # the most new tokens that each row can have

    @staticmethod
    def at_start(prompts: Sequences, count: int) -> "SamplingSearch":
        return SamplingSearch(np.zeros((), np.int32), prompts, np.full_like(prompts.lengths, count))

    def goes_on(self) -> AnyArray:
        return (self.generated < self.ends.max()) & (self.sequences.last() != NAN).all()

    def extended(self, logits: Array, params: SamplingParams) -> tuple["SamplingSearch", None]:
        count, sequences, ends = self
        chosen = choose(params.edited(logits, *map(jnp.asarray, sequences)), params, count)
        tokens = jnp.where(count < ends, chosen, sequences.last())
        ends = jnp.where(params.is_stop(tokens), jnp.minimum(ends, count + 1), ends)
        return SamplingSearch(count + 1, sequences.followed_by(tokens), ends), None

    def result(self) -> Sequences:
        return Sequences(self.sequences.ids, self.sequences.lengths - self.generated + self.ends)
