"""Tuned variants of elementwise functions."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from nnkit.functional.arrays import wide
from nnkit.functional.kernels.variants import KernelVariant


def materialized(x: Array) -> Array:
    """`x`, which XLA's CPU backend then computes once, and not anew in each operation that reads it.

    XLA repeats any chain of cheap operations, however long, but never a division. A barrier would
    do only from JAX 0.11.2 on. The divisor is one, in a form that only LLVM simplifies.
    """
    return x / jax.lax.stop_gradient(jnp.where(x < x, x, 1))


def in_float32(definition: Callable[..., Array]) -> KernelVariant[Array]:
    """A variant for half precision that runs `definition`, and so its gradient, in float32.

    On CPU, XLA computes half precision in float32 anyway, but rounds after each operation and in a
    sum after each term. That is slower than rounding once.
    """

    def run(options: object, x: Array, *others: Array) -> Array:
        return definition(options, wide(x), *map(wide, others)).astype(x.dtype)

    return KernelVariant(run, lambda _, x, *others: x.dtype.itemsize == 2)


def _gelu_by_erf(_: None, x: Array) -> Array:
    values = wide(x)
    return (values * (0.5 + 0.5 * jax.lax.erf(values * math.sqrt(0.5)))).astype(x.dtype)


# `erf` takes a third of the time of the `erfc` in JAX's exact GELU.
GELU_BY_ERF = KernelVariant(_gelu_by_erf)
