"""Weight and spectral normalization. Each acts on a kernel as a matrix `(all other axes, last)`."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from nnkit import initializers
from nnkit.functional.arrays import safe_divide, safe_root, wide
from nnkit.graph.weights import LeafSpec, ReadLeaf, UpdateLeaf, Weight
from nnkit.weights.plain import Plain

GAIN, VECTOR = "_gain", "_vector"  # end the names of the leaves that they add
FIRST_ITERATIONS = 100


def _matrix(kernel: Array) -> Array:
    return wide(kernel).reshape(-1, kernel.shape[-1])


def _length(columns: Array) -> Array:
    return safe_root(jnp.square(columns).sum(0), 2)


def _weight_normed(direction: Array, gain: Array) -> Array:
    """The kernel whose columns have these directions, and `gain` for their lengths."""
    matrix = _matrix(direction)
    factors = safe_divide(wide(gain).astype(matrix.dtype), _length(matrix))
    return (matrix * factors[None]).reshape(direction.shape).astype(direction.dtype)


@jax.jit
def direction_and_gain(kernel: Array) -> tuple[Array, Array]:
    """The inverse of `_weight_normed`. A column of zeros gets a direction, or it could not train."""
    gain = _length(_matrix(kernel))
    is_zero = jnp.broadcast_to(gain == 0, kernel.shape)
    return jnp.where(is_zero, 1, kernel), gain.astype(kernel.dtype)


def _spectral_normed(kernel: Array, vector: Array) -> tuple[Array, Array]:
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
    """The vector with which `_spectral_normed` starts."""
    start = jax.random.normal(jax.random.key(0), _matrix(kernel).shape[:1], kernel.dtype)
    return jax.lax.fori_loop(
        0, FIRST_ITERATIONS, lambda _, vector: _spectral_normed(kernel, vector)[1], start
    )


@dataclass(frozen=True)
class WeightNorm:
    """A direction, and a trainable gain for each output channel."""

    name = "weight"
    suffixes = (GAIN,)

    def load(self, spec: LeafSpec, read: ReadLeaf, update: UpdateLeaf) -> Weight:
        gain = LeafSpec(spec.shape[-1:], initializers.ones())
        return Plain(_weight_normed(read("", spec), read(GAIN, gain)))


@dataclass(frozen=True)
class SpectralNorm:
    """A kernel, and a buffer with the vector of its power iteration."""

    name = "spectral"
    suffixes = (VECTOR,)

    def load(self, spec: LeafSpec, read: ReadLeaf, update: UpdateLeaf) -> Weight:
        start = LeafSpec((math.prod(spec.shape[:-1]),), initializers.normal(1.0), is_buffer=True)
        kernel, vector = _spectral_normed(read("", spec), read(VECTOR, start))
        update(VECTOR, vector)
        return Plain(kernel)


Norm = WeightNorm | SpectralNorm
