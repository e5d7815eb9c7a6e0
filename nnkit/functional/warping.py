"""Turning, shifting and zooming images, each by its own random amounts."""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from nnkit import checks
from nnkit.functional import draws
from nnkit.functional.arrays import floating, wide
from nnkit.functional.windows import spatial_rank


def check_ranges(degrees: float, shift: float, zoom: float) -> None:
    checks.number("degrees", degrees, 0, 180, "[]")
    checks.number("shift, a share of the image's size,", shift, 0, 1, "[]")
    checks.rate(zoom, "zoom")


def check_images(x: Array) -> None:
    spatial_rank(x, (1, 1))


def _sampled(image: Array, rows: Array, columns: Array) -> Array:
    """An image's bilinear values at these places, with zeros around it."""
    height, width, channels = image.shape
    # With a border of zeros, a place outside needs no mask: it is moved onto the border.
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


def _warped(image: Array, angle: Array, shifts: Array, factor: Array) -> Array:
    height, width, _ = image.shape
    rows, columns = jnp.indices((height, width), jnp.float32)
    down = (rows - (height - 1) / 2 - shifts[0] * height) / factor
    right = (columns - (width - 1) / 2 - shifts[1] * width) / factor
    source_rows = jnp.cos(angle) * down + jnp.sin(angle) * right + (height - 1) / 2
    source_columns = jnp.cos(angle) * right - jnp.sin(angle) * down + (width - 1) / 2
    return _sampled(image, source_rows, source_columns)


def random_affine(
    key: Array, x: ArrayLike, *, degrees: float = 0, shift: float = 0, zoom: float = 0
) -> Array:
    """Turn and zoom each image of `(batch, height, width, channels)` about its centre, and shift it.

    The angle is uniform within `degrees` either way, the magnification within `zoom` of 1, and the
    shift on each axis within that share of its length. Values are bilinear, and zero outside.
    """
    x = floating(x)
    check_images(x)
    check_ranges(degrees, shift, zoom)
    amounts = 2 * draws.uniform(key, (x.shape[0], 4)) - 1
    angles = amounts[:, 0] * math.radians(degrees)
    shifts = amounts[:, 1:3] * float(shift)
    factors = 1 + amounts[:, 3] * float(zoom)
    return jax.vmap(_warped)(wide(x), angles, shifts, factors).astype(x.dtype)
