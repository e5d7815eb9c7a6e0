"""Sums over windows that overlap, an axis at a time: on CPU, XLA's own have a slow gradient."""

from jax import Array

from nnkit.functional.bins import Slide
from nnkit.functional.kernels.forms import Form, fixed
from nnkit.functional.kernels.gathers import GATHERS
from nnkit.functional.windows import Window


def _axis_by_axis(options: tuple[Window, bool], x: Array) -> Array:
    window, averaged = options
    for axis in range(1, x.ndim - 1):
        x = GATHERS.run(Slide(axis, x.shape[axis], window, averaged), x)
    return x


def _overlaps(options: tuple[Window, bool], x: Array) -> bool:
    return fixed(*x.shape[1:-1]) and options[0].spans != options[0].strides


GATHERED_WINDOWS = Form(_axis_by_axis, _overlaps)
