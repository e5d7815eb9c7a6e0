"""The areas under the ROC and precision-recall curves, which judge how scores rank the examples."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from nnkit import checks
from nnkit.errors import BadValueError
from nnkit.functional.arrays import safe_divide, wide
from nnkit.losses.targets import check_unambiguous
from nnkit.metrics.base import Metric
from nnkit.metrics.classification import AVERAGES, is_binary, read_ids, read_labels
from nnkit.metrics.sketch import SKETCH, Sketch, cumulative_weights, sketch_of, sort_descending
from nnkit.metrics.totals import Accumulator

# From one column's scores in descending order, and the weights of its yes and of its no at each.
Area = Callable[[Array, Array, Array], Array]

_DOC = """{summary}

    It is exact up to 8,192 examples, and in one call. Beyond that it keeps a summary of fixed size,
    and is within 0.001 at any scale and offset of the scores. Each of several classes is ranked
    against the rest by its probability. `average` is as for `precision`, but with `multilabel`
    "auto" is "macro". No average takes in a class that is {undefined}
    """


def _roc_area(scores: Array, yes: Array, no: Array) -> Array:
    above, through = cumulative_weights(scores, safe_divide(yes, yes.sum()))
    area = safe_divide((no * (above + through) / 2).sum(), no.sum())
    return jnp.where((yes.sum() > 0) & (no.sum() > 0), area, jnp.nan)


def _precision_area(scores: Array, yes: Array, no: Array) -> Array:
    _, true_positives = cumulative_weights(scores, yes)
    _, false_positives = cumulative_weights(scores, no)
    return safe_divide(
        (yes * safe_divide(true_positives, true_positives + false_positives)).sum(), yes.sum()
    )


@partial(jax.jit, static_argnums=(0, 1, 2))
def _average_area(area: Area, average: str | None, multilabel: bool, sketch: Sketch) -> Array:
    def of_column(scores: Array, weights: Array) -> Array:
        scores, weights = sort_descending(scores, weights)
        return area(scores, jnp.maximum(weights, 0), jnp.maximum(-weights, 0))

    areas = jax.vmap(of_column)(sketch.scores, sketch.weights) + sketch.nan_flag
    if average is None:
        return areas
    if len(areas) == 1:
        return areas[0]
    support = jnp.maximum(sketch.weights, 0).sum(1)
    shares = support if average == "weighted" else (multilabel | (support > 0)).astype(areas.dtype)
    shares = jnp.where(jnp.isnan(areas), 0, shares)
    mean = safe_divide((jnp.where(shares > 0, areas, 0) * shares).sum(), shares.sum())
    return jnp.where(shares.any(), mean, areas.min())


def _log_odds(logits: Array) -> Array:
    """Each class's log-odds against the rest. They rank as probabilities do, but never tie at 1."""
    classes = jax.lax.broadcasted_iota(jnp.int32, logits.shape, logits.ndim - 1)
    is_top = classes == logits.argmax(-1, keepdims=True).astype(jnp.int32)
    largest = np.finfo(logits.dtype).max / 2
    logits = jnp.clip(logits, -largest, largest)
    gaps = jnp.where(is_top, -jnp.inf, logits - logits.max(-1, keepdims=True))
    shares = jnp.exp(gaps)
    of_others = gaps - jnp.log1p(shares.sum(-1, keepdims=True) - shares)
    return jnp.where(is_top, -jax.nn.logsumexp(gaps, -1, keepdims=True), of_others)


def _same_order(scores: ArrayLike) -> Array:
    """Floats that rank as these scores do. Host scores of 64 bits, which float32 would tie, give ranks."""
    if not checks.on_host(scores) or (given := np.asarray(scores)).dtype.itemsize <= 4:
        return wide(scores)
    ranks = np.unique(given, return_inverse=True)[1].reshape(given.shape)
    return wide(np.where(np.isnan(given), np.nan, ranks))


def _area_metric(name: str, area: Area, summary: str, undefined: str) -> Metric[...]:
    """A metric that sketches a column of scores for each class or label, and averages their areas."""

    def sketch(
        predictions: ArrayLike,
        targets: ArrayLike,
        *,
        average: str | None = "auto",
        weights: ArrayLike | None = None,
        from_logits: bool = True,
        multilabel: bool = False,
        ignore_index: int | None = None,
    ) -> Accumulator:
        checks.choice("average", average, AVERAGES)
        checks.flags(from_logits=from_logits, multilabel=multilabel)
        scores = wide(predictions)
        if is_binary(scores, multilabel):
            labels = scores.shape[-1] if scores.ndim > 1 and average != "binary" else 1
            arrays = read_labels(_same_order(predictions), targets, weights, ignore_index)
            columns = [array.reshape(-1, labels) for array in arrays]
        else:  # each class against the rest
            check_unambiguous(scores, targets, "the metric")
            scores = scores if from_logits else _same_order(predictions)
            scores, ids, weights = read_ids(scores, targets, weights, ignore_index)
            count = scores.shape[-1]
            if average == "binary" and count != 2:
                raise BadValueError(f'average="binary" needs two classes, got {count}.')
            classes = np.arange(count, dtype=np.int32)
            if count == 2 and average in ("auto", "binary"):
                classes = classes[1:]
            elif average is not None:
                classes = classes[classes != ignore_index]
            scores = (_log_odds(scores) if from_logits else scores).reshape(-1, count)[:, classes]
            actual = ids.reshape(-1, 1) == classes[None]
            columns = [scores, actual, jnp.broadcast_to(weights.reshape(-1, 1), scores.shape)]
        if average == "micro":
            columns = [array.reshape(-1, 1) for array in columns]
        return sketch_of(*columns)

    def result(
        totals: Accumulator, average: str | None = "auto", multilabel: bool = False
    ) -> Array:
        return _average_area(area, average, multilabel, Sketch(*totals[SKETCH]))

    sketch.__name__ = sketch.__qualname__ = name
    sketch.__doc__ = _DOC.format(summary=summary, undefined=undefined)
    return Metric(sketch, result)


roc_auc = _area_metric(
    "roc_auc",
    _roc_area,
    "The area under the ROC curve: the chance that a yes scores above a no, with a tie as half.",
    "never or always the target, whose area is NaN.",
)
average_precision = _area_metric(
    "average_precision",
    _precision_area,
    "The mean of the precision at the score of each yes, as in scikit-learn.",
    "never the target; with `multilabel` it counts as 0.",
)
