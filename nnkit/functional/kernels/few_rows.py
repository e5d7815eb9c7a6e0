"""A product of one row, as one of two.

XLA's CPU backend hands a product to its fast library only from two rows on. For one row it
compiles a loop of its own, after converting the whole matrix if that is not float32.
"""

import jax
import jax.numpy as jnp
from jax import Array

from nnkit.functional.arrays import wide_dtype
from nnkit.functional.kernels.forms import Form, fixed
from nnkit.functional.matrices import Matrix, dot


def _in_two_rows(transposed: bool, x: Array, matrix: Matrix) -> Array:
    # Without the barriers, XLA would drop the second row.
    rows = jax.lax.optimization_barrier(jnp.pad(x, ((0, 1), (0, 0))))
    return jax.lax.optimization_barrier(dot(transposed, rows, matrix, wide_dtype(x.dtype)))[:1]


TWO_ROWS = Form(_in_two_rows, lambda _, x, matrix: fixed(x.shape[0]) and x.shape[0] == 1)
