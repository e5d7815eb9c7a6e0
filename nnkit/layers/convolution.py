"""Convolution layers over `(batch, *spatial, channels)`.

A tuple `kernel_size` fixes the number of spatial axes; an int suits any input. `padding` is
"valid", "same", "causal", an int, or an int or `(before, after)` for each axis. With a built-in
initializer, each group starts as a layer of its own would.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from nnkit import checks, initializers
from nnkit import functional as F
from nnkit.checks import Ints
from nnkit.compiler.independence.proof import is_independent
from nnkit.errors import BadValueError
from nnkit.functional.windows import Padding, check_options, dilated_sizes, per_axis, spatial_rank
from nnkit.graph.context import Context, Forward
from nnkit.graph.definitions import layer
from nnkit.graph.traits import Declared
from nnkit.graph.weights import Weight
from nnkit.initializers import InitializerLike
from nnkit.layers.activations import Activation, activator
from nnkit.layers.common import channels, matrix, optional
from nnkit.weights.low_rank import convolved

WindowOptions = Mapping[str, Any]  # the options `padding`, `strides` and `dilation`
Convolve = Callable[[Context, Array, WindowOptions], Array]


def _kernel(leaf: str, init: InitializerLike) -> Callable[[Context, Array, Ints, int, int], Weight]:
    resolved = initializers.resolve(init)

    def get(ctx: Context, x: Array, size: Ints, features: int, groups: int) -> Weight:
        checks.divides("groups", groups, "the input channels", channels(x))
        spatial = per_axis("kernel_size", size, spatial_rank(x, size))
        shape = (*spatial, channels(x) // groups, features)
        return matrix(leaf, initializers.by_group(resolved, groups))(ctx, shape)

    return get


def _causal_padding(
    x: Array, kernel_size: Ints, window: WindowOptions
) -> list[tuple[int, int]] | None:
    """`(before, after)` for each axis, if each output sees only its own step and earlier ones."""
    rank = spatial_rank(x, kernel_size)
    sizes = per_axis("kernel_size", kernel_size, rank)
    spans = dilated_sizes(sizes, per_axis("dilation", window["dilation"], rank))
    is_pointwise = set(spans) == {1} and isinstance(window["padding"], str)
    if set(checks.integers("strides", window["strides"])) == {1}:
        return (
            [(span - 1, 0) for span in spans]
            if is_pointwise or window["padding"] == "causal"
            else None
        )
    return None


def _with_past(ctx: Context, x: Array, steps: int) -> Array:
    """A chunk behind the last `steps` inputs of the chunks before."""
    past = ctx.cache("inputs", jnp.zeros_like(x, shape=(len(x), steps, *x.shape[2:])))
    x = jnp.concatenate([past, x], axis=1)
    if ctx.time_mask is None:
        ctx.update("inputs", x[:, x.shape[1] - steps :])
    else:
        last = partial(jax.lax.dynamic_slice_in_dim, slice_size=steps)
        ctx.update("inputs", jax.vmap(last)(x, ctx.time_mask.sum(1)))
    return x


def _convolution(
    convolve: Convolve,
    window: WindowOptions,
    activation: Activation,
    kernel_size: Ints | None = None,
    last_kernel: str = "kernel",
) -> Forward:
    """A convolution and its activation, as a layer. With `kernel_size`, a causal one streams."""
    activate, traits = activator(activation)

    def forward(ctx: Context, x: Array) -> Array:
        padding = kernel_size and ctx.streaming and _causal_padding(x, kernel_size, window)
        if not padding:
            return activate(ctx, convolve(ctx, x, window))
        (steps, _), *others = padding
        y = convolve(ctx, _with_past(ctx, x, steps), {**window, "padding": [(0, 0), *others]})
        like = jax.ShapeDtypeStruct(y.shape, y.dtype)
        if callable(activation) and not is_independent(partial(activate, ctx), [like], axis=1):
            raise BadValueError("Its activation may mix positions.")
        return activate(ctx, y)

    return Declared(forward, traits if activation else replace(traits, linear_in=last_kernel))


def _check_groups(features: int, groups: int) -> None:
    checks.divides(
        "groups", checks.integer("groups", groups), "features", checks.integer("features", features)
    )


@layer
def conv(
    features: int,
    kernel_size: Ints,
    *,
    strides: Ints = 1,
    padding: Padding = "valid",
    dilation: Ints = 1,
    groups: int = 1,
    activation: Activation = None,
    use_bias: bool = True,
    kernel_init: InitializerLike = "glorot_uniform",
    bias_init: InitializerLike = "zeros",
    name: str | None = None,
) -> Forward:
    """A convolution, as `functional.conv`.

    Parameters: `kernel` `(*kernel_size, in / groups, features)`, `bias` `(features,)`.
    """
    _check_groups(features, groups)
    window = check_options(padding, kernel_size, strides=strides, dilation=dilation)
    kernel = _kernel("kernel", kernel_init)
    bias = optional("bias", bias_init, use_bias)

    def convolve(ctx: Context, x: Array, window: WindowOptions) -> Array:
        weights = kernel(ctx, x, kernel_size, features, groups)
        return convolved(
            partial(F.conv, x, groups=groups, **window), weights, bias(ctx, (features,)), groups
        )

    return _convolution(convolve, window, activation, kernel_size)


@layer
def conv_transpose(
    features: int,
    kernel_size: Ints,
    *,
    strides: Ints = 1,
    padding: Padding = "valid",
    dilation: Ints = 1,
    groups: int = 1,
    output_padding: Ints = 0,
    activation: Activation = None,
    use_bias: bool = True,
    kernel_init: InitializerLike = "glorot_uniform",
    bias_init: InitializerLike = "zeros",
    name: str | None = None,
) -> Forward:
    """A transposed convolution, as `functional.conv_transpose`.

    Parameters: `kernel` `(*kernel_size, in / groups, features)`, `bias` `(features,)`.
    """
    _check_groups(features, groups)
    checks.integers("output_padding", output_padding, minimum=0)
    window = check_options(padding, kernel_size, strides=strides, dilation=dilation)
    window.update(groups=groups, output_padding=output_padding)
    kernel = _kernel("kernel", kernel_init)
    bias = optional("bias", bias_init, use_bias)

    def convolve(ctx: Context, x: Array, window: WindowOptions) -> Array:
        weights = kernel(ctx, x, kernel_size, features, groups)
        return convolved(
            partial(F.conv_transpose, x, **window), weights, bias(ctx, (features,)), groups
        )

    return _convolution(convolve, window, activation)


@layer
def depthwise_conv(
    kernel_size: Ints,
    *,
    multiplier: int = 1,
    strides: Ints = 1,
    padding: Padding = "valid",
    dilation: Ints = 1,
    activation: Activation = None,
    use_bias: bool = True,
    kernel_init: InitializerLike = "lecun_uniform",
    bias_init: InitializerLike = "zeros",
    name: str | None = None,
) -> Forward:
    """Convolve each channel on its own, into `multiplier` adjacent channels.

    Parameters: `kernel` `(*kernel_size, 1, in * multiplier)`, `bias` `(in * multiplier,)`.
    """
    checks.integer("multiplier", multiplier)
    window = check_options(padding, kernel_size, strides=strides, dilation=dilation)
    kernel = _kernel("kernel", kernel_init)
    bias = optional("bias", bias_init, use_bias)

    def convolve(ctx: Context, x: Array, window: WindowOptions) -> Array:
        weights = kernel(ctx, x, kernel_size, channels(x) * multiplier, channels(x))
        offset = bias(ctx, weights.shape[-1:])
        return convolved(partial(F.depthwise_conv, x, **window), weights, offset, channels(x))

    return _convolution(convolve, window, activation, kernel_size)


@layer
def separable_conv(
    features: int,
    kernel_size: Ints,
    *,
    multiplier: int = 1,
    strides: Ints = 1,
    padding: Padding = "valid",
    dilation: Ints = 1,
    activation: Activation = None,
    use_bias: bool = True,
    kernel_init: InitializerLike = "lecun_uniform",
    bias_init: InitializerLike = "zeros",
    name: str | None = None,
) -> Forward:
    """`depthwise_conv`, then a convolution of size one.

    Parameters: `depthwise_kernel` `(*kernel_size, 1, in * multiplier)`, `pointwise_kernel`
    `(1, ..., in * multiplier, features)`, `bias` `(features,)`.
    """
    checks.integer("features", features)
    checks.integer("multiplier", multiplier)
    window = check_options(padding, kernel_size, strides=strides, dilation=dilation)
    depthwise = _kernel("depthwise_kernel", kernel_init)
    pointwise = matrix("pointwise_kernel", kernel_init)
    bias = optional("bias", bias_init, use_bias)

    def convolve(ctx: Context, x: Array, window: WindowOptions) -> Array:
        first = depthwise(ctx, x, kernel_size, channels(x) * multiplier, channels(x))
        second = pointwise(ctx, (*[1] * (x.ndim - 2), first.shape[-1], features))
        apart = convolved(partial(F.depthwise_conv, x, **window), first, None, channels(x))
        return convolved(partial(F.conv, apart), second, bias(ctx, (features,)), groups=1)

    return _convolution(convolve, window, activation, kernel_size, "pointwise_kernel")
