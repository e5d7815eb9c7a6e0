"""Normalization. Values are centered before they are squared, or a large mean would cancel.

A norm that takes each value of an example alone erases its input, and so is refused.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from nnkit import checks
from nnkit.errors import BadValueError
from nnkit.functional.arrays import (
    Axes,
    broadcast_weight,
    broadcasts_to,
    floating,
    leading_mask,
    safe_divide,
    safe_root,
    wide,
    with_min_rank,
)
from nnkit.functional.kernels import normalization as tuned
from nnkit.functional.kernels.normalization import Moments, NormOptions, kept_count
from nnkit.functional.kernels.variants import Kernel
from nnkit.functional.windows import spatial_rank

# The definitions that the kernels below run. Every array that they take has the rank of `x`.


def _moments(axes: Axes, x: Array, keep: Array) -> Moments:
    """The mean and the variance along `axes`, of the values that `keep` marks."""
    count = kept_count(axes, x, keep)
    mean = safe_divide(jnp.where(keep, wide(x), 0).sum(axes, keepdims=True), count)
    deviations = jnp.where(keep, wide(x) - mean, 0)
    return mean, safe_divide(jnp.square(deviations).sum(axes, keepdims=True), count)


def _rescale(_: None, x: Array, center: Array, gain: Array, shift: Array) -> Array:
    """`(x - center) * gain + shift`, where `center` and `gain` have one shape."""
    return ((wide(x) - center) * gain + shift).astype(x.dtype)


def _layer_norm(options: NormOptions, x: Array, scale: Array, bias: Array) -> Array:
    """Layer norm or, if not `centered`, RMS norm."""
    values = wide(x)
    if options.centered:
        values -= values.mean(options.axes, keepdims=True)
    mean_square = jnp.square(values).mean(options.axes, keepdims=True)
    return (values * jax.lax.rsqrt(mean_square + options.epsilon) * scale + bias).astype(x.dtype)


def _group_norm(options: tuple[int, float], x: Array, scale: Array, bias: Array) -> Array:
    groups, epsilon = options

    def group_mean(values: Array) -> Array:
        grouped = values.reshape(*values.shape[:-1], groups, x.shape[-1] // groups)
        means = grouped.mean(-1, keepdims=True)
        return jnp.broadcast_to(means, grouped.shape).reshape(values.shape)

    # Moments by channel first: that sum vectorizes, where one over a group's few channels would not.
    means, variances = MOMENTS(tuple(range(1, x.ndim - 1)), x, _keep_all(x))
    mean = group_mean(means)
    variance = group_mean(variances + jnp.square(means - mean))
    return RESCALE(None, x, mean, jax.lax.rsqrt(variance + epsilon) * scale, bias)


def _batch_norm(
    epsilon: float, x: Array, mean: Array, var: Array, scale: Array, bias: Array
) -> Array:
    return RESCALE(None, x, mean, jax.lax.rsqrt(var + epsilon) * scale, bias)


MOMENTS = Kernel(_moments, default=[tuned.fused_moments(_moments)])
RESCALE = Kernel(_rescale, default=[tuned.fused_rescale(_rescale)])
LAYER_NORM = Kernel(_layer_norm, default=[tuned.fused_layer_norm(_layer_norm)])
GROUP_NORM = Kernel(_group_norm)
BATCH_NORM = Kernel(_batch_norm)


def _single_value_error(name: str, x: Array, fix: str, result: str = "its bias") -> BadValueError:
    return BadValueError(
        f"{name} normalizes a single value at a time in an input of shape {x.shape}, so it would give "
        f"{result} whatever comes in. {fix}"
    )


def _normalized_axes(name: str, x: Array, axis: checks.Axis, result: str) -> Axes:
    axes = checks.axes(axis, x.ndim)
    # A batch of one is no fault of the model's, and `init` traces with one.
    over_batch = 0 in axes and x.ndim > 1
    if not over_batch and all(x.shape[index] == 1 for index in axes):
        raise _single_value_error(name, x, "Choose a longer axis, or leave it out.", result)
    return axes


def _affine(
    x: Array, scale: ArrayLike | None, bias: ArrayLike | None, axes: Axes = (-1,)
) -> tuple[Array, Array]:
    """The scale and the bias, in at least float32 and with the rank of `x`."""
    shape = [x.shape[axis] for axis in checks.axes(axes, x.ndim)]
    scale = jnp.ones(shape, x.dtype) if scale is None else scale
    bias = jnp.zeros(shape, x.dtype) if bias is None else bias
    scale = broadcast_weight("scale", scale, wide(x), axes)
    return scale, broadcast_weight("bias", bias, wide(x), axes)


def _keep_all(x: Array) -> Array:
    return jnp.ones((1,) * x.ndim, bool)


def layer_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis: checks.Axis = -1,
    epsilon: float = 1e-5,
) -> Array:
    """`(x - mean) / sqrt(variance + epsilon) * scale + bias` over `axis`.

    `scale` and `bias` have the shape of the normalized axes.
    """
    x = floating(x)
    axes = _normalized_axes("layer_norm", x, axis, "its bias")
    options = NormOptions(axes, checks.positive("epsilon", epsilon), centered=True)
    return LAYER_NORM(options, x, *_affine(x, scale, bias, axes))


def rms_norm(
    x: ArrayLike, scale: ArrayLike | None = None, *, axis: checks.Axis = -1, epsilon: float = 1e-5
) -> Array:
    """`x / sqrt(mean(x ** 2) + epsilon) * scale`. PyTorch's default `epsilon` is the dtype's."""
    x = floating(x)
    axes = _normalized_axes("rms_norm", x, axis, "plus or minus its scale")
    options = NormOptions(axes, checks.positive("epsilon", epsilon), centered=False)
    return LAYER_NORM(options, x, *_affine(x, scale, None, axes))


def group_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    groups: int,
    epsilon: float = 1e-5,
) -> Array:
    """Standardize each example over space and each of `groups` runs of adjacent channels."""
    x = with_min_rank(floating(x), 2, "(batch, ..., channels)")
    checks.divides("groups", checks.integer("groups", groups), "the channels", x.shape[-1])
    if math.prod(x.shape[1:]) == groups:
        raise _single_value_error("group_norm", x, "Use fewer groups, or leave it out.")
    return GROUP_NORM((groups, checks.positive("epsilon", epsilon)), x, *_affine(x, scale, bias))


def instance_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    epsilon: float = 1e-5,
) -> Array:
    """Standardize each channel of each example over space."""
    x = floating(x)
    spatial_rank(x)
    if math.prod(x.shape[1:-1]) == 1:
        raise _single_value_error("instance_norm", x, "Use layer_norm here, or leave it out.")
    options = x.shape[-1], checks.positive("epsilon", epsilon)
    return GROUP_NORM(options, x, *_affine(x, scale, bias))


def batch_statistics(x: ArrayLike, *, mask: ArrayLike | None = None) -> tuple[Array, Array, Array]:
    """Each channel's mean and biased variance, and how many values went into them.

    `mask` covers leading axes of `x`. The results are in at least float32.
    """
    x = with_min_rank(floating(x), 2, "(batch, ..., channels)")
    keep = _keep_all(x)
    if mask is not None:
        keep = leading_mask(mask, x, min(jnp.ndim(mask), x.ndim - 1))
    axes = tuple(range(x.ndim - 1))
    mean, variance = MOMENTS(axes, x, keep)
    return mean.squeeze(axes), variance.squeeze(axes), kept_count(axes, x, keep).squeeze()


def batch_norm(
    x: ArrayLike,
    mean: ArrayLike,
    var: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    epsilon: float = 1e-5,
) -> Array:
    """`(x - mean) / sqrt(var + epsilon) * scale + bias`, each with one value a channel.

    In training, pass the `mean` and `var` of `batch_statistics`.
    """
    x = floating(x)
    var = broadcast_weight("var", var, wide(x))
    mean = broadcast_weight("mean", mean, wide(x))
    return BATCH_NORM(checks.positive("epsilon", epsilon), x, mean, var, *_affine(x, scale, bias))


def l2_normalize(x: ArrayLike, axis: checks.Axis = -1) -> Array:
    """`x` divided by its Euclidean length over `axis`. A vector of zeros stays so.

    Every other vector gets length 1, where PyTorch leaves one below 1e-12 shorter.

    >>> F.l2_normalize(jnp.array([[0.0, -4.0], [0.0, 0.0]])).tolist()
    [[0.0, -1.0], [0.0, 0.0]]
    """
    x = floating(x)
    axes = checks.axes(axis, x.ndim)
    # Scaling by the largest value changes no result, and keeps the squares within range.
    largest = jax.lax.stop_gradient(jnp.abs(wide(x)).max(axes, keepdims=True, initial=0))
    scaled = safe_divide(wide(x), largest)
    lengths = safe_root(jnp.square(scaled).sum(axes, keepdims=True), 2)
    return safe_divide(scaled, lengths).astype(x.dtype)


def _over_last_axes(name: str, value: ArrayLike, x: Array) -> Array:
    """A mean or scale for the last axes of an example, raised to the rank of `x`."""
    value = wide(value).astype(x.dtype)
    if not broadcasts_to(value.shape, (1, *x.shape[1:])[: x.ndim]):
        raise BadValueError(
            f"A {name} of shape {value.shape} does not fit the last axes of examples of shape "
            f"{x.shape[1:]}. Give one number, one for each channel, or one for each element."
        )
    return value.reshape((1,) * (x.ndim - value.ndim) + value.shape)


def standardize(x: ArrayLike, mean: ArrayLike, scale: ArrayLike) -> Array:
    """`(x - mean) / scale`, where each is a number or an array for the last axes of an example."""
    x = floating(x)
    values = wide(x)
    centered = values - _over_last_axes("mean", mean, values)
    return (centered / _over_last_axes("scale", scale, values)).astype(x.dtype)
