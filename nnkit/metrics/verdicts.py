"""The class that each score predicts and the one that its target names, and counting them."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from nnkit.functional.arrays import wide
from nnkit.losses.binary import binary_pair, not_ignored
from nnkit.losses.classes import are_distributions, check_unambiguous, classes
from nnkit.losses.host_checks import check_one_class_a_row, mark_several
from nnkit.losses.targets import numeric, poisoned

_BLOCK = 1 << 12  # how many weights are added one by one


class Verdicts(NamedTuple):
    predicted: Array
    actual: Array
    weights: Array  # NaN where a score or a label makes no sense
    classes: int


def read_ids(
    scores: ArrayLike, targets: ArrayLike, weights: ArrayLike | None, ignore_index: int | None
) -> tuple[Array, Array, Array]:
    """Scores over classes, the id of each target, and its weight.

    A distribution names its largest share, and a row of zeros is padding.
    """
    scores = wide(scores)
    given = numeric(targets)
    keep = None
    if scores.ndim and are_distributions(given, scores):
        check_one_class_a_row(targets, weights)
        given = wide(given)
        keep = (given != 0).any(-1)
        names_none = jnp.isnan(given).any(-1) | mark_several(given)
        targets = jnp.where(names_none, np.iinfo(np.int32).min, given.argmax(-1))
    read = classes(scores, targets, keep, weights, ignore_index)
    assert read.ids is not None
    sound = read.valid & ~jnp.isnan(read.scores).any(-1)
    return read.scores, read.ids.astype(jnp.int32), poisoned(read.weights, sound)


def is_yes_or_no(scores: Array, multilabel: bool) -> bool:
    return multilabel or scores.ndim < 2 or scores.shape[-1] == 1


def read_labels(
    scores: Array, targets: ArrayLike, weights: ArrayLike | None, ignore_index: int | None
) -> tuple[Array, Array, Array]:
    """Yes-or-no scores, whether each target is a yes, and its weight."""
    keep = not_ignored(targets, ignore_index)
    scores, targets, weights = binary_pair(scores, targets, keep, weights, low=-1)
    return scores, targets >= 0.5, poisoned(weights, ~jnp.isnan(scores + targets))


def verdicts(
    scores: ArrayLike,
    targets: ArrayLike,
    weights: ArrayLike | None,
    from_logits: bool,
    multilabel: bool,
    ignore_index: int | None,
) -> Verdicts:
    scores = wide(scores)
    numeric(targets)
    if is_yes_or_no(scores, multilabel):
        scores, actual, weights = read_labels(scores, targets, weights, ignore_index)
        predicted = scores > (0 if from_logits else 0.5)
        return Verdicts(predicted.astype(jnp.int32), actual.astype(jnp.int32), weights, 2)
    check_unambiguous(scores, targets, "the metric")
    scores, actual, weights = read_ids(scores, targets, weights, ignore_index)
    return Verdicts(scores.argmax(-1).astype(jnp.int32), actual, weights, scores.shape[-1])


def histogram(ids: Array, weights: Array, count: int) -> Array:
    """The total weight of each id.

    A running float32 sum stops growing at 2 ** 24, so each block of ids has a histogram to itself.
    """
    block = max(_BLOCK, count)  # so that the histograms are no larger than the ids
    blocks = jnp.arange(ids.size, dtype=jnp.int32) // block
    table = jnp.zeros((ids.size // block + 1, count), weights.dtype)
    table = table.at[blocks, ids.ravel()].add(weights.ravel())
    return poisoned(table.sum(0), ~jnp.isnan(weights).any())
