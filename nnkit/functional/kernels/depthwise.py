"""Depthwise convolution as a sum of shifted products: XLA's is up to 100 times slower on CPU."""

import math
from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnkit.functional.arrays import wide
from nnkit.functional.correlation import Geometry
from nnkit.functional.derivatives import with_reverse_rule
from nnkit.functional.kernels.forms import Form
from nnkit.functional.windows import Window, spans_of

_MOST_PLACES = 49  # each place of a kernel is a term of the compiled program


def _sum_of_taps(window: Window, x: Array, kernel: Array) -> Array:
    """For a `kernel` of shape `(*window, 1, channels)`."""
    rank = len(window.size)
    factors = jnp.expand_dims(wide(kernel), range(rank, 2 * rank))
    terms = (wide(tap) * factors[place] for place, tap in window.taps(x))
    return reduce(jnp.add, terms).astype(x.dtype)


def _kernel_gradient(window: Window, x: Array, cotangent: Array) -> Array:
    """Of shape `(places, channels)`. Unrolled, XLA would recompute the operands at each place."""
    padded = window.pad(x)
    strides = (1, *window.strides, 1)
    reach = spans_of(cotangent.shape, strides)

    def at(start: Array) -> Array:
        covered = jax.lax.dynamic_slice(padded, start, reach, allow_negative_indices=False)
        tap = jax.lax.slice(covered, (0,) * x.ndim, reach, strides)
        return (wide(tap) * cotangent).sum(range(x.ndim - 1))

    places = np.array(list(np.ndindex(1, *window.size, 1)))
    sums: Array = jax.lax.map(at, (places * [(1, *window.dilation, 1)]).astype(np.int32))
    return sums


def _input_gradient(window: Window, x: Array, kernel: Array, cotangent: Array) -> Array:
    reaches = spans_of(cotangent.shape[1:-1], window.strides)
    axes = zip(x.shape[1:-1], reaches, window.spans, window.strides, window.padding, strict=True)
    widths = [
        (span - 1 - before, length + before - reach, stride - 1)
        for length, reach, span, stride, (before, _) in axes
    ]
    rank = len(widths)
    spread = jax.lax.pad(cotangent, jnp.zeros((), x.dtype), [(0, 0, 0), *widths, (0, 0, 0)])
    adjoint = Window(window.size, (1,) * rank, window.dilation, ((0, 0),) * rank)
    return _sum_of_taps(adjoint, spread, jnp.flip(kernel, range(rank)))


def _backward(window: Window, saved: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    x, kernel = saved
    to_kernel = _kernel_gradient(window, x, wide(cotangent)).reshape(kernel.shape).astype(x.dtype)
    return _input_gradient(window, x, kernel, cotangent), to_kernel


_ruled = with_reverse_rule(
    _sum_of_taps, lambda window, *arrays: (_sum_of_taps(window, *arrays), arrays), _backward
)


def _is_depthwise(geometry: Geometry, x: Array, kernel: Array) -> bool:
    small = math.prod(kernel.shape[:-2]) <= _MOST_PLACES
    return geometry.groups == x.shape[-1] > 1 and small and not geometry.dilates_input


def _shifted_products(geometry: Geometry, x: Array, kernel: Array) -> Array:
    repeated = jnp.repeat(x, kernel.shape[-1] // geometry.groups, -1)
    return _ruled(geometry.window(kernel), repeated, kernel)


SHIFTED_PRODUCTS = Form(_shifted_products, _is_depthwise)
