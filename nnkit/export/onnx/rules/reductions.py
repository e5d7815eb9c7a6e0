"""Rules for operations along whole axes: matrix products, reductions, running totals and sorting."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from nnkit.export.onnx.builder import LazyTensor, NoRuleError, onnx_dtype
from nnkit.export.onnx.translator import (
    Operation,
    Results,
    Rule,
    Translator,
    jax_rule,
    onnx_node,
    onnx_nodes,
)

AxisPairs = tuple[Sequence[int], Sequence[int]]


def _as_matrices(
    x: Array, batch: Sequence[int], rows: Sequence[int], columns: Sequence[int]
) -> Array:
    sizes = [math.prod(x.shape[axis] for axis in axes) for axes in (rows, columns)]
    return x.transpose(*batch, *rows, *columns).reshape(*(x.shape[axis] for axis in batch), *sizes)


def _dot(
    x: Array,
    y: Array,
    *,
    dimension_numbers: tuple[AxisPairs, AxisPairs],
    preferred_element_type: DTypeLike | None,
    **_: Any,
) -> Array:
    (x_summed, y_summed), (x_batch, y_batch) = dimension_numbers
    x_free = [axis for axis in range(x.ndim) if axis not in (*x_summed, *x_batch)]
    y_free = [axis for axis in range(y.ndim) if axis not in (*y_summed, *y_batch)]
    dtype = onnx_dtype(preferred_element_type or jnp.result_type(x, y))
    left = _as_matrices(x, x_batch, x_free, x_summed).astype(dtype)
    right = _as_matrices(y, y_batch, y_summed, y_free).astype(dtype)
    product = onnx_node("MatMul", left, right, shape=(*left.shape[:-1], right.shape[-1]))
    shape = [x.shape[axis] for axis in (*x_batch, *x_free)] + [y.shape[axis] for axis in y_free]
    return product.reshape(shape)


def _ragged_dot(
    x: Array,
    matrices: Array,
    sizes: Array,
    *,
    ragged_dot_dimension_numbers: lax.RaggedDotDimensionNumbers,
    preferred_element_type: DTypeLike | None,
    **_: Any,
) -> Array:
    """Multiply all rows by each group's matrix, and keep the rows of that group."""
    numbers = ragged_dot_dimension_numbers
    summed = [list(axes) for axes in numbers.dot_dimension_numbers[0]]
    ragged = [list(numbers.lhs_ragged_dimensions), list(numbers.rhs_group_dimensions)]
    if (x.ndim, summed, ragged) != (2, [[1], [1]], [[0], [0]]):
        raise NoRuleError("a ragged product other than that of jax.lax.ragged_dot")
    products = jnp.einsum("rk,gkc->grc", x, matrices, preferred_element_type=preferred_element_type)
    ends = jnp.cumsum(sizes)[:, None]
    rows = jnp.arange(x.shape[0])[None]
    is_member = (ends - sizes[:, None] <= rows) & (rows < ends)
    return jnp.where(is_member[..., None], products, 0).sum(0)


def _reduce(op_type: str, g: Translator, op: Operation) -> LazyTensor:
    x = op.operands[0]
    reduced = op.params["axes"]
    if not reduced:
        return x
    value = g.materialize(g.convert(x), x.order)
    axes = g.sizes([x.order.index(axis) for axis in reduced])
    kept = [axis for axis in x.order if axis not in reduced]
    result = g.add(op_type, [value, axes], [x.shape[axis] for axis in kept], keepdims=0)
    return LazyTensor.of(result, [sorted(kept).index(axis) for axis in kept])


def _all_or_any(op_type: str, g: Translator, op: Operation) -> LazyTensor:
    if op.dtype != bool:
        raise NoRuleError("a bitwise reduction of integers")
    return _reduce(op_type, g, op)


def _min_or_max(op_type: str, g: Translator, op: Operation) -> Results:
    """A runtime's maximum may skip a NaN, as of an id out of range. A sum of magnitudes keeps it."""
    extreme = _reduce(op_type, g, op)
    if op.dtype.kind != "f" or not op.params["axes"]:
        return extreme
    return g.call(lambda y, total: y + jnp.minimum(total, 0), [extreme, _reduce("ReduceL1", g, op)])


def _sum(g: Translator, op: Operation) -> Results:
    """ONNX Runtime's ReduceSum rounds integers to float64, and its CumSum does not."""
    if op.dtype not in (np.int64, np.uint64):
        return _reduce("ReduceSum", g, op)

    def total(x: Array) -> Array:
        for axis in sorted(op.params["axes"], reverse=True):
            x = lax.index_in_dim(lax.cumsum(x, axis, reverse=True), 0, axis, keepdims=False)
        return x

    return g.call(total, op.operands)


def _arg_extreme(op_type: str, x: Array, *, axes: tuple[int], index_dtype: DTypeLike) -> Array:
    """ArgMax or ArgMin. A NaN counts as infinite, so that it wins as in JAX."""
    (axis,) = axes
    if x.dtype.kind == "f":
        x = jnp.where(jnp.isnan(x), jnp.inf if op_type == "ArgMax" else -jnp.inf, x)
    like = jax.ShapeDtypeStruct(x.shape[:axis] + x.shape[axis + 1 :], index_dtype)
    return onnx_nodes(op_type, [x], [like], axis=axis, keepdims=0)[0]


def _cumsum(x: Array, *, axis: int, reverse: bool) -> Array:
    return onnx_node("CumSum", x, jnp.int32(axis), reverse=int(reverse))


def _cumulative(combine: Callable[..., Array], x: Array, *, axis: int, reverse: bool) -> Array:
    """A running total by a scan. A maximum or a minimum starts from its first element."""

    def step(before: Array, item: Array) -> tuple[Array, Array]:
        after = combine(before, item)
        return after, after

    items = jnp.moveaxis(x, axis, 0)
    start = items[-1 if reverse else 0]
    if combine in (jnp.multiply, jnp.logaddexp):
        start = jnp.full_like(start, 1 if combine is jnp.multiply else -jnp.inf)
    return jnp.moveaxis(lax.scan(step, start, items, reverse=reverse)[1], 0, axis)


def _top_indices(x: Array, count: int, axis: int, largest: bool) -> Array:
    """Ties keep their order. NaN, with which a runtime could not sort, counts as infinite."""
    if x.dtype.kind == "f":
        x = jnp.where(jnp.isnan(x), jnp.inf, x)
    shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
    results = [jax.ShapeDtypeStruct(shape, dtype) for dtype in (x.dtype, np.int32)]
    return onnx_nodes("TopK", [x, (count,)], results, axis=axis, largest=int(largest))[1]


def _take_along(x: Array, indices: Array, axis: int) -> Array:
    return onnx_node("GatherElements", x, indices, shape=indices.shape, axis=axis)


def _top_k(x: Array, *, k: int, axis: int, **_: Any) -> tuple[Array, Array]:
    indices = _top_indices(x, k, axis, largest=True)
    return _take_along(x, indices, axis), indices


def _sort(*arrays: Array, dimension: int, num_keys: int, **_: Any) -> tuple[Array, ...]:
    for key in reversed(range(num_keys)):
        indices = _top_indices(arrays[key], arrays[key].shape[dimension], dimension, largest=False)
        arrays = tuple(_take_along(array, indices, dimension) for array in arrays)
    return arrays


RULES: dict[str, Rule] = {
    "argmax": jax_rule(partial(_arg_extreme, "ArgMax")),
    "argmin": jax_rule(partial(_arg_extreme, "ArgMin")),
    "cumlogsumexp": jax_rule(partial(_cumulative, jnp.logaddexp)),
    "cummax": jax_rule(partial(_cumulative, jnp.maximum)),
    "cummin": jax_rule(partial(_cumulative, jnp.minimum)),
    "cumprod": jax_rule(partial(_cumulative, jnp.multiply)),
    "cumsum": jax_rule(_cumsum),
    "dot_general": jax_rule(_dot),
    "ragged_dot_general": jax_rule(_ragged_dot),
    "reduce_and": partial(_all_or_any, "ReduceMin"),
    "reduce_max": partial(_min_or_max, "ReduceMax"),
    "reduce_min": partial(_min_or_max, "ReduceMin"),
    "reduce_or": partial(_all_or_any, "ReduceMax"),
    "reduce_prod": partial(_reduce, "ReduceProd"),
    "reduce_sum": _sum,
    "sort": jax_rule(_sort),
    "top_k": jax_rule(_top_k),
}
