"""Products with a matrix of four-bit levels, which XLA's CPU backend would first unpack whole.

The matrix is two arrays. Each uint32 of `words` holds the levels of eight consecutive rows, plus 8,
with the first row in its lowest bits. Each row of `steps` scales a group of consecutive rows.
"""

from collections.abc import Callable
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnkit.functional.arrays import is_static, wide, wide_dtype
from nnkit.functional.kernels.matmul import dot
from nnkit.functional.kernels.variants import KernelVariant

PER_WORD = 8
_FUSED_MAX_ROWS = 3
_FUSED_BLOCK = 1 << 21  # weights
_UNPACKED_BLOCK = 1 << 16  # weights, for every 16 rows of `x`
_MIN_COLUMNS = 16  # of a block: a cache line

Product = Callable[[bool, Array, Array, Array], Array]


def pack(levels: Array) -> Array:
    """The words of a matrix of whole numbers from -8 to 7."""
    nibbles = (levels + 8).astype(jnp.uint32).reshape(-1, PER_WORD, levels.shape[1])
    return reduce(jnp.bitwise_or, (nibbles[:, at] << 4 * at for at in range(PER_WORD)))


def level(words: Array, place: Array | np.ndarray | np.integer) -> Array:
    """The level at a place from 0 to 7 in each word, as int32."""
    return ((words >> (4 * place).astype(np.uint32)) & 15).astype(jnp.int32) - 8


def unpack(words: Array, steps: Array) -> Array:
    """The matrix, or a stack of them, in at least float32."""
    *stack, groups, columns = steps.shape
    grouped = words.reshape(*stack, groups, words.shape[-2] // groups, 1, columns)
    places = np.arange(PER_WORD).reshape(*[1] * (grouped.ndim - 2), PER_WORD, 1)
    scaled = (
        level(grouped, places).astype(wide_dtype(steps.dtype)) * wide(steps)[..., None, None, :]
    )
    return scaled.reshape(*stack, PER_WORD * words.shape[-2], columns)


def unpacked_product(transposed: bool, x: Array, words: Array, steps: Array) -> Array:
    """`x @ matrix`, or `x @ matrix.T`, for `x` of two axes. The result is in at least float32."""
    return dot(transposed, x, unpack(words, steps).astype(x.dtype), wide_dtype(x.dtype))


def _fused_product(_: bool, x: Array, words: Array, steps: Array) -> Array:
    """Multiply each level as it is unpacked, in one elementwise loop, and then sum the words' results.

    That sum is a product with ones: as a reduction it would join the loop, and take ten times as long.
    """
    words = words.reshape(len(steps), -1, 1, words.shape[1])
    factors = x.T.reshape(len(steps), -1, PER_WORD, len(x), 1)
    terms = [factors[:, :, at] * level(words, at).astype(x.dtype) for at in np.arange(PER_WORD)]
    sums = sum(terms[1:], terms[0]) * steps.astype(x.dtype)[:, None, None]
    sums = sums.reshape(x.shape[1] // PER_WORD, -1)
    return dot(False, jnp.ones((1, len(sums)), x.dtype), sums, x.dtype).reshape(len(x), -1)


def _in_blocks(
    product: Product, weights: int, transposed: bool, x: Array, words: Array, steps: Array
) -> Array:
    """`product` for blocks of about that many weights, cut along the matrix's longer axis."""
    x = wide(x)
    shape = PER_WORD * len(words), words.shape[1]
    axis = int(shape[1] > shape[0])
    length, unit = shape[axis], _MIN_COLUMNS if axis else shape[0] // len(steps)
    size = unit * -(-length // (unit * -(-shape[0] * shape[1] // weights)))
    if size >= length:
        return product(transposed, x, words, steps)

    def add_block(number: Array, y: Array) -> Array:
        start = jnp.minimum(number * size, length - size)  # the last may overlap the one before

        def cut(array: Array) -> Array:
            each = length // array.shape[axis]
            return jax.lax.dynamic_slice_in_dim(array, start // each, size // each, axis)

        if axis != transposed:
            part = product(transposed, x, cut(words), cut(steps))
            return jax.lax.dynamic_update_slice_in_dim(y, part, start, 1)
        inputs = jax.lax.dynamic_slice_in_dim(x, start, size, 1)
        if length % size:
            inputs = jnp.where(jnp.arange(size)[None] >= number * size - start, inputs, 0)
        return y + product(transposed, inputs, cut(words), cut(steps))

    zeros = jnp.zeros_like(x, shape=(len(x), shape[not transposed]))
    return jax.lax.fori_loop(0, -(-length // size), add_block, zeros)


def _unpacked_blocks(transposed: bool, x: Array, words: Array, steps: Array) -> Array:
    """Unpack a block at a time, which stays in the cache until it is multiplied.

    There are at least two: outside a loop, XLA unpacks all of a model's matrices before it uses one.
    """
    weights = min(_UNPACKED_BLOCK * -(-len(x) // 16), PER_WORD * words.size // 2)
    return _in_blocks(unpacked_product, weights, transposed, x, words, steps)


def _is_large(_: bool, x: Array, words: Array, steps: Array) -> bool:
    return is_static(*x.shape) and len(x) > 0 and PER_WORD * words.size > _UNPACKED_BLOCK


def _is_thin(transposed: bool, x: Array, words: Array, steps: Array) -> bool:
    return not transposed and _is_large(transposed, x, words, steps) and len(x) <= _FUSED_MAX_ROWS


FUSED_UNPACKING = KernelVariant(partial(_in_blocks, _fused_product, _FUSED_BLOCK), _is_thin)
INT4_BLOCKS = KernelVariant(_unpacked_blocks, _is_large)
