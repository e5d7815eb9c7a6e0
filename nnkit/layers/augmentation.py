"""Augmentation layers. They act in training alone, with a draw for each example."""

from collections.abc import Callable, Sequence
from functools import partial

from jax import Array

from nnkit import checks
from nnkit import functional as F
from nnkit.checks import Ints
from nnkit.functional.augmentation import (
    central_crop,
    check_affine_ranges,
    check_images,
    checked_area,
    flipped_axes,
)
from nnkit.functional.windows import Padding, check_options, explicit_padding, spatial_rank
from nnkit.graph.context import Context, Forward
from nnkit.graph.definitions import layer
from nnkit.graph.traits import Declared, Traits, Values


def _in_training(
    change: Callable[[Array, Array], Array],
    values: Values,
    check: Callable[[Array], object] = lambda x: None,
    active: bool = True,
) -> Forward:
    """`check` refuses in inference, and so at `init`, an input that training would."""

    def forward(ctx: Context, x: Array) -> Array:
        check(x)
        return change(ctx.key(), x) if ctx.training and active else x

    return Declared(forward, Traits(values=values, draws_by_row=True))


@layer(rowwise=True)
def gaussian_noise(std: float, *, name: str | None = None) -> Forward:
    """Add normal noise of deviation `std` to each element."""
    std = checks.number("std", std, 0, ends="[)")
    return _in_training(partial(F.gaussian_noise, std=std), Values.BLENDED, active=std > 0)


@layer(rowwise=True)
def random_flip(axis: Ints = -2, *, name: str | None = None) -> Forward:
    """Reverse half of the examples along `axis`, by default an image's width.

    Several axes are flipped independently.
    """
    checks.integers("axis", axis, minimum=None)
    flip = partial(F.random_flip, axis=axis)
    return _in_training(flip, Values.MOVED, partial(flipped_axes, axis=axis))


@layer(rowwise=True)
def random_crop(size: Ints, *, padding: Padding = 0, name: str | None = None) -> Forward:
    """Pad the spatial axes with zeros, and cut out a part of this `size`: in inference, the centre."""
    explicit_padding(padding, len(padding) if isinstance(padding, tuple | list) else 1)
    check_options(padding, size)

    def forward(ctx: Context, x: Array) -> Array:
        if ctx.training:
            return F.random_crop(ctx.key(), x, size, padding=padding)
        return central_crop(x, size, padding)

    return Declared(forward, Traits(values=Values.BLENDED, draws_by_row=True))


@layer(rowwise=True)
def random_affine(
    *, degrees: float = 0, shift: float = 0, zoom: float = 0, name: str | None = None
) -> Forward:
    """Turn, zoom and shift each image of `(batch, height, width, channels)`.

    The angle is uniform within `degrees` either way, the magnification within `zoom` of 1, and the
    shift on each axis within that share of its length. Values are bilinear, and zero outside.
    """
    check_affine_ranges(degrees, shift, zoom)
    warp = partial(F.random_affine, degrees=degrees, shift=shift, zoom=zoom)
    return _in_training(warp, Values.BLENDED, check_images, active=any((degrees, shift, zoom)))


@layer(rowwise=True)
def random_erase(
    rate: float = 0.25, *, area: Sequence[float] = (0.02, 0.33), name: str | None = None
) -> Forward:
    """In a share `rate` of the examples, zero a box whose share of the example is within `area`."""
    rate = checks.number("rate", rate, 0, 1, "[]")
    erase = partial(F.random_erase, rate=rate, area=checked_area(area))
    return _in_training(erase, Values.BLENDED, spatial_rank, active=rate > 0)
