"""Random numbers with the batch first, for augmentation.

A number depends on the key, its row and its place in the row. So a slice, a shard or a padded
batch draws what the whole would, which `jax.random` does not promise. It is also faster on CPU.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array

from nnkit.functional.kernels.random_masks import bits_at, typed_key


def uniform(key: Array, shape: tuple[int, ...]) -> Array:
    """Float32 numbers in (0, 1)."""
    rows = jnp.arange(shape[0], dtype=jnp.uint32)
    columns = jnp.arange(math.prod(shape[1:]), dtype=jnp.uint32)
    bits = bits_at(typed_key(key), rows[:, None], columns[None, :])
    return (((bits >> 9).astype(jnp.float32) + 0.5) * 2.0**-23).reshape(shape)


def normal(key: Array, shape: tuple[int, ...]) -> Array:
    """Float32 numbers of the standard normal distribution."""
    return math.sqrt(2) * jax.lax.erf_inv(2 * uniform(key, shape) - 1)


def below(shares: Array, count: int | Array) -> Array:
    """Integers from 0 to `count - 1`, from uniform numbers."""
    return jnp.minimum((shares * jnp.float32(count)).astype(jnp.int32), count - 1)
