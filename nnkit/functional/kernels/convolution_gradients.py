"""The convolution with a gradient that stays on XLA's fast paths.

XLA's CPU backend brings convolutions into its fast layout only outside loops, and JAX's own
gradient uses other layouts: in `lax.scan` it runs 15 to 30 times slower. The forms here spell
both backward convolutions channels-last.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from nnkit.functional.arrays import wide
from nnkit.functional.correlation import Geometry, correlate
from nnkit.functional.derivatives import with_reverse_rule
from nnkit.functional.kernels.forms import Form, fixed, kernel
from nnkit.functional.windows import spans_of

Gradients = tuple[Array, Array]  # of the input and of the kernel

PART_VALUES = 1 << 18  # of the input and the cotangent together


def _mirrored(weights: Array, groups: int) -> Array:
    """The adjoint's kernel: flipped in space, with each group's inputs and outputs exchanged."""
    *size, group_in, out = weights.shape
    grouped = jnp.flip(weights, range(len(size))).reshape(*size, group_in, groups, out // groups)
    return grouped.swapaxes(-1, -3).reshape(*size, out // groups, groups * group_in)


def _adjoint(geometry: Geometry, x: Array, weights: Array, y: Array) -> Geometry:
    """The convolution that leads from the output `y` back to the shape of `x`."""
    axes = zip(
        spans_of(x.shape[1:-1], geometry.input_dilation),
        spans_of(weights.shape[:-2], geometry.kernel_dilation),
        spans_of(y.shape[1:-1], geometry.strides),
        geometry.padding,
        strict=True,
    )
    padding = tuple(
        (span - 1 - before, x_span - y_span + before) for x_span, span, y_span, (before, _) in axes
    )
    return geometry._replace(
        strides=geometry.input_dilation, padding=padding, input_dilation=geometry.strides
    )


def _kernel_gradient(geometry: Geometry, x: Array, weights: Array, cotangent: Array) -> Array:
    """A convolution in which the batch is the summed axis, and the cotangent the kernel."""
    group_in = weights.shape[-2]
    swapped = x.reshape(*x.shape[:-1], geometry.groups, group_in).swapaxes(0, -1)
    swapped = swapped.reshape(group_in, *x.shape[1:-1], geometry.groups * x.shape[0])
    adjoint = _adjoint(geometry, x, weights, cotangent)
    axes = zip(geometry.padding, geometry.window(weights).spans, adjoint.padding, strict=True)
    padding = tuple((before, span - 1 - after) for (before, _), span, (_, after) in axes)
    across = geometry._replace(
        strides=geometry.kernel_dilation, padding=padding, kernel_dilation=geometry.strides
    )
    return jnp.moveaxis(correlate(across, swapped, jnp.moveaxis(cotangent, 0, -2)), 0, -2)


def _kernel_gradient_in_parts(
    geometry: Geometry, x: Array, weights: Array, cotangent: Array
) -> Array:
    """The same, summed over parts of the batch whose transposes stay in the cache."""
    rows = x.shape[0]
    values = x.size + cotangent.size
    if not fixed(rows, values) or values <= 2 * PART_VALUES:
        return _kernel_gradient(geometry, x, weights, cotangent)
    # Each part adds to the whole gradient, so it must be the larger.
    size = min(rows, max(1, max(PART_VALUES, 2 * weights.size) * rows // values))

    def add(total: Array, start: Array | int, size: int = size) -> tuple[Array, None]:
        part, to_part = (jax.lax.dynamic_slice_in_dim(a, start, size) for a in (x, cotangent))
        return total + wide(_kernel_gradient(geometry, part, weights, to_part)), None

    whole = rows - rows % size
    total, _ = jax.lax.scan(add, jnp.zeros_like(wide(weights)), jnp.arange(0, whole, size))
    if whole < rows:
        total, _ = add(total, whole, rows - whole)
    return total.astype(weights.dtype)


def _channels_last(geometry: Geometry, x: Array, weights: Array, cotangent: Array) -> Gradients:
    adjoint = _adjoint(geometry, x, weights, cotangent)
    to_x = correlate(adjoint, cotangent, _mirrored(weights, geometry.groups))
    return to_x, _kernel_gradient_in_parts(geometry, x, weights, cotangent)


def _through_adjoint(geometry: Geometry, x: Array, weights: Array, cotangent: Array) -> Gradients:
    adjoint = _adjoint(geometry, x, weights, cotangent)
    mirrored = _mirrored(weights, geometry.groups)
    to_mirrored = _kernel_gradient_in_parts(adjoint, cotangent, mirrored, x)
    return correlate(adjoint, cotangent, mirrored), _mirrored(to_mirrored, geometry.groups)


def _grows(geometry: Geometry, x: Array, weights: Array, cotangent: Array) -> bool:
    before = math.prod(x.shape[1:-1])
    after = math.prod(cotangent.shape[1:-1])
    return fixed(before, after) and after > before


def _by_jax(geometry: Geometry, x: Array, weights: Array, cotangent: Array) -> Gradients:
    to_x, to_weights = jax.vjp(partial(correlate, geometry), x, weights)[1](cotangent)
    return to_x, to_weights


CHANNELS_LAST = Form(_channels_last)

# Given a kernel larger than the input, XLA swaps the two and reverses the window, which on CPU
# runs as a plain loop. In the adjoint's kernel gradient, the larger array is the input already.
THROUGH_ADJOINT = Form(_through_adjoint, _grows)

# XLA hands JAX's gradient of a grouped, transposed convolution to cuDNN in a shape that it refuses.
GROUPED_TRANSPOSE = Form(
    _channels_last, lambda geometry, *_: geometry.groups > 1 and geometry.dilates_input
)

_gradients = kernel(_by_jax, cpu=[THROUGH_ADJOINT, CHANNELS_LAST], default=[GROUPED_TRANSPOSE])

WITH_TUNED_GRADIENTS = Form(
    with_reverse_rule(
        correlate,
        lambda geometry, *arrays: (correlate(geometry, *arrays), arrays),
        lambda geometry, arrays, cotangent: _gradients(geometry, *arrays, cotangent),
    )
)
