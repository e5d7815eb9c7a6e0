"""The exact GELU from `erf`, which takes a third of the time of the `erfc` in JAX's."""

import math

import jax
from jax import Array

from nnkit.functional.arrays import wide
from nnkit.functional.kernels.forms import Form


def _by_erf(_: None, x: Array) -> Array:
    values = wide(x)
    return (values * (0.5 + 0.5 * jax.lax.erf(values * math.sqrt(0.5)))).astype(x.dtype)


BY_ERF = Form(_by_erf)
