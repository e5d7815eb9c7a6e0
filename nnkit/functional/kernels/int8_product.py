"""A product of a few rows with an int8 matrix, a block of that matrix at a time.

XLA's CPU backend converts the whole matrix to floats first, which takes many times as long as
the product. A block stays in the cache between its conversion and its use.
"""

import jax
import jax.numpy as jnp
from jax import Array

from nnkit.functional.arrays import wide
from nnkit.functional.kernels.forms import Form, fixed

BLOCK = 64  # rows of the matrix
MOST_ROWS = 16  # of the input: more of them pay for one conversion of the whole


def _applies(transposed: bool, x: Array, levels: Array) -> bool:
    return fixed(x.shape[0]) and x.shape[0] <= MOST_ROWS and len(levels) >= 2 * BLOCK


def _product(x: Array, levels: Array) -> Array:
    return jax.lax.dot(x, levels, preferred_element_type=x.dtype)


def _in_blocks(transposed: bool, x: Array, levels: Array) -> Array:
    x = wide(x)
    whole = len(levels) - len(levels) % BLOCK
    starts = jnp.arange(0, whole, BLOCK, dtype=jnp.int32)

    def block(start: Array) -> Array:
        return jax.lax.dynamic_slice_in_dim(levels, start, BLOCK)

    if transposed:
        parts = jax.lax.map(lambda start: _product(x, block(start).T), starts)
        columns = parts.swapaxes(0, 1).reshape(len(x), whole)
        return jnp.hstack([columns, _product(x, levels[whole:].T)])

    def add(total: Array, start: Array) -> tuple[Array, None]:
        return total + _product(
            jax.lax.dynamic_slice_in_dim(x, start, BLOCK, 1), block(start)
        ), None

    return jax.lax.scan(add, _product(x[:, whole:], levels[whole:]), starts)[0]


INT8_BLOCKS = Form(_in_blocks, _applies)


MOST_STEPS = 127 * 256
_MOST_TERMS = 2**31 // (128 * 128)  # of a sum that int32 is sure to hold


def _in_two_bytes(transposed: bool, x: Array, levels: Array) -> Array:
    """The high and the low bytes of `x` are rows of one product in integers."""
    whole = x.astype(jnp.int32)
    high = (whole + 128) >> 8
    rows = jnp.concatenate([high, whole - (high << 8)]).astype(jnp.int8)
    axes = (((1,), (int(transposed),)), ((), ()))
    sums = jax.lax.dot_general(rows, levels, axes, preferred_element_type=jnp.int32)
    sums = sums.astype(x.dtype)
    return 256 * sums[: len(x)] + sums[len(x) :]


TWO_BYTES = Form(_in_two_bytes, lambda _, x, levels: fixed(*x.shape) and x.shape[1] < _MOST_TERMS)
