"""Rules for gathers, scatters and dynamic slices.

The indexed axes are joined into one, so that every gather looks up rows in a table, and every
scatter updates rows. Indices are clamped first, as they are in XLA.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from nnkit.export.onnx.builder import NoRuleError, Shape
from nnkit.export.onnx.translator import Rule, jax_rule, onnx_node


class _Slices(NamedTuple):
    """The slices that a gather reads or a scatter writes, one for each vector of indices."""

    sizes: Shape  # on each axis of the operand
    indexed: Sequence[int]  # the axes on which the vector gives the start
    batching: dict[int, int]  # the operand's batch axes, each with its axis of the indices
    collapsed: Sequence[int]  # the indexed axes that a slice does not keep

    @property
    def addressed(self) -> list[int]:
        return sorted([*self.indexed, *self.batching])

    @property
    def windowed(self) -> list[int]:
        return sorted(set(self.indexed) - set(self.collapsed))

    @property
    def others(self) -> list[int]:
        return [axis for axis in range(len(self.sizes)) if axis not in self.addressed]

    def permutation(self, window_dims: Sequence[int], rank: int) -> list[int]:
        """Where XLA's layout of the slices has the indices' axes, the windowed ones, and the others."""
        kept = sorted([*self.windowed, *self.others])
        leading = [index for index in range(rank) if index not in window_dims]
        return leading + [window_dims[kept.index(a)] for a in (*self.windowed, *self.others)]


def _signed(index: Array) -> Array:
    if index.dtype == np.uint32:
        index = jnp.minimum(index, np.iinfo(np.int32).max)
    return index if index.dtype == np.int64 else index.astype(np.int32)


def _rows(shape: Shape, indices: Array, slices: _Slices) -> tuple[Array, Array]:
    """The rows of the table that the slices cover, and whether each slice lay within the operand."""
    leading = indices.shape[:-1]
    grid = (*leading, *(slices.sizes[axis] for axis in slices.windowed))
    indices = _signed(indices)
    spread = partial(lax.broadcast_in_dim, shape=grid, broadcast_dimensions=range(len(leading)))
    rows = None
    fits = None
    for axis in slices.addressed:
        if axis in slices.batching:
            index = lax.broadcasted_iota(indices.dtype, grid, slices.batching[axis])
        else:
            start = lax.index_in_dim(indices, slices.indexed.index(axis), -1, keepdims=False)
            index = jnp.clip(start, 0, shape[axis] - slices.sizes[axis]).astype(start.dtype)
            fits = spread(index == start) if fits is None else fits & spread(index == start)
            index = spread(index)
        if axis in slices.windowed:
            along = len(leading) + slices.windowed.index(axis)
            index += lax.broadcasted_iota(indices.dtype, grid, along)
        rows = index if rows is None else rows * shape[axis] + index
    rows = jnp.zeros(grid, np.int32) if rows is None else rows
    return rows, jnp.ones(grid, bool) if fits is None else fits


def _as_table(x: Array, slices: _Slices) -> Array:
    """`x` with its addressed axes joined into the first."""
    count = math.prod(x.shape[axis] for axis in slices.addressed)
    rest = [x.shape[axis] for axis in slices.others]
    return x.transpose(*slices.addressed, *slices.others).reshape(count, *rest)


def _gather(
    x: Array,
    indices: Array,
    *,
    dimension_numbers: lax.GatherDimensionNumbers,
    slice_sizes: Shape,
    mode: lax.GatherScatterMode,
    fill_value: ArrayLike,
    **_: Any,
) -> Array:
    numbers = dimension_numbers
    pairs = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    batching = dict(pairs)
    slices = _Slices(slice_sizes, numbers.start_index_map, batching, numbers.collapsed_slice_dims)
    if not set(slices.collapsed) <= set(slices.indexed):
        raise NoRuleError("a gather that drops an axis which it does not index")
    ends = [slice_sizes[a] if a in slices.others else size for a, size in enumerate(x.shape)]
    x = lax.slice(x, [0] * x.ndim, ends)
    rows, fits = _rows(x.shape, indices, slices)
    # Along a single axis, the operand needs no transpose.
    axis = slices.addressed[0] if len(slices.addressed) == 1 else 0
    table = x if len(slices.addressed) == 1 else _as_table(x, slices)
    shape = (*table.shape[:axis], *rows.shape, *table.shape[axis + 1 :])
    picked = onnx_node("Gather", table, rows, shape=shape, axis=axis)
    picked = jnp.moveaxis(picked, range(axis, axis + rows.ndim), range(rows.ndim))
    if mode == lax.GatherScatterMode.FILL_OR_DROP:
        fits = lax.broadcast_in_dim(fits, picked.shape, range(fits.ndim))
        picked = jnp.where(fits, picked, jnp.asarray(fill_value, x.dtype))
    return picked.transpose(np.argsort(slices.permutation(numbers.offset_dims, picked.ndim)))


def _scatter(
    reduction: str,
    x: Array,
    indices: Array,
    updates: Array,
    *,
    dimension_numbers: lax.ScatterDimensionNumbers,
    mode: lax.GatherScatterMode,
    update_jaxpr: Any,
    **_: Any,
) -> Array:
    if reduction == "none" and update_jaxpr is not None and update_jaxpr.eqns:
        raise NoRuleError("a scatter that applies a function")
    numbers = dimension_numbers
    pairs = zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True)
    batching = dict(pairs)
    widths = iter(updates.shape[index] for index in numbers.update_window_dims)
    flat = (*numbers.inserted_window_dims, *batching)
    sizes = tuple(1 if axis in flat else next(widths) for axis in range(x.ndim))
    # An axis that is covered in part counts as indexed, with a start of zero.
    indexed = [*numbers.scatter_dims_to_operand_dims]
    partly = [a for a in range(x.ndim) if sizes[a] != x.shape[a] or a in flat]
    partly = [axis for axis in partly if axis not in (*indexed, *batching)]
    indices = jnp.pad(indices, [(0, 0)] * (indices.ndim - 1) + [(0, len(partly))])
    slices = _Slices(sizes, indexed + partly, batching, numbers.inserted_window_dims)

    rows, fits = _rows(x.shape, indices, slices)
    table = _as_table(x, slices)
    count, *rest = table.shape
    if mode != lax.GatherScatterMode.CLIP:
        rows = jnp.where(fits, rows, count)  # a spare row takes what is dropped
    table = jnp.pad(table, [(0, 1)] + [(0, 0)] * len(rest))
    updates = updates.transpose(slices.permutation(numbers.update_window_dims, updates.ndim))
    updates = updates.reshape(rows.size, *rest)
    rows = lax.broadcast_in_dim(rows.ravel(), updates.shape, [0])
    table = onnx_node("ScatterElements", table, rows, updates, axis=0, reduction=reduction)
    order = [*slices.addressed, *slices.others]
    updated = lax.slice_in_dim(table, 0, count).reshape([x.shape[axis] for axis in order])
    return updated.transpose(np.argsort(order))


def _scatter_sub(x: Array, indices: Array, updates: Array, **params: Any) -> Array:
    return _scatter("add", x, indices, -updates, **params)


def _clamped(start: Array, length: int, size: int) -> Array:
    return jnp.clip(_signed(start), 0, length - size).astype(np.int32)


def _dynamic_slice(x: Array, *starts: Array, slice_sizes: Shape) -> Array:
    for axis, (start, size) in enumerate(zip(starts, slice_sizes, strict=True)):
        if size != x.shape[axis]:
            first = _clamped(start, x.shape[axis], size)[None]
            shape = (*x.shape[:axis], size, *x.shape[axis + 1 :])
            end = (first + size).astype(np.int32)
            x = onnx_node("Slice", x, first, end, jnp.array([axis], np.int32), shape=shape)
    return x


def _dynamic_update(x: Array, update: Array, *starts: Array) -> Array:
    inside = jnp.ones((), bool)
    for axis, (start, size) in enumerate(zip(starts, update.shape, strict=True)):
        length = x.shape[axis]
        if size != length:
            offsets = jnp.arange(length) - _clamped(start, length, size)
            inside &= lax.broadcast_in_dim((offsets >= 0) & (offsets < size), x.shape, [axis])
            update = jnp.take(update, offsets, axis, mode="clip")
    return jnp.where(inside, update, x)


RULES: dict[str, Rule] = {
    "dynamic_slice": jax_rule(_dynamic_slice),
    "dynamic_update_slice": jax_rule(_dynamic_update),
    "gather": jax_rule(_gather),
    "scatter": jax_rule(partial(_scatter, "none")),
    **{f"scatter-{how}": jax_rule(partial(_scatter, how)) for how in ("add", "max", "min", "mul")},
    "scatter-sub": jax_rule(_scatter_sub),
}
