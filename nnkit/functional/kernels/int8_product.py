"""Products with an int8 matrix that never hold it in floats.

XLA's CPU backend converts the whole matrix first, which takes many times as long as a product of
a few rows. A block stays in the cache between its conversion and its use, and a product of two
int8 matrices needs no conversion.
"""

import jax
import jax.numpy as jnp
from jax import Array

from nnkit.functional.arrays import wide
from nnkit.functional.kernels.forms import Form, fixed
from nnkit.functional.matrices import Matrix, copied, dot

BLOCK = 64  # rows of the matrix, for each `ROWS` rows of the input
ROWS = 16
MOST_STEPS = 127 * 256  # what two bytes are sure to hold
_MOST_TERMS = 2**31 // (128 * 128)  # of a sum that int32 is sure to hold


def _block_size(x: Array) -> int:
    return BLOCK * max(-(-len(x) // ROWS), 1)


def _has_blocks(transposed: bool, x: Array, levels: Matrix) -> bool:
    return fixed(x.shape[0]) and levels.shape[0] >= 2 * _block_size(x)


def _in_blocks(transposed: bool, x: Array, matrix: Matrix) -> Array:
    x = wide(x)
    levels = copied(matrix)
    size = _block_size(x)
    whole = len(levels) - len(levels) % size
    starts = jnp.arange(0, whole, size, dtype=jnp.int32)

    def product(x: Array, block: Array) -> Array:
        return dot(transposed, x, block, x.dtype)

    def block(start: Array) -> Array:
        return jax.lax.dynamic_slice_in_dim(levels, start, size)

    if transposed:
        parts = jax.lax.map(lambda start: product(x, block(start)), starts)
        columns = parts.swapaxes(0, 1).reshape(len(x), whole)
        return jnp.hstack([columns, product(x, levels[whole:])])

    def add(total: Array, start: Array) -> tuple[Array, None]:
        return total + product(jax.lax.dynamic_slice_in_dim(x, start, size, 1), block(start)), None

    return jax.lax.scan(add, product(x[:, whole:], levels[whole:]), starts)[0]


def _in_two_bytes(transposed: bool, x: Array, levels: Matrix) -> Array:
    """The high and the low bytes of `x` are rows of one product in integers."""
    whole = x.astype(jnp.int32)
    high = (whole + 128) >> 8
    rows = jnp.concatenate([high, whole - (high << 8)]).astype(jnp.int8)
    sums = dot(transposed, rows, levels, jnp.int32).astype(x.dtype)
    return 256 * sums[: len(x)] + sums[len(x) :]


INT8_BLOCKS = Form(_in_blocks, _has_blocks)
TWO_BYTES = Form(_in_two_bytes, lambda _, x, levels: fixed(*x.shape) and x.shape[1] < _MOST_TERMS)
