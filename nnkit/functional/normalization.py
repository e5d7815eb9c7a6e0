"""Normalization. Values are centered before they are squared, or a large mean would cancel.

A norm that takes each value of an example alone erases its input, and so warns.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from nnkit import checks
from nnkit.errors import warn
from nnkit.functional.arrays import at_least, floating, leading_mask, ratio, spread, wide
from nnkit.functional.kernels.forms import kernel
from nnkit.functional.kernels.normalization import ONE_PASS, PIXELS_FIRST, Moments, kept_count
from nnkit.functional.windows import spatial_rank


def _warn_of_single_value(name: str, x: Array, fix: str, result: str = "its bias") -> None:
    warn(
        f"{name} normalizes a single value at a time in an input of shape {x.shape}, so it gives "
        f"{result} whatever comes in. {fix}"
    )


def _normalized_axes(name: str, x: Array, axis: checks.Axis, result: str) -> tuple[int, ...]:
    axes = checks.axes(axis, x.ndim)
    # A batch of one is no fault of the model's, and `init` traces with one.
    over_batch = 0 in axes and x.ndim > 1
    if not over_batch and all(x.shape[index] == 1 for index in axes):
        _warn_of_single_value(name, x, "Choose a longer axis, or leave it out.", result)
    return axes


def _unit_power(x: Array, axes: tuple[int, ...], epsilon: float) -> Array:
    power = jnp.square(x).mean(axes, keepdims=True)
    return x * jax.lax.rsqrt(power + checks.positive("epsilon", epsilon))


def _standardize(x: Array, axes: tuple[int, ...], epsilon: float) -> Array:
    return _unit_power(x - x.mean(axes, keepdims=True), axes, epsilon)


def _standardize_groups(options: tuple[int, float], x: Array) -> Array:
    groups, epsilon = options
    grouped = x.reshape(*x.shape[:-1], groups, x.shape[-1] // groups)
    space_and_group = (*range(1, x.ndim - 1), x.ndim)
    return _standardize(grouped, space_and_group, epsilon).reshape(x.shape)


def _two_passes(_: None, x: Array, keep: Array) -> Moments:
    axes = tuple(range(x.ndim - 1))
    count = kept_count(x, keep)
    mean = ratio(jnp.where(keep, x, 0).sum(axes), count)
    deviations = jnp.where(keep, x - spread("mean", mean, x), 0)
    return mean, ratio(jnp.square(deviations).sum(axes), count), count


_standard_groups = kernel(_standardize_groups, default=[PIXELS_FIRST])
_moments = kernel(_two_passes, default=[ONE_PASS])


def _affine(
    x: Array, scale: ArrayLike | None, bias: ArrayLike | None, axes: tuple[int, ...] = (-1,)
) -> Array:
    if scale is not None:
        x = x * spread("scale", scale, x, axes)
    return x if bias is None else x + spread("bias", bias, x, axes)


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
    return _affine(_standardize(wide(x), axes, epsilon), scale, bias, axes).astype(x.dtype)


def rms_norm(
    x: ArrayLike, scale: ArrayLike | None = None, *, axis: checks.Axis = -1, epsilon: float = 1e-5
) -> Array:
    """`x / sqrt(mean(x ** 2) + epsilon) * scale`. PyTorch's default `epsilon` is the dtype's."""
    x = floating(x)
    axes = _normalized_axes("rms_norm", x, axis, "plus or minus its scale")
    return _affine(_unit_power(wide(x), axes, epsilon), scale, None, axes).astype(x.dtype)


def _group_norm(
    x: Array, scale: ArrayLike | None, bias: ArrayLike | None, groups: int, epsilon: float
) -> Array:
    standard = _standard_groups((groups, checks.positive("epsilon", epsilon)), wide(x))
    return _affine(standard, scale, bias).astype(x.dtype)


def group_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    groups: int,
    epsilon: float = 1e-5,
) -> Array:
    """Standardize each example over space and each of `groups` runs of adjacent channels."""
    x = at_least(floating(x), 2, "(batch, ..., channels)")
    checks.divides("groups", checks.integer("groups", groups), "the channels", x.shape[-1])
    if math.prod(x.shape[1:]) == groups:
        _warn_of_single_value("group_norm", x, "Use fewer groups, or leave it out.")
    return _group_norm(x, scale, bias, groups, epsilon)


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
        _warn_of_single_value("instance_norm", x, "Use layer_norm here, or leave it out.")
    return _group_norm(x, scale, bias, x.shape[-1], epsilon)


def batch_statistics(x: ArrayLike, *, mask: ArrayLike | None = None) -> tuple[Array, Array, Array]:
    """Each channel's mean and biased variance, and how many values went into them.

    `mask` covers leading axes of `x`. The results are in at least float32.
    """
    x = at_least(wide(x), 2, "(batch, ..., channels)")
    keep = jnp.ones((1,) * x.ndim, bool)
    if mask is not None:
        keep = leading_mask(mask, x, min(jnp.ndim(mask), x.ndim - 1))
    return _moments(None, x, keep)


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
    values = wide(x)
    gain = jax.lax.rsqrt(spread("var", var, values) + checks.positive("epsilon", epsilon))
    return _affine((values - spread("mean", mean, values)) * gain, scale, bias).astype(x.dtype)
