"""The share of the targets' variance that predictions explain."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from nnkit import checks
from nnkit.losses.targets import weighted_pair
from nnkit.metrics.protocol import mean, metric
from nnkit.metrics.summaries import Merger, Summary, summary_kind


class _Spread(NamedTuple):
    """Of each column's targets. A sum of their squares would lose a small spread about a large mean."""

    weight: Array
    anchor: Array  # one of them
    offset: Array  # of their mean from the anchor
    squares: Array  # the sum of their squared distances from the mean


@jax.jit
def _merged(first: tuple[Array, ...], later: tuple[Array, ...]) -> tuple[Array, ...]:
    one = _Spread(*first)
    other = _Spread(*later)
    weight = one.weight + other.weight
    share = mean((other.weight, weight))
    anchor = jnp.where(one.weight > 0, one.anchor, other.anchor)
    step = (other.anchor - anchor) + (other.offset - one.offset)
    squares = one.squares + other.squares + step * share * one.weight * step
    return weight, anchor, one.offset + step * share, squares


def _empty(like: tuple[Array, ...]) -> tuple[np.ndarray, ...]:
    return tuple(np.zeros(array.shape, array.dtype) for array in like)


_SPREAD = summary_kind("spread", Merger(_empty, _merged))


def _explained(sums: tuple[Array, Summary], average: str | None = "macro") -> Array:
    errors, summary = sums
    squares = _Spread(*summary[_SPREAD]).squares
    misses_a_constant = ((squares == 0) & (errors > 0)).astype(errors.dtype)
    scores = (1 - mean((errors, squares))) * (1 - misses_a_constant)
    if average is None:
        return scores
    if average == "macro":
        return scores.mean()
    shares = squares + (squares.sum() == 0).astype(squares.dtype)
    return (scores * shares).sum() / shares.sum()


@metric(_explained)
def r2(
    predictions: ArrayLike,
    targets: ArrayLike,
    *,
    average: str | None = "macro",
    weights: ArrayLike | None = None,
) -> tuple[Array, Summary]:
    """`1 - sum((targets - predictions) ** 2) / sum((targets - mean(targets)) ** 2)`.

    Each column on the last axis has its own. `average` is "macro" (their mean), "weighted" (by the
    targets' variance) or None (each). As in scikit-learn, constant targets give 1 if they are met,
    and else 0.

    >>> float(nk.metrics.r2(jnp.array([1.0, 2.0, 4.0]), jnp.array([1.0, 2.0, 3.0])))
    0.5
    """
    checks.choice("average", average, ("macro", "weighted", None))
    columns = np.shape(predictions)[-1] if np.ndim(predictions) > 1 else 1
    arrays = weighted_pair(predictions, targets, None, weights)
    predicted, actual, factors = (array.reshape(-1, columns) for array in arrays)
    anchor = jnp.take_along_axis(actual, factors.argmax(0, keepdims=True), axis=0)
    weight = factors.sum(0)
    offset = mean(((factors * (actual - anchor)).sum(0), weight))
    squares = (factors * jnp.square(actual - anchor - offset[None])).sum(0)
    errors = (factors * jnp.square(predicted - actual)).sum(0)
    return errors, {_SPREAD: (weight, anchor[0], offset, squares)}
