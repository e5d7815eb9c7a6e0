"""Linear maps and embeddings, and the matrix products that stored weights are multiplied by."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from nnkit import checks
from nnkit.errors import BadIndexError, BadValueError
from nnkit.functional.arrays import (
    as_ids,
    broadcast_weight,
    checked_weight,
    floating,
    is_static,
    safe_divide,
    wide,
    wide_dtype,
    with_min_rank,
)
from nnkit.functional.derivatives import with_reverse_rule
from nnkit.functional.kernels import int4
from nnkit.functional.kernels import matmul as tuned
from nnkit.functional.kernels.elementwise import in_float32
from nnkit.functional.kernels.matmul import Matrix, as_array, dot, flat_matmul
from nnkit.functional.kernels.variants import Kernel

_THIN_MAX_ROWS = 64
_THIN_MIN_MATRIX_SIZE = 1 << 18  # below this, the call of a library costs more than it saves
_CACHE_LINE = 16  # float32 values


def _add(_: None, x: Array, bias: Array) -> Array:
    return x + bias


FLOAT32_BIAS = in_float32(_add)
_ADD_BIAS = Kernel(_add, cpu=[FLOAT32_BIAS])


def add_bias(x: Array, bias: ArrayLike | None) -> Array:
    return x if bias is None else _ADD_BIAS(None, x, broadcast_weight("bias", bias, x))


def dense(x: ArrayLike, kernel: ArrayLike, bias: ArrayLike | None = None) -> Array:
    """`x @ kernel + bias` over the last axis, with `kernel` of shape `(in, out)`.

    >>> F.dense(jnp.array([1.0, 2.0]), jnp.array([[10.0], [100.0]])).tolist()
    [210.0]
    """
    x = with_min_rank(floating(x), 1, "(..., features)")
    kernel = checked_weight("kernel", kernel, (x.shape[-1], *(jnp.shape(kernel)[-1:] or (1,))), x)
    return add_bias(flat_matmul(x, kernel), bias).reshape(*x.shape[:-1], kernel.shape[1])


def bilinear(x: ArrayLike, y: ArrayLike, kernel: ArrayLike, bias: ArrayLike | None = None) -> Array:
    """`sum_ij x_i kernel_ijk y_j + bias_k`, with `kernel` of shape `(x features, y features, out)`."""
    x = with_min_rank(floating(x), 1, "(..., features)")
    y = with_min_rank(floating(y), 1, "(..., features)")
    if x.shape[:-1] != y.shape[:-1]:
        raise BadValueError(f"The inputs may differ in their last axis only: {x.shape}, {y.shape}.")
    shape = (x.shape[-1], y.shape[-1], *jnp.shape(kernel)[-1:])
    kernel = checked_weight("kernel", kernel, shape, x)
    return add_bias(jnp.einsum("...i,ijk,...j->...k", x, kernel, y.astype(x.dtype)), bias)


def bias(x: ArrayLike, bias: ArrayLike) -> Array:
    """`x + bias`, with one value for each channel."""
    return add_bias(floating(x), bias)


def scale(x: ArrayLike, scale: ArrayLike) -> Array:
    """`x * scale`, with one value for each channel."""
    x = floating(x)
    return x * broadcast_weight("scale", scale, x)


def swiglu(
    x: ArrayLike, gate_kernel: ArrayLike, up_kernel: ArrayLike, down_kernel: ArrayLike
) -> Array:
    """`(silu(x @ gate_kernel) * (x @ up_kernel)) @ down_kernel`, Llama's feed-forward block."""
    x = floating(x)
    up_kernel = checked_weight("up_kernel", up_kernel, jnp.shape(gate_kernel), x)
    return dense(jax.nn.silu(dense(x, gate_kernel)) * dense(x, up_kernel), down_kernel)


def checked_padding_id(padding_id: int | None, rows: int) -> int | None:
    if padding_id is None:
        return None
    if not 0 <= checks.integer("padding_id", padding_id, minimum=None) < rows:
        raise BadIndexError(f"padding_id must be an id from 0 to {rows - 1}, got {padding_id}.")
    return int(padding_id)


def freeze_padding(vectors: Array, ids: Array, padding_id: int | None) -> Array:
    """Stop the gradient of those embedding `vectors` whose id is `padding_id`."""
    if padding_id is None:
        return vectors
    is_padding = ids.astype(jnp.int32) == padding_id
    return jnp.where(is_padding[..., None], jax.lax.stop_gradient(vectors), vectors)


@dataclass(frozen=True)
class ZeroRow:
    """An initializer, with one row of its table set to zero."""

    initializer: Callable[[Array, tuple[int, ...], DTypeLike], Array]
    row: int

    def __call__(self, key: Array, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        return jnp.asarray(self.initializer(key, shape, dtype)).at[self.row].set(0)


def embedding(ids: ArrayLike, table: ArrayLike, *, padding_id: int | None = None) -> Array:
    """The rows of `table` that `ids` name. The row `padding_id` gets no gradient.

    An id out of range raises if `ids` is host data. Otherwise it gives a row of NaN.
    """
    table = floating(table)
    if table.ndim != 2:
        raise BadValueError(f"Expected a table of shape (rows, features), got {table.shape}.")
    rows = as_ids(ids, "Ids")
    if checks.on_host(ids):
        checks.ids_in_range("Id", ids, len(table))
    rows = rows.astype(jnp.int32) if rows.dtype.itemsize < 4 else rows
    vectors = table.at[rows].get(mode="fill", fill_value=jnp.nan, wrap_negative_indices=False)
    return freeze_padding(vectors, rows, checked_padding_id(padding_id, len(table)))


def zero_after(arrays: Iterable[Array]) -> Array:
    """A 0 that XLA cannot know before it has computed the arrays.

    Adding it to an operand puts two operations in order, as `optimization_barrier` on CPU does not.
    """
    total = sum(array.astype(jnp.float32).max(initial=0) for array in arrays)
    return jnp.int32((total > 1) & (total < -1))


def prefetched(ids: Array, table: Array) -> Array:
    """The same ids, once their rows are in the CPU's cache.

    XLA's gather waits for one row after the other. A loop that reads one value of each cache line
    waits for many at once, which makes a lookup in a large table about twice as fast.
    """

    def on_cpu(ids: Array, table: Array) -> Array:
        places = table.at[ids[..., None], jnp.arange(0, table.shape[1], _CACHE_LINE)]
        values = places.get(mode="clip", wrap_negative_indices=False)
        return ids + zero_after([values]).astype(ids.dtype)

    table = jax.lax.stop_gradient(table)
    return jax.lax.platform_dependent(ids, table, cpu=on_cpu, default=lambda ids, _: ids)


def _float_product(transposed: bool, x: Array, matrix: Matrix) -> Array:
    """`x @ matrix`, or `x @ matrix.T`, for `x` of two axes. The result is in at least float32."""
    return dot(transposed, x, matrix, wide_dtype(x.dtype))


def _int8_product(transposed: bool, x: Array, matrix: Matrix) -> Array:
    """The same product with an int8 matrix."""
    return _float_product(transposed, x, as_array(matrix))


float_product = Kernel(_float_product, cpu=[tuned.MATRIX_FIRST, tuned.TWO_ROWS])
int8_product = Kernel(_int8_product, cpu=[tuned.INT8_BLOCKS])
# The same, where `x` holds whole numbers within `INT16_LIMIT`.
_integer_product = Kernel(_int8_product, cpu=[tuned.SPLIT_BYTES])


def is_thin(x: Array, matrix: Array) -> bool:
    """Whether `x @ matrix` multiplies a few rows by a large matrix, as a step of decoding does."""
    few_rows = is_static(x.size) and x.size <= _THIN_MAX_ROWS * len(matrix)
    return few_rows and matrix.size >= _THIN_MIN_MATRIX_SIZE and x.dtype == matrix.dtype


def thin_dense(x: Array, matrix: Matrix, bias: Array | None, transposed: bool = False) -> Array:
    """A faster `dense`, with the matrix or its transpose, for a product that `is_thin`."""
    y = float_product(transposed, x.reshape(-1, x.shape[-1]), matrix)
    return add_bias(y.astype(x.dtype), bias).reshape(*x.shape[:-1], y.shape[1])


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def rounded_product(transposed: bool, x: Array, matrix: Matrix) -> Array:
    """`int8_product` with `x` quantized to 16 bits, and a straight-through gradient.

    Each row has a scale of its own, so no row affects another. With 8 bits, one large channel
    would leave the others no precision, and language models have such channels.
    """
    x = wide(x)
    scales = jnp.abs(x).max(1, keepdims=True) / tuned.INT16_LIMIT
    return _integer_product(transposed, jnp.round(safe_divide(x, scales)), matrix) * scales


@rounded_product.defjvp
def _straight_through(
    transposed: bool, arrays: tuple[Array, Matrix], tangents: tuple[Array, Matrix]
) -> tuple[Array, Array]:
    x, matrix = arrays
    return rounded_product(transposed, x, matrix), int8_product(transposed, tangents[0], matrix)


_INT4_PRODUCT = Kernel(int4.unpacked_product, cpu=[int4.FUSED_UNPACKING, int4.INT4_BLOCKS])


def _int4_forward(transposed: bool, x: Array, words: Array, steps: Array) -> tuple[Array, object]:
    return _INT4_PRODUCT(transposed, x, words, steps), (jnp.zeros((), x.dtype), words, steps)


def _int4_backward(
    transposed: bool, residuals: tuple[Array, Array, Array], cotangent: Array
) -> tuple[object, ...]:
    """Unpack the matrix again. JAX's own rule would keep its floats from the forward pass."""
    like, words, steps = residuals
    # Without the barrier, XLA would see that both passes unpack the same, and keep them after all.
    cotangent, words = jax.lax.optimization_barrier((cotangent.astype(like.dtype), words))
    return _INT4_PRODUCT(not transposed, cotangent, words, steps).astype(like.dtype), None, None


_int4_product = with_reverse_rule(_INT4_PRODUCT, _int4_forward, _int4_backward)


def int4_product(transposed: bool, x: Array, words: Array, steps: Array) -> Array:
    """`float_product` with a constant matrix of four-bit levels, as `kernels/int4.py` has it."""
    return _int4_product(transposed, x, words, jax.lax.stop_gradient(steps))
