"""Pooling: by a sliding window, adaptive into a fixed number of bins, and global.

A window's strides default to its size, and padding never counts. With `ceil_mode`, a last window
may overhang the end, so that no value is left out.
"""

import math
from collections.abc import Sequence
from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from nnkit import checks
from nnkit.checks import Ints
from nnkit.errors import BadValueError
from nnkit.functional.arrays import (
    Axes,
    floating,
    is_static,
    leading_mask,
    safe_divide,
    safe_root,
    wide,
)
from nnkit.functional.convolution import depthwise_conv
from nnkit.functional.kernels import pooling as tuned
from nnkit.functional.kernels.variants import Kernel
from nnkit.functional.resampling import AdaptiveBins, SlidingWindows, resample, resample_max
from nnkit.functional.shapes import pad
from nnkit.functional.windows import (
    Padding,
    PaddingPairs,
    Window,
    checked_window,
    per_axis,
    resolve_window,
    spatial_rank,
)


def _ceil_mode_padding(window: Window, lengths: Sequence[int]) -> PaddingPairs:
    """Padding that admits a last, overhanging window, if that starts before the input ends."""
    pairs = []
    for axis, outputs in enumerate(window.output(lengths)):
        before, after = window.padding[axis]
        if not is_static(outputs):  # the most that any length needs, which admits no other window
            most = jax.core.min_dim(after + window.strides[axis] - 1, window.spans[axis] - 1)
            pairs.append((before, jax.core.max_dim(after, most)))
            continue
        start = outputs * window.strides[axis] - before
        overhang = start + window.spans[axis] - (lengths[axis] + after)
        admitted = outputs >= 0 and start < lengths[axis] and overhang < window.strides[axis]
        pairs.append((before, after + overhang if admitted else after))
    return tuple(pairs)


def _pool_window(
    x: Array, size: Ints, strides: Ints | None, padding: Padding, dilation: Ints, ceil_mode: bool
) -> Window:
    strides = size if strides is None else strides
    checks.flags(ceil_mode=ceil_mode)
    if ceil_mode:
        spatial_rank(x, size)
        window = resolve_window(x.shape[1:-1], size, strides, padding, dilation)
        padding = _ceil_mode_padding(window, x.shape[1:-1])
    window = checked_window(x, size, strides, padding, dilation)
    if _has_empty_window(x, window):
        raise BadValueError(
            f"With padding {padding!r}, a window of {window.size} would hold nothing but padding."
        )
    return window


def _has_empty_window(x: Array, window: Window) -> bool:
    """Whether the window ever holds nothing but padding."""
    if is_static(*x.shape[1:-1]):
        return not all(count.all() for count in _pixel_counts(x, window))
    axes = zip(x.shape[1:-1], window.dilation, window.spans, window.padding, strict=True)
    for length, dilation, span, pair in axes:
        too_wide = is_static(*pair) and max(pair) >= span
        if too_wide or length < dilation:
            return True
    return False


def _pixel_counts(x: Array, window: Window) -> list[np.ndarray]:
    """For each spatial axis, how many pixels that are not padding each of its windows holds."""
    axes = (SlidingWindows(axis, x.shape[axis], window) for axis in range(1, x.ndim - 1))
    return [windows.pixels()[1].sum(axis=1) for windows in axes]


def _window_sums(options: tuple[Window, bool], x: Array) -> Array:
    """Each window's sum or, if `averaged`, the mean of its values that are not padding."""
    window, averaged = options
    sums: Array = jax.lax.reduce_window(
        x,
        0.0,
        jax.lax.add,
        window_dimensions=(1, *window.size, 1),
        window_strides=(1, *window.strides, 1),
        padding=((0, 0), *window.padding, (0, 0)),
        window_dilation=(1, *window.dilation, 1),
    )
    if not averaged:
        return sums
    if not is_static(*x.shape[1:-1]):
        return sums / _window_sums((window, False), jnp.ones((1, *x.shape[1:-1], 1), x.dtype))
    counts = reduce(np.multiply.outer, _pixel_counts(x, window))
    return sums / counts[None, ..., None].astype(sums.dtype)


def _window_maxima(window: Window, x: Array) -> Array:
    candidates = jnp.stack(list(window.slices(x, -jnp.inf)))
    winners = candidates.argmax(axis=0, keepdims=True)
    return jnp.take_along_axis(candidates, winners, axis=0)[0]


WINDOW_SUMS = Kernel(_window_sums, cpu=[tuned.SEPARABLE_SUMS])
WINDOW_MAXIMA = Kernel(_window_maxima, default=[tuned.TILED_MAXIMA, tuned.SEPARABLE_MAXIMA])
_BIN_SUMS = Kernel(resample, default=[tuned.EQUAL_BINS, tuned.GATHERED_SUMS])
_BIN_MAXIMA = Kernel(resample_max, default=[tuned.GATHERED_MAXIMA])


def max_pool(
    x: ArrayLike,
    window: Ints,
    *,
    strides: Ints | None = None,
    padding: Padding = "valid",
    dilation: Ints = 1,
    ceil_mode: bool = False,
) -> Array:
    """The largest value of each window. In a tie, the first gets the gradient, as in PyTorch."""
    x = floating(x)
    return WINDOW_MAXIMA(_pool_window(x, window, strides, padding, dilation, ceil_mode), x)


def avg_pool(
    x: ArrayLike,
    window: Ints,
    *,
    strides: Ints | None = None,
    padding: Padding = "valid",
    dilation: Ints = 1,
    ceil_mode: bool = False,
) -> Array:
    """The mean of each window's real values, as with PyTorch's `count_include_pad=False`."""
    x = floating(x)
    resolved = _pool_window(x, window, strides, padding, dilation, ceil_mode)
    return WINDOW_SUMS((resolved, True), wide(x)).astype(x.dtype)


def lp_pool(
    x: ArrayLike,
    window: Ints,
    *,
    p: float = 2.0,
    strides: Ints | None = None,
    padding: Padding = "valid",
    dilation: Ints = 1,
    ceil_mode: bool = False,
) -> Array:
    """`sum(|x| ** p) ** (1 / p)` over each window. PyTorch leaves out the absolute value."""
    x = floating(x)
    p = checks.norm_order(p)
    resolved = _pool_window(x, window, strides, padding, dilation, ceil_mode)
    return safe_root(WINDOW_SUMS((resolved, False), jnp.abs(wide(x)) ** p), p).astype(x.dtype)


def _binomial(size: int) -> np.ndarray:
    return np.array([math.comb(size - 1, i) for i in range(size)]) / 2 ** (size - 1)


def blur_pool(x: ArrayLike, window: Ints = 3, *, strides: Ints = 2) -> Array:
    """Blur with a binomial filter, then subsample, which keeps a network stable under shifts.

    The borders are reflected, and the output has `ceil(length / stride)` positions.
    """
    x = floating(x)
    size = per_axis("window", window, spatial_rank(x, window))
    blur = reduce(np.multiply.outer, map(_binomial, size))
    kernel = np.repeat(blur[..., None, None], x.shape[-1], axis=-1)
    padded = pad(x, [((n - 1) // 2, n // 2) for n in size], mode="reflect")
    return depthwise_conv(padded, kernel, strides=strides)


def _bins(x: Array, size: Ints, averaged: bool = False) -> list[AdaptiveBins]:
    counts = per_axis("size", size, spatial_rank(x, size))
    return [AdaptiveBins(axis, x.shape[axis], new, averaged) for axis, new in enumerate(counts, 1)]


def adaptive_avg_pool(x: ArrayLike, size: Ints) -> Array:
    """The mean of each of `size` bins. Bin `i` is `[floor(i n / size), ceil((i + 1) n / size))`."""
    x = floating(x)
    means = wide(x)
    for bins in _bins(x, size, averaged=True):
        means = _BIN_SUMS(bins, means)
    return means.astype(x.dtype)


def adaptive_max_pool(x: ArrayLike, size: Ints) -> Array:
    """The largest value of each bin of `adaptive_avg_pool`. In a tie, the first gets the gradient."""
    x = floating(x)
    for bins in reversed(_bins(x, size)):
        x = _BIN_MAXIMA(bins, x)
    return x


def adaptive_lp_pool(x: ArrayLike, size: Ints, *, p: float = 2.0) -> Array:
    """`sum(|x| ** p) ** (1 / p)` over each bin of `adaptive_avg_pool`."""
    x = floating(x)
    p = checks.norm_order(p)
    sums = jnp.abs(wide(x)) ** p
    for bins in _bins(x, size):
        sums = _BIN_SUMS(bins, sums)
    return safe_root(sums, p).astype(x.dtype)


def _axes_and_mask(x: Array, mask: ArrayLike | None) -> tuple[Axes, Array]:
    """The spatial axes, and which positions on them count."""
    axes = tuple(range(1, spatial_rank(x) + 1))
    if mask is None:
        return axes, jnp.ones((1, *x.shape[1:-1], 1), bool)
    return axes, leading_mask(mask, x, x.ndim - 1)


def global_avg_pool(x: ArrayLike, *, mask: ArrayLike | None = None) -> Array:
    """Each channel's mean over the positions that `mask` keeps, or zero if it keeps none."""
    x = floating(x)
    axes, keep = _axes_and_mask(x, mask)
    total = jnp.where(keep, wide(x), 0).sum(axes)
    return safe_divide(total, keep.sum(axes, dtype=total.dtype)).astype(x.dtype)


def global_max_pool(x: ArrayLike, *, mask: ArrayLike | None = None) -> Array:
    """Each channel's largest kept value, or zero. Ties share the gradient, as in `torch.amax`."""
    x = floating(x)
    axes, keep = _axes_and_mask(x, mask)
    return jnp.where(keep.any(axes), jnp.where(keep, x, -jnp.inf).max(axes), 0)


def global_lp_pool(x: ArrayLike, *, p: float = 2.0, mask: ArrayLike | None = None) -> Array:
    """Each channel's `sum(|x| ** p) ** (1 / p)` over the positions that `mask` keeps."""
    x = floating(x)
    p = checks.norm_order(p)
    axes, keep = _axes_and_mask(x, mask)
    powers = jnp.abs(jnp.where(keep, wide(x), 0)) ** p
    return safe_root(powers.sum(axes), p).astype(x.dtype)
