"""Metrics that give each class or label a score, and average the scores."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from nnkit import checks
from nnkit.errors import BadValueError
from nnkit.metrics.protocol import AVERAGES, Metric, mean, metric
from nnkit.metrics.verdicts import histogram, verdicts

_DOC = """{formula}, or 0 where that is 0/0.

    `average` is "binary" (class 1), "macro" (over the classes that occur), "micro", "weighted" or
    None (each class), as in scikit-learn. "auto" is "binary" for two classes, else "macro". No
    average takes in the class `ignore_index`. With `multilabel`, averages are over all the labels
    on the last axis, and "auto" and "binary" are "micro".
    """


class _Counts(NamedTuple):
    """The weight of each class, as `(classes,)`; or of no and yes for each label, `(labels, 2)`."""

    hits: Array
    predicted: Array
    actual: Array


Fraction = Callable[[_Counts], tuple[Array, Array]]


def _averaged(
    fraction: Fraction, counts: _Counts, average: str | None, ignore_index: int | None
) -> Array:
    part, whole = fraction(counts)
    occurring: Array | np.ndarray
    if part.ndim == 2:
        part = part[:, 1]
        whole = whole[:, 1]
        support = counts.actual[:, 1]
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


def _per_class(name: str, formula: str, fraction: Fraction) -> Metric[...]:
    def result(
        sums: tuple[Array, ...], average: str | None = "auto", ignore_index: int | None = None
    ) -> Array:
        return _averaged(fraction, _Counts(*sums), average, ignore_index)

    def tally(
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
        seen = verdicts(predictions, targets, weights, from_logits, multilabel, ignore_index)
        if average == "binary" and seen.classes != 2:
            raise BadValueError(f'average="binary" needs two classes, got {seen.classes}.')
        labels = np.shape(predictions)[-1] if multilabel and np.ndim(predictions) > 1 else 1

        def count(ids: Array, weights: Array) -> Array:
            if labels == 1 or average in ("auto", "binary"):
                return histogram(ids, weights, seen.classes)
            label_ids = jnp.broadcast_to(jnp.arange(labels, dtype=ids.dtype), ids.shape)
            return histogram(2 * label_ids + ids, weights, 2 * labels).reshape(labels, 2)

        right = (seen.predicted == seen.actual).astype(seen.weights.dtype)
        hits = count(seen.actual, seen.weights * right)
        return hits, count(seen.predicted, seen.weights), count(seen.actual, seen.weights)

    tally.__name__ = tally.__qualname__ = name
    tally.__doc__ = _DOC.format(formula=formula)
    return metric(result)(tally)


def _true_negative_share(counts: _Counts) -> tuple[Array, Array]:
    if counts.hits.shape[-1] == 2:  # a difference of large counts would lose a few negatives
        return counts.hits[..., ::-1], counts.actual[..., ::-1]
    negatives = counts.actual.sum() - counts.actual
    false_positives = counts.predicted - counts.hits
    return negatives - false_positives, negatives


precision = _per_class(
    "precision", "`tp / (tp + fp)`", lambda counts: (counts.hits, counts.predicted)
)
recall = _per_class("recall", "`tp / (tp + fn)`", lambda counts: (counts.hits, counts.actual))
f1 = _per_class(
    "f1",
    "`2 tp / (2 tp + fp + fn)`",
    lambda counts: (2 * counts.hits, counts.predicted + counts.actual),
)
iou = _per_class(
    "iou",
    "Intersection over union, `tp / (tp + fp + fn)`",
    lambda counts: (counts.hits, counts.predicted + counts.actual - counts.hits),
)
specificity = _per_class("specificity", "`tn / (tn + fp)`", _true_negative_share)
