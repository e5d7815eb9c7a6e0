"""Statistics in the passes that XLA's CPU backend runs fast."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from nnkit.functional.arrays import ratio, spread
from nnkit.functional.kernels.forms import Form

Moments = tuple[Array, Array, Array]  # each channel's mean and variance, and the count of values


def kept_count(x: Array, keep: Array) -> Array:
    """How many values of each channel a mask keeps that broadcasts over `x`."""
    return keep.sum(dtype=x.dtype) * (math.prod(x.shape[:-1]) // max(keep.size, 1))


def _one_pass(_: None, x: Array, keep: Array) -> Moments:
    def mean(values: Array) -> Array:
        total = jnp.where(keep, values, 0).sum(tuple(range(x.ndim - 1)))
        return ratio(total, kept_count(values, keep))

    sample = x[:, : -(-x.shape[1] // 16)] if x.ndim > 2 and keep.shape[1] == 1 else x
    center = jax.lax.stop_gradient(mean(sample))
    deviations = jnp.where(keep, x - spread("mean", center, x), 0)
    offset = mean(deviations)
    variance = mean(jnp.square(deviations)) - jnp.square(offset)
    return center + offset, jnp.where(variance < 0, 0, variance), kept_count(x, keep)


def _pixels_first(options: tuple[int, float], x: Array) -> Array:
    groups, epsilon = options
    batch, *_, channels = x.shape
    width = channels // groups
    space = tuple(range(1, x.ndim - 1))

    def group_mean(values: Array) -> Array:
        by_group = values.mean(space).reshape(batch, groups, width).mean(-1, keepdims=True)
        repeated = jnp.broadcast_to(by_group, (batch, groups, width))
        return jnp.expand_dims(repeated.reshape(batch, channels), space)

    centered = x - group_mean(x)
    return centered * jax.lax.rsqrt(group_mean(jnp.square(centered)) + epsilon)


# The mean of a sixteenth of the values lies within four standard deviations of the true one.
# Around it, one pass gives both moments, and little cancels.
ONE_PASS = Form(_one_pass)

# A sum over pixels runs along whole rows of channels, where a group's few would not fill a vector.
PIXELS_FIRST = Form(_pixels_first, lambda _, x: x.ndim > 2)
