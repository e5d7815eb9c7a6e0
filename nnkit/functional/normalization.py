"""Normalization. Values are centered before they are squared, or a large mean would cancel."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from nnkit import checks
from nnkit.functional.arrays import at_least, floating, leading_mask, ratio, spread, wide
from nnkit.functional.windows import spatial_rank


def _standardize(x: Array, axes: tuple[int, ...], epsilon: float, center: bool = True) -> Array:
    x = wide(x)
    if center:
        x = x - x.mean(axes, keepdims=True)
    power = jnp.square(x).mean(axes, keepdims=True)
    return x * jax.lax.rsqrt(power + checks.positive("epsilon", epsilon))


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
    axes = checks.axes(axis, x.ndim)
    return _affine(_standardize(x, axes, epsilon), scale, bias, axes).astype(x.dtype)


def rms_norm(
    x: ArrayLike, scale: ArrayLike | None = None, *, axis: checks.Axis = -1, epsilon: float = 1e-5
) -> Array:
    """`x / sqrt(mean(x ** 2) + epsilon) * scale`. PyTorch's default `epsilon` is the dtype's."""
    x = floating(x)
    axes = checks.axes(axis, x.ndim)
    return _affine(_standardize(x, axes, epsilon, center=False), scale, None, axes).astype(x.dtype)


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
    grouped = x.reshape(*x.shape[:-1], groups, x.shape[-1] // groups)
    axes = (*range(1, x.ndim - 1), x.ndim)
    standard = _standardize(grouped, axes, epsilon).reshape(x.shape)
    return _affine(standard, scale, bias).astype(x.dtype)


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
    return group_norm(x, scale, bias, groups=x.shape[-1], epsilon=epsilon)


def batch_statistics(x: ArrayLike, *, mask: ArrayLike | None = None) -> tuple[Array, Array, Array]:
    """Each channel's mean and biased variance, and how many values went into them.

    `mask` covers leading axes of `x`. The results are in at least float32.
    """
    x = at_least(wide(x), 2, "(batch, ..., channels)")
    axes = tuple(range(x.ndim - 1))
    keep = jnp.ones((1,) * x.ndim, bool)
    if mask is not None:
        keep = leading_mask(mask, x, min(jnp.ndim(mask), x.ndim - 1))

    def count(a: Array) -> Array:
        return keep.sum(dtype=x.dtype) * (a[..., 0].size // max(keep.size, 1))

    def mean(a: Array) -> Array:
        return ratio(jnp.where(keep, a, 0).sum(axes), count(a))

    # The mean of a sixteenth of the values lies within four standard deviations of the true one.
    # Around it, one pass gives both moments, and little cancels.
    part = x[:, : -(-x.shape[1] // 16)] if x.ndim > 2 and keep.shape[1] == 1 else x
    center = jax.lax.stop_gradient(mean(part))
    deviations = jnp.where(keep, x - spread("mean", center, x), 0)
    offset = mean(deviations)
    variance = mean(jnp.square(deviations)) - jnp.square(offset)
    return center + offset, jnp.where(variance < 0, 0, variance), count(x)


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
