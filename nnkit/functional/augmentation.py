"""Random changes to training data. Each example gets random numbers of its own."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from nnkit import checks
from nnkit.checks import Ints
from nnkit.errors import BadValueError
from nnkit.functional import random
from nnkit.functional.arrays import append_axes, floating, wide, with_min_rank
from nnkit.functional.shapes import pad
from nnkit.functional.windows import Padding, per_axis, spatial_rank

_MAX_LOG_STRETCH = math.log(3.3) / 2  # of one side of an erased box


def gaussian_noise(key: Array, x: ArrayLike, std: float) -> Array:
    """Add normal noise of deviation `std` to each element."""
    x = with_min_rank(floating(x), 1, "(batch, ...)")
    noise = checks.number("std", std, 0, ends="[)") * random.normal(key, x.shape)
    return (wide(x) + noise.astype(wide(x).dtype)).astype(x.dtype)


def flipped_axes(x: Array, axis: Ints) -> tuple[int, ...]:
    axes = checks.axes(checks.integers("axis", axis, minimum=None), x.ndim)
    if 0 in axes:
        raise BadValueError(
            f"axis {axis} is the batch axis of shape {x.shape}. Name an axis of the examples."
        )
    return axes


def random_flip(key: Array, x: ArrayLike, axis: Ints = -2) -> Array:
    """Reverse half of the examples along `axis`, by default an image's width.

    Several axes are flipped independently.
    """
    x = jnp.asarray(x)
    axes = flipped_axes(x, axis)
    flips = random.uniform(key, (x.shape[0], len(axes))) < 0.5
    for number, flipped in enumerate(axes):
        x = jnp.where(append_axes(flips[:, number], x.ndim), jnp.flip(x, flipped), x)
    return x


def _pad_for_crop(x: ArrayLike, size: Ints, padding: Padding) -> tuple[Array, tuple[int, ...]]:
    """The padded input, and the crop's size on each spatial axis."""
    x = jnp.asarray(x)
    sizes = per_axis("size", size, spatial_rank(x, size))
    padded = pad(x, padding)
    if any(wanted > length for wanted, length in zip(sizes, padded.shape[1:-1], strict=True)):
        raise BadValueError(
            f"A crop of size {sizes} does not fit the spatial shape {x.shape[1:-1]} with padding "
            f"{padding!r}. Use a smaller size or more padding; channels come last."
        )
    return padded, sizes


def central_crop(x: ArrayLike, size: Ints, padding: Padding) -> Array:
    """What stands for `random_crop` in inference."""
    padded, sizes = _pad_for_crop(x, size, padding)
    for axis, wanted in enumerate(sizes, start=1):
        start = (padded.shape[axis] - wanted) // 2
        padded = jax.lax.slice_in_dim(padded, start, start + wanted, axis=axis)
    return padded


def random_crop(key: Array, x: ArrayLike, size: Ints, *, padding: Padding = 0) -> Array:
    """Pad the spatial axes with zeros, and cut from each example a part of this `size`."""
    padded, sizes = _pad_for_crop(x, size, padding)
    numbers = random.uniform(key, (padded.shape[0], len(sizes)))
    starts = [
        random.uniform_to_index(numbers[:, axis], padded.shape[axis + 1] - wanted + 1)
        for axis, wanted in enumerate(sizes)
    ]

    def cut(example: Array, starts: list[Array]) -> Array:
        return jax.lax.dynamic_slice(example, [*starts, jnp.int32(0)], (*sizes, example.shape[-1]))

    return jax.vmap(cut)(padded, starts)


def checked_area(area: Sequence[float]) -> tuple[float, float]:
    if not isinstance(area, tuple | list) or len(area) != 2:
        raise BadValueError(f"area must be a pair (smallest, largest) of shares, got {area!r}.")
    smallest = checks.number("The smallest area", area[0], 0, 1, "(]")
    return smallest, checks.number("The largest area", area[1], smallest, 1, "[]")


def _box_sides(areas: Array, numbers: Array) -> Array:
    """The sides of boxes with these `areas`, `(batch, axes)`, all as fractions of the example's.

    The uniform `numbers` choose the aspect ratio, among those with which the box fits.
    """
    log_side = jnp.log(areas) / numbers.shape[1]
    stretch = numbers - jnp.roll(numbers, 1, axis=1)  # these sum to zero
    return jnp.exp(log_side + stretch * jnp.minimum(-log_side, _MAX_LOG_STRETCH))


def random_boxes(lengths: Sequence[int], sides: Array, places: Array, least: int) -> Array:
    """Bools of shape `(batch, *lengths)` that mark one box in each example.

    `sides` are fractions of `lengths`, but at least `least` pixels. `places` are uniform numbers
    that position the boxes. Both are `(batch, axes)`.
    """
    boxes = jnp.ones(sides.shape[0], bool)
    for axis, length in enumerate(lengths):
        side = jnp.clip(jnp.round(sides[:, axis] * length).astype(jnp.int32), least, length)
        start = random.uniform_to_index(places[:, axis], length - side + 1)
        offsets = jnp.arange(length, dtype=jnp.int32)[None] - start[:, None]
        inside = (offsets >= 0) & (offsets < side[:, None])
        boxes = boxes[..., None] & jnp.expand_dims(inside, range(1, axis + 1))
    return boxes


def random_erase(
    key: Array, x: ArrayLike, rate: float = 0.25, *, area: Sequence[float] = (0.02, 0.33)
) -> Array:
    """In a share `rate` of the examples, set a box to zero in all channels.

    The box covers a share of the example that is uniform within `area`. Its sides, as shares of
    the example's, differ by a factor of at most 3.3.
    """
    x = jnp.asarray(x)
    rank = spatial_rank(x)
    smallest, largest = checked_area(area)
    numbers = random.uniform(key, (x.shape[0], 2 + 2 * rank))
    chances, areas, aspects, places = jnp.split(numbers, [1, 2, 2 + rank], axis=1)
    sides = _box_sides(smallest + (largest - smallest) * areas, aspects)
    chosen = chances < checks.number("rate", rate, 0, 1, "[]")
    boxes = random_boxes(x.shape[1:-1], sides, places, least=1)
    return jnp.where(append_axes(chosen, x.ndim) & boxes[..., None], jnp.zeros((), x.dtype), x)


def check_affine_ranges(degrees: float, shift: float, zoom: float) -> None:
    checks.number("degrees", degrees, 0, 180, "[]")
    checks.number("shift, a share of the image's size,", shift, 0, 1, "[]")
    checks.rate(zoom, "zoom")


def check_images(x: Array) -> None:
    spatial_rank(x, (1, 1))


def _sample_bilinear(image: Array, rows: Array, columns: Array) -> Array:
    """Interpolate an image at fractional coordinates, with zeros around it."""
    height, width, channels = image.shape
    # With a border of zeros, a point outside needs no mask: it is moved onto the border.
    pixels = jnp.pad(image, ((1, 2), (1, 2), (0, 0))).reshape(-1, channels)
    rows = jnp.clip(rows + 1, 0, height + 1)
    columns = jnp.clip(columns + 1, 0, width + 1)
    corners = rows.astype(jnp.int32) * (width + 3) + columns.astype(jnp.int32)
    down = (rows - jnp.floor(rows)).astype(image.dtype)[..., None]
    right = (columns - jnp.floor(columns)).astype(image.dtype)[..., None]

    def along_a_row(starts: Array) -> Array:
        first = pixels.at[starts].get(mode="promise_in_bounds", wrap_negative_indices=False)
        second = pixels.at[starts + 1].get(mode="promise_in_bounds", wrap_negative_indices=False)
        return (1 - right) * first + right * second

    return (1 - down) * along_a_row(corners) + down * along_a_row(corners + width + 3)


def _warp(image: Array, angle: Array, shifts: Array, factor: Array) -> Array:
    """Rotate one image by `angle`, zoom it by `factor`, and shift it."""
    height, width, _ = image.shape
    rows, columns = jnp.indices((height, width), jnp.float32)
    down = (rows - (height - 1) / 2 - shifts[0] * height) / factor
    right = (columns - (width - 1) / 2 - shifts[1] * width) / factor
    source_rows = jnp.cos(angle) * down + jnp.sin(angle) * right + (height - 1) / 2
    source_columns = jnp.cos(angle) * right - jnp.sin(angle) * down + (width - 1) / 2
    return _sample_bilinear(image, source_rows, source_columns)


def random_affine(
    key: Array, x: ArrayLike, *, degrees: float = 0, shift: float = 0, zoom: float = 0
) -> Array:
    """Rotate and zoom each image of `(batch, height, width, channels)` about its centre, and shift it.

    The angle is uniform within `degrees` either way, the magnification within `zoom` of 1, and the
    shift on each axis within that share of its length. Values are bilinear, and zero outside.
    """
    x = floating(x)
    check_images(x)
    check_affine_ranges(degrees, shift, zoom)
    amounts = 2 * random.uniform(key, (x.shape[0], 4)) - 1
    angles = amounts[:, 0] * math.radians(degrees)
    shifts = amounts[:, 1:3] * float(shift)
    factors = 1 + amounts[:, 3] * float(zoom)
    return jax.vmap(_warp)(wide(x), angles, shifts, factors).astype(x.dtype)
