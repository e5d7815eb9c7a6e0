"""Pooling layers over `(batch, *spatial, channels)`. Strides default to the window."""

from typing import Any

from nnkit import checks
from nnkit import functional as F
from nnkit.checks import Ints
from nnkit.functional.windows import Padding, check_options
from nnkit.graph.context import Forward
from nnkit.graph.definitions import layer
from nnkit.graph.traits import Declared, Traits, Values

_BLENDING = Traits(values=Values.BLENDED)
_MASKED_BLENDING = Traits(values=Values.BLENDED, masks=("mask",))


def _sliding(
    window: Ints, strides: Ints | None, padding: Padding, dilation: Ints, ceil_mode: bool
) -> dict[str, Any]:
    """The checked options of a sliding window."""
    checks.flags(ceil_mode=ceil_mode)
    options = check_options(padding, window, strides=strides, dilation=dilation)
    return {**options, "ceil_mode": ceil_mode}


@layer(rowwise=True)
def max_pool(
    window: Ints,
    *,
    strides: Ints | None = None,
    padding: Padding = "valid",
    dilation: Ints = 1,
    ceil_mode: bool = False,
    name: str | None = None,
) -> Forward:
    """The largest value of each window."""
    options = _sliding(window, strides, padding, dilation, ceil_mode)
    return Declared(lambda ctx, x: F.max_pool(x, window, **options), _BLENDING)


@layer(rowwise=True)
def avg_pool(
    window: Ints,
    *,
    strides: Ints | None = None,
    padding: Padding = "valid",
    dilation: Ints = 1,
    ceil_mode: bool = False,
    name: str | None = None,
) -> Forward:
    """The mean of each window. Padding does not count, unlike in PyTorch's default."""
    options = _sliding(window, strides, padding, dilation, ceil_mode)
    return Declared(lambda ctx, x: F.avg_pool(x, window, **options), _BLENDING)


@layer(rowwise=True)
def lp_pool(
    window: Ints,
    *,
    p: float = 2.0,
    strides: Ints | None = None,
    padding: Padding = "valid",
    dilation: Ints = 1,
    ceil_mode: bool = False,
    name: str | None = None,
) -> Forward:
    """The p-norm of each window. PyTorch leaves out the absolute value."""
    checks.norm_order(p)
    options = _sliding(window, strides, padding, dilation, ceil_mode)
    return lambda ctx, x: F.lp_pool(x, window, p=p, **options)


@layer(rowwise=True)
def blur_pool(window: Ints = 3, *, strides: Ints = 2, name: str | None = None) -> Forward:
    """Blur with a binomial filter, then subsample."""
    check_options("same", window, strides=strides)
    return Declared(lambda ctx, x: F.blur_pool(x, window, strides=strides), _BLENDING)


@layer(rowwise=True)
def adaptive_avg_pool(size: Ints, *, name: str | None = None) -> Forward:
    """Average to a fixed spatial `size`."""
    checks.integers("size", size)
    return Declared(lambda ctx, x: F.adaptive_avg_pool(x, size), _BLENDING)


@layer(rowwise=True)
def adaptive_max_pool(size: Ints, *, name: str | None = None) -> Forward:
    """Take maxima to a fixed spatial `size`."""
    checks.integers("size", size)
    return Declared(lambda ctx, x: F.adaptive_max_pool(x, size), _BLENDING)


@layer(rowwise=True)
def adaptive_lp_pool(size: Ints, *, p: float = 2.0, name: str | None = None) -> Forward:
    """Take p-norms to a fixed spatial `size`."""
    checks.integers("size", size)
    checks.norm_order(p)
    return lambda ctx, x: F.adaptive_lp_pool(x, size, p=p)


@layer(rowwise=True)
def global_avg_pool(*, name: str | None = None) -> Forward:
    """Each channel's mean over space or time, called as `layer(x, mask=m)`."""
    return Declared(lambda ctx, x, mask=None: F.global_avg_pool(x, mask=mask), _MASKED_BLENDING)


@layer(rowwise=True)
def global_max_pool(*, name: str | None = None) -> Forward:
    """Each channel's maximum over space or time, called as `layer(x, mask=m)`."""
    return Declared(lambda ctx, x, mask=None: F.global_max_pool(x, mask=mask), _MASKED_BLENDING)


@layer(rowwise=True)
def global_lp_pool(*, p: float = 2.0, name: str | None = None) -> Forward:
    """Each channel's p-norm over space or time, called as `layer(x, mask=m)`."""
    checks.norm_order(p)
    return Declared(
        lambda ctx, x, mask=None: F.global_lp_pool(x, p=p, mask=mask), Traits(masks=("mask",))
    )
