"""Attention in a stream: to the keys and values of earlier chunks, or to those of a fixed context."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from nnkit.errors import BadValueError
from nnkit.functional.arrays import boolean, safe_divide, wide
from nnkit.functional.attention import checked_bias, checked_mask
from nnkit.functional.kernels.attention import soft_cap
from nnkit.graph.context import Context


class ScoreOptions(NamedTuple):
    scale: float
    softcap: float | None
    window: int | None


class KeyValues(NamedTuple):
    """Each `(batch, key-value heads, slots, head size)`."""

    keys: Array
    values: Array
    visible: Array | None = None  # under a mask; with one head, of size one


def _entries(key: Array, value: Array, visible: Array | None = None) -> KeyValues:
    """From `(batch, time, heads, head size)`.

    A hidden key's score is replaced, but a hidden value is multiplied by zero, which keeps a NaN.
    So a value that is not finite becomes zero, and its key NaN.
    """
    finite = jnp.isfinite(value)
    key, value = jnp.where(finite.all(-1, keepdims=True), key, jnp.nan), jnp.where(finite, value, 0)
    if visible is not None:
        visible = visible[:, :, None, None]
        key = jnp.where(visible, key, 0)
    return jax.tree.map(lambda a: a.swapaxes(1, 2), KeyValues(key, value, visible))


class _Softmax(NamedTuple):
    """Attention to the keys so far, with the division left for the end, where there is less to divide."""

    top: Array  # the highest score, `(batch, heads, queries, 1)`
    total: Array  # of the weights, which are relative to `top`
    mixed: Array  # the weighted sum of the values

    @staticmethod
    def empty(query: Array) -> "_Softmax":
        mixed = wide(jnp.zeros_like(query.swapaxes(1, 2)))
        return _Softmax(mixed[..., :1] - jnp.inf, mixed[..., :1], mixed)

    def result(self, query: Array) -> Array:
        return safe_divide(self.mixed, self.total).astype(query.dtype).swapaxes(1, 2)


def _attend(
    options: ScoreOptions,
    query: Array,
    before: _Softmax,
    cache: KeyValues,
    seen: Array | None,
    bias: Array | None,
) -> _Softmax:
    """Attend to more keys and values, in the cache's layout."""
    batch, queries, heads, size = query.shape
    _, groups, slots, _ = cache.keys.shape
    by_group = query.swapaxes(1, 2).reshape(batch, groups, -1, size)
    scores = wide(jnp.einsum("bgqd,bgkd->bgqk", by_group, cache.keys))
    scores = soft_cap(scores * options.scale, options.softcap).reshape(batch, heads, queries, slots)
    if bias is not None:
        scores += bias.astype(scores.dtype)
    if seen is not None:
        scores = jnp.where(seen, scores, -jnp.inf)
    top = jnp.maximum(before.top, jax.lax.stop_gradient(scores.max(-1, keepdims=True)))
    shift = jnp.where(top == -jnp.inf, 0, top)
    weights, decay = jnp.exp(scores - shift), jnp.exp(before.top - shift)
    by_group = weights.astype(cache.values.dtype).reshape(batch, groups, -1, slots)
    mixed = jnp.einsum(
        "bgqk,bgkd->bgqd", by_group, cache.values, preferred_element_type=weights.dtype
    )
    total = decay * before.total + weights.sum(-1, keepdims=True)
    return _Softmax(top, total, decay * before.mixed + mixed.reshape(before.mixed.shape))


def _attend_to_past(
    options: ScoreOptions,
    query: Array,
    positions: Array,
    bias: Array | None,
    before: _Softmax,
    cache: KeyValues,
    key_positions: Array,
) -> _Softmax:
    """Causal attention to some entries of a cache. A negative position marks an empty one."""
    key_positions = jnp.atleast_2d(key_positions)[:, None, None]
    behind = positions[:, None, :, None] - key_positions
    seen = (behind >= 0) & (key_positions >= 0)
    if options.window:
        seen &= behind < min(options.window, 2**31 - 1)
    if cache.visible is not None:
        seen &= cache.visible.mT
    if bias is not None:
        bias = jnp.take_along_axis(bias, key_positions, 3, mode="clip")
    return _attend(options, query, before, cache, seen, bias)


def _ring_positions(last: Array, slots: int) -> Array:
    """The position in each slot of a ring buffer that has been written up to `last`, `(batch, 1)`."""
    return last - (last - jnp.arange(slots, dtype=last.dtype)[None]) % slots


def self_attention(
    ctx: Context,
    options: ScoreOptions,
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None,
    bias: Array | None,
) -> Array:
    """Causal attention of a chunk. `bias` has a column for each position up to `ctx.max_length`.

    The cache has a slot for each position or, with a shorter window, is a ring buffer of that size.
    """
    batch, length, heads, _ = query.shape
    positions, max_length = ctx.positions, ctx.max_length
    if not (slots := min(filter(None, (options.window, max_length)), default=0)):
        raise BadValueError(
            "It keeps every position in its KV cache: give init_cache a max_length."
        )
    if mask is not None and mask.shape != (batch, length):
        raise BadValueError(f"In a stream, mask= must be (batch, time); got shape {mask.shape}.")
    if bias is not None:
        bias = checked_bias(bias, (batch, heads, length, max_length or 1))
    new = _entries(key, value, None if mask is None else boolean(mask))
    empty = jax.tree.map(lambda a: jnp.zeros_like(a, shape=(*a.shape[:2], slots, a.shape[3])), new)
    past = ctx.cache("kv", empty)
    is_real = jnp.ones_like(positions, bool) if ctx.time_mask is None else ctx.time_mask
    end = positions[:, :1] + is_real.sum(1, jnp.int32, keepdims=True)

    attend, nothing = (
        partial(_attend_to_past, options, query, positions, bias),
        _Softmax.empty(query),
    )
    if slots == max_length:
        ctx.update("kv", new, at=jnp.where(is_real, positions, slots), axis=2)
        return ctx.reduce_cache("kv", attend, nothing, axis=2).result(query)

    stays = is_real & (positions >= end - slots)
    cache = ctx.update("kv", new, at=jnp.where(stays, positions % slots, slots), axis=2)
    key_positions = _ring_positions(positions[:, :1], slots)
    if length > 1:  # the chunk's last keys have pushed out some that its first queries need
        cache = jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=2), past, new)
        key_positions = jnp.hstack([_ring_positions(positions[:, :1] - 1, slots), positions])
    return attend(nothing, cache, key_positions).result(query)


def cross_attention(
    ctx: Context,
    options: ScoreOptions,
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None,
    bias: Array | None,
) -> Array:
    """Attention of a chunk to a context. Its keys and values are only computed at the start."""
    batch, length, heads, _ = query.shape
    keys = key.shape[1]
    cache = ctx.cache("kv", _entries(key, value))
    seen = None if mask is None else checked_mask(mask, (batch, heads, length, keys))
    if options.window:
        distances = (
            ctx.positions[:, None, :, None] - jnp.arange(keys, dtype=jnp.int32)[None, None, None]
        )
        near = jnp.abs(distances) < min(options.window, 2**31 - 1)
        seen = near if seen is None else seen & near
    bias = None if bias is None else checked_bias(bias, (batch, heads, length, keys))
    return _attend(options, query, _Softmax.empty(query), cache, seen, bias).result(query)
