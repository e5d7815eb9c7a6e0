"""Products of matrices."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from nnkit.export.onnx.builder import UnsupportedError, onnx_dtype
from nnkit.export.onnx.rules.nodes import in_jax, node
from nnkit.export.onnx.translator import Rule

AxisPairs = tuple[Sequence[int], Sequence[int]]


def _matrices(x: Array, batch: Sequence[int], rows: Sequence[int], columns: Sequence[int]) -> Array:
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
    left = _matrices(x, x_batch, x_free, x_summed).astype(dtype)
    right = _matrices(y, y_batch, y_summed, y_free).astype(dtype)
    product = node("MatMul", left, right, shape=(*left.shape[:-1], right.shape[-1]))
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
    """Each matrix multiplies all rows, and its own are kept."""
    numbers = ragged_dot_dimension_numbers
    summed = [list(axes) for axes in numbers.dot_dimension_numbers[0]]
    layout = (
        x.ndim,
        summed,
        list(numbers.lhs_ragged_dimensions),
        list(numbers.rhs_group_dimensions),
    )
    if layout != (2, [[1], [1]], [0], [0]):
        raise UnsupportedError("a ragged product other than that of jax.lax.ragged_dot")
    products = jnp.einsum("rk,gkc->grc", x, matrices, preferred_element_type=preferred_element_type)
    ends = jnp.cumsum(sizes)[:, None]
    rows = jnp.arange(x.shape[0])[None]
    is_member = (ends - sizes[:, None] <= rows) & (rows < ends)
    return jnp.where(is_member[..., None], products, 0).sum(0)


RULES: dict[str, Rule] = {"dot_general": in_jax(_dot), "ragged_dot_general": in_jax(_ragged_dot)}
