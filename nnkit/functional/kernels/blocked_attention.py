"""Attention a block of queries at a time, in memory linear in the length.

Arrays are heads-first here. A block keeps no weights for its gradient but works them out again,
and under `causal` it leaves out the keys that none of its queries sees.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from nnkit.functional.arrays import wide, wide_dtype
from nnkit.functional.derivatives import with_reverse_rule
from nnkit.functional.kernels.random_masks import keep_at

BLOCK = 128  # queries
_CAUSAL_SPANS = 4  # each has its own number of keys, and so its own code


class Whole(NamedTuple):
    """The attention that a block is part of."""

    queries: int
    keys: int
    causal: bool
    scale: float


class Hiding(NamedTuple):
    start: Any  # the block's first query
    mask: Array | None
    dropout_key: Array | None
    rate: Array


def _product(spec: str, a: Array, b: Array) -> Array:
    return jnp.einsum(spec, a.astype(b.dtype), b, preferred_element_type=wide_dtype(b.dtype))


def _places(shape: tuple[int, ...], axis: int) -> Array:
    own = [size if i == axis else 1 for i, size in enumerate(shape)]
    return jax.lax.broadcasted_iota(jnp.int32, own, axis)


def _scores(whole: Whole, query: Array, key: Array, hiding: Hiding) -> Array:
    scores = _product("bhqd,bhkd->bhqk", query, key) * whole.scale
    if whole.causal:
        last = _places(scores.shape, 2) + hiding.start + whole.keys - whole.queries
        scores = jnp.where(_places(scores.shape, 3) <= last, scores, -jnp.inf)
    return scores if hiding.mask is None else jnp.where(hiding.mask, scores, -jnp.inf)


def _dropped(whole: Whole, weights: Array, hiding: Hiding) -> Array:
    """What `dropout` of all the weights at once would make of this block's."""
    if hiding.dropout_key is None:
        return weights
    rows, heads, queries, keys = (_places(weights.shape, axis) for axis in range(4))
    columns = (heads * whole.queries + queries + hiding.start) * whole.keys + keys
    keep = keep_at(hiding.dropout_key, rows, columns, hiding.rate)
    return jnp.where(keep, weights, 0) / (1 - hiding.rate)


def _forward(
    whole: Whole, query: Array, key: Array, value: Array, hiding: Hiding
) -> tuple[Array, tuple[Any, ...]]:
    scores = _scores(whole, query, key, hiding)
    top = jax.lax.stop_gradient(scores.max(-1, keepdims=True, initial=-jnp.inf))
    top = jnp.where(top == -jnp.inf, 0, top)
    powers = jnp.exp(scores - top)
    total = powers.sum(-1, keepdims=True)
    total = jnp.where(total == 0, 1, total)
    mixed = _product("bhqk,bhkd->bhqd", _dropped(whole, powers, hiding), value) / total
    return mixed.astype(query.dtype), (query, key, value, hiding, mixed, top, total)


def _backward(whole: Whole, saved: tuple[Any, ...], cotangent: Array) -> tuple[Any, ...]:
    query, key, value, hiding, mixed, top, total = saved
    powers = jnp.exp(_scores(whole, query, key, hiding) - top)
    share = wide(cotangent) / total
    to_weights = _dropped(whole, _product("bhqd,bhkd->bhqk", share, value), hiding)
    to_scores = powers * (to_weights - (share * mixed).sum(-1, keepdims=True))
    gradients = (
        _product("bhqk,bhkd->bhqd", to_scores, key) * whole.scale,
        _product("bhqk,bhqd->bhkd", to_scores, query) * whole.scale,
        _product("bhqk,bhqd->bhkd", _dropped(whole, powers, hiding), share.astype(value.dtype)),
    )
    return *(own.astype(query.dtype) for own in gradients), None


_block = with_reverse_rule(lambda *args: _forward(*args)[0], _forward, _backward)


def _span(whole: Whole, arrays: list[Array], hiding: Hiding, count: int, size: int) -> Array:
    """`count` blocks of `size` queries, from `hiding.start` on."""
    end = hiding.start + count * size
    seen = max(end + whole.keys - whole.queries, 0) if whole.causal else whole.keys
    query, key, value = arrays[0][:, :, hiding.start : end], *(a[:, :, :seen] for a in arrays[1:])

    def one(query: Array, start: Any) -> Array:
        mask = None if hiding.mask is None else hiding.mask[..., :seen]
        if mask is not None and mask.shape[2] > 1:
            mask = jax.lax.dynamic_slice_in_dim(mask, start, size, 2)
        return _block(whole, query, key, value, hiding._replace(start=start, mask=mask))

    if count == 1:
        return one(query, hiding.start)
    blocks = jnp.moveaxis(query.reshape(*query.shape[:2], count, size, query.shape[3]), 2, 0)
    starts = jnp.arange(hiding.start, end, size, dtype=jnp.int32)
    mixed = jax.lax.map(lambda item: one(*item), (blocks, starts))
    return jax.lax.collapse(jnp.moveaxis(mixed, 0, 2), 2, 4)


def attend(
    query: Array, key: Array, value: Array, causal: bool, scale: float, hiding: Hiding
) -> Array:
    """Attention over `(batch, time, heads, size)`."""
    whole = Whole(query.shape[1], key.shape[1], causal, scale)
    key, value = (jnp.repeat(a, query.shape[2] // a.shape[2], axis=2) for a in (key, value))
    arrays = [a.swapaxes(1, 2) for a in (query, key, value)]
    if not isinstance(whole.queries, int) or whole.queries <= BLOCK:
        return _block(whole, *arrays, hiding).swapaxes(1, 2)
    full, rest = divmod(whole.queries, BLOCK)
    each = -(-full // _CAUSAL_SPANS) if causal else full
    spans = [(at * BLOCK, min(each, full - at), BLOCK) for at in range(0, full, each)]
    spans += [(full * BLOCK, 1, rest)] if rest else []
    parts = [_span(whole, arrays, hiding._replace(start=at), *sizes) for at, *sizes in spans]
    return jnp.concatenate(parts, axis=2).swapaxes(1, 2)
