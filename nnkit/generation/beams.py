"""Beam search, which chooses what transformers' does. Each prompt has a run of adjacent rows."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnkit import functional as F
from nnkit.compiler.host import AnyArray
from nnkit.generation.params import SamplingParams
from nnkit.generation.sampling import NAN, Sequences, largest


class _Candidates(NamedTuple):
    """The likeliest rows with one more token, best first. Each is `(prompts, candidates)`."""

    totals: Array
    parents: Array  # the row that each continues
    tokens: Array

    def picked(self, places: Array) -> "_Candidates":
        return _Candidates(*(jnp.take_along_axis(part, places, 1) for part in self))


def _candidates(totals: Array, count: int) -> _Candidates:
    """From the log-probabilities of whole rows, as `(prompts, beams, vocabulary)`."""
    prompts, beams, vocabulary = totals.shape
    best, places = largest(totals.reshape(prompts, -1), count)
    first_rows = beams * jnp.arange(prompts, dtype=places.dtype)[:, None]
    return _Candidates(best, first_rows + places // vocabulary, places % vocabulary)


class BeamSearch(NamedTuple):
    """The `Search` that keeps the likeliest rows of each prompt, and the best that has ended."""

    generated: AnyArray
    sequences: Sequences
    most: AnyArray  # new tokens
    totals: AnyArray  # `(prompts, beams)`: the log-probability of each row's new tokens
    ended: AnyArray  # `(prompts, beams)`: the best scores of rows that have ended, or -inf
    best: Sequences  # the row that has the first of those
    is_open: AnyArray  # `(prompts,)`: whether a better one is still sought

    @staticmethod
    def at_start(
        prompts: Sequences, count: int, beams: int, dtype: np.dtype[np.generic]
    ) -> "BeamSearch":
        rows = len(prompts.ids)
        ended = np.full((rows, beams), -np.inf, dtype)
        totals = ended.copy()
        totals[:, 0] = 0  # the others would repeat the first
        sequences = prompts.rows(np.arange(rows).repeat(beams))
        generated = np.zeros((), np.int32)
        return BeamSearch(
            generated, sequences, generated + count, totals, ended, prompts, np.ones(rows, bool)
        )

    def goes_on(self) -> AnyArray:
        return (
            (self.generated < self.most) & self.is_open.any() & (self.sequences.last() != NAN).all()
        )

    def _sequences_of(self, candidates: _Candidates) -> Sequences:
        return self.sequences.rows(candidates.parents.ravel()).followed_by(
            candidates.tokens.ravel()
        )

    def _with_ended(self, candidates: _Candidates, scores: Array) -> "BeamSearch":
        """`scores` are those of the first candidates, or -inf where one goes on."""
        winners = self._sequences_of(candidates.picked(scores.argmax(1)[:, None]))
        is_better = scores.max(1) > self.ended[:, 0]
        ids = jnp.where(is_better[:, None], winners.ids, self.best.ids)
        lengths = jnp.where(is_better, winners.lengths, self.best.lengths)
        ended, _ = jax.lax.top_k(jnp.hstack([self.ended, scores]), scores.shape[1])
        return self._replace(ended=ended, best=Sequences(ids, lengths))

    def _may_improve(self, params: SamplingParams) -> Array:
        """Whether the best row that goes on is thought able to beat the worst that has ended."""
        worst = jnp.asarray(self.ended[:, -1])
        length = self.generated
        if params.early_stopping == "never":
            length = jnp.where(params.length_penalty > 0, self.most, length)
        hope = self.totals[:, 0] / length.astype(worst.dtype) ** params.length_penalty
        return (worst < hope) & (worst == -jnp.inf if params.early_stopping is True else True)

    def extended(self, logits: Array, params: SamplingParams) -> tuple["BeamSearch", Array]:
        prompts, beams = self.totals.shape
        generated = self.generated + 1
        edited = params.edited(F.log_softmax(logits), *map(jnp.asarray, self.sequences))
        totals = edited.reshape(prompts, beams, -1) + self.totals[:, :, None]
        # Enough that `beams` of them go on, however many stop.
        candidates = _candidates(totals, beams * (1 + len(params.stops)))
        ends = params.is_stop(candidates.tokens) | (generated == self.most)

        scores = candidates.totals / generated.astype(totals.dtype) ** params.length_penalty
        scores = jnp.where(ends & self.is_open[:, None], scores, -jnp.inf)
        search = self._with_ended(candidates, scores[:, :beams])

        kept, places = jax.lax.top_k(jnp.where(ends, -jnp.inf, candidates.totals), beams)
        going = candidates.picked(places)
        is_stuck = (candidates.totals[:, 0] == -jnp.inf) & (self.ended[:, 0] == -jnp.inf)
        has_nan = (jnp.isnan(totals).any(2) & (self.totals != -jnp.inf)).any(1)
        is_bad = self.is_open & (is_stuck | has_nan)
        going = going._replace(tokens=jnp.where(is_bad[:, None], NAN, going.tokens))
        search = search._replace(
            generated=generated, sequences=self._sequences_of(going), totals=kept
        )
        is_open = self.is_open & search._may_improve(params)
        return search._replace(is_open=is_open), going.parents.ravel()

    def result(self) -> Sequences:
        return self.best
