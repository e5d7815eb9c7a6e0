"""The generation settings that ban or force tokens, applied as transformers' processors do."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnkit.compiler.host import AnyArray
from nnkit.models.hub.repository import JsonObject
from nnkit.pipelines.batching import next_power_of_two
from nnkit.pipelines.generation_config import TOKEN_LISTS, token_ids

_BAD_WORDS = (256, 16)  # so many words of so many tokens fit the smallest table


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TokenRules:
    """A `process` for `generate`. All settings are values, so one compiled program follows any."""

    listed: dict[str, AnyArray]  # for each of TOKEN_LISTS, `(1, vocabulary)`
    bad_words: AnyArray  # (words, tokens), padded with -1 in front
    ngram_size: AnyArray
    lengths: AnyArray  # (prompts, 3): the prompt's length, and the least and most with new tokens

    @staticmethod
    def of(settings: JsonObject, vocabulary: int) -> "TokenRules":
        """The rules that all prompts of a call share. `for_prompts` completes them."""
        listed = {key: np.zeros((1, vocabulary), bool) for key in TOKEN_LISTS}
        for key, mask in listed.items():
            mask[0, [token for token in settings[key] if token < vocabulary]] = True
        words = [token_ids("bad_words_ids", word) for word in settings["bad_words_ids"] or ()]
        stops = [[token] for token in settings["eos_token_id"]]  # which are never banned
        words = [word for word in words if word and word not in stops]
        sizes = len(words), max(map(len, words), default=0)
        table = np.full(np.maximum(list(map(next_power_of_two, sizes)), _BAD_WORDS), -1, np.int32)
        for row, word in enumerate(words):
            table[row, -len(word) :] = word
        ngram_size = np.array(settings["no_repeat_ngram_size"] or 0, np.int32)
        return jax.device_put(
            TokenRules(dict(listed), table, ngram_size, np.zeros((0, 3), np.int32))
        )

    @staticmethod
    def act(settings: JsonObject) -> bool:
        others = ["bad_words_ids", "no_repeat_ngram_size", "min_length", "min_new_tokens"]
        return any(settings[key] for key in TOKEN_LISTS + others if key != "eos_token_id")

    def for_prompts(
        self, settings: JsonObject, prompts: Sequence[list[int]], max_new_tokens: Sequence[int]
    ) -> "TokenRules":
        starts = np.array([len(prompt) for prompt in prompts])
        least = np.full_like(starts, settings["min_length"] or 0)
        if settings["min_new_tokens"] is not None:
            least = starts + settings["min_new_tokens"]
        lengths = np.stack([starts, least, starts + np.array(max_new_tokens)], 1)
        return replace(self, lengths=lengths.astype(np.int32))

    def row_lengths(self, rows: int) -> list[Array]:
        """The three columns of `lengths`, with a row for each beam of each prompt."""
        return jnp.split(jnp.repeat(self.lengths, rows // len(self.lengths), 0), 3, 1)

    def __call__(self, logits: Array, ids: Array, lengths: Array) -> Array:
        logits = _ban_repeated_ngrams(logits, ids, lengths, self.ngram_size)
        # Ban the last token of each word that a row has begun.
        heads, lasts = self.bad_words[None, :, :-1], self.bad_words[None, :, -1]
        tail = last_tokens(ids, lengths, heads.shape[2])[:, None]
        begun = jnp.all((heads == tail) | (heads < 0), 2) & (lasts >= 0)
        logits = _ban(logits, jnp.broadcast_to(lasts, begun.shape), begun)
        length = lengths[:, None]
        start, least, most = self.row_lengths(len(logits))
        start = jnp.where(self.listed["forced_bos_token_id"].any(), jnp.maximum(start, 2), start)
        when_each_acts: dict[str, Array | bool] = {  # in transformers' order
            "eos_token_id": length < least,
            "forced_bos_token_id": length == 1,
            "forced_eos_token_id": length + 1 == most,
            "suppress_tokens": True,
            "begin_suppress_tokens": length == start,
        }
        for name, acts in when_each_acts.items():
            listed = jnp.asarray(self.listed[name])
            if name.startswith("forced"):
                forced = jnp.where(listed, 0, -jnp.inf).astype(logits.dtype)
                logits = jnp.where(acts & listed.any(), forced, logits)
            else:
                logits = jnp.where(acts & listed, -jnp.inf, logits)
        return logits


def last_tokens(ids: Array, lengths: Array, count: int) -> Array:
    """The last `count` tokens of each row, with -1 before its start."""
    positions = lengths[:, None] + jnp.arange(-count, 0, dtype=lengths.dtype)[None]
    return jnp.where(positions < 0, -1, jnp.take_along_axis(ids, jnp.maximum(positions, 0), 1))


def _ban(logits: Array, tokens: Array, where: Array) -> Array:
    """Ban each row's `tokens` at which `where` holds. Both are `(rows, any)`."""
    rows = jnp.arange(len(logits))[:, None]
    return logits.at[rows, jnp.where(where, tokens, logits.shape[1])].set(-jnp.inf, mode="drop")


def _ban_repeated_ngrams(logits: Array, ids: Array, lengths: Array, size: AnyArray) -> Array:
    """Ban each token that would complete an n-gram which the row holds already."""
    places = jnp.arange(ids.shape[1], dtype=lengths.dtype)[None]

    def matching(back: Array, repeats: Array) -> Array:
        token = jnp.take_along_axis(ids, jnp.maximum(lengths[:, None] - back, 0), 1)
        return repeats & (jnp.roll(ids, back, 1) == token)

    ends = (size > 0) & (places >= size - 1) & (places < lengths[:, None])  # of an n-gram
    repeats = jax.lax.fori_loop(jnp.int32(1), jnp.minimum(size, lengths.max()), matching, ends)
    return _ban(logits, ids, repeats)
