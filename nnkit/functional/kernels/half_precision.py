"""Half precision on CPU, where only a product of bfloat16 matrices has instructions of its own.

XLA computes all else in float32 and rounds after each operation, in a sum after each term. That
is slower than rounding once.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from nnkit.functional.arrays import wide
from nnkit.functional.kernels.forms import Form


def rounded_once(definition: Callable[..., Array]) -> Form[Array]:
    """The form that runs `definition`, and so its gradient, in float32."""
    return Form(
        lambda options, x, *others: definition(options, wide(x), *map(wide, others)).astype(
            x.dtype
        ),
        lambda _, x, *others: x.dtype.itemsize == 2,
    )


@jax.custom_jvp
def _with_wide_sums(rows: Array, matrix: Array) -> Array:
    return jnp.matmul(rows, matrix, preferred_element_type=jnp.float32).astype(rows.dtype)


# JAX's own rule would multiply the gradients in float32.
_with_wide_sums.defjvps(
    lambda tangent, _, rows, matrix: tangent @ matrix,
    lambda tangent, _, rows, matrix: rows @ tangent,
)

# JAX 0.10 uses the instructions only for a product whose result is float32.
WIDE_SUMS = Form(
    lambda _, rows, matrix: _with_wide_sums(rows, matrix),
    lambda _, rows, matrix: rows.dtype == jnp.bfloat16,
)
