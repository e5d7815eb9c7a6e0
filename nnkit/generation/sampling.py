"""Sampling: from the logits of each step to its tokens, and the record of the sequences so far."""

from typing import NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnkit import functional as F
from nnkit.compiler.host import AnyArray
from nnkit.generation.params import SamplingParams

NAN = -1  # the token of logits that hold a NaN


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
    best, ids = largest(logits, params.top_k or logits.shape[1])
    # Measured from the best, so that no temperature can make that one overflow.
    scores = jnp.where(best == best[:, :1], 0, (best - best[:, :1]) / params.temperature)
    if params.top_p is not None:
        shares = F.softmax(scores)
        scores = jnp.where(jnp.cumsum(shares, -1) - shares < params.top_p, scores, -jnp.inf)
    if params.min_p is not None:
        scores = jnp.where(scores >= jnp.log(params.min_p), scores, -jnp.inf)
    return ids[jnp.arange(len(ids)), jax.random.categorical(key, scores)]


def _choose(logits: Array, params: SamplingParams, count: AnyArray) -> Array:
    ids = logits.argmax(-1)  # that of a NaN, if there is one
    best = jnp.take_along_axis(logits, ids[:, None], 1, mode="promise_in_bounds")[:, 0]
    is_bad = jnp.isnan(best) if params.process is None else ~(best > -jnp.inf)
    if params.key is not None:
        ids = _sampled(logits, params, jax.random.fold_in(params.key, count))
    return jnp.where(is_bad, NAN, ids).astype(jnp.int32)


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
        chosen = _choose(params.edited(logits, *map(jnp.asarray, sequences)), params, count)
        tokens = jnp.where(count < ends, chosen, sequences.last())
        ends = jnp.where(params.is_stop(tokens), jnp.minimum(ends, count + 1), ends)
        return SamplingSearch(count + 1, sequences.followed_by(tokens), ends), None

    def result(self) -> Sequences:
        return Sequences(self.sequences.ids, self.sequences.lengths - self.generated + self.ends)
