"""Weight and spectral normalization. Each acts on a kernel as a matrix `(all other axes, last)`."""

import jax
import jax.numpy as jnp
from jax import Array

from nnkit.functional.arrays import safe_divide, safe_root, wide

WEIGHT, SPECTRAL = "weight", "spectral"
GAIN, VECTOR = "_gain", "_vector"  # end the names of the leaves that they add
FIRST_ITERATIONS = 100


def _matrix(kernel: Array) -> Array:
    return wide(kernel).reshape(-1, kernel.shape[-1])


def _length(columns: Array) -> Array:
    return safe_root(jnp.square(columns).sum(0), 2)


def weight_normed(direction: Array, gain: Array) -> Array:
    """The kernel whose columns have these directions, and `gain` for their lengths."""
    matrix = _matrix(direction)
    factors = safe_divide(wide(gain).astype(matrix.dtype), _length(matrix))
    return (matrix * factors[None]).reshape(direction.shape).astype(direction.dtype)


@jax.jit
def direction_and_gain(kernel: Array) -> tuple[Array, Array]:
    """The inverse of `weight_normed`. A column of zeros gets a direction, or it could not train."""
    gain = _length(_matrix(kernel))
    is_zero = jnp.broadcast_to(gain == 0, kernel.shape)
    return jnp.where(is_zero, 1, kernel), gain.astype(kernel.dtype)


def spectral_normed(kernel: Array, vector: Array) -> tuple[Array, Array]:
    """The kernel over its largest singular value, and `vector` after one more power iteration."""
    matrix = _matrix(kernel)
    left = wide(vector).astype(matrix.dtype)
    right = jax.lax.stop_gradient(left @ matrix)
    image = matrix @ safe_divide(right, _length(right))
    largest = _length(image)
    left = jnp.where(largest == 0, left, safe_divide(image, largest))
    normed = safe_divide(matrix, largest).reshape(kernel.shape)
    return normed.astype(kernel.dtype), jax.lax.stop_gradient(left).astype(vector.dtype)


@jax.jit
def singular_vector(kernel: Array) -> Array:
    """The vector with which `spectral_normed` starts."""
    start = jax.random.normal(jax.random.key(0), _matrix(kernel).shape[:1], kernel.dtype)
    return jax.lax.fori_loop(
        0, FIRST_ITERATIONS, lambda _, vector: spectral_normed(kernel, vector)[1], start
    )
