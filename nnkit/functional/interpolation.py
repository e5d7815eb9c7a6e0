"""Which old pixels each new pixel of a resized axis reads, and with what weights."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from nnkit.functional.taps import Taps

_RADII = {"linear": 1, "cubic": 2}


class Resizing(NamedTuple):
    """The resizing of one axis from `old` pixels to `new`."""

    axis: int
    old: int
    new: int
    method: str
    antialias: bool
    align_corners: bool = False

    def taps(self) -> Taps:
        return _taps_of(self)


def _taps_of(resizing: Resizing) -> Taps:
    """NumPy tables, worked out in float64, or traced ones if the old length is symbolic."""
    _, old, new, method, antialias, align_corners = resizing
    xp = np if isinstance(old, int) else jnp
    length = xp.asarray(old).astype(float)
    pixels = xp.arange(new, dtype=float)[:, None]
    if align_corners:
        centers = pixels * (length - 1) / max(new - 1, 1) + 0.5
    else:
        centers = (pixels + 0.5) * length / new
    if method == "nearest":
        return Taps(centers.astype(np.int32), xp.ones_like(centers))

    radius = _RADII[method]
    stretch = xp.maximum(length / new, 1) if antialias else 1
    count = 2 * radius * (old // new + 1 if antialias else 1)
    first = xp.floor(centers + 0.5 - radius * stretch)
    sources = first + xp.arange(count, dtype=float)[None]
    distance = xp.abs(sources + 0.5 - centers) / stretch
    if method == "linear":
        weights = 1 - distance
    else:
        a = -0.75 if align_corners else -0.5
        near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
        far = a * (((distance - 5) * distance + 8) * distance - 4)
        weights = xp.where(distance < 1, near, far)
    weights = xp.where(distance < radius, weights, 0)
    if not align_corners:  # under which the border's pixels repeat
        weights = xp.where((sources >= 0) & (sources < length), weights, 0)
    inside = xp.clip(sources, 0, length - 1).astype(np.int32)
    return Taps(inside, weights / weights.sum(axis=1, keepdims=True))
