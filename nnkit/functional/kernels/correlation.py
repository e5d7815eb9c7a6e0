"""The one convolution that all others reduce to, with a gradient that stays fast in loops.

XLA's CPU backend brings convolutions into its fast layout only outside loops, and JAX's own
gradient uses other layouts: in `lax.scan` it runs 15 to 30 times slower. On CPU the rule below
spells both backward convolutions channels-last.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from nnkit.functional.derivatives import with_reverse_rule
from nnkit.functional.windows import Pairs


class Geometry(NamedTuple):
    strides: tuple[int, ...]
    padding: Pairs
    input_dilation: tuple[int, ...]
    kernel_dilation: tuple[int, ...]
    groups: int


def _plain(geometry: Geometry, x: Array, kernel: Array) -> Array:
    spatial = range(1, x.ndim - 1)
    data = (0, x.ndim - 1, *spatial)
    layout = jax.lax.ConvDimensionNumbers(data, (x.ndim - 1, x.ndim - 2, *range(x.ndim - 2)), data)
    return jax.lax.conv_general_dilated(x, kernel, *geometry[:4], layout, geometry.groups)


def _spans(sizes: tuple[int, ...], dilation: tuple[int, ...]) -> list[int]:
    return [(size - 1) * gap + 1 for size, gap in zip(sizes, dilation, strict=True)]


def _channels_last_gradients(
    geometry: Geometry, x: Array, kernel: Array, cotangent: Array
) -> tuple[Array, Array]:
    strides, padding, input_dilation, kernel_dilation, groups = geometry
    *size, group_in, out = kernel.shape
    axes = list(
        zip(
            _spans(x.shape[1:-1], input_dilation),
            _spans(tuple(size), kernel_dilation),
            _spans(cotangent.shape[1:-1], strides),
            [before for before, _ in padding],
            strict=True,
        )
    )

    mirrored = jnp.flip(kernel, range(len(size))).reshape(*size, group_in, groups, out // groups)
    mirrored = mirrored.swapaxes(-1, -3).reshape(*size, out // groups, groups * group_in)
    pads = tuple((span - 1 - before, n - m + before) for n, span, m, before in axes)
    back = Geometry(input_dilation, pads, strides, kernel_dilation, groups)
    x_gradient = _plain(back, cotangent, mirrored)

    # The batch becomes the summed axis, and the cotangent the kernel.
    swapped = x.reshape(*x.shape[:-1], groups, group_in).swapaxes(0, -1)
    swapped = swapped.reshape(group_in, *x.shape[1:-1], groups * x.shape[0])
    pads = tuple((before, m + span - 1 - n - before) for n, span, m, before in axes)
    across = Geometry(kernel_dilation, pads, input_dilation, strides, groups)
    kernel_gradient = _plain(across, swapped, jnp.moveaxis(cotangent, 0, -2))
    return x_gradient, jnp.moveaxis(kernel_gradient, 0, -2)


def _backward(
    geometry: Geometry, saved: tuple[Array, Array], cotangent: Array
) -> tuple[Array, ...]:
    def native(x: Array, kernel: Array, cotangent: Array) -> tuple[Array, Array]:
        x_gradient, kernel_gradient = jax.vjp(partial(_plain, geometry), x, kernel)[1](cotangent)
        return x_gradient, kernel_gradient

    tuned = partial(_channels_last_gradients, geometry)
    if geometry.groups > 1 and max(geometry.input_dilation) > 1:
        return tuned(*saved, cotangent)  # XLA hands JAX's form to cuDNN in a shape that it refuses
    return jax.lax.platform_dependent(*saved, cotangent, cpu=tuned, default=native)


correlate = with_reverse_rule(
    _plain, lambda geometry, *arrays: (_plain(geometry, *arrays), arrays), _backward
)
