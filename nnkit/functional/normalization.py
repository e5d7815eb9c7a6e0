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
from nnkit.functional.arrays import at_least, floating, leading_mask, spread, wide
from nnkit.functional.kernels.forms import kernel
from nnkit.functional.kernels.normalization import LEAN_MOMENTS, LEAN_RESCALING, LEAN_STANDARDIZING
from nnkit.functional.kernels.standard import Standard
from nnkit.functional.moments import (
    Axes,
    Standardizing,
    kept_count,
    moments,
    rescaled,
    standardized,
)
from nnkit.functional.windows import spatial_rank

_moments = kernel(moments, default=[LEAN_MOMENTS])
_rescaled = kernel(rescaled, default=[LEAN_RESCALING])
_standardized = kernel(standardized, default=[LEAN_STANDARDIZING], standard=Standard.LAYER_NORM)


def _single_value(name: str, x: Array, fix: str, result: str = "its bias") -> BadValueError:
    return BadValueError(
        f"{name} normalizes a single value at a time in an input of shape {x.shape}, so it would give "
        f"{result} whatever comes in. {fix}"
    )


def _normalized_axes(name: str, x: Array, axis: checks.Axis, result: str) -> tuple[int, ...]:
    axes = checks.axes(axis, x.ndim)
    # A batch of one is no fault of the model's, and `init` traces with one.
    over_batch = 0 in axes and x.ndim > 1
    if not over_batch and all(x.shape[index] == 1 for index in axes):
        raise _single_value(name, x, "Choose a longer axis, or leave it out.", result)
    return axes


def _affine(
    x: Array, scale: ArrayLike | None, bias: ArrayLike | None, axes: Axes = (-1,)
) -> tuple[Array, Array]:
    """The scale and the bias, in at least float32 and with the rank of `x`."""
    shape = [x.shape[axis] for axis in checks.axes(axes, x.ndim)]
    scale = jnp.ones(shape, x.dtype) if scale is None else scale
    bias = jnp.zeros(shape, x.dtype) if bias is None else bias
    return spread("scale", scale, wide(x), axes), spread("bias", bias, wide(x), axes)


def _unmasked(x: Array) -> Array:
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
    options = Standardizing(axes, checks.positive("epsilon", epsilon), centered=True)
    return _standardized(options, x, *_affine(x, scale, bias, axes))


def rms_norm(
    x: ArrayLike, scale: ArrayLike | None = None, *, axis: checks.Axis = -1, epsilon: float = 1e-5
) -> Array:
    """`x / sqrt(mean(x ** 2) + epsilon) * scale`. PyTorch's default `epsilon` is the dtype's."""
    x = floating(x)
    axes = _normalized_axes("rms_norm", x, axis, "plus or minus its scale")
    options = Standardizing(axes, checks.positive("epsilon", epsilon), centered=False)
    return _standardized(options, x, *_affine(x, scale, None, axes))


def _by_groups(options: tuple[int, float], x: Array, scale: Array, bias: Array) -> Array:
    groups, epsilon = options

    def group_mean(values: Array) -> Array:
        grouped = values.reshape(*values.shape[:-1], groups, x.shape[-1] // groups)
        means = grouped.mean(-1, keepdims=True)
        return jnp.broadcast_to(means, grouped.shape).reshape(values.shape)

    # A sum over pixels runs along whole rows of channels, where a group's few would fill no vector.
    means, variances = _moments(tuple(range(1, x.ndim - 1)), x, _unmasked(x))
    mean = group_mean(means)
    variance = group_mean(variances + jnp.square(means - mean))
    return _rescaled(None, x, mean, jax.lax.rsqrt(variance + epsilon) * scale, bias)


_grouped = kernel(_by_groups, standard=Standard.GROUP_NORM)


def _group_norm(
    x: Array, scale: ArrayLike | None, bias: ArrayLike | None, groups: int, epsilon: float
) -> Array:
    return _grouped((groups, checks.positive("epsilon", epsilon)), x, *_affine(x, scale, bias))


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
        raise _single_value("group_norm", x, "Use fewer groups, or leave it out.")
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
        raise _single_value("instance_norm", x, "Use layer_norm here, or leave it out.")
    return _group_norm(x, scale, bias, x.shape[-1], epsilon)


def batch_statistics(x: ArrayLike, *, mask: ArrayLike | None = None) -> tuple[Array, Array, Array]:
    """Each channel's mean and biased variance, and how many values went into them.

    `mask` covers leading axes of `x`. The results are in at least float32.
    """
    x = at_least(floating(x), 2, "(batch, ..., channels)")
    keep = _unmasked(x)
    if mask is not None:
        keep = leading_mask(mask, x, min(jnp.ndim(mask), x.ndim - 1))
    axes = tuple(range(x.ndim - 1))
    mean, variance = _moments(axes, x, keep)
    return mean.squeeze(axes), variance.squeeze(axes), kept_count(axes, x, keep).squeeze()


def _by_statistics(
    epsilon: float, x: Array, mean: Array, var: Array, scale: Array, bias: Array
) -> Array:
    return _rescaled(None, x, mean, jax.lax.rsqrt(var + epsilon) * scale, bias)


_batch_norm = kernel(_by_statistics, standard=Standard.BATCH_NORM)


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
    var = spread("var", var, wide(x))
    mean = spread("mean", mean, wide(x))
    return _batch_norm(checks.positive("epsilon", epsilon), x, mean, var, *_affine(x, scale, bias))
