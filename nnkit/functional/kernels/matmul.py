"""Matrix products that XLA's CPU backend runs slowly: in bfloat16, of one row, and with int8."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from nnkit.functional.arrays import is_static, wide, wide_dtype
from nnkit.functional.kernels.variants import Kernel, KernelVariant

T = TypeVar("T")

INT16_LIMIT = 127 * 256  # the largest magnitude that a high and a low int8 are sure to hold
_MAX_INT8_TERMS = 2**31 // (128 * 128)  # the longest dot product that int32 is sure to hold


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class OneOf:
    """The matrix `arrays[index]`, where `index` is traced, as in a loop over layers.

    Indexing a stacked array would copy the matrix at every use.
    """

    arrays: tuple[Array, ...]
    index: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.arrays[0].shape

    @property
    def dtype(self) -> np.dtype[np.generic]:
        return self.arrays[0].dtype


Matrix = Array | OneOf


@jax.jit
def select_tree(index: Array, options: Sequence[T]) -> T:
    """A copy of `options[index]` for a traced `index`. Each option is a tree of arrays."""
    branches = [partial(lambda at, options: options[at], at) for at in range(len(options))]
    return jax.lax.switch(index, branches, options)


def as_array(matrix: Matrix) -> Array:
    return select_tree(matrix.index, matrix.arrays) if isinstance(matrix, OneOf) else matrix


@partial(jax.jit, static_argnums=(0, 3))  # so that products of one shape are traced once
def _switch_dot(transposed: bool, x: Array, matrix: OneOf, dtype: DTypeLike) -> Array:
    """`dot` with a branch for each matrix. A branch is one library call, with no code to compile."""

    def branch(at: int, x: Array, arrays: tuple[Array, ...]) -> Array:
        return dot(transposed, x, arrays[at], dtype)

    branches = [partial(branch, at) for at in range(len(matrix.arrays))]
    return jax.lax.switch(matrix.index, branches, x, matrix.arrays)


def dot(transposed: bool, x: Array, matrix: Matrix, dtype: DTypeLike) -> Array:
    """`x @ matrix`, or `x @ matrix.T`, for `x` of two axes. The sums accumulate in `dtype`."""
    if isinstance(matrix, OneOf):
        return _switch_dot(transposed, x, matrix, dtype)
    axes = (((1,), (int(transposed),)), ((), ()))
    return jax.lax.dot_general(x, matrix, axes, preferred_element_type=dtype)


@jax.custom_jvp
def _bfloat16_matmul(rows: Array, matrix: Array) -> Array:
    return jnp.matmul(rows, matrix, preferred_element_type=jnp.float32).astype(rows.dtype)


# JAX's own rule would multiply the gradients in float32.
_bfloat16_matmul.defjvps(
    lambda tangent, _, rows, matrix: tangent @ matrix,
    lambda tangent, _, rows, matrix: rows @ tangent,
)

# JAX 0.10 uses the CPU's bfloat16 instructions only for a product whose result is float32.
FLOAT32_RESULT = KernelVariant(
    lambda _, rows, matrix: _bfloat16_matmul(rows, matrix),
    lambda _, rows, matrix: rows.dtype == jnp.bfloat16,
)


@jax.custom_jvp
def _narrowing_matmul(rows: Array, matrix: Array) -> Array:
    return rows @ matrix


# The matrix's gradient sums over the rows, for which XLA transposes one operand, slowly. JAX's own
# rule has it transpose `rows`, and this one the narrower cotangent.
_narrowing_matmul.defjvps(
    lambda tangent, _, rows, matrix: tangent @ matrix,
    lambda tangent, _, rows, matrix: (jax.lax.optimization_barrier(tangent.T) @ rows.T).T,
)


def _is_narrowing(_: None, rows: Array, matrix: Array) -> bool:
    """Whether that saves more than the transpose of the gradient itself costs."""
    saved = len(rows) * (matrix.shape[0] - matrix.shape[1]) if is_static(*rows.shape) else 0
    return saved > 4 * matrix.size


NARROWING = KernelVariant(lambda _, rows, matrix: _narrowing_matmul(rows, matrix), _is_narrowing)
_MATMUL = Kernel(lambda _, rows, matrix: rows @ matrix, cpu=[FLOAT32_RESULT, NARROWING])


def flat_matmul(x: Array, matrix: Array) -> Array:
    """`x @ matrix`, with the leading axes flattened to one: on CPU, its gradient is then faster."""
    return _MATMUL(None, jnp.atleast_2d(x) if x.ndim < 3 else x.reshape(-1, x.shape[-1]), matrix)


def _as_two_rows(transposed: bool, x: Array, matrix: Matrix) -> Array:
    """Multiply one row as two, since only from two rows on does XLA call its fast library.

    For one row it compiles a loop of its own, after converting the whole matrix if that is not
    float32. Without the barriers, it would drop the second row.
    """
    rows = jax.lax.optimization_barrier(jnp.pad(x, ((0, 1), (0, 0))))
    return jax.lax.optimization_barrier(dot(transposed, rows, matrix, wide_dtype(x.dtype)))[:1]


def _matrix_first(_: bool, x: Array, matrix: Matrix) -> Array:
    """`x @ matrix.T` as the transpose of `matrix @ x.T`, as a tied head needs it.

    The library repacks its second operand, which is then the small one.
    """
    columns = jax.lax.optimization_barrier(jnp.pad(x, ((0, int(len(x) == 1)), (0, 0))).T)
    return jax.lax.optimization_barrier(dot(False, as_array(matrix), columns, x.dtype)).T[: len(x)]


def _block_size(x: Array) -> int:
    """The rows in a block of an int8 matrix: 64 for every 16 rows of `x`."""
    return 64 * max(-(-len(x) // 16), 1)


def _has_blocks(transposed: bool, x: Array, matrix: Matrix) -> bool:
    return is_static(x.shape[0]) and matrix.shape[0] >= 2 * _block_size(x)


def _int8_blocks(transposed: bool, x: Array, matrix: Matrix) -> Array:
    """Convert an int8 matrix a block at a time, which stays in the cache until it is multiplied.

    XLA converts the whole matrix first, which takes many times as long as a product of a few rows.
    """
    x = wide(x)
    array = as_array(matrix)
    size = _block_size(x)
    end = len(array) - len(array) % size
    starts = jnp.arange(0, end, size, dtype=jnp.int32)

    def product(x: Array, block: Array) -> Array:
        return dot(transposed, x, block, x.dtype)

    def block(start: Array) -> Array:
        return jax.lax.dynamic_slice_in_dim(array, start, size)

    if transposed:
        parts = jax.lax.map(lambda start: product(x, block(start)), starts)
        columns = parts.swapaxes(0, 1).reshape(len(x), end)
        return jnp.hstack([columns, product(x, array[end:])])

    def add(total: Array, start: Array) -> tuple[Array, None]:
        return total + product(jax.lax.dynamic_slice_in_dim(x, start, size, 1), block(start)), None

    return jax.lax.scan(add, product(x[:, end:], array[end:]), starts)[0]


def _split_bytes(transposed: bool, x: Array, matrix: Matrix) -> Array:
    """Multiply the high and the low bytes of `x` as rows of one int8 product, which converts nothing."""
    integers = x.astype(jnp.int32)
    high = (integers + 128) >> 8
    rows = jnp.concatenate([high, integers - (high << 8)]).astype(jnp.int8)
    sums = dot(transposed, rows, matrix, jnp.int32).astype(x.dtype)
    return 256 * sums[: len(x)] + sums[len(x) :]


TWO_ROWS = KernelVariant(_as_two_rows, lambda _, x, matrix: is_static(x.shape[0]) and len(x) == 1)
MATRIX_FIRST = KernelVariant(
    _matrix_first,
    lambda transposed, x, _: transposed and is_static(*x.shape) and x.dtype.itemsize > 2,
)
INT8_BLOCKS = KernelVariant(_int8_blocks, _has_blocks)
SPLIT_BYTES = KernelVariant(
    _split_bytes, lambda _, x, matrix: is_static(*x.shape) and x.shape[1] < _MAX_INT8_TERMS
)
