"""Changes of shape that leave the batch axis alone."""

import math

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from nnkit import checks
from nnkit.checks import Ints
from nnkit.errors import BadValueError
from nnkit.functional.arrays import floating, is_static, wide, with_min_rank
from nnkit.functional.kernels import pooling as tuned
from nnkit.functional.kernels.variants import Kernel
from nnkit.functional.resampling import Interpolation, resample
from nnkit.functional.windows import Padding, explicit_padding, per_axis, spatial_rank

PAD_MODES = ("constant", "reflect", "edge", "wrap")
RESIZE_METHODS = ("nearest", "linear", "cubic")

_RESIZE_AXIS = Kernel(resample, default=[tuned.GATHERED_SUMS])


def reshape(x: ArrayLike, shape: Ints) -> Array:
    """Give each example the new `shape`, in which one size may be -1."""
    x = with_min_rank(jnp.asarray(x), 1, "(batch, ...)")
    sizes = checks.integers("shape", shape, minimum=-1)
    total = math.prod(x.shape[1:])
    known = math.prod(size for size in sizes if size != -1)
    resolved = [total // max(known, 1) if size == -1 else size for size in sizes]
    if sizes.count(-1) > 1 or math.prod(resolved) != total:
        raise BadValueError(
            f"Cannot reshape examples of shape {x.shape[1:]} to {sizes}. "
            "The shape leaves out the batch axis."
        )
    return x.reshape(x.shape[0], *resolved)


def flatten(x: ArrayLike) -> Array:
    """Make each example a vector. Channels vary fastest, unlike in a channels-first library."""
    return reshape(x, -1)


def pad(x: ArrayLike, padding: Padding, *, mode: str = "constant", value: float = 0) -> Array:
    """Pad the spatial axes, or the time axis of an input of shape `(batch, time)`.

    `padding` is an int, or an int or a `(before, after)` pair for each axis. `mode` is
    "constant" (with `value`), "reflect", "edge" or "wrap".
    """
    x = with_min_rank(jnp.asarray(x), 2, "(batch, *spatial, channels)")
    widths = [(0, 0), *explicit_padding(padding, max(x.ndim - 2, 1)), (0, 0)][: x.ndim]
    if checks.choice("mode", mode, PAD_MODES) == "constant":
        if not jnp.issubdtype(x.dtype, jnp.floating) and not float(value).is_integer():
            x = floating(x)
        return jnp.pad(x, widths, constant_values=jnp.asarray(value, x.dtype))
    if value != 0:
        raise BadValueError(f'value={value} applies only to mode="constant", got mode={mode!r}.')
    return jnp.pad(x, widths, mode)


def pixel_shuffle(x: ArrayLike, factor: Ints) -> Array:
    """Move channels into space: each spatial axis grows by `factor`. The order is PyTorch's.

    >>> F.pixel_shuffle(jnp.arange(4).reshape(1, 1, 1, 4), 2)[0, :, :, 0].tolist()
    [[0, 1], [2, 3]]
    """
    x = jnp.asarray(x)
    rank = spatial_rank(x, factor)
    factors = per_axis("factor", factor, rank)
    checks.divides("The pixels of a block", math.prod(factors), "the channels", x.shape[-1])
    channels = x.shape[-1] // math.prod(factors)
    blocks = x.reshape(*x.shape[:-1], channels, *factors)
    # Each axis of a block goes behind its spatial axis.
    blocks = jnp.moveaxis(blocks, range(rank + 2, 2 * rank + 2), range(2, 2 * rank + 1, 2))
    lengths = [length * times for length, times in zip(x.shape[1:-1], factors, strict=True)]
    return blocks.reshape(x.shape[0], *lengths, channels)


def check_resizing(method: str, antialias: bool, align_corners: bool) -> None:
    checks.choice("method", method, RESIZE_METHODS)
    if method == "nearest" and (antialias or align_corners):
        option = "antialias" if antialias else "align_corners"
        raise BadValueError(f'{option} does not apply to method="nearest".')
    if antialias and align_corners:
        raise BadValueError(
            "antialias takes pixels as areas and align_corners as points: pick one."
        )


def resize(
    x: ArrayLike,
    size: Ints,
    *,
    method: str = "linear",
    antialias: bool = False,
    align_corners: bool = False,
) -> Array:
    """Resample the spatial axes to `size`, by "nearest", "linear" or "cubic" interpolation.

    Pixels are areas, as with PyTorch's `align_corners=False` and its "nearest-exact". "cubic"
    is Keys's kernel with `a = -0.5`, which PyTorch uses only together with `antialias`. A NaN
    reaches only the pixels that give it a weight.

    With `align_corners`, pixels are points, and those in the corners keep their values. The result
    is PyTorch's, also for "cubic", which then has `a = -0.75`.
    """
    x = floating(x)
    sizes = per_axis("size", size, spatial_rank(x, size))
    check_resizing(method, antialias, align_corners)
    steps = [
        Interpolation(axis, x.shape[axis], new, method, antialias, align_corners)
        for axis, new in enumerate(sizes, start=1)
        if x.shape[axis] != new
    ]
    # Inner axes are the slow ones to gather along, so they go where the array is smallest.
    shrinking = [step for step in steps if is_static(step.old) and step.new < step.old]
    growing = [step for step in reversed(steps) if step not in shrinking]
    y = wide(x)
    for step in shrinking + growing:
        y = _RESIZE_AXIS(step, y)
    return y.astype(x.dtype)
