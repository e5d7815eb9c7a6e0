"""The one convolution that all others reduce to."""

from typing import NamedTuple

import jax
from jax import Array

from nnkit.functional.windows import Pairs, Window


class Geometry(NamedTuple):
    """The options of a convolution. A transposed one dilates its input."""

    strides: tuple[int, ...]
    padding: Pairs
    input_dilation: tuple[int, ...]
    kernel_dilation: tuple[int, ...]
    groups: int

    @property
    def dilates_input(self) -> bool:
        return max(self.input_dilation) > 1

    def window(self, kernel: Array) -> Window:
        return Window(kernel.shape[:-2], self.strides, self.kernel_dilation, self.padding)


def correlate(geometry: Geometry, x: Array, kernel: Array) -> Array:
    """Slide `kernel`, `(*spatial, in/groups, out)`, over `x`, `(batch, *spatial, in)`."""
    rank = x.ndim - 2
    data_axes = (0, rank + 1, *range(1, rank + 1))
    kernel_axes = (rank + 1, rank, *range(rank))
    return jax.lax.conv_general_dilated(
        x,
        kernel,
        geometry.strides,
        geometry.padding,
        geometry.input_dilation,
        geometry.kernel_dilation,
        jax.lax.ConvDimensionNumbers(data_axes, kernel_axes, data_axes),
        geometry.groups,
    )
