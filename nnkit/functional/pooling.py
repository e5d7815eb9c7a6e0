"""Pooling by a sliding window. Strides default to the window, and padding never counts.

With `ceil_mode`, a last window may overhang the end, so that no value is left out.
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
from nnkit.functional.arrays import floating, root, wide
from nnkit.functional.bins import Slide
from nnkit.functional.convolution import depthwise_conv
from nnkit.functional.kernels import forms
from nnkit.functional.kernels.max_pool import AXIS_BY_AXIS, TILES
from nnkit.functional.kernels.standard import Standard
from nnkit.functional.kernels.window_sums import GATHERED_WINDOWS
from nnkit.functional.shapes import pad
from nnkit.functional.windows import (
    Padding,
    Pairs,
    Window,
    fitted_window,
    per_axis,
    spatial_rank,
    window_over,
)


def _rounded_up(window: Window, lengths: Sequence[int]) -> Pairs:
    """The padding that admits a last window which overhangs, if that starts before the input ends."""
    pairs = []
    for axis, outputs in enumerate(window.output(lengths)):
        before, after = window.padding[axis]
        if not forms.fixed(outputs):  # the most that any length needs, which admits no other window
            most = jax.core.min_dim(after + window.strides[axis] - 1, window.spans[axis] - 1)
            pairs.append((before, jax.core.max_dim(after, most)))
            continue
        start = outputs * window.strides[axis] - before
        overhang = start + window.spans[axis] - (lengths[axis] + after)
        admitted = outputs >= 0 and start < lengths[axis] and overhang < window.strides[axis]
        pairs.append((before, after + overhang if admitted else after))
    return tuple(pairs)


def _window(
    x: Array, size: Ints, strides: Ints | None, padding: Padding, dilation: Ints, ceil_mode: bool
) -> Window:
    strides = size if strides is None else strides
    checks.flags(ceil_mode=ceil_mode)
    if ceil_mode:
        spatial_rank(x, size)
        lengths = x.shape[1:-1]
        padding = _rounded_up(window_over(lengths, size, strides, padding, dilation), lengths)
    window = fitted_window(x, size, strides, padding, dilation)
    if _has_empty_place(x, window):
        raise BadValueError(
            f"With padding {padding!r}, a window of {window.size} would hold nothing but padding."
        )
    return window


def _has_empty_place(x: Array, window: Window) -> bool:
    """Whether the window ever holds nothing but padding."""
    if forms.fixed(*x.shape[1:-1]):
        return not all(count.all() for count in _counts(x, window))
    axes = zip(x.shape[1:-1], window.dilation, window.spans, window.padding, strict=True)
    for length, gap, span, pair in axes:
        too_wide = forms.fixed(*pair) and max(pair) >= span
        if too_wide or length < gap:
            return True
    return False


def _counts(x: Array, window: Window) -> list[np.ndarray]:
    """For each axis, how many real values each of its windows holds."""
    slides = (Slide(axis, x.shape[axis], window) for axis in range(1, x.ndim - 1))
    return [slide.places()[1].sum(axis=1) for slide in slides]


def _summed(options: tuple[Window, bool], x: Array) -> Array:
    """Each window's sum, or on request the mean of its real values."""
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
    if not forms.fixed(*x.shape[1:-1]):
        return sums / _summed((window, False), jnp.ones((1, *x.shape[1:-1], 1), x.dtype))
    counts = reduce(np.multiply.outer, _counts(x, window))
    return sums / counts[None, ..., None].astype(sums.dtype)


def _first_largest(window: Window, x: Array) -> Array:
    candidates = jnp.stack([tap for _, tap in window.taps(x, -jnp.inf)])
    winners = candidates.argmax(axis=0, keepdims=True)
    return jnp.take_along_axis(candidates, winners, axis=0)[0]


_window_sums = forms.kernel(_summed, cpu=[GATHERED_WINDOWS], standard=Standard.SUM_POOL)
_window_maxima = forms.kernel(
    _first_largest, default=[TILES, AXIS_BY_AXIS], standard=Standard.MAX_POOL
)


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
    return _window_maxima(_window(x, window, strides, padding, dilation, ceil_mode), x)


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
    full = _window(x, window, strides, padding, dilation, ceil_mode)
    return _window_sums((full, True), wide(x)).astype(x.dtype)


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
    full = _window(x, window, strides, padding, dilation, ceil_mode)
    return root(_window_sums((full, False), jnp.abs(wide(x)) ** p), p).astype(x.dtype)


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
