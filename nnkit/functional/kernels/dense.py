"""The product of a dense layer, which some convolutions are too."""

import jax.numpy as jnp
from jax import Array

from nnkit.functional.kernels.forms import kernel
from nnkit.functional.kernels.half_precision import WIDE_SUMS

_product = kernel(lambda _, rows, matrix: rows @ matrix, cpu=[WIDE_SUMS])


def rows_times(x: Array, matrix: Array) -> Array:
    """`x @ matrix`, with the leading axes as one: on CPU, its gradient is then faster."""
    return _product(None, jnp.atleast_2d(x) if x.ndim < 3 else x.reshape(-1, x.shape[-1]), matrix)
