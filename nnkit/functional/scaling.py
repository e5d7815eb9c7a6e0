"""Scalings that have nothing to learn."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from nnkit import checks
from nnkit.errors import BadValueError
from nnkit.functional.arrays import floating, ratio, root, wide


def l2_normalize(x: ArrayLike, axis: checks.Axis = -1) -> Array:
    """`x` divided by its Euclidean length over `axis`. A vector of zeros stays so.

    Every other vector gets length 1, where PyTorch leaves one below 1e-12 shorter.

    >>> F.l2_normalize(jnp.array([[0.0, -4.0], [0.0, 0.0]])).tolist()
    [[0.0, -1.0], [0.0, 0.0]]
    """
    x = floating(x)
    axes = checks.axes(axis, x.ndim)
    # This changes no result, and keeps the squares from overflow and underflow.
    largest = jax.lax.stop_gradient(jnp.abs(wide(x)).max(axes, keepdims=True, initial=0))
    scaled = ratio(wide(x), largest)
    lengths = root(jnp.square(scaled).sum(axes, keepdims=True), 2)
    return ratio(scaled, lengths).astype(x.dtype)


def _over_last_axes(name: str, value: ArrayLike, x: Array) -> Array:
    value = wide(value).astype(x.dtype)
    shape = (1,) * (x.ndim - value.ndim) + value.shape
    example = (1, *x.shape[1:])[: x.ndim]
    pairs = zip(shape, example, strict=False)
    if len(shape) > x.ndim or any(size not in (1, wanted) for size, wanted in pairs):
        raise BadValueError(
            f"A {name} of shape {value.shape} does not fit the last axes of examples of shape "
            f"{x.shape[1:]}. Give one number, one for each channel, or one for each element."
        )
    return value.reshape(shape)


def standardize(x: ArrayLike, mean: ArrayLike, scale: ArrayLike) -> Array:
    """`(x - mean) / scale`, where each is a number or an array for the last axes of an example."""
    x = floating(x)
    values = wide(x)
    centered = values - _over_last_axes("mean", mean, values)
    return (centered / _over_last_axes("scale", scale, values)).astype(x.dtype)
