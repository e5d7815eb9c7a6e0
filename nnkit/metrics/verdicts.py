"""The class that each score predicts and the one that its target names, and counting them."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from nnkit import checks
from nnkit.errors import BadValueError
from nnkit.functional.arrays import wide
from nnkit.losses.binary import binary_pair
from nnkit.losses.classes import are_distributions, classes
from nnkit.losses.host_checks import check_one_class_a_row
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
    """Scores over classes, the id of each target, and its weight. A distribution names its largest."""
    scores = wide(scores)
    given = numeric(targets)
    if scores.ndim and are_distributions(given, scores):
        check_one_class_a_row(targets, weights)
        no_class = np.iinfo(np.int32).min
        targets = jnp.where(jnp.isnan(given).any(-1), no_class, given.argmax(-1))
    read = classes(scores, targets, None, weights, ignore_index)
    assert read.ids is not None
    sound = read.valid & ~jnp.isnan(read.scores).any(-1)
    return read.scores, read.ids.astype(jnp.int32), poisoned(read.weights, sound)


def _yes_or_no(
    scores: Array,
    targets: ArrayLike,
    weights: ArrayLike | None,
    from_logits: bool,
    ignore_index: int | None,
) -> Verdicts:
    keep = None
    if ignore_index is not None:
        labels = np.asarray(targets) if checks.on_host(targets) else wide(targets)
        keep = labels != checks.integer("ignore_index", ignore_index, None)
    scores, targets, weights = binary_pair(scores, targets, keep, weights, low=-1)
    predicted = scores > (0 if from_logits else 0.5)
    actual = targets >= 0.5
    weights = poisoned(weights, ~jnp.isnan(scores + targets))
    return Verdicts(predicted.astype(jnp.int32), actual.astype(jnp.int32), weights, 2)


def verdicts(
    scores: ArrayLike,
    targets: ArrayLike,
    weights: ArrayLike | None,
    from_logits: bool,
    multilabel: bool,
    ignore_index: int | None,
) -> Verdicts:
    scores = wide(scores)
    given = numeric(targets)
    if multilabel or scores.ndim < 2 or scores.shape[-1] == 1:
        return _yes_or_no(scores, targets, weights, from_logits, ignore_index)
    if given.shape == scores.shape and jnp.issubdtype(given.dtype, jnp.integer):
        raise BadValueError(
            f"Integer targets in the scores' shape {scores.shape} are ambiguous. "
            "If they are one-hot, give them a float dtype; "
            "if each is a yes or no, give the metric multilabel=True."
        )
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
