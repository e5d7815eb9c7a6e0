"""Linear maps and table look-ups."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from nnkit import checks
from nnkit.errors import BadTypeError, BadValueError
from nnkit.functional.arrays import at_least, floating, spread, weight
from nnkit.functional.kernels import forms
from nnkit.functional.kernels.dense import rows_times
from nnkit.functional.kernels.half_precision import rounded_once
from nnkit.functional.padding_rows import checked_padding_id, with_fixed_padding


def _sum(_: None, x: Array, bias: Array) -> Array:
    return x + bias


WIDE_BIAS = rounded_once(_sum)

_biased = forms.kernel(_sum, cpu=[WIDE_BIAS])


def add_bias(x: Array, bias: ArrayLike | None) -> Array:
    return x if bias is None else _biased(None, x, spread("bias", bias, x))


def dense(x: ArrayLike, kernel: ArrayLike, bias: ArrayLike | None = None) -> Array:
    """`x @ kernel + bias` over the last axis, with `kernel` of shape `(in, out)`.

    >>> F.dense(jnp.array([1.0, 2.0]), jnp.array([[10.0], [100.0]])).tolist()
    [210.0]
    """
    x = at_least(floating(x), 1, "(..., features)")
    kernel = weight("kernel", kernel, (x.shape[-1], *(jnp.shape(kernel)[-1:] or (1,))), x)
    return add_bias(rows_times(x, kernel), bias).reshape(*x.shape[:-1], kernel.shape[1])


def bilinear(x: ArrayLike, y: ArrayLike, kernel: ArrayLike, bias: ArrayLike | None = None) -> Array:
    """`sum_ij x_i kernel_ijk y_j + bias_k`, with `kernel` of shape `(x features, y features, out)`."""
    x = at_least(floating(x), 1, "(..., features)")
    y = at_least(floating(y), 1, "(..., features)")
    if x.shape[:-1] != y.shape[:-1]:
        raise BadValueError(f"The inputs may differ in their last axis only: {x.shape}, {y.shape}.")
    kernel = weight("kernel", kernel, (x.shape[-1], y.shape[-1], *jnp.shape(kernel)[-1:]), x)
    return add_bias(jnp.einsum("...i,ijk,...j->...k", x, kernel, y.astype(x.dtype)), bias)


def embedding(ids: ArrayLike, table: ArrayLike, *, padding_id: int | None = None) -> Array:
    """The rows of `table` that `ids` name. The row `padding_id` gets no gradient.

    An id out of range raises if `ids` is host data. Otherwise it gives a row of NaN.
    """
    table = floating(table)
    if table.ndim != 2:
        raise BadValueError(f"Expected a table of shape (rows, features), got {table.shape}.")
    rows = jnp.asarray(ids)
    if not jnp.issubdtype(rows.dtype, jnp.integer):
        raise BadTypeError(
            f"Ids must be integers, got {rows.dtype}. "
            'If they come from a model input, declare it with dtype="int32".'
        )
    if checks.on_host(ids):
        checks.ids_in_range("Id", ids, len(table))
    rows = rows.astype(jnp.int32) if rows.dtype.itemsize < 4 else rows
    vectors = table.at[rows].get(mode="fill", fill_value=jnp.nan, wrap_negative_indices=False)
    return with_fixed_padding(vectors, rows, checked_padding_id(padding_id, len(table)))


def bias(x: ArrayLike, bias: ArrayLike) -> Array:
    """`x + bias`, with one value for each channel."""
    return add_bias(floating(x), bias)


def scale(x: ArrayLike, scale: ArrayLike) -> Array:
    """`x * scale`, with one value for each channel."""
    x = floating(x)
    return x * spread("scale", scale, x)


def swiglu(
    x: ArrayLike, gate_kernel: ArrayLike, up_kernel: ArrayLike, down_kernel: ArrayLike
) -> Array:
    """`(silu(x @ gate_kernel) * (x @ up_kernel)) @ down_kernel`, Llama's feed-forward block."""
    x = floating(x)
    up_kernel = weight("up_kernel", up_kernel, jnp.shape(gate_kernel), x)
    return dense(jax.nn.silu(dense(x, gate_kernel)) * dense(x, up_kernel), down_kernel)
