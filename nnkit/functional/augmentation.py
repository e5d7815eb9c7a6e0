"""Random changes to training data. Each example has a draw of its own."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from nnkit import checks
from nnkit.checks import Ints
from nnkit.errors import BadValueError
from nnkit.functional import draws
from nnkit.functional.arrays import at_least, floating, trailing, wide
from nnkit.functional.shapes import pad
from nnkit.functional.windows import Padding, per_axis, spatial_rank

_MOST_STRETCH = math.log(3.3) / 2  # of a side of an erased box, as a logarithm


def gaussian_noise(key: Array, x: ArrayLike, std: float) -> Array:
    """Add normal noise of deviation `std` to each element."""
    x = at_least(floating(x), 1, "(batch, ...)")
    noise = checks.number("std", std, 0, ends="[)") * draws.normal(key, x.shape)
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
    heads = draws.uniform(key, (x.shape[0], len(axes))) < 0.5
    for number, place in enumerate(axes):
        x = jnp.where(trailing(heads[:, number], x.ndim), jnp.flip(x, place), x)
    return x


def _room_to_crop(x: ArrayLike, size: Ints, padding: Padding) -> tuple[Array, tuple[int, ...]]:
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
    padded, sizes = _room_to_crop(x, size, padding)
    for axis, wanted in enumerate(sizes, start=1):
        start = (padded.shape[axis] - wanted) // 2
        padded = jax.lax.slice_in_dim(padded, start, start + wanted, axis=axis)
    return padded


def random_crop(key: Array, x: ArrayLike, size: Ints, *, padding: Padding = 0) -> Array:
    """Pad the spatial axes with zeros, and cut from each example a part of this `size`."""
    padded, sizes = _room_to_crop(x, size, padding)
    shares = draws.uniform(key, (padded.shape[0], len(sizes)))
    starts = [
        draws.below(shares[:, axis], padded.shape[axis + 1] - wanted + 1)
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


def _side_shares(areas: Array, shares: Array) -> Array:
    """The share of each axis in a box that fits, `(batch, axes)`. They multiply to `areas`."""
    log_side = jnp.log(areas) / shares.shape[1]
    stretch = shares - jnp.roll(shares, 1, axis=1)  # these sum to zero
    return jnp.exp(log_side + stretch * jnp.minimum(-log_side, _MOST_STRETCH))


def random_boxes(lengths: Sequence[int], sides: Array, places: Array, least: int) -> Array:
    """Bools of shape `(batch, *lengths)` that mark one box an example, at least so long.

    `sides` and `places` are `(batch, axes)`: its shares of the lengths, and uniform numbers.
    """
    boxes = jnp.ones(sides.shape[0], bool)
    for axis, length in enumerate(lengths):
        side = jnp.clip(jnp.round(sides[:, axis] * length).astype(jnp.int32), least, length)
        start = draws.below(places[:, axis], length - side + 1)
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
    numbers = draws.uniform(key, (x.shape[0], 2 + 2 * rank))
    chances, areas, shapes, places = jnp.split(numbers, [1, 2, 2 + rank], axis=1)
    sides = _side_shares(smallest + (largest - smallest) * areas, shapes)
    chosen = chances < checks.number("rate", rate, 0, 1, "[]")
    boxes = random_boxes(x.shape[1:-1], sides, places, least=1)
    return jnp.where(trailing(chosen, x.ndim) & boxes[..., None], jnp.zeros((), x.dtype), x)
