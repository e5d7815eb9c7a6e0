"""The attention layer a token at a time, from keys and values that it keeps."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from nnkit import functional as F
from nnkit.functional.arrays import leading_mask, wide
from nnkit.functional.attention import checked_bias, checked_mask
from nnkit.functional.kernels.blocked_attention import capped
from nnkit.graph.context import Context
from nnkit.graph.decoding import Cursor, Decoding
from nnkit.layers.attention_heads import Heads


class _Cache(NamedTuple):
    """Each `(batch, key-value heads, slots, head size)`."""

    keys: Array
    values: Array
    kept: Array | None = None  # under a mask; with one head, of size one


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


def _entries(key: Array, value: Array, mask: Array | None) -> _Cache:
    if mask is None:
        return _Cache(key.swapaxes(1, 2), value.swapaxes(1, 2))
    kept = leading_mask(mask, key, 2)
    value = jnp.where(kept, value, 0)  # padding may hold anything, and zero times NaN is NaN
    return _Cache(*(part.swapaxes(1, 2) for part in (key, value, kept)))


def _result(layer: Heads, ctx: Context, x: Array, mixed: Array) -> object:
    output = layer.output(ctx, x, mixed)
    return (output, None) if layer.return_weights else output


def _start(
    layer: Heads,
    ctx: Context,
    x: Array,
    cursor: Cursor,
    mask: Array | None = None,
    bias: object = None,
) -> object:
    _, key, value = layer.split(ctx, x, layer.head_size(x), "query", "key", "value")

    def in_slots(entries: Array) -> Array:
        if layer.window and layer.window < cursor.capacity:
            places = _held(cursor, layer.window)[:, None, :, None].clip(0)
            return jnp.take_along_axis(entries, places, 2, mode="clip")
        return jnp.pad(entries, ((0, 0), (0, 0), (0, cursor.capacity - x.shape[1]), (0, 0)))

    return jax.tree.map(in_slots, _entries(layer.turned(key), value, mask))


def _step(
    layer: Heads,
    ctx: Context,
    x: Array,
    cache: _Cache,
    cursor: Cursor,
    mask: Array | None = None,
    bias: Array | None = None,
) -> tuple[object, _Cache]:
    query, key, value = layer.split(ctx, x, layer.head_size(x), "query", "key", "value")
    position = cursor.position[:, None]
    slots = cache.keys.shape[2]
    place = (jnp.arange(len(x)), slice(None), cursor.slot(slots))
    entries = _entries(layer.turned(key, position), value, mask)
    cache = jax.tree.map(lambda old, new: old.at[place].set(new[:, :, 0]), cache, entries)
    seen = (jnp.arange(slots, dtype=position.dtype)[None] <= position)[:, None, None]
    if cache.kept is not None:
        seen &= cache.kept.mT
    if bias is not None:
        bias = checked_bias(bias, (len(x), layer.heads, 1, cursor.capacity))
        if slots < cursor.capacity:
            bias = jnp.take_along_axis(bias, _held(cursor, slots)[:, None, None], 3, mode="clip")
    mixed = _mixed(layer, layer.turned(query, position), cache, seen, bias)
    return _result(layer, ctx, x, mixed), cache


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
) -> tuple[object, _Cache]:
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
    return _result(layer, ctx, x, mixed), cache


def decoding(layer: Heads) -> Decoding:
    """A causal layer attends to the tokens so far, and any other to a context."""
    if layer.causal:
        return Decoding(
            partial(_step, layer),
            partial(_start, layer),
            time_axis=2,
            by_token=("mask",),
            pairs=("bias",),
            gives_more=layer.return_weights,
        )
    return Decoding(
        partial(_step_in_context, layer),
        partial(_start_in_context, layer),
        fixed=("context", "mask", "bias"),
        source="context",
        gives_more=layer.return_weights,
    )
