"""Convolutions that XLA's CPU backend runs slowly, as products and convolutions that it runs fast."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from nnkit.functional.correlation import Geometry
from nnkit.functional.kernels.convolution_gradients import WITH_TUNED_GRADIENTS
from nnkit.functional.kernels.dense import rows_times
from nnkit.functional.kernels.depthwise import SHIFTED_PRODUCTS
from nnkit.functional.kernels.forms import Form, fixed
from nnkit.functional.windows import Window

_MOST_UNROLLED_GROUPS = 8


def _simpler(geometry: Geometry, x: Array, kernel: Array) -> Array:
    """A part of a convolution, in the form that suits that part."""
    forms = (*ON_CPU, WITH_TUNED_GRADIENTS)
    return next(form for form in forms if form.applies(geometry, x, kernel)).run(
        geometry, x, kernel
    )


def _dense(x: Array, matrix: Array) -> Array:
    return rows_times(x, matrix).reshape(*x.shape[:-1], matrix.shape[1])


def _has_patches(geometry: Geometry, x: Array, kernel: Array) -> bool:
    """Whether no two windows share a pixel, and none has gaps."""
    window = geometry.window(kernel)
    axes = zip(window.size, window.spans, window.strides, strict=True)
    apart = all(size == 1 or size == span == stride for size, span, stride in axes)
    known = fixed(*x.shape[1:]) or math.prod(window.size) == 1
    return apart and known and geometry.groups == 1 and not geometry.dilates_input


def _of_patches(geometry: Geometry, x: Array, kernel: Array) -> Array:
    window = geometry.window(kernel)
    rank = len(window.size)
    if math.prod(window.size) == 1:
        ((_, tap),) = window.taps(x)
        return _dense(tap, kernel.reshape(kernel.shape[-2:]))
    outputs = window.output(x.shape[1:-1])
    cuts = (
        slice(None, None, stride) if size == 1 else slice(count * size)
        for count, size, stride in zip(outputs, window.size, window.strides, strict=True)
    )
    split = [length for pair in zip(outputs, window.size, strict=True) for length in pair]
    tiles = window.pad(x)[:, *cuts].reshape(x.shape[0], *split, x.shape[-1])
    patches = jnp.moveaxis(tiles, range(2, 2 * rank + 1, 2), range(rank + 1, 2 * rank + 1))
    return _dense(jax.lax.collapse(patches, rank + 1), jax.lax.collapse(kernel, 0, rank + 1))


def _has_tiles(geometry: Geometry, x: Array, kernel: Array) -> bool:
    """Whether it is a transposed one in which each pixel becomes a tile of its own."""
    size = kernel.shape[:-2]
    whole = tuple((length - 1, length - 1) for length in size)
    plain = Geometry((1,) * len(size), whole, size, (1,) * len(size), groups=1)
    return geometry == plain


def _to_tiles(geometry: Geometry, x: Array, kernel: Array) -> Array:
    *size, channels, features = kernel.shape
    rank = len(size)
    matrix = jnp.moveaxis(jnp.flip(kernel, range(rank)), -2, 0).reshape(channels, -1)
    tiles = rows_times(x, matrix).reshape(*x.shape[:-1], *size, features)
    tiles = jnp.moveaxis(tiles, range(rank + 1, 2 * rank + 1), range(2, 2 * rank + 1, 2))
    lengths = [length * times for length, times in zip(x.shape[1:-1], size, strict=True)]
    return tiles.reshape(x.shape[0], *lengths, features)


def _by_group(geometry: Geometry, x: Array, kernel: Array) -> Array:
    groups = geometry.groups
    one = partial(_simpler, geometry._replace(groups=1))
    if groups <= _MOST_UNROLLED_GROUPS:
        parts = map(one, jnp.split(x, groups, -1), jnp.split(kernel, groups, -1))
        return jnp.concatenate(list(parts), -1)

    def stacked(array: Array) -> Array:
        grouped = array.reshape(*array.shape[:-1], groups, array.shape[-1] // groups)
        return jnp.moveaxis(grouped, -2, 0)

    y = jax.lax.map(lambda pair: one(*pair), (stacked(x), stacked(kernel)))
    return jax.lax.collapse(jnp.moveaxis(y, 0, -2), x.ndim - 1)


def _as_planes(geometry: Geometry, x: Array, kernel: Array) -> Array:
    """One 2-D convolution, with the input's depth in the batch and the kernel's in the channels."""
    widths = [(0, 0, 0)] * x.ndim
    widths[1] = (*geometry.padding[0], geometry.input_dilation[0] - 1)
    padded = jax.lax.pad(x, jnp.zeros((), x.dtype), widths)
    window = Window(kernel.shape[:3], geometry.strides, geometry.kernel_dilation, ((0, 0),) * 3)
    planes = jnp.concatenate([tap for _, tap in window.along(0).taps(padded)], axis=-1)
    flat_kernel = jax.lax.collapse(jnp.moveaxis(kernel, 0, 2), 2, 4)
    flat = Geometry(
        geometry.strides[1:],
        geometry.padding[1:],
        geometry.input_dilation[1:],
        geometry.kernel_dilation[1:],
        groups=1,
    )
    y = _simpler(flat, jax.lax.collapse(planes, 0, 2), flat_kernel)
    return y.reshape(*planes.shape[:2], *y.shape[1:])


AS_PRODUCT = Form(_of_patches, _has_patches)
AS_TILES = Form(_to_tiles, _has_tiles)
BY_GROUP = Form(_by_group, lambda geometry, *_: geometry.groups > 1)
AS_PLANES = Form(_as_planes, lambda _, x, kernel: x.ndim == 5 and fixed(x.shape[1]))

ON_CPU = (AS_PRODUCT, AS_TILES, SHIFTED_PRODUCTS, BY_GROUP, AS_PLANES)
