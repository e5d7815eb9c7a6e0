"""Changes of shape that leave the batch axis alone."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from nnkit import checks
from nnkit.checks import Ints
from nnkit.errors import BadValueError
from nnkit.functional.arrays import at_least, floating, wide
from nnkit.functional.windows import Padding, explicit_padding, per_axis, spatial_rank

PAD_MODES = ("constant", "reflect", "edge", "wrap")
RESIZE_METHODS = ("nearest", "linear", "cubic")


def reshape(x: ArrayLike, shape: Ints) -> Array:
    """Give each example the new `shape`, in which one size may be -1."""
    x = at_least(jnp.asarray(x), 1, "(batch, ...)")
    sizes = checks.integers("shape", shape, minimum=-1)
    total, known = math.prod(x.shape[1:]), math.prod(size for size in sizes if size != -1)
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
    x = at_least(jnp.asarray(x), 2, "(batch, *spatial, channels)")
    widths = [(0, 0), *explicit_padding(padding, max(x.ndim - 2, 1)), (0, 0)][: x.ndim]
    if checks.choice("mode", mode, PAD_MODES) == "constant":
        if not jnp.issubdtype(x.dtype, jnp.floating) and not float(value).is_integer():
            x = floating(x)
        return jnp.pad(x, widths, constant_values=jnp.asarray(value, x.dtype))
    if value != 0:
        raise BadValueError(f'value={value} applies only to mode="constant", got mode={mode!r}.')
    return jnp.pad(x, widths, mode)


def resize(x: ArrayLike, size: Ints, *, method: str = "linear", antialias: bool = False) -> Array:
    """Resample the spatial axes to `size`, by "nearest", "linear" or "cubic" interpolation.

    Pixels are areas, as with PyTorch's `align_corners=False` and its "nearest-exact". "cubic"
    is Keys's kernel with `a = -0.5`, which PyTorch uses only together with `antialias`.
    """
    x = floating(x)
    sizes = per_axis("size", size, spatial_rank(x, size))
    if checks.choice("method", method, RESIZE_METHODS) != "nearest":
        shape = (x.shape[0], *sizes, x.shape[-1])
        return jax.image.resize(wide(x), shape, method, antialias).astype(x.dtype)
    if antialias:
        raise BadValueError('antialias does not apply to method="nearest".')
    # In integers, because jax.image rounds in float32 and so misses some pixel borders.
    for axis, new in enumerate(sizes, start=1):
        x = jnp.take(x, (2 * np.arange(new) + 1) * x.shape[axis] // (2 * new), axis)
    return x
