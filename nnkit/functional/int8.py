"""Products with a matrix of int8 levels."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from nnkit.functional.arrays import ratio, wide, wide_dtype
from nnkit.functional.kernels.forms import kernel
from nnkit.functional.kernels.int8_product import INT8_BLOCKS, MOST_STEPS, TWO_BYTES
from nnkit.functional.matrices import Matrix, copied, dot


def _int8_product(transposed: bool, x: Array, levels: Matrix) -> Array:
    """`x @ levels`, or with its transpose, for a matrix `x`. The result is in at least float32."""
    return dot(transposed, x, copied(levels), wide_dtype(x.dtype))


int8_product = kernel(_int8_product, cpu=[INT8_BLOCKS])
# The same, where `x` holds whole numbers of at most `MOST_STEPS`.
whole_product = kernel(_int8_product, cpu=[TWO_BYTES])


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def rounded_product(transposed: bool, x: Array, levels: Matrix) -> Array:
    """`int8_product` of `x` rounded to 16 bits, with the derivative that it would have unrounded.

    Each row has a step of its own, so no row affects another. With 8 bits, one large channel
    would leave the others no precision, and language models have such channels.
    """
    x = wide(x)
    steps = jnp.abs(x).max(1, keepdims=True) / MOST_STEPS
    return whole_product(transposed, jnp.round(ratio(x, steps)), levels) * steps


@rounded_product.defjvp
def _straight_through(
    transposed: bool, arrays: tuple[Array, Matrix], tangents: tuple[Array, Matrix]
) -> tuple[Array, Array]:
    x, levels = arrays
    return rounded_product(transposed, x, levels), int8_product(transposed, tangents[0], levels)
