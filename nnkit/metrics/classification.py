"""Metrics of predicted classes.

Scores with a last axis of two or more classes predict their largest. One score an example is a
yes-or-no prediction: yes above 0, or above 0.5 with `from_logits=False`. With `multilabel`,
every score is one. `fit` sets `from_logits`, `multilabel` and `ignore_index` to suit the loss.
A score or a label that makes no sense gets a weight of NaN, and so the metric is NaN.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from nnkit import checks, losses
from nnkit.errors import BadValueError
from nnkit.functional.arrays import wide
from nnkit.losses.reduction import SUM_AND_COUNT, nan_unless
from nnkit.losses.targets import (
    are_distributions,
    check_single_label,
    check_unambiguous,
    is_multi_hot,
    numeric,
    read_binary,
    read_classes,
)
from nnkit.metrics.base import Metric, mean, metric

AVERAGES = ("auto", "binary", "macro", "micro", "weighted", None)
_BLOCK = 1 << 12  # how many weights a histogram adds one by one


def is_binary(scores: Array, multilabel: bool) -> bool:
    """Whether each score is a yes-or-no prediction, and not one of a row of classes."""
    return multilabel or scores.ndim < 2 or scores.shape[-1] == 1


def read_labels(
    scores: Array, targets: ArrayLike, weights: ArrayLike | None, ignore_index: int | None
) -> tuple[Array, Array, Array]:
    """Yes-or-no scores, whether each target is a yes, and its weight."""
    scores, targets, weights = read_binary(scores, targets, None, weights, -1, ignore_index)
    return scores, targets >= 0.5, nan_unless(weights, ~jnp.isnan(scores + targets))


def read_ids(
    scores: ArrayLike, targets: ArrayLike, weights: ArrayLike | None, ignore_index: int | None
) -> tuple[Array, Array, Array]:
    """Scores over classes, the id of each target, and its weight.

    A distribution stands for the class with its largest share, and a row of zeros is padding.
    """
    scores, given, keep = wide(scores), numeric(targets), None
    if scores.ndim and are_distributions(given, scores):
        check_single_label(targets, weights)
        given = wide(given)
        keep = (given != 0).any(-1)
        has_no_class = jnp.isnan(given).any(-1) | is_multi_hot(given)
        targets = jnp.where(has_no_class, np.iinfo(np.int32).min, given.argmax(-1))
    batch = read_classes(scores, targets, keep, weights, ignore_index)
    valid = batch.valid & ~jnp.isnan(batch.scores).any(-1)
    return batch.scores, batch.targets.astype(jnp.int32), nan_unless(batch.weights, valid)


def _predict(
    scores: ArrayLike,
    targets: ArrayLike,
    weights: ArrayLike | None,
    from_logits: bool,
    multilabel: bool,
    ignore_index: int | None,
) -> tuple[Array, Array, Array, int]:
    """The predicted class ids, the actual ones, their weights, and the number of classes."""
    scores = wide(scores)
    if is_binary(scores, multilabel):
        scores, actual, weights = read_labels(scores, targets, weights, ignore_index)
        predicted = scores > (0 if from_logits else 0.5)
        return predicted.astype(jnp.int32), actual.astype(jnp.int32), weights, 2
    check_unambiguous(scores, targets, "the metric")
    scores, actual, weights = read_ids(scores, targets, weights, ignore_index)
    return scores.argmax(-1).astype(jnp.int32), actual, weights, scores.shape[-1]


def _histogram(ids: Array, weights: Array, count: int) -> Array:
    """The total weight of each id below `count`.

    A running float32 sum stops growing at 2 ** 24, so each block of ids has a histogram to itself.
    """
    block = max(_BLOCK, count)  # so that the histograms are no larger than the ids
    blocks = jnp.arange(ids.size, dtype=jnp.int32) // block
    table = jnp.zeros((ids.size // block + 1, count), weights.dtype)
    table = table.at[blocks, ids.ravel()].add(weights.ravel())
    return nan_unless(table.sum(0), ~jnp.isnan(weights).any())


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
    predicted, actual, weights, _ = _predict(
        predictions, targets, weights, from_logits, multilabel, ignore_index
    )
    return ((predicted == actual).astype(weights.dtype) * weights).sum(), weights.sum()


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
    return ((rank < checks.integer("k", k)).astype(weights.dtype) * weights).sum(), weights.sum()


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
    predicted, actual, weights, classes = _predict(
        predictions, targets, weights, from_logits, multilabel, ignore_index
    )
    return _histogram(actual * classes + predicted, weights, classes**2).reshape(classes, classes)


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
    loss = partial(losses.cross_entropy, from_logits=from_logits, ignore_index=ignore_index)
    return loss(predictions, targets, weights=weights, reduction=SUM_AND_COUNT)


class _ConfusionCounts(NamedTuple):
    """Weighted counts of each class, `(classes,)`; or of no and yes for each label, `(labels, 2)`."""

    hits: Array  # the true positives
    predicted: Array
    actual: Array


Fraction = Callable[[_ConfusionCounts], tuple[Array, Array]]  # a score's numerator and denominator

_DOC = """{formula}, or 0 where that is 0/0.

    `average` is "binary" (class 1), "macro" (over the classes that occur), "micro", "weighted" or
    None (each class), as in scikit-learn. "auto" is "binary" for two classes, else "macro". No
    average takes in the class `ignore_index`. With `multilabel`, averages are over all the labels
    on the last axis, and "auto" and "binary" are "micro".
    """


def _per_class(name: str, formula: str, fraction: Fraction) -> Metric[...]:
    """A metric that gives each class or label a score from its confusion counts, and averages them."""

    def confusion_counts(
        predictions: ArrayLike,
        targets: ArrayLike,
        *,
        average: str | None = "auto",
        weights: ArrayLike | None = None,
        from_logits: bool = True,
        multilabel: bool = False,
        ignore_index: int | None = None,
    ) -> tuple[Array, Array, Array]:
        checks.choice("average", average, AVERAGES)
        predicted, actual, weights, classes = _predict(
            predictions, targets, weights, from_logits, multilabel, ignore_index
        )
        if average == "binary" and classes != 2:
            raise BadValueError(f'average="binary" needs two classes, got {classes}.')
        labels = np.shape(predictions)[-1] if multilabel and np.ndim(predictions) > 1 else 1

        def count(ids: Array, weights: Array) -> Array:
            if labels == 1 or average in ("auto", "binary"):
                return _histogram(ids, weights, classes)
            label_ids = jnp.broadcast_to(jnp.arange(labels, dtype=ids.dtype), ids.shape)
            return _histogram(2 * label_ids + ids, weights, 2 * labels).reshape(labels, 2)

        hits = count(actual, weights * (predicted == actual).astype(weights.dtype))
        return hits, count(predicted, weights), count(actual, weights)

    def result(
        totals: tuple[Array, ...], average: str | None = "auto", ignore_index: int | None = None
    ) -> Array:
        counts = _ConfusionCounts(*totals)
        part, whole = fraction(counts)
        occurring: Array | np.ndarray
        if part.ndim == 2:  # each label is scored by its yes
            part, whole, support = part[:, 1], whole[:, 1], counts.actual[:, 1]
            included = occurring = np.ones(len(part), part.dtype)
        else:
            support = counts.actual
            included = (np.arange(len(part)) != ignore_index).astype(part.dtype)
            occurring = (counts.predicted + counts.actual > 0).astype(part.dtype)
        if average == "micro":
            return mean(((part * included).sum(), (whole * included).sum()))
        scores = mean((part, whole))
        if average is None:
            return scores
        if average == "binary" or (average == "auto" and len(scores) == 2):
            return scores[1]
        shares = (support if average == "weighted" else occurring) * included
        return mean(((scores * shares).sum(), shares.sum()))

    confusion_counts.__name__ = confusion_counts.__qualname__ = name
    confusion_counts.__doc__ = _DOC.format(formula=formula)
    return Metric(confusion_counts, result)


def _true_negative_rate(counts: _ConfusionCounts) -> tuple[Array, Array]:
    if counts.hits.shape[-1] == 2:  # a difference of large counts would lose a few negatives
        return counts.hits[..., ::-1], counts.actual[..., ::-1]
    negatives = counts.actual.sum() - counts.actual
    return negatives - (counts.predicted - counts.hits), negatives


precision = _per_class("precision", "`tp / (tp + fp)`", lambda c: (c.hits, c.predicted))
recall = _per_class("recall", "`tp / (tp + fn)`", lambda c: (c.hits, c.actual))
f1 = _per_class("f1", "`2 tp / (2 tp + fp + fn)`", lambda c: (2 * c.hits, c.predicted + c.actual))
iou = _per_class(
    "iou",
    "Intersection over union, `tp / (tp + fp + fn)`",
    lambda c: (c.hits, c.predicted + c.actual - c.hits),
)
specificity = _per_class("specificity", "`tn / (tn + fp)`", _true_negative_rate)
