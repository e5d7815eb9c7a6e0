"""Resampling along one axis, where each new pixel reads a few old ones: resizing and pooling.

Interpolation, adaptive bins and sliding windows differ only in their table of pixels and weights.
A table is worked out by NumPy in float64, or is traced if the old length is symbolic.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from nnkit.functional.arrays import is_static
from nnkit.functional.windows import Window

AnyArray = np.ndarray | Array


class PixelTable(NamedTuple):
    """New pixel `i` is the sum over `k` of `weights[i, k]` times old pixel `sources[i, k]`."""

    sources: AnyArray
    weights: AnyArray


def _pooling_table(pixels: AnyArray, valid: AnyArray, averaged: bool) -> PixelTable:
    """The table of a sum or a mean. An invalid entry repeats the last valid one, with no weight."""
    xp = np if isinstance(pixels, np.ndarray) else jnp
    last = xp.where(valid, pixels, -1).max(axis=1, keepdims=True)
    counted = valid.astype(float)
    weights = counted / (counted.sum(axis=1, keepdims=True) if averaged else 1)
    return PixelTable(xp.where(valid, pixels, last).astype(np.int32), weights)


class AdaptiveBins(NamedTuple):
    """Pooling of `old` pixels to `new`: bin `i` is `[floor(i old / new), ceil((i + 1) old / new))`."""

    axis: int
    old: int
    new: int
    averaged: bool = False

    def table(self) -> PixelTable:
        xp = np if is_static(self.old) else jnp
        edges = xp.arange(self.new + 1) * self.old
        starts = edges[:-1, None] // self.new
        ends = -(-edges[1:, None] // self.new)
        widest = (ends - starts).max() if xp is np else self.old // self.new + 2
        pixels = starts + xp.arange(widest)[None]
        return _pooling_table(pixels, pixels < ends, self.averaged)


class SlidingWindows(NamedTuple):
    """Pooling by a window that slides along an axis of `old` pixels."""

    axis: int
    old: int
    window: Window
    averaged: bool = False

    def pixels(self) -> tuple[np.ndarray, np.ndarray]:
        """The indices of each window's pixels, and which of them are not padding."""
        spatial = self.axis - 1
        window = self.window
        outputs = window.output([self.old] * len(window.size))[spatial]
        starts = np.arange(outputs) * window.strides[spatial] - window.padding[spatial][0]
        pixels = starts[:, None] + np.arange(window.size[spatial]) * window.dilation[spatial]
        return pixels, (pixels >= 0) & (pixels < self.old)

    def table(self) -> PixelTable:
        return _pooling_table(*self.pixels(), self.averaged)


class Interpolation(NamedTuple):
    """The resizing of an axis from `old` pixels to `new`, with the options of `resize`."""

    axis: int
    old: int
    new: int
    method: str
    antialias: bool
    align_corners: bool

    def table(self) -> PixelTable:
        _, old, new, method, antialias, align_corners = self
        xp = np if is_static(old) else jnp
        length = xp.asarray(old).astype(float)
        pixels = xp.arange(new, dtype=float)[:, None]
        if align_corners:
            centers = pixels * (length - 1) / max(new - 1, 1) + 0.5
        else:
            centers = (pixels + 0.5) * length / new
        if method == "nearest":
            return PixelTable(centers.astype(np.int32), xp.ones_like(centers))

        radius = 1 if method == "linear" else 2
        stretch = xp.maximum(length / new, 1) if antialias else 1
        count = 2 * radius * (old // new + 1 if antialias else 1)
        first = xp.floor(centers + 0.5 - radius * stretch)
        sources = first + xp.arange(count, dtype=float)[None]
        distance = xp.abs(sources + 0.5 - centers) / stretch
        if method == "linear":
            weights = 1 - distance
        else:  # Keys's cubic kernel
            a = -0.75 if align_corners else -0.5
            near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
            far = a * (((distance - 5) * distance + 8) * distance - 4)
            weights = xp.where(distance < 1, near, far)
        weights = xp.where(distance < radius, weights, 0)
        if not align_corners:  # with it, the pixels at the border repeat instead
            weights = xp.where((sources >= 0) & (sources < length), weights, 0)
        inside = xp.clip(sources, 0, length - 1).astype(np.int32)
        return PixelTable(inside, weights / weights.sum(axis=1, keepdims=True))


Resampling = AdaptiveBins | SlidingWindows | Interpolation


def gather(x: Array, axis: int, sources: AnyArray) -> Array:
    return x.at[(slice(None),) * axis + (sources,)].get(mode="promise_in_bounds")


def align(values: AnyArray, axis: int, ndim: int, dtype: DTypeLike) -> Array:
    """Reshape part of a table, to broadcast against a `gather` from an array of rank `ndim`."""
    return jnp.asarray(values.reshape((1,) * axis + values.shape + (1,) * (ndim - axis - 1)), dtype)


def weighted_gather(x: Array, axis: int, sources: AnyArray, weights: AnyArray) -> Array:
    """`weights * x[sources]` along `axis`. Under a weight of zero, even NaN gives zero."""
    factors = align(weights, axis, x.ndim, x.dtype)
    return jnp.where(factors == 0, 0, gather(x, axis, sources) * factors)


def resample(resampling: Resampling, x: Array) -> Array:
    """Each new pixel as a weighted sum of old ones. A matrix product would spread one NaN to all."""
    return weighted_gather(x, resampling.axis, *resampling.table()).sum(resampling.axis + 1)


def resample_max(resampling: Resampling, x: Array) -> Array:
    """Each new pixel as the largest of the old ones that it reads, and in a tie the first."""
    values = gather(x, resampling.axis, resampling.table().sources)
    winners = values.argmax(resampling.axis + 1, keepdims=True)
    return jnp.take_along_axis(values, winners, resampling.axis + 1).squeeze(resampling.axis + 1)
