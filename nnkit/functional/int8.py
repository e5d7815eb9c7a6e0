"""The product with a matrix of int8 levels."""

import jax
from jax import Array

from nnkit.functional.arrays import wide_dtype
from nnkit.functional.kernels.forms import kernel
from nnkit.functional.kernels.int8_product import INT8_BLOCKS


def _int8_product(transposed: bool, x: Array, levels: Array) -> Array:
    """`x @ levels`, or with its transpose, for a matrix `x`. The result is in at least float32."""
    matrix = levels.T if transposed else levels
    return jax.lax.dot(x, matrix, preferred_element_type=wide_dtype(x.dtype))


int8_product = kernel(_int8_product, cpu=[INT8_BLOCKS])
