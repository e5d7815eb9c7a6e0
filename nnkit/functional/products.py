"""The product that decoding spends its time in: a few rows with a large matrix."""

from jax import Array

from nnkit.functional.arrays import wide_dtype
from nnkit.functional.kernels.few_rows import TWO_ROWS
from nnkit.functional.kernels.forms import fixed, kernel
from nnkit.functional.linear import add_bias
from nnkit.functional.matrices import Matrix, dot

MOST_ROWS = 64
FEWEST_VALUES = 1 << 18  # of the matrix. For fewer, the call of a library costs more than it saves


def _product(transposed: bool, x: Array, matrix: Matrix) -> Array:
    return dot(transposed, x, matrix, wide_dtype(x.dtype))


float_product = kernel(_product, cpu=[TWO_ROWS])


def is_thin(x: Array, matrix: Array) -> bool:
    """Whether `x @ matrix` is such a product."""
    few = fixed(x.size) and x.size <= MOST_ROWS * len(matrix)
    return few and matrix.size >= FEWEST_VALUES and x.dtype == matrix.dtype


def thin_dense(x: Array, matrix: Matrix, bias: Array | None) -> Array:
    """`functional.dense`, for a matrix of the dtype of `x`."""
    y = float_product(False, x.reshape(-1, x.shape[-1]), matrix)
    return add_bias(y.astype(x.dtype), bias).reshape(*x.shape[:-1], matrix.shape[1])
