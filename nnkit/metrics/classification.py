"""Metrics of predicted classes.

Scores with a last axis of two or more classes predict their largest. One score an example is a
yes-or-no prediction: yes above 0, or above 0.5 with `from_logits=False`. With `multilabel`,
every score is one. `fit` sets `from_logits`, `multilabel` and `ignore_index` to suit the loss.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from nnkit import checks
from nnkit.errors import BadValueError
from nnkit.functional.arrays import wide
from nnkit.losses.binary import binary_pair
from nnkit.losses.targets import Classes, classes, numeric, poisoned
from nnkit.metrics.protocol import mean, metric


class _Verdicts(NamedTuple):
    predicted: Array
    actual: Array
    weights: Array  # NaN where a score or a label makes no sense
    classes: int


def _target_ids(read: Classes) -> tuple[Array, Array]:
    ids = read.one_hot().argmax(-1) if read.ids is None else read.ids
    sound = read.valid & ~jnp.isnan(read.scores).any(-1)
    return ids.astype(jnp.int32), poisoned(read.weights, sound)


def _verdicts(
    scores: ArrayLike,
    targets: ArrayLike,
    weights: ArrayLike | None,
    from_logits: bool,
    multilabel: bool,
    ignore_index: int | None,
) -> _Verdicts:
    scores, given = wide(scores), numeric(targets)
    if multilabel or scores.ndim < 2 or scores.shape[-1] == 1:
        scores, targets, weights = binary_pair(scores, targets, None, weights, low=-1)
        predicted, actual = scores > (0 if from_logits else 0.5), targets >= 0.5
        weights = poisoned(weights, ~jnp.isnan(scores + targets))
        return _Verdicts(predicted.astype(jnp.int32), actual.astype(jnp.int32), weights, 2)
    if given.shape == scores.shape and jnp.issubdtype(given.dtype, jnp.integer):
        raise BadValueError(
            f"Integer targets in the scores' shape {scores.shape} are ambiguous. "
            "If they are one-hot, give them a float dtype; "
            "if each is a yes or no, give the metric multilabel=True."
        )
    read = classes(scores, targets, None, weights, ignore_index)
    return _Verdicts(read.scores.argmax(-1).astype(jnp.int32), *_target_ids(read), scores.shape[-1])


def _histogram(ids: Array, weights: Array, count: int) -> Array:
    counts = jnp.zeros(count, weights.dtype).at[ids.ravel()].add(weights.ravel())
    return poisoned(counts, ~jnp.isnan(weights).any())


@metric(mean)
def accuracy(
    predictions: ArrayLike,
    targets: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    from_logits: bool = True,
    multilabel: bool = False,
    ignore_index: int | None = None,
) -> Any:
    """The share of right predictions; with `multilabel`, over all labels, not whole examples.

    >>> float(nk.metrics.accuracy(jnp.array([[5.0], [5.0], [-5.0]]), jnp.array([1, 1, 0])))
    1.0
    """
    seen = _verdicts(predictions, targets, weights, from_logits, multilabel, ignore_index)
    right = (seen.predicted == seen.actual).astype(seen.weights.dtype)
    return (right * seen.weights).sum(), seen.weights.sum()


@metric(mean)
def top_k_accuracy(
    predictions: ArrayLike,
    targets: ArrayLike,
    *,
    k: int = 5,
    weights: ArrayLike | None = None,
    ignore_index: int | None = None,
) -> Any:
    """The share of targets among the `k` largest scores. In a tie the lower class ranks first."""
    read = classes(predictions, targets, None, weights, ignore_index)
    ids, weights = _target_ids(read)
    own = jnp.take_along_axis(read.scores, ids[..., None], axis=-1)
    lower = jnp.broadcast_to(jnp.arange(read.scores.shape[-1], dtype=jnp.int32), read.scores.shape)
    ahead = (read.scores > own) | ((read.scores == own) & (lower < ids[..., None]))
    right = (ahead.sum(-1) < checks.integer("k", k)).astype(weights.dtype)
    return (right * weights).sum(), weights.sum()


@metric(lambda counts: counts)
def confusion_matrix(
    predictions: ArrayLike,
    targets: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    from_logits: bool = True,
    multilabel: bool = False,
    ignore_index: int | None = None,
) -> Any:
    """Counts with a row for each true class and a column for each predicted one."""
    seen = _verdicts(predictions, targets, weights, from_logits, multilabel, ignore_index)
    cells = seen.actual * seen.classes + seen.predicted
    return _histogram(cells, seen.weights, seen.classes**2).reshape(seen.classes, seen.classes)


def _per_class(name: str, doc: str, share: Callable[..., tuple[Any, Any]]) -> Any:
    """A metric of each class's `(hits, predicted, actual, everything)`, averaged over classes."""

    def result(sums: tuple[Any, Any, Any], average: str | None = "auto") -> Any:
        hits, predicted, actual = sums
        part, whole = share(hits, predicted, actual, actual.sum())
        if average == "micro":
            return mean((part.sum(), whole.sum()))
        scores = mean((part, whole))
        if average is None:
            return scores
        if average == "binary" or (average == "auto" and len(hits) == 2):
            return scores[1]
        counts = actual if average == "weighted" else (predicted + actual > 0).astype(hits.dtype)
        return mean(((scores * counts).sum(), counts.sum()))

    def tally(
        predictions: ArrayLike,
        targets: ArrayLike,
        *,
        average: str | None = "auto",
        weights: ArrayLike | None = None,
        from_logits: bool = True,
        multilabel: bool = False,
        ignore_index: int | None = None,
    ) -> Any:
        checks.choice("average", average, ("auto", "binary", "macro", "micro", "weighted", None))
        predicted, actual, weights, count = _verdicts(
            predictions, targets, weights, from_logits, multilabel, ignore_index
        )
        if average == "binary" and count != 2:
            raise BadValueError(f'average="binary" needs two classes, got {count}.')
        if (
            multilabel
            and jnp.size(predictions) > len(predicted)
            and average not in ("auto", "binary")
        ):
            raise BadValueError(
                "Multilabel predictions are pooled over labels: leave out average=."
            )
        hits = weights * (predicted == actual).astype(weights.dtype)
        parts = [(actual, hits), (predicted, weights), (actual, weights)]
        return tuple(_histogram(ids, values, count) for ids, values in parts)

    tally.__name__ = tally.__qualname__ = name
    tally.__doc__ = f"""{doc}, or 0 where that is 0/0.

    `average` is "binary" (class 1), "macro" (over the classes that occur), "micro", "weighted" or
    None (each class), as in scikit-learn. "auto" is "binary" for two classes, else "macro".
    """
    return metric(result)(tally)


precision = _per_class("precision", "`tp / (tp + fp)`", lambda tp, said, _, __: (tp, said))
recall = _per_class("recall", "`tp / (tp + fn)`", lambda tp, _, true, __: (tp, true))
f1 = _per_class("f1", "`2 tp / (2 tp + fp + fn)`", lambda tp, said, true, _: (2 * tp, said + true))
specificity = _per_class(
    "specificity", "`tn / (tn + fp)`", lambda tp, said, true, n: (n - true - said + tp, n - true)
)
