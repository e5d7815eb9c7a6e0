"""Convolution layers over `(batch, *spatial, channels)`.

A tuple `kernel_size` fixes the number of spatial axes; an int suits any input. `padding` is
"valid", "same", "causal", an int, or an int or `(before, after)` for each axis. With a built-in
initializer, each group starts as a layer of its own would.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from nnkit import checks, initializers
from nnkit import functional as F
from nnkit.checks import Ints
from nnkit.functional.windows import Padding, check_options, per_axis, spatial_rank
from nnkit.graph.context import Context, Forward
from nnkit.graph.decoding import Cursor, Decoding
from nnkit.graph.definitions import layer
from nnkit.graph.traits import Declared
from nnkit.initializers import InitializerLike
from nnkit.layers.activations import Activation, activator
from nnkit.layers.common import channels, matrix, optional
from nnkit.weights.low_rank import convolved
from nnkit.weights.weight import Weight

Convolve = Callable[[Context, Array], Array]


def _kernel(leaf: str, init: InitializerLike) -> Callable[[Context, Array, Ints, int, int], Weight]:
    resolved = initializers.resolve(init)

    def get(ctx: Context, x: Array, size: Ints, features: int, groups: int) -> Weight:
        checks.divides("groups", groups, "the input channels", channels(x))
        spatial = per_axis("kernel_size", size, spatial_rank(x, size))
        shape = (*spatial, channels(x) // groups, features)
        return matrix(leaf, initializers.by_group(resolved, groups))(ctx, shape)

    return get


def _decoding(
    forward: Convolve, kernel_size: Ints, window: Mapping[str, object]
) -> Decoding | None:
    """That of a causal convolution over time, whose cache is the steps that it still sees."""
    size = checks.integers("kernel_size", kernel_size)
    if (
        size[1:]
        or checks.integers("strides", window["strides"]) != (1,)
        or window["padding"] != "causal"
    ):
        return None
    reach = (size[0] - 1) * checks.integers("dilation", window["dilation"])[0]

    def start(ctx: Context, x: Array, cursor: Cursor) -> Array:
        padded = jnp.pad(x, [(0, 0), (reach, 0)] + [(0, 0)] * (x.ndim - 2))
        cut = partial(jax.lax.dynamic_slice_in_dim, slice_size=reach)
        return jax.vmap(cut)(padded, cursor.position)

    def step(ctx: Context, x: Array, before: Array, cursor: Cursor) -> tuple[Array, Array]:
        seen = jnp.concatenate([before, x], axis=1)
        return forward(ctx, seen)[:, -1:], seen[:, 1:]

    return Decoding(step, start)


def _activated(
    convolve: Convolve,
    activation: Activation,
    decoding: Decoding | None = None,
    kernels: tuple[str, ...] = ("kernel",),
) -> Forward:
    """A convolution and its activation, as a layer."""
    activate, traits = activator(activation)
    traits = replace(traits, matrices=kernels)
    if activation is None:
        traits = replace(traits, linear_in=kernels[-1])
    # An activation that is the user's code might mix positions.
    if decoding and not callable(activation):

        def step(ctx: Context, x: Array, cache: Array, cursor: Cursor) -> tuple[Array, object]:
            y, new = decoding.step(ctx, x, cache, cursor)
            return activate(ctx, y), new

        traits = replace(traits, decoding=decoding._replace(step=step))
    return Declared(lambda ctx, x: activate(ctx, convolve(ctx, x)), traits)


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

    def convolve(ctx: Context, x: Array) -> Array:
        weights = kernel(ctx, x, kernel_size, features, groups)
        return convolved(
            partial(F.conv, x, groups=groups, **window), weights, bias(ctx, (features,)), groups
        )

    return _activated(convolve, activation, _decoding(convolve, kernel_size, window))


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

    def convolve(ctx: Context, x: Array) -> Array:
        weights = kernel(ctx, x, kernel_size, features, groups)
        return convolved(
            partial(F.conv_transpose, x, **window), weights, bias(ctx, (features,)), groups
        )

    return _activated(convolve, activation)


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

    def convolve(ctx: Context, x: Array) -> Array:
        weights = kernel(ctx, x, kernel_size, channels(x) * multiplier, channels(x))
        offset = bias(ctx, weights.shape[-1:])
        return convolved(partial(F.depthwise_conv, x, **window), weights, offset, channels(x))

    return _activated(convolve, activation, _decoding(convolve, kernel_size, window))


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

    def convolve(ctx: Context, x: Array) -> Array:
        first = depthwise(ctx, x, kernel_size, channels(x) * multiplier, channels(x))
        second = pointwise(ctx, (*[1] * (x.ndim - 2), first.shape[-1], features))
        apart = convolved(partial(F.depthwise_conv, x, **window), first, None, channels(x))
        return convolved(partial(F.conv, apart), second, bias(ctx, (features,)), groups=1)

    decoding = _decoding(convolve, kernel_size, window)
    return _activated(convolve, activation, decoding, ("depthwise_kernel", "pointwise_kernel"))
