"""Metrics that follow from the mean of a loss."""

import math

from jax import Array
from jax.typing import ArrayLike

from nnkit import losses
from nnkit.losses.reduction import SUM_AND_COUNT
from nnkit.metrics.protocol import mean, metric


@metric(mean)
def mae(predictions: ArrayLike, targets: ArrayLike, *, weights: ArrayLike | None = None) -> Array:
    """The mean absolute error."""
    return losses.mae(predictions, targets, weights=weights, reduction=SUM_AND_COUNT)


@metric(mean)
def mse(predictions: ArrayLike, targets: ArrayLike, *, weights: ArrayLike | None = None) -> Array:
    """The mean squared error."""
    return losses.mse(predictions, targets, weights=weights, reduction=SUM_AND_COUNT)


@metric(lambda sums: mean(sums) ** 0.5)
def rmse(predictions: ArrayLike, targets: ArrayLike, *, weights: ArrayLike | None = None) -> Array:
    """The root of the mean squared error of all elements."""
    return losses.mse(predictions, targets, weights=weights, reduction=SUM_AND_COUNT)


@metric(lambda sums: math.e ** mean(sums))
def perplexity(
    predictions: ArrayLike,
    targets: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    from_logits: bool = True,
    ignore_index: int | None = None,
) -> Array:
    """The exponential of the mean cross-entropy of all tokens that count."""
    return losses.cross_entropy(
        predictions,
        targets,
        weights=weights,
        from_logits=from_logits,
        ignore_index=ignore_index,
        reduction=SUM_AND_COUNT,
    )
