"""Turning a loss's elements into its result."""

from typing import cast

import jax.numpy as jnp
from jax import Array

from nnkit import checks
from nnkit.functional.arrays import ratio

# Training asks for this reduction, so that it can take one mean over many batches.
SUM_AND_COUNT = cast(str, object())


def reduced(values: Array, weights: Array, reduction: str, counts: Array | None = None) -> Array:
    """Weigh `values` and reduce them. The mean divides by `counts`, by default the weights."""
    values = jnp.where(weights == 0, 0, values) * weights
    if reduction is not SUM_AND_COUNT:
        checks.choice("reduction", reduction, ("mean", "sum", "none"))
    if reduction == "none":
        return values
    total = values.sum()
    count = (weights if counts is None else counts).sum()
    if reduction is SUM_AND_COUNT:
        return cast(Array, (total, count))
    return total if reduction == "sum" else ratio(total, count)


def times(factor: Array, value: Array) -> Array:
    """A product in which zero times infinity is zero."""
    return factor * jnp.where((factor == 0) & jnp.isinf(value), 0, value)
