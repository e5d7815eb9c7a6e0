"""Convolutions over inputs of shape `(batch, *spatial, channels)`."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from nnkit import checks
from nnkit.checks import Ints
from nnkit.errors import BadValueError
from nnkit.functional.arrays import checked_weight, floating, is_static
from nnkit.functional.kernels import convolution as tuned
from nnkit.functional.kernels.variants import Kernel
from nnkit.functional.linear import add_bias
from nnkit.functional.windows import (
    ConvOptions,
    Padding,
    checked_window,
    correlate,
    per_axis,
    resolve_window,
    spatial_rank,
)

_CORRELATE = Kernel(correlate, cpu=tuned.CPU_VARIANTS, default=[tuned.TUNED_GRADIENTS])


def _checked_kernel(x: Array, kernel: ArrayLike, groups: int) -> Array:
    shape = jnp.shape(kernel)
    if len(shape) < 3:
        raise BadValueError(f"Expected a kernel of shape (*spatial, in/groups, out), got {shape}.")
    spatial_rank(x, shape[:-2])
    checks.divides("groups", checks.integer("groups", groups), "the input channels", x.shape[-1])
    checks.divides("groups", groups, "the output channels", shape[-1])
    return checked_weight("kernel", kernel, (*shape[:-2], x.shape[-1] // groups, shape[-1]), x)


def conv(
    x: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    strides: Ints = 1,
    padding: Padding = "valid",
    dilation: Ints = 1,
    groups: int = 1,
) -> Array:
    """Cross-correlate `x` with a `kernel` of shape `(*spatial, in/groups, out)`.

    `padding` is "valid" (none), "same" (`ceil(length / stride)` outputs, any odd padding going
    after), "causal" (all of it before), an int, or an int or `(before, after)` for each axis.

    >>> x = jnp.array([1.0, 2, 3, 4]).reshape(1, 4, 1)
    >>> F.conv(x, jnp.ones((3, 1, 1)), strides=2, padding="same").ravel().tolist()
    [6.0, 7.0]
    """
    x = floating(x)
    kernel = _checked_kernel(x, kernel, groups)
    window = checked_window(x, kernel.shape[:-2], strides, padding, dilation)
    undilated = (1,) * (x.ndim - 2)
    pads = window.padding
    if not is_static(*sum(pads, ())):  # JAX's convolution takes no symbolic padding
        x = window.pad(x)
        pads = ((0, 0),) * len(pads)
    options = ConvOptions(window.strides, pads, undilated, window.dilation, groups)
    return add_bias(_CORRELATE(options, x, kernel), bias)


def conv_transpose(
    x: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    strides: Ints = 1,
    padding: Padding = "valid",
    dilation: Ints = 1,
    groups: int = 1,
    output_padding: Ints = 0,
) -> Array:
    """The adjoint of `conv`, with a `kernel` of shape `(*spatial, in/groups, out)`.

    `in` counts the channels of `x`. As in PyTorch, `padding` crops the output and `output_padding`
    extends its end. "same" and "causal" give `length * stride` outputs; with "causal", none
    depends on a later input.
    """
    x = floating(x)
    kernel = _checked_kernel(x, kernel, groups)
    rank = x.ndim - 2
    steps = per_axis("strides", strides, rank)
    extras = per_axis("output_padding", output_padding, rank, minimum=0)
    grown = [length * step for length, step in zip(x.shape[1:-1], steps, strict=True)]
    window = resolve_window(grown, kernel.shape[:-2], steps, padding, dilation)
    pads = []
    for axis, (span, (before, after)) in enumerate(zip(window.spans, window.padding, strict=True)):
        if extras[axis] >= max(steps[axis], window.dilation[axis]):
            raise BadValueError(
                f"output_padding {output_padding} must be less than the strides {strides} "
                f"or the dilation {dilation}."
            )
        if padding in ("same", "causal"):
            before = 0 if padding == "causal" else before
            after = span - steps[axis] - before
        if grown[axis] - steps[axis] + span - before - after + extras[axis] < 1:
            raise BadValueError(f"padding {padding!r} crops away the whole output for {x.shape}.")
        pads.append((span - 1 - before, span - 1 - after + extras[axis]))
    options = ConvOptions((1,) * rank, tuple(pads), steps, window.dilation, groups)
    return add_bias(_CORRELATE(options, x, jnp.flip(kernel, range(rank))), bias)


def depthwise_conv(
    x: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    strides: Ints = 1,
    padding: Padding = "valid",
    dilation: Ints = 1,
) -> Array:
    """`conv` with one group a channel: `kernel` is `(*spatial, 1, channels * multiplier)`."""
    x = floating(x)
    spatial_rank(x, jnp.shape(kernel)[:-2])
    groups = x.shape[-1]
    return conv(x, kernel, bias, strides=strides, padding=padding, dilation=dilation, groups=groups)


def separable_conv(
    x: ArrayLike,
    depthwise_kernel: ArrayLike,
    pointwise_kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    strides: Ints = 1,
    padding: Padding = "valid",
    dilation: Ints = 1,
) -> Array:
    """`depthwise_conv`, then `conv` with a `pointwise_kernel` whose spatial sizes are one."""
    x = depthwise_conv(x, depthwise_kernel, strides=strides, padding=padding, dilation=dilation)
    shape = (*[1] * (x.ndim - 2), x.shape[-1], *jnp.shape(pointwise_kernel)[-1:])
    return conv(x, checked_weight("pointwise_kernel", pointwise_kernel, shape, x), bias)
