"""3x3 convolutions by Winograd's algorithm F(4x4, 3x3), with a quarter of the multiplications.

A tile of 6x6 input pixels and the kernel are both evaluated as polynomials at six points on each
axis. There the convolution is one matrix product for each pair of points, from which 4x4 output
pixels are interpolated. See Lavin and Gray, "Fast algorithms for convolutional neural networks".

The rounding error is a few times that of the direct sum, and relative to the largest value in a
tile. So `jax.default_matmul_precision("highest")` turns this variant off.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnkit.functional.arrays import Arrays, is_static, wide
from nnkit.functional.derivatives import saving_inputs, with_reverse_rule
from nnkit.functional.kernels.elementwise import materialized
from nnkit.functional.kernels.variants import KernelVariant
from nnkit.functional.windows import ConvOptions, PaddingPairs, correlate

CHUNK_VALUES = 1 << 19  # of the part of the batch whose transforms stay in the cache
MIN_CHANNELS = 32  # with fewer, the transforms cost more than they save
MIN_TILES = 32  # with fewer, the transform of the kernel does


def _evaluation(terms: int) -> np.ndarray:
    """From a polynomial's coefficients to its values at five points that round well, and infinity."""
    return np.vstack([np.vander([0, 1, -1, 2, -0.5], terms, increasing=True), np.eye(terms)[-1]])


_INPUT = np.linalg.inv(_evaluation(6)).T
_OUTPUT = _evaluation(4).T
_KERNEL = np.kron(_evaluation(3), _evaluation(3))
_FLIPPED_KERNEL = _KERNEL[:, ::-1]


def _mix(matrix: np.ndarray, parts: Sequence[Array], axis: int) -> Array:
    """`matrix @ parts`, with the rows of the result on a new `axis`, in one pass over the parts."""
    others = [each for each in range(parts[0].ndim + 1) if each != axis]
    terms = (
        jnp.expand_dims(part, axis) * np.expand_dims(column, others).astype(part.dtype)
        for column, part in zip(matrix.T, parts, strict=True)
    )
    return materialized(reduce(jnp.add, terms))


def _output_size(padding: PaddingPairs, x: Array) -> list[int]:
    return [length + sum(pair) - 2 for length, pair in zip(x.shape[1:3], padding, strict=True)]


def _tile_counts(sizes: Sequence[int]) -> list[int]:
    return [-(-size // 4) for size in sizes]


def _pad(x: Array, padding: Sequence[tuple[int, int]]) -> Array:
    widths = [(0, 0, 0), *((*pair, 0) for pair in padding), (0, 0, 0)]
    return jax.lax.pad(wide(x), jnp.zeros((), wide(x).dtype), widths)


def _transform_tiles(matrix: np.ndarray, x: Array) -> Array:
    """Apply `matrix` on both axes of the tiles that start every 4 pixels: `(36, tiles, channels)`."""
    size = matrix.shape[1]
    for done, axis in enumerate((1, 3)):
        last = x.shape[axis] - size
        parts = [jax.lax.slice_in_dim(x, at, last + at + 1, 4, axis) for at in range(size)]
        x = _mix(matrix, parts, done)
    return x.reshape(36, -1, x.shape[-1])


def _transform_input(padding: PaddingPairs, x: Array) -> Array:
    sizes = _output_size(padding, x)
    whole = [(low, high + -size % 4) for (low, high), size in zip(padding, sizes, strict=True)]
    return _transform_tiles(_INPUT, _pad(x, whole))


def _transform_kernel(matrix: np.ndarray, kernel: Array) -> Array:
    flat = wide(kernel).reshape(matrix.shape[1], -1)
    return (matrix.astype(flat.dtype) @ flat).reshape(-1, *kernel.shape[-2:])


def _interpolate(products: Array, sizes: Sequence[int]) -> Array:
    """The output pixels, from products of the shape `(36, tiles, channels)`."""
    high, across = _tile_counts(sizes)
    channels = products.shape[-1]
    grid = products.reshape(6, 6, -1, high, across, channels)
    tiles = _mix(_OUTPUT, list(_mix(_OUTPUT, list(grid), 3)), 4)
    return tiles.reshape(-1, 4 * high, 4 * across, channels)[:, : sizes[0], : sizes[1]]


def _by_chunks(
    step: Callable[..., tuple[Array, Array]], total: Array, arrays: Arrays, shape: tuple[int, ...]
) -> tuple[Array, Array]:
    """Loop `total, part = step(total, *chunks)` over the batch, and join the parts to `shape`."""
    rows, newest = shape[0], arrays[-1]
    # Each chunk reads the whole transformed kernel, so it should be no smaller.
    most = max(newest.size, math.prod(shape)) // max(CHUNK_VALUES, total.size // 4)
    size = rows // next(count for count in range(max(most, 1), 0, -1) if rows % count == 0)
    if size == rows:
        return step(total, *arrays)

    def one(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        chunks = (jax.lax.dynamic_index_in_dim(_split(a, size), index, 0, False) for a in arrays)
        total, part = step(carry[0], *chunks)
        return total, jax.lax.dynamic_update_index_in_dim(carry[1], part, index, 0)

    # Zeros would be made at the program's start, and so those of all layers be held at once.
    blank = _split(jnp.full(shape, newest[0, 0, 0, 0]), size)
    total, parts = jax.lax.fori_loop(0, rows // size, one, (total, blank))
    return total, parts.reshape(shape)


def _split(x: Array, size: int) -> Array:
    return x.reshape(-1, size, *x.shape[1:])


def _forward(options: ConvOptions, x: Array, kernel: Array) -> Array:
    sizes = _output_size(options.padding, x)

    def step(weights: Array, x: Array) -> tuple[Array, Array]:
        products = _transform_input(options.padding, x) @ weights
        return weights, _interpolate(products, sizes).astype(x.dtype)

    weights = _transform_kernel(_KERNEL, kernel)
    return _by_chunks(step, weights, (x,), (len(x), *sizes, kernel.shape[-1]))[1]


def _backward(options: ConvOptions, inputs: Arrays, cotangent: Array) -> tuple[Array, Array]:
    """The adjoint convolution, and the gradient of its kernel: both transform the cotangent alike."""
    x, kernel = inputs
    padding = tuple((2 - before, 2 - after) for before, after in options.padding)
    whole = [(0, -size % 4) for size in x.shape[1:3]]
    weights = _transform_kernel(_FLIPPED_KERNEL, kernel)

    def step(total: Array, x: Array, cotangent: Array) -> tuple[Array, Array]:
        tiles = _transform_input(padding, cotangent)
        total += _transform_tiles(_OUTPUT.T, _pad(x, whole)).mT @ tiles
        return total, _interpolate(tiles @ weights.mT, x.shape[1:3]).astype(x.dtype)

    total, d_x = _by_chunks(step, jnp.zeros_like(weights), (x, cotangent), x.shape)
    d_kernel = _transform_kernel(_FLIPPED_KERNEL.T, total)
    return d_x, d_kernel.reshape(kernel.shape).astype(kernel.dtype)


def _if_finite(options: ConvOptions, x: Array, kernel: Array) -> Array:
    """A NaN or an infinity would spoil its whole tile, so then the direct sum runs instead.

    Under a derivative nothing checks, since one such pixel spoils the kernel's gradient anyway.
    """
    y = _forward(options, x, kernel)
    return jax.lax.cond(
        jnp.isfinite(wide(y).sum()), lambda: y, lambda: correlate(options, x, kernel)
    )


def _applies(options: ConvOptions, x: Array, kernel: Array) -> bool:
    plain = options == ConvOptions((1, 1), options.padding, (1, 1), (1, 1), groups=1)
    if not (plain and kernel.shape[:-2] == (3, 3) and is_static(*x.shape)):
        return False
    sizes = _output_size(options.padding, x)
    tiles = math.prod(_tile_counts(sizes))
    return (
        jax.default_matmul_precision.value not in ("highest", "float32")
        and min(kernel.shape[2:]) >= MIN_CHANNELS
        and len(x) * tiles >= MIN_TILES
        and math.prod(sizes) >= 9 * tiles  # of the 16 pixels in a tile, not too many are cropped
    )


WINOGRAD = KernelVariant(
    with_reverse_rule(correlate, saving_inputs(_forward), _backward, alone=_if_finite), _applies
)
