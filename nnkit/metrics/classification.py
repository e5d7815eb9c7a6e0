"""Metrics of predicted classes.

Scores with a last axis of two or more classes predict their largest. One score an example is a
yes-or-no prediction: yes above 0, or above 0.5 with `from_logits=False`. With `multilabel`,
every score is one. `fit` sets `from_logits`, `multilabel` and `ignore_index` to suit the loss.
"""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from nnkit import checks
from nnkit.metrics.protocol import mean, metric
from nnkit.metrics.verdicts import histogram, read_ids, verdicts


def _weighed(right: Array, weights: Array) -> tuple[Array, Array]:
    return (right.astype(weights.dtype) * weights).sum(), weights.sum()


@metric(mean)
def accuracy(
    predictions: ArrayLike,
    targets: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    from_logits: bool = True,
    multilabel: bool = False,
    ignore_index: int | None = None,
) -> tuple[Array, Array]:
    """The share of right predictions; with `multilabel`, over all labels, not whole examples.

    >>> float(nk.metrics.accuracy(jnp.array([[5.0], [5.0], [-5.0]]), jnp.array([1, 1, 0])))
    1.0
    """
    seen = verdicts(predictions, targets, weights, from_logits, multilabel, ignore_index)
    return _weighed(seen.predicted == seen.actual, seen.weights)


@metric(mean)
def top_k_accuracy(
    predictions: ArrayLike,
    targets: ArrayLike,
    *,
    k: int = 5,
    weights: ArrayLike | None = None,
    ignore_index: int | None = None,
) -> tuple[Array, Array]:
    """The share of targets among the `k` largest scores. In a tie the lower class ranks first."""
    scores, ids, weights = read_ids(predictions, targets, weights, ignore_index)
    target_score = jnp.take_along_axis(scores, ids[..., None], axis=-1)
    class_ids = jnp.broadcast_to(jnp.arange(scores.shape[-1], dtype=jnp.int32), scores.shape)
    wins_a_tie = (scores == target_score) & (class_ids < ids[..., None])
    rank = ((scores > target_score) | wins_a_tie).sum(-1)
    return _weighed(rank < checks.integer("k", k), weights)


@metric(lambda counts: counts)
def confusion_matrix(
    predictions: ArrayLike,
    targets: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    from_logits: bool = True,
    multilabel: bool = False,
    ignore_index: int | None = None,
) -> Array:
    """Counts with a row for each true class and a column for each predicted one."""
    seen = verdicts(predictions, targets, weights, from_logits, multilabel, ignore_index)
    cells = seen.actual * seen.classes + seen.predicted
    return histogram(cells, seen.weights, seen.classes**2).reshape(seen.classes, seen.classes)
