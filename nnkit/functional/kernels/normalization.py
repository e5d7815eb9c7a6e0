"""Normalization in few passes over the data, forward and backward.

XLA's CPU backend takes a sum in the pass that makes its terms only if nothing else reads them and
none is a `where`. So masks come after a sum, and each sum takes its small operands through a
barrier: XLA then cannot merge its terms, or their broadcasts, with equal ones elsewhere.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import optimization_barrier as barrier

from nnkit.functional.arrays import ratio, wide
from nnkit.functional.derivatives import with_two_way_rule
from nnkit.functional.kernels.forms import Form, kernel
from nnkit.functional.moments import (
    Axes,
    Moments,
    Standardizing,
    kept_count,
    moments,
    rescaled,
    standardized,
)


def _summed_like(terms: Array, like: Array) -> Array:
    axes = tuple(axis for axis, size in enumerate(like.shape) if size == 1)
    return terms.sum(axes, keepdims=True)


def _one_pass(axes: Axes, x: Array, keep: Array) -> Moments:
    def mean(values: Array) -> Array:
        total = jnp.where(keep, values, 0).sum(axes, keepdims=True)
        return ratio(total, kept_count(axes, values, keep))

    x = wide(x)
    sample = x[:, : -(-x.shape[1] // 16)] if 1 in axes and keep.shape[1] == 1 else x
    center = jax.lax.stop_gradient(mean(sample))
    deviations = jnp.where(keep, x - center, 0)
    offset = mean(deviations)
    variance = mean(jnp.square(deviations)) - jnp.square(offset)
    return center + offset, jnp.where(variance < 0, 0, variance)


def _masked_last(axes: Axes, x: Array, keep: Array) -> Moments:
    unmasked = tuple(axis for axis in axes if keep.shape[axis] == 1)

    def mean(values: Array) -> Array:
        sums = jnp.where(keep, values.sum(unmasked, keepdims=True), 0)
        return ratio(sums.sum(axes, keepdims=True), kept_count(axes, values, keep))

    center = mean(wide(x))
    return center, mean(jnp.square(barrier(center) - wide(x)))


# The mean of a sixteenth of the values lies within four standard deviations of the true one.
# Around it, one pass gives both moments, and little cancels.
ONE_PASS = Form(_one_pass)
MASKED_LAST = Form(_masked_last, lambda axes, x, keep: any(keep.shape[axis] == 1 for axis in axes))

_moments = kernel(moments, cpu=[MASKED_LAST], default=[ONE_PASS])


def _moments_forward(axes: Axes, x: Array, keep: Array) -> tuple[Moments, tuple[Array, ...]]:
    mean, variance = _moments(axes, x, keep)
    return (mean, variance), (x, keep, mean)


def _moments_backward(
    axes: Axes, saved: tuple[Array, ...], cotangents: Moments
) -> tuple[Array, None]:
    x, keep, mean = saved
    to_mean, to_variance = (ratio(share, kept_count(axes, x, keep)) for share in cotangents)
    to_x = to_mean + 2 * to_variance * (wide(x) - mean)
    return jnp.where(keep, to_x, 0).astype(x.dtype), None


def _rescaled_backward(
    options: None, saved: tuple[Array, ...], cotangent: Array
) -> tuple[Array, ...]:
    x, center, gain, shift = saved
    cotangent = wide(cotangent)
    total = _summed_like(cotangent, gain)
    center, _ = barrier((center, shift))
    to_gain = _summed_like((wide(x) - center) * cotangent, gain)
    to_x = (cotangent * gain).astype(x.dtype)
    return to_x, -gain * total, to_gain, _summed_like(total, shift)


def _standardized_forward(
    options: Standardizing, x: Array, scale: Array, bias: Array
) -> tuple[Array, tuple[Array, ...]]:
    mean = wide(x).mean(options.axes, keepdims=True)
    mean = mean if options.centered else jnp.zeros_like(mean)
    variance = jnp.square(barrier(mean) - wide(x)).mean(options.axes, keepdims=True)
    gain = jax.lax.rsqrt(variance + options.epsilon)
    y = (wide(x) - mean) * gain * scale + bias
    return y.astype(x.dtype), (x, mean, gain, scale)


def _standardized_backward(
    options: Standardizing, saved: tuple[Array, ...], cotangent: Array
) -> tuple[Array, ...]:
    x, mean, gain, scale = saved
    cotangent = wide(cotangent)
    count = math.prod(x.shape[axis] for axis in options.axes)
    means, gains, scales = barrier(([mean] * 2, gain, [scale] * 2))
    to_scale = _summed_like((wide(x) - means[0]) * gains * cotangent, scale)
    along = ((wide(x) - means[1]) * cotangent * scales[0]).sum(options.axes, keepdims=True)
    direction = cotangent * scale - (wide(x) - mean) * (along * jnp.square(gain) / count)
    if options.centered:
        direction -= (cotangent * scales[1]).sum(options.axes, keepdims=True) / count
    return (direction * gain).astype(x.dtype), to_scale, _summed_like(cotangent, scale)


LEAN_MOMENTS = Form(with_two_way_rule(moments, _moments_forward, _moments_backward))
LEAN_RESCALING = Form(
    with_two_way_rule(
        rescaled, lambda _, *arrays: (rescaled(None, *arrays), arrays), _rescaled_backward
    )
)
LEAN_STANDARDIZING = Form(
    with_two_way_rule(standardized, _standardized_forward, _standardized_backward)
)
