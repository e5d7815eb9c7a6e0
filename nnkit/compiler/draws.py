"""Making leaves on CPU without compiling a program for each shape, which takes far longer than a draw.

A number of `jax.random` depends only on its key and its index. So one program for each distribution
draws a block at any offset, and the host joins the blocks. The values are JAX's, bit for bit.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.random import define_prng_impl

from nnkit.compiler.keys import threefry
from nnkit.graph.weights import LeafSpec
from nnkit.initializers import Recipe

BLOCK = 1 << 16  # values


def _bits_from_offset(words: Array, width: int, shape: tuple[int, ...]) -> Array:
    """JAX's random bits, for a key whose third word is the index of the first."""
    assert width == 32
    index = words[2] + jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
    first, second = threefry(words[0], words[1], jnp.zeros_like(index), index)
    return first ^ second


def _unused(*_: object) -> Array:
    raise NotImplementedError


_FROM_OFFSET = define_prng_impl(
    key_shape=(3,), seed=_unused, split=_unused, random_bits=_bits_from_offset, fold_in=_unused
)


@partial(jax.jit, static_argnums=0)
def _block(recipe: Recipe, words: Array) -> Array:
    return recipe(jax.random.wrap_key_data(words, impl=_FROM_OFFSET), (BLOCK,), jnp.float32)


def draw_on_host(words: np.ndarray, spec: LeafSpec) -> np.ndarray | None:
    """A leaf from the two words of its key, or None if its initializer needs a program of its own."""
    size = math.prod(spec.shape)
    if not isinstance(spec.init, Recipe) or spec.dtype != np.float32 or not 0 < size < 2**32:
        return None
    if (value := spec.init.constant) is not None:
        return np.full(spec.shape, value, np.float32)
    shape = spec.shape[::-1] if spec.transposed else spec.shape
    if (factored := spec.init.factored(shape)) is None:
        return None
    recipe, factor = factored
    values = np.empty(size, np.float32)
    for start in range(0, size, BLOCK):
        block = np.asarray(_block(recipe, np.array([*words, start], np.uint32)))
        np.multiply(block[: size - start], factor, out=values[start : start + BLOCK])
    return values.reshape(shape).T if spec.transposed else values.reshape(shape)
