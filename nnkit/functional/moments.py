"""The three steps that all norms are made of. Every array here has the rank of `x`."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from nnkit.functional.arrays import ratio, wide, wide_dtype

Axes = tuple[int, ...]
Moments = tuple[Array, Array]  # the mean and the biased variance, in at least float32


class Standardizing(NamedTuple):
    axes: Axes
    epsilon: float
    centered: bool


def kept_count(axes: Axes, x: Array, keep: Array) -> Array:
    """How many values along `axes` a mask keeps that broadcasts over `x`."""
    repeats = math.prod(x.shape[axis] for axis in axes if keep.shape[axis] == 1)
    return keep.sum(axes, dtype=wide_dtype(x.dtype), keepdims=True) * repeats


def moments(axes: Axes, x: Array, keep: Array) -> Moments:
    """Of the values along `axes` that `keep` marks."""
    count = kept_count(axes, x, keep)
    mean = ratio(jnp.where(keep, wide(x), 0).sum(axes, keepdims=True), count)
    deviations = jnp.where(keep, wide(x) - mean, 0)
    return mean, ratio(jnp.square(deviations).sum(axes, keepdims=True), count)


def rescaled(_: None, x: Array, center: Array, gain: Array, shift: Array) -> Array:
    """`(x - center) * gain + shift`, where `center` and `gain` have one shape."""
    return ((wide(x) - center) * gain + shift).astype(x.dtype)


def standardized(options: Standardizing, x: Array, scale: Array, bias: Array) -> Array:
    """`x` at unit power along the axes, times `scale` plus `bias`, which span those axes."""
    values = wide(x)
    if options.centered:
        values -= values.mean(options.axes, keepdims=True)
    power = jnp.square(values).mean(options.axes, keepdims=True)
    return (values * jax.lax.rsqrt(power + options.epsilon) * scale + bias).astype(x.dtype)
