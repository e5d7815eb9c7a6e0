"""Normalization in few passes over the data, forward and backward.

XLA's CPU backend fuses a sum with the pass that makes its terms only if nothing else reads them and
none is a `where`. So masks come after a sum, and each sum takes its small operands through a
barrier: XLA then cannot merge its terms, or their broadcasts, with equal ones elsewhere.

Each `fused_*` function makes a variant of a definition in `functional/normalization.py`.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import optimization_barrier as barrier

from nnkit.functional.arrays import Arrays, Axes, safe_divide, wide, wide_dtype
from nnkit.functional.derivatives import saving_inputs, with_two_way_rule
from nnkit.functional.kernels.variants import Kernel, KernelVariant

Moments = tuple[Array, Array]  # the mean and the biased variance, in at least float32


class NormOptions(NamedTuple):
    """The static options of layer norm and, if not `centered`, of RMS norm."""

    axes: Axes
    epsilon: float
    centered: bool


def kept_count(axes: Axes, x: Array, keep: Array) -> Array:
    """How many values of `x` along `axes` the mask `keep` marks, once it is broadcast."""
    repeats = math.prod(x.shape[axis] for axis in axes if keep.shape[axis] == 1)
    return keep.sum(axes, dtype=wide_dtype(x.dtype), keepdims=True) * repeats


def _unbroadcast(terms: Array, like: Array) -> Array:
    """Sum `terms` over the axes on which `like` has size one."""
    axes = tuple(axis for axis, size in enumerate(like.shape) if size == 1)
    return terms.sum(axes, keepdims=True)


def _one_pass(axes: Axes, x: Array, keep: Array) -> Moments:
    def mean(values: Array) -> Array:
        total = jnp.where(keep, values, 0).sum(axes, keepdims=True)
        return safe_divide(total, kept_count(axes, values, keep))

    x = wide(x)
    sample = x[:, : -(-x.shape[1] // 16)] if 1 in axes and keep.shape[1] == 1 else x
    center = jax.lax.stop_gradient(mean(sample))
    deviations = jnp.where(keep, x - center, 0)
    offset = mean(deviations)
    variance = mean(jnp.square(deviations)) - jnp.square(offset)
    return center + offset, jnp.where(variance < 0, 0, variance)


def _mask_after_sum(axes: Axes, x: Array, keep: Array) -> Moments:
    unmasked = tuple(axis for axis in axes if keep.shape[axis] == 1)

    def mean(values: Array) -> Array:
        sums = jnp.where(keep, values.sum(unmasked, keepdims=True), 0)
        return safe_divide(sums.sum(axes, keepdims=True), kept_count(axes, values, keep))

    center = mean(wide(x))
    return center, mean(jnp.square(barrier(center) - wide(x)))


# The mean of a sixteenth of the values lies within four standard deviations of the true one.
# Around it, one pass gives both moments, and little cancels.
ONE_PASS = KernelVariant(_one_pass)
MASK_AFTER_SUM = KernelVariant(
    _mask_after_sum, lambda axes, x, keep: any(keep.shape[axis] == 1 for axis in axes)
)


def fused_moments(definition: Callable[..., Moments]) -> KernelVariant[Moments]:
    moments = Kernel(definition, cpu=[MASK_AFTER_SUM], default=[ONE_PASS])

    def forward(axes: Axes, x: Array, keep: Array) -> tuple[Moments, Arrays]:
        mean, variance = moments(axes, x, keep)
        return (mean, variance), (x, keep, mean)

    def backward(axes: Axes, residuals: Arrays, cotangents: Moments) -> tuple[Array, None]:
        x, keep, mean = residuals
        d_mean, d_variance = (safe_divide(d, kept_count(axes, x, keep)) for d in cotangents)
        d_x = d_mean + 2 * d_variance * (wide(x) - mean)
        return jnp.where(keep, d_x, 0).astype(x.dtype), None

    return KernelVariant(with_two_way_rule(definition, forward, backward))


def fused_rescale(definition: Callable[..., Array]) -> KernelVariant[Array]:
    def backward(options: None, inputs: Arrays, cotangent: Array) -> Arrays:
        x, center, gain, shift = inputs
        cotangent = wide(cotangent)
        total = _unbroadcast(cotangent, gain)
        center, _ = barrier((center, shift))
        d_gain = _unbroadcast((wide(x) - center) * cotangent, gain)
        d_x = (cotangent * gain).astype(x.dtype)
        return d_x, -gain * total, d_gain, _unbroadcast(total, shift)

    return KernelVariant(with_two_way_rule(definition, saving_inputs(definition), backward))


def fused_layer_norm(definition: Callable[..., Array]) -> KernelVariant[Array]:
    def forward(options: NormOptions, x: Array, scale: Array, bias: Array) -> tuple[Array, Arrays]:
        mean = wide(x).mean(options.axes, keepdims=True)
        mean = mean if options.centered else jnp.zeros_like(mean)
        variance = jnp.square(barrier(mean) - wide(x)).mean(options.axes, keepdims=True)
        gain = jax.lax.rsqrt(variance + options.epsilon)
        y = (wide(x) - mean) * gain * scale + bias
        return y.astype(x.dtype), (x, mean, gain, scale)

    def backward(options: NormOptions, residuals: Arrays, cotangent: Array) -> Arrays:
        x, mean, gain, scale = residuals
        cotangent = wide(cotangent)
        count = math.prod(x.shape[axis] for axis in options.axes)
        means, gains, scales = barrier(([mean] * 2, gain, [scale] * 2))  # a copy for each sum
        d_scale = _unbroadcast((wide(x) - means[0]) * gains * cotangent, scale)
        along = ((wide(x) - means[1]) * cotangent * scales[0]).sum(options.axes, keepdims=True)
        direction = cotangent * scale - (wide(x) - mean) * (along * jnp.square(gain) / count)
        if options.centered:
            direction -= (cotangent * scales[1]).sum(options.axes, keepdims=True) / count
        return (direction * gain).astype(x.dtype), d_scale, _unbroadcast(cotangent, scale)

    return KernelVariant(with_two_way_rule(definition, forward, backward))
