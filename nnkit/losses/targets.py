"""How losses and metrics read targets, masks and weights. Nothing is broadcast in silence."""

from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from nnkit import checks
from nnkit.errors import BadIndexError, BadTypeError, BadValueError
from nnkit.functional.arrays import boolean, spread, trailing, wide

ByClass = ArrayLike | Mapping[int, float]


def numeric(targets: ArrayLike) -> Array:
    if checks.on_host(targets) and np.asarray(targets).dtype.kind in "OSU":
        raise BadTypeError("Targets must be numbers, not text. Encode each class as an integer id.")
    return jnp.asarray(targets)


def paired(predictions: ArrayLike, targets: ArrayLike) -> tuple[Array, Array]:
    """Both in one shape and wide dtype. A last axis of size one that only one has is dropped."""
    predictions = wide(predictions)
    numeric(targets)
    targets = wide(targets).astype(predictions.dtype)
    shorter, longer = sorted([predictions.shape, targets.shape], key=len)
    if longer not in (shorter, (*shorter, 1)):
        raise BadValueError(
            f"Predictions of shape {predictions.shape} do not match targets of shape {targets.shape}."
        )
    return predictions.reshape(shorter), targets.reshape(shorter)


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
        total *= trailing(factor, like.ndim)
    return total


def by_class(option: str, given: ByClass, scores: Array) -> Array:
    """A factor for each place on the last axis of `scores`. Those that a dict leaves out are 1."""
    if not isinstance(given, Mapping):
        return spread(option, given, scores)
    count = scores.shape[-1]
    for key in given:
        if not checks.is_integer(key) or not 0 <= key < count:
            raise BadIndexError(
                f"{option} names the class {key!r}, but the classes are the integers from 0 to "
                f"{count - 1}."
            )
    factors = [given.get(index, 1.0) for index in range(count)]
    return spread(option, jnp.asarray(factors, scores.dtype), scores)


def hidden(x: Array, weights: Array, fill: float = 0) -> Array:
    """`x` with `fill` where the weight is zero, so that no NaN there reaches a gradient."""
    return jnp.where(trailing(weights, x.ndim) == 0, fill, x)


def poisoned(values: Array, valid: Array) -> Array:
    """`values`, with NaN in value and gradient where they are not valid."""
    return values * jnp.where(valid, 1.0, jnp.nan)


def weighted_pair(
    predictions: ArrayLike, targets: ArrayLike, mask: ArrayLike | None, weights: ArrayLike | None
) -> tuple[Array, Array, Array]:
    """Matched predictions and targets, both 1 where they do not count, and their weights."""
    predictions, targets = paired(predictions, targets)
    weights = element_weights(predictions, mask, weights)
    return hidden(predictions, weights, 1), hidden(targets, weights, 1), weights
