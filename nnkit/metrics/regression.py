"""Metrics of real-valued predictions."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from nnkit import checks, losses
from nnkit.losses.reduction import SUM_AND_COUNT
from nnkit.losses.targets import read_real
from nnkit.metrics.base import mean, metric
from nnkit.metrics.totals import MERGE, Accumulator, Arrays

_VARIANCE = "nnkit.spread"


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


class _Variance(NamedTuple):
    """Each column's running variance. A sum of squares would lose a small one about a large mean."""

    weight: Array
    anchor: Array  # one of the values
    offset: Array  # of their mean from the anchor
    squares: Array  # the sum of their squared distances from the mean


@jax.jit
def _merge_variances(first: Arrays, later: Arrays) -> Arrays:
    one, other = _Variance(*first), _Variance(*later)
    weight = one.weight + other.weight
    share = mean((other.weight, weight))
    anchor = jnp.where(one.weight > 0, one.anchor, other.anchor)
    step = (other.anchor - anchor) + (other.offset - one.offset)
    squares = one.squares + other.squares + step * share * one.weight * step
    return weight, anchor, one.offset + step * share, squares


MERGE[_VARIANCE] = _merge_variances


def _r2_of_totals(totals: tuple[Array, Accumulator], average: str | None = "macro") -> Array:
    errors, squares = totals[0], _Variance(*totals[1][_VARIANCE]).squares
    misses_a_constant = ((squares == 0) & (errors > 0)).astype(errors.dtype)
    scores = (1 - mean((errors, squares))) * (1 - misses_a_constant)
    if average != "weighted":
        return scores if average is None else scores.mean()
    shares = squares + (squares.sum() == 0).astype(squares.dtype)
    return (scores * shares).sum() / shares.sum()


@metric(_r2_of_totals)
def r2(
    predictions: ArrayLike,
    targets: ArrayLike,
    *,
    average: str | None = "macro",
    weights: ArrayLike | None = None,
) -> tuple[Array, Accumulator]:
    """`1 - sum((targets - predictions) ** 2) / sum((targets - mean(targets)) ** 2)`.

    Each column on the last axis has its own. `average` is "macro" (their mean), "weighted" (by the
    targets' variance) or None (each). As in scikit-learn, constant targets give 1 if they are met,
    and else 0.

    >>> float(nk.metrics.r2(jnp.array([1.0, 2.0, 4.0]), jnp.array([1.0, 2.0, 3.0])))
    0.5
    """
    checks.choice("average", average, ("macro", "weighted", None))
    columns = np.shape(predictions)[-1] if np.ndim(predictions) > 1 else 1
    arrays = read_real(predictions, targets, None, weights)
    predicted, actual, factors = (array.reshape(-1, columns) for array in arrays)
    anchor = jnp.take_along_axis(actual, factors.argmax(0, keepdims=True), axis=0)
    weight = factors.sum(0)
    offset = mean(((factors * (actual - anchor)).sum(0), weight))
    squares = (factors * jnp.square(actual - anchor - offset[None])).sum(0)
    errors = (factors * jnp.square(predicted - actual)).sum(0)
    return errors, {_VARIANCE: (weight, anchor[0], offset, squares)}
