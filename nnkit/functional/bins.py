"""Which pixels of an axis go into each bin or window of a pool."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from nnkit.functional.taps import Table, Taps
from nnkit.functional.windows import Window


def _taps(places: Table, real: Table, averaged: bool) -> Taps:
    """A place that is not real repeats the last one that is, with no weight."""
    xp = np if isinstance(places, np.ndarray) else jnp
    last = xp.where(real, places, -1).max(axis=1, keepdims=True)
    counted = real.astype(float)
    weights = counted / (counted.sum(axis=1, keepdims=True) if averaged else 1)
    return Taps(xp.where(real, places, last).astype(np.int32), weights)


class Bins(NamedTuple):
    """Bin `i` of `new` is `[floor(i old / new), ceil((i + 1) old / new))`."""

    axis: int
    old: int
    new: int
    averaged: bool = False

    def taps(self) -> Taps:
        """NumPy tables, or traced ones if the old length is symbolic."""
        xp = np if isinstance(self.old, int) else jnp
        edges = xp.arange(self.new + 1) * self.old
        starts = edges[:-1, None] // self.new
        ends = -(-edges[1:, None] // self.new)
        widest = (ends - starts).max() if xp is np else self.old // self.new + 2
        places = starts + xp.arange(widest)[None]
        return _taps(places, places < ends, self.averaged)


class Slide(NamedTuple):
    """The places of a window as it slides along one axis of an input."""

    axis: int
    old: int
    window: Window
    averaged: bool = False

    def places(self) -> tuple[np.ndarray, np.ndarray]:
        """Each window's pixels, and which of them are no padding."""
        spatial = self.axis - 1
        window = self.window
        outputs = window.output([self.old] * len(window.size))[spatial]
        starts = np.arange(outputs) * window.strides[spatial] - window.padding[spatial][0]
        places = starts[:, None] + np.arange(window.size[spatial]) * window.dilation[spatial]
        return places, (places >= 0) & (places < self.old)

    def taps(self) -> Taps:
        return _taps(*self.places(), self.averaged)
