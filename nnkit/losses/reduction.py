"""Weighing a loss's elements and reducing them, so that what has no weight leaves no NaN."""

from typing import cast

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from nnkit import checks
from nnkit.errors import BadValueError
from nnkit.functional.arrays import append_axes, boolean, safe_divide

# The reduction to `(sum, count)`. Training asks for it, to take one mean over many batches.
SUM_AND_COUNT = cast(str, object())


def element_weights(like: Array, mask: ArrayLike | None, *weights: ArrayLike | None) -> Array:
    """The product of a mask and weights over leading axes, in the shape and dtype of `like`."""
    total = jnp.ones_like(like)
    for factor in (None if mask is None else boolean(mask), *weights):
        if factor is None:
            continue
        factor = jnp.asarray(factor).astype(like.dtype)
        if factor.shape == (*like.shape, 1):
            factor = factor.reshape(like.shape)
        if factor.shape != like.shape[: factor.ndim]:
            raise BadValueError(
                f"A mask or weights of shape {factor.shape} must cover the leading axes of the "
                f"loss's elements, of shape {like.shape}."
            )
        total *= append_axes(factor, like.ndim)
    return total


def fill_masked(x: Array, weights: Array, fill: float = 0) -> Array:
    """`x` with `fill` where the weight is zero, so that no NaN there reaches a gradient."""
    return jnp.where(append_axes(weights, x.ndim) == 0, fill, x)


def nan_unless(values: Array, valid: Array) -> Array:
    """`values`, but NaN in value and gradient where not `valid`: compiled code cannot raise."""
    return values * jnp.where(valid, 1.0, jnp.nan)


def safe_multiply(factor: Array, value: Array) -> Array:
    """A product in which zero times infinity is zero."""
    return factor * jnp.where((factor == 0) & jnp.isinf(value), 0, value)


def safe_log(probabilities: Array) -> Array:
    """The logarithm, with a gradient of zero at zero."""
    zero = probabilities == 0
    return jnp.where(zero, -jnp.inf, jnp.log(jnp.where(zero, 1, probabilities)))


def reduce_loss(
    values: Array, weights: Array, reduction: str, counts: Array | None = None
) -> Array:
    """Weigh `values` and reduce them. The mean divides by `counts`, by default the weights."""
    values = jnp.where(weights == 0, 0, values) * weights
    if reduction is not SUM_AND_COUNT:
        checks.choice("reduction", reduction, ("mean", "sum", "none"))
    if reduction == "none":
        return values
    total, count = values.sum(), (weights if counts is None else counts).sum()
    if reduction is SUM_AND_COUNT:
        return cast(Array, (total, count))
    return total if reduction == "sum" else safe_divide(total, count)
