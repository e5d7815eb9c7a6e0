"""Attention a block of queries at a time, in memory linear in the length.

Arrays are heads-first here. A block keeps no weights for its gradient but works them out again,
and under `causal` it leaves out the keys that none of its queries sees.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from nnkit.functional.arrays import wide, wide_dtype
from nnkit.functional.derivatives import with_reverse_rule
from nnkit.functional.kernels.forms import Form, fixed
from nnkit.functional.kernels.random_masks import keep_at

BLOCK = 128  # queries
_CAUSAL_SPANS = 4  # each has its own number of keys, and so its own code


class Scoring(NamedTuple):
    """The static options of attention."""

    causal: bool
    scale: float


class Hiding(NamedTuple):
    """What attention hides beside the future: `mask` has four axes, and `rate` needs a key."""

    mask: Array | None = None
    dropout_key: Array | None = None
    rate: Array | float = 0.0


class _Whole(NamedTuple):
    """The attention that a block is part of."""

    queries: int
    keys: int
    causal: bool
    scale: float


class _Block(NamedTuple):
    query: Array
    key: Array
    value: Array
    hiding: Hiding
    start: Array | int  # the first query's place in the whole


class _Saved(NamedTuple):
    block: _Block
    mixed: Array
    top: Array  # each query's largest score
    total: Array  # each query's sum of `exp(score - top)`


def _product(spec: str, a: Array, b: Array) -> Array:
    return jnp.einsum(spec, a.astype(b.dtype), b, preferred_element_type=wide_dtype(b.dtype))


def _places(shape: tuple[int, ...], axis: int) -> Array:
    line = [size if i == axis else 1 for i, size in enumerate(shape)]
    return jax.lax.broadcasted_iota(jnp.int32, line, axis)


def _scores(whole: _Whole, block: _Block) -> Array:
    scores = _product("bhqd,bhkd->bhqk", block.query, block.key) * whole.scale
    if whole.causal:
        last = _places(scores.shape, 2) + block.start + whole.keys - whole.queries
        scores = jnp.where(_places(scores.shape, 3) <= last, scores, -jnp.inf)
    mask = block.hiding.mask
    return scores if mask is None else jnp.where(mask, scores, -jnp.inf)


def _dropped(whole: _Whole, block: _Block, weights: Array) -> Array:
    """What `dropout` of all the weights at once would make of this block's."""
    _, dropout_key, rate = block.hiding
    if dropout_key is None:
        return weights
    rows, heads, queries, keys = (_places(weights.shape, axis) for axis in range(4))
    columns = (heads * whole.queries + queries + block.start) * whole.keys + keys
    return jnp.where(keep_at(dropout_key, rows, columns, rate), weights, 0) / (1 - rate)


def _forward(whole: _Whole, block: _Block) -> tuple[Array, _Saved]:
    scores = _scores(whole, block)
    top = jax.lax.stop_gradient(scores.max(-1, keepdims=True, initial=-jnp.inf))
    top = jnp.where(top == -jnp.inf, 0, top)
    powers = jnp.exp(scores - top)
    total = powers.sum(-1, keepdims=True)
    total = jnp.where(total == 0, 1, total)
    mixed = _product("bhqk,bhkd->bhqd", _dropped(whole, block, powers), block.value) / total
    return mixed.astype(block.query.dtype), _Saved(block, mixed, top, total)


def _backward(whole: _Whole, saved: _Saved, cotangent: Array) -> tuple[object]:
    block = saved.block
    dtype = block.query.dtype
    powers = jnp.exp(_scores(whole, block) - saved.top)
    share = wide(cotangent) / saved.total
    to_weights = _dropped(whole, block, _product("bhqd,bhkd->bhqk", share, block.value))
    to_scores = powers * (to_weights - (share * saved.mixed).sum(-1, keepdims=True))
    to_query = _product("bhqk,bhkd->bhqd", to_scores, block.key) * whole.scale
    to_key = _product("bhqk,bhqd->bhkd", to_scores, block.query) * whole.scale
    to_value = _product("bhqk,bhqd->bhkd", _dropped(whole, block, powers), share.astype(dtype))
    gradients = (to_query.astype(dtype), to_key.astype(dtype), to_value.astype(dtype), None, None)
    return (_Block._make(gradients),)


_attend = with_reverse_rule(lambda whole, block: _forward(whole, block)[0], _forward, _backward)


def _span(whole: _Whole, everything: _Block, first: int, count: int, size: int) -> Array:
    """`count` blocks of `size` queries, from query `first` on."""
    end = first + count * size
    seen = max(end + whole.keys - whole.queries, 0) if whole.causal else whole.keys
    queries = everything.query[:, :, first:end]
    key = everything.key[:, :, :seen]
    value = everything.value[:, :, :seen]
    hiding = everything.hiding

    def one_block(query: Array, start: Array | int) -> Array:
        mask = None if hiding.mask is None else hiding.mask[..., :seen]
        if mask is not None and mask.shape[2] > 1:
            mask = jax.lax.dynamic_slice_in_dim(mask, start, size, 2)
        return _attend(whole, _Block(query, key, value, hiding._replace(mask=mask), start))

    if count == 1:
        return one_block(queries, first)
    batch, heads, _, head_size = queries.shape
    blocks = jnp.moveaxis(queries.reshape(batch, heads, count, size, head_size), 2, 0)
    starts = jnp.arange(first, end, size, dtype=jnp.int32)
    mixed = jax.lax.map(lambda item: one_block(*item), (blocks, starts))
    return jax.lax.collapse(jnp.moveaxis(mixed, 0, 2), 2, 4)


def _in_blocks(scoring: Scoring, query: Array, key: Array, value: Array, hiding: Hiding) -> Array:
    whole = _Whole(query.shape[1], key.shape[1], scoring.causal, scoring.scale)
    members = query.shape[2] // key.shape[2]
    key = jnp.repeat(key, members, axis=2).swapaxes(1, 2)
    value = jnp.repeat(value, members, axis=2).swapaxes(1, 2)
    everything = _Block(query.swapaxes(1, 2), key, value, hiding, start=0)
    if not fixed(whole.queries) or whole.queries <= BLOCK:
        return _attend(whole, everything).swapaxes(1, 2)

    blocks, rest = divmod(whole.queries, BLOCK)
    per_span = -(-blocks // _CAUSAL_SPANS) if whole.causal else blocks
    parts = [
        _span(whole, everything, block * BLOCK, min(per_span, blocks - block), BLOCK)
        for block in range(0, blocks, per_span)
    ]
    if rest:
        parts.append(_span(whole, everything, blocks * BLOCK, 1, rest))
    return jnp.concatenate(parts, axis=2).swapaxes(1, 2)


IN_BLOCKS = Form(_in_blocks)
