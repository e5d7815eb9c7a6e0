"""Pooling by a sliding window. Strides default to the window, and padding never counts."""

import math
from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from nnkit import checks
from nnkit.checks import Ints
from nnkit.errors import BadValueError
from nnkit.functional.arrays import floating, root, wide
from nnkit.functional.convolution import depthwise_conv
from nnkit.functional.kernels import tiled_max_pool as tiles
from nnkit.functional.shapes import pad
from nnkit.functional.windows import Padding, Window, fitted_window, per_axis, spatial_rank


def _window(x: Array, size: Ints, strides: Ints | None, padding: Padding, dilation: Ints) -> Window:
    window = fitted_window(x, size, size if strides is None else strides, padding, dilation)
    if not all(count.all() for count in _counts(x, window)):
        raise BadValueError(
            f"With padding {padding!r}, a window of {window.size} would hold nothing but padding."
        )
    return window


def _counts(x: Array, window: Window) -> list[np.ndarray]:
    """For each axis, how many real values each of its windows holds."""
    counts = []
    for axis, outputs in enumerate(window.output(x.shape[1:-1])):
        starts = np.arange(outputs) * window.strides[axis] - window.padding[axis][0]
        places = starts[:, None] + np.arange(window.size[axis]) * window.dilation[axis]
        counts.append(((places >= 0) & (places < x.shape[axis + 1])).sum(axis=1))
    return counts


def _window_sums(x: Array, window: Window) -> Array:
    size, strides, dilation = ((1, *v, 1) for v in (window.size, window.strides, window.dilation))
    padding = ((0, 0), *window.padding, (0, 0))
    sums: Array = jax.lax.reduce_window(x, 0.0, jax.lax.add, size, strides, padding, None, dilation)
    return sums


def _first_largest(best: Array, other: Array) -> Array:
    return jnp.where(tiles.beats(other, best), other, best)


def max_pool(
    x: ArrayLike,
    window: Ints,
    *,
    strides: Ints | None = None,
    padding: Padding = "valid",
    dilation: Ints = 1,
) -> Array:
    """The largest value of each window. In a tie, the first gets the gradient, as in PyTorch."""
    x = floating(x)
    full = _window(x, window, strides, padding, dilation)
    apart = full.spans == full.size == full.strides and not np.any(full.padding)
    if apart and math.prod(full.size) <= tiles.MOST_PLACES:
        return tiles.max_of_tiles(x, full.size)
    # Slices, because `lax.reduce_window` has no gradient with dilation and a slow one on CPU.
    for axis in reversed(range(x.ndim - 2)):
        x = reduce(_first_largest, (tap for _, tap in full.along(axis).taps(x, -jnp.inf)))
    return x


def avg_pool(
    x: ArrayLike,
    window: Ints,
    *,
    strides: Ints | None = None,
    padding: Padding = "valid",
    dilation: Ints = 1,
) -> Array:
    """The mean of each window's real values, as with PyTorch's `count_include_pad=False`."""
    x = floating(x)
    full = _window(x, window, strides, padding, dilation)
    sums = _window_sums(wide(x), full)
    counts = reduce(np.multiply.outer, _counts(x, full))
    return (sums / counts[None, ..., None].astype(sums.dtype)).astype(x.dtype)


def lp_pool(
    x: ArrayLike,
    window: Ints,
    *,
    p: float = 2.0,
    strides: Ints | None = None,
    padding: Padding = "valid",
    dilation: Ints = 1,
) -> Array:
    """`sum(|x| ** p) ** (1 / p)` over each window. PyTorch leaves out the absolute value."""
    x, p = floating(x), checks.norm_order(p)
    full = _window(x, window, strides, padding, dilation)
    return root(_window_sums(jnp.abs(wide(x)) ** p, full), p).astype(x.dtype)


def blur_pool(x: ArrayLike, window: Ints = 3, *, strides: Ints = 2) -> Array:
    """Blur with a binomial filter, then subsample, which keeps a network stable under shifts.

    The borders are reflected, and the output has `ceil(length / stride)` positions.
    """
    x = floating(x)
    size = per_axis("window", window, spatial_rank(x, window))
    rows = [np.array([math.comb(n - 1, i) / 2 ** (n - 1) for i in range(n)]) for n in size]
    kernel = np.repeat(reduce(np.multiply.outer, rows)[..., None, None], x.shape[-1], axis=-1)
    padded = pad(x, [((n - 1) // 2, n // 2) for n in size], mode="reflect")
    return depthwise_conv(padded, kernel, strides=strides)
