"""Convolution layers over `(batch, *spatial, channels)`.

A tuple `kernel_size` fixes the number of spatial axes; an int suits any input. `padding` is
"valid", "same", "causal", an int, or an int or `(before, after)` for each axis.
"""

from jax import Array

from nnkit import checks
from nnkit import functional as F
from nnkit.checks import Ints
from nnkit.functional.windows import Padding, check_options, per_axis, spatial_rank
from nnkit.graph.context import Context, Forward
from nnkit.graph.definitions import layer
from nnkit.initializers import InitializerLike
from nnkit.layers.activations import Activation, activator
from nnkit.layers.common import channels, optional, parameter


def kernel_shape(x: Array, size: Ints, features: int, groups: int = 1) -> tuple[int, ...]:
    checks.divides("groups", groups, "the input channels", channels(x))
    return (*per_axis("kernel_size", size, spatial_rank(x, size)), channels(x) // groups, features)


def _check_groups(features: int, groups: int) -> None:
    checks.divides(
        "groups", checks.integer("groups", groups), "features", checks.integer("features", features)
    )


@layer(rowwise=True)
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
    kernel, bias = parameter("kernel", kernel_init), optional("bias", bias_init, use_bias)
    activate = activator(activation)

    def forward(ctx: Context, x: Array) -> Array:
        weights = kernel(ctx, kernel_shape(x, kernel_size, features, groups))
        return activate(ctx, F.conv(x, weights, bias(ctx, (features,)), groups=groups, **window))

    return forward


@layer(rowwise=True)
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
    kernel, bias = parameter("kernel", kernel_init), optional("bias", bias_init, use_bias)
    activate = activator(activation)

    def forward(ctx: Context, x: Array) -> Array:
        weights = kernel(ctx, kernel_shape(x, kernel_size, features, groups))
        return activate(ctx, F.conv_transpose(x, weights, bias(ctx, (features,)), **window))

    return forward


@layer(rowwise=True)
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
    kernel, bias = parameter("kernel", kernel_init), optional("bias", bias_init, use_bias)
    activate = activator(activation)

    def forward(ctx: Context, x: Array) -> Array:
        shape = kernel_shape(x, kernel_size, channels(x) * multiplier, groups=channels(x))
        return activate(
            ctx, F.depthwise_conv(x, kernel(ctx, shape), bias(ctx, shape[-1:]), **window)
        )

    return forward


@layer(rowwise=True)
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
    depthwise, pointwise = (
        parameter(f"{part}wise_kernel", kernel_init) for part in ("depth", "point")
    )
    bias, activate = optional("bias", bias_init, use_bias), activator(activation)

    def forward(ctx: Context, x: Array) -> Array:
        shape = kernel_shape(x, kernel_size, channels(x) * multiplier, groups=channels(x))
        kernels = depthwise(ctx, shape), pointwise(ctx, (*[1] * (x.ndim - 2), shape[-1], features))
        return activate(ctx, F.separable_conv(x, *kernels, bias(ctx, (features,)), **window))

    return forward
