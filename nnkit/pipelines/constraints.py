"""The settings that ban or force tokens, as the `process` of `generate`."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnkit import checks
from nnkit.generation.rules import limited
from nnkit.models.hub.checkpoint import Json


def token_ids(name: str, value: object) -> np.ndarray:
    """None, one id or a list of them."""
    ids = value.tolist() if isinstance(value, np.ndarray) else value
    tokens = () if ids is None else checks.integers(name, ids, minimum=0)
    return np.array([limited(name, token, 2**31 - 1, minimum=0) for token in tokens], np.int32)


def last_tokens(ids: Array, lengths: Array, count: int) -> Array:
    """`(rows, count)`, with -1 before a row's start."""
    places = lengths[:, None] + jnp.arange(-count, 0, dtype=lengths.dtype)[None]
    return jnp.where(places < 0, -1, jnp.take_along_axis(ids, jnp.maximum(places, 0), 1))


def _among(tokens: np.ndarray, logits: Array) -> Array:
    return jnp.zeros(logits.shape[1], bool).at[tokens].set(True, mode="drop")[None]


def _banned(logits: Array, tokens: Array, where: Array) -> Array:
    """Both are `(rows, any)`: each row loses the tokens at which `where` holds."""
    rows = jnp.arange(len(logits))[:, None]
    return logits.at[rows, jnp.where(where, tokens, logits.shape[1])].set(-jnp.inf, mode="drop")


def _without_repeats(logits: Array, ids: Array, lengths: Array, size: int) -> Array:
    """Ban each token that would complete an n-gram which the row holds already."""
    count = ids.shape[1] - size + 1
    if count < 1:
        return logits
    tail = last_tokens(ids, lengths, size - 1)
    repeats = jnp.arange(size - 1, ids.shape[1], dtype=lengths.dtype)[None] < lengths[:, None]
    for offset in range(size - 1):
        repeats &= ids[:, offset : offset + count] == tail[:, offset, None]
    return _banned(logits, ids[:, size - 1 :], repeats)


def _without_phrases(logits: Array, ids: Array, lengths: Array, phrases: np.ndarray) -> Array:
    """Ban the last token of each phrase that a row has begun. They are padded with -1 in front."""
    heads = phrases[None, :, :-1]
    tail = last_tokens(ids, lengths, heads.shape[2])[:, None]
    begun = ((heads == tail) | (heads < 0)).all(2)
    return _banned(logits, jnp.broadcast_to(phrases[:, -1], begun.shape), begun)


def _phrases(value: Sequence[object] | None, stops: np.ndarray) -> np.ndarray:
    phrases = [token_ids("bad_words_ids", phrase) for phrase in value or ()]
    phrases = [ids for ids in phrases if len(ids) > 1 or (len(ids) and ids[0] not in stops)]
    width = max(map(len, phrases), default=0)
    rows = [np.pad(ids, (width - len(ids), 0), constant_values=-1) for ids in phrases]
    return np.array(rows, np.int32).reshape(len(rows), width)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Constraints:
    """A pytree, so that other prompts and limits use the same compiled program."""

    # A length for each prompt.
    starts: np.ndarray
    shortest: np.ndarray
    longest: np.ndarray
    # Tokens. A rule that has none is left out.
    early_stops: np.ndarray
    suppressed: np.ndarray
    suppressed_first: np.ndarray
    forced_first: np.ndarray
    forced_last: np.ndarray
    phrases: np.ndarray
    ngram_size: int = field(metadata={"static": True})

    @staticmethod
    def of(
        settings: Json, prompts: Sequence[Sequence[int]], counts: Sequence[int]
    ) -> "Constraints":
        """`counts` has the most new tokens for each prompt."""

        def tokens(name: str) -> np.ndarray:
            return token_ids(name, settings[name])

        starts = np.array([len(prompt) for prompt in prompts], np.int32)
        shortest = np.full_like(starts, settings["min_length"] or 0)
        if settings["min_new_tokens"] is not None:
            shortest = starts + settings["min_new_tokens"]
        stops = tokens("eos_token_id")
        return Constraints(
            starts,
            shortest,
            starts + np.array(counts, np.int32),
            stops if settings["min_length"] or settings["min_new_tokens"] else stops[:0],
            tokens("suppress_tokens"),
            tokens("begin_suppress_tokens"),
            tokens("forced_bos_token_id"),
            tokens("forced_eos_token_id"),
            _phrases(settings["bad_words_ids"], stops),
            settings["no_repeat_ngram_size"] or 0,
        )

    def for_rows(self, values: np.ndarray, rows: int) -> Array:
        """A column with each prompt's value for each of its beams."""
        return jnp.repeat(values, rows // len(values))[:, None]

    def __call__(self, logits: Array, ids: Array, lengths: Array) -> Array:
        length = lengths[:, None]
        start = self.for_rows(self.starts, len(logits))
        if self.ngram_size:
            logits = _without_repeats(logits, ids, lengths, self.ngram_size)
        if self.phrases.size:
            logits = _without_phrases(logits, ids, lengths, self.phrases)

        def ban(tokens: np.ndarray, when: Array | bool) -> Array:
            return jnp.where(when & _among(tokens, logits), -jnp.inf, logits)

        def force(tokens: np.ndarray, when: Array) -> Array:
            forced = jnp.where(_among(tokens, logits), 0, -jnp.inf).astype(logits.dtype)
            return jnp.where(when, forced, logits)

        if self.early_stops.size:
            logits = ban(self.early_stops, length < self.for_rows(self.shortest, len(logits)))
        if self.forced_first.size:
            logits = force(self.forced_first, length == 1)
            start = jnp.maximum(start, 2)
        if self.forced_last.size:
            logits = force(self.forced_last, length + 1 == self.for_rows(self.longest, len(logits)))
        if self.suppressed.size:
            logits = ban(self.suppressed, True)
        if self.suppressed_first.size:
            logits = ban(self.suppressed_first, length == start)
        return logits
