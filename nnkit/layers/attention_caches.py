"""The attention layer a token at a time, from keys and values that it keeps."""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from nnkit import functional as F
from nnkit.functional.arrays import wide
from nnkit.functional.attention import checked_bias, checked_mask
from nnkit.functional.kernels.blocked_attention import capped
from nnkit.graph.context import Context
from nnkit.graph.decoding import Cursor, Decoding
from nnkit.layers.attention_heads import Heads


class _Cache(NamedTuple):
    """Each `(batch, key-value heads, slots, head size)`."""

    keys: Array
    values: Array


def _mixed(
    layer: Heads, query: Array, cache: _Cache, seen: Array | None, bias: Array | None
) -> Array:
    """Attention of one query a row. A run of adjacent rows, such as beams, may share their keys."""
    rows, _, heads, size = query.shape
    batch, groups, slots, _ = cache.keys.shape

    def by_group(array: Array) -> Array:
        """From `(rows, heads, n)` to `(batch, groups, the queries that share a group's keys, n)`."""
        array = array.reshape(batch, rows // batch, groups, heads // groups, array.shape[-1])
        return array.swapaxes(1, 2).reshape(batch, groups, -1, array.shape[-1])

    def by_row(array: Array) -> Array:
        array = array.reshape(batch, groups, rows // batch, heads // groups, array.shape[-1])
        return array.swapaxes(1, 2).reshape(rows, heads, array.shape[-1])

    def spread(array: Array) -> Array:
        return by_group(jnp.broadcast_to(array[:, :, 0], (rows, heads, slots)))

    scores = wide(jnp.einsum("bghd,bgkd->bghk", by_group(query[:, 0]), cache.keys))
    scores = capped(scores * (size**-0.5 if layer.scale is None else layer.scale), layer.softcap)
    if bias is not None:
        scores += spread(bias).astype(scores.dtype)
    weights = F.softmax(scores, where=None if seen is None else spread(seen))
    mixed = jnp.einsum("bghk,bgkd->bghd", weights.astype(cache.values.dtype), cache.values)
    return by_row(mixed)[:, None]


def _held(cursor: Cursor, slots: int) -> Array:
    """The position whose key is in each slot, or a negative number. Slots are reused in turn."""
    position = cursor.position[:, None]
    return position - (position - jnp.arange(slots, dtype=position.dtype)[None]) % slots


def _start(layer: Heads, ctx: Context, x: Array, cursor: Cursor, bias: object = None) -> _Cache:
    _, key, value = layer.split(ctx, x, layer.head_size(x), "query", "key", "value")
    parts = [part.swapaxes(1, 2) for part in (layer.turned(key), value)]
    if layer.window and layer.window < cursor.capacity:
        places = _held(cursor, layer.window)[:, None, :, None].clip(0)
        return _Cache(*(jnp.take_along_axis(part, places, 2, mode="clip") for part in parts))
    widths = ((0, 0), (0, 0), (0, cursor.capacity - x.shape[1]), (0, 0))
    return _Cache(*(jnp.pad(part, widths) for part in parts))


def _step(
    layer: Heads, ctx: Context, x: Array, cache: _Cache, cursor: Cursor, bias: Array | None = None
) -> tuple[Array, _Cache]:
    query, key, value = layer.split(ctx, x, layer.head_size(x), "query", "key", "value")
    position = cursor.position[:, None]
    slots = cache.keys.shape[2]
    place = (jnp.arange(len(x)), slice(None), cursor.slot(slots))
    keys = cache.keys.at[place].set(layer.turned(key, position)[:, 0])
    cache = _Cache(keys, cache.values.at[place].set(value[:, 0]))
    seen = jnp.arange(slots, dtype=position.dtype)[None] <= position
    if bias is not None:
        bias = checked_bias(bias, (len(x), layer.heads, 1, cursor.capacity))
        if slots < cursor.capacity:
            bias = jnp.take_along_axis(bias, _held(cursor, slots)[:, None, None], 3, mode="clip")
    mixed = _mixed(layer, layer.turned(query, position), cache, seen[:, None, None], bias)
    return layer.output(ctx, x, mixed), cache


def _start_in_context(
    layer: Heads,
    ctx: Context,
    x: Array,
    cursor: Cursor,
    context: Array,
    mask: Array | None = None,
    bias: object = None,
) -> _Cache:
    key, value = layer.split(ctx, context, layer.head_size(x), "key", "value")
    layer.check_length(key.shape[1])
    if mask is not None:  # padding may hold anything, and zero times NaN would spread it
        keep = checked_mask(mask, (len(x), layer.heads, 1, key.shape[1]))
        value = jnp.where(keep.any((1, 2))[:, :, None, None], value, 0)
    return _Cache(layer.turned(key).swapaxes(1, 2), value.swapaxes(1, 2))


def _step_in_context(
    layer: Heads,
    ctx: Context,
    x: Array,
    cache: _Cache,
    cursor: Cursor,
    context: object,
    mask: Array | None = None,
    bias: Array | None = None,
) -> tuple[Array, _Cache]:
    (query,) = layer.split(ctx, x, layer.head_size(x), "query")
    position = cursor.position[:, None]
    keys = cache.keys.shape[2]
    full = (len(x), layer.heads, 1, keys)
    seen = None if mask is None else checked_mask(mask, full)
    if layer.window:
        distances = jnp.abs(jnp.arange(keys, dtype=position.dtype)[None] - position)
        near = distances[:, None, None] < layer.window
        seen = near if seen is None else seen & near
    bias = None if bias is None else checked_bias(bias, full)
    mixed = _mixed(layer, layer.turned(query, position), cache, seen, bias)
    return layer.output(ctx, x, mixed), cache


def decoding(layer: Heads) -> Decoding | None:
    """A causal layer attends to the tokens so far, and any other to a context."""
    if layer.return_weights:
        return None
    if layer.causal:
        return Decoding(partial(_step, layer), partial(_start, layer), time_axis=2, pairs=("bias",))
    return Decoding(
        partial(_step_in_context, layer),
        partial(_start_in_context, layer),
        fixed=("context", "mask", "bias"),
        source="context",
    )
