"""The loss for segmentation: how little a predicted region overlaps the true one."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from nnkit import checks
from nnkit.errors import BadValueError
from nnkit.functional.arrays import at_least, ratio, trailing, wide
from nnkit.functional.softmax import softmax
from nnkit.losses.binary import binary_pair, not_ignored
from nnkit.losses.classes import check_unambiguous, classes
from nnkit.losses.reduction import reduced
from nnkit.losses.targets import ByClass, by_class, hidden, poisoned


class _Regions(NamedTuple):
    """Three arrays of shape `(batch, ..., classes)`."""

    predicted: Array
    actual: Array
    weights: Array


def _of_labels(
    scores: Array,
    targets: ArrayLike,
    from_logits: bool,
    mask: ArrayLike | None,
    weights: ArrayLike | None,
    ignore_index: int | None,
) -> _Regions:
    keep = not_ignored(targets, ignore_index)
    if keep is not None:
        targets = (np if checks.on_host(targets) else jnp).where(keep, targets, 0)
    logits, actual, factors = binary_pair(scores, targets, mask, weights)
    if keep is not None:
        factors = jnp.where(jnp.reshape(keep, factors.shape), factors, 0)
        logits = hidden(logits, factors)
    predicted = jax.nn.sigmoid(logits) if from_logits else logits
    shape = scores.shape if scores.ndim > 2 else (*scores.shape, 1)
    return _Regions(predicted.reshape(shape), actual.reshape(shape), factors.reshape(shape))


def _of_classes(
    scores: Array,
    targets: ArrayLike,
    from_logits: bool,
    mask: ArrayLike | None,
    weights: ArrayLike | None,
    ignore_index: int | None,
) -> _Regions:
    check_unambiguous(scores, targets, "dice")
    if scores.ndim < 3:
        raise BadValueError(
            f"dice takes scores of shape (batch, *places, classes), got {scores.shape}. If each "
            "score is a yes or no for one place, give it multilabel=True."
        )
    read = classes(scores, targets, mask, weights, ignore_index)
    predicted = softmax(read.scores) if from_logits else read.scores
    factors = jnp.broadcast_to(poisoned(read.weights, read.valid)[..., None], scores.shape)
    return _Regions(predicted, read.one_hot(), factors)


def dice(
    logits: ArrayLike,
    targets: ArrayLike,
    *,
    smooth: float = 1.0,
    from_logits: bool = True,
    multilabel: bool = False,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    class_weights: ByClass | None = None,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Array:
    """`1 - (2 * sum(p * t) + smooth) / (sum(p) + sum(t) + smooth)`, summed over an example's places.

    `logits` is `(batch, *places, classes)`, and `p` its softmax; targets are as for `cross_entropy`.
    With one channel, or with `multilabel`, `p` is the sigmoid and each target a yes or no. An
    example's loss is the mean over the classes, by `class_weights`: `{0: 0}` leaves out a
    background. A mask or weights may cover places; an example weighs as its heaviest place does.
    """
    checks.flags(from_logits=from_logits, multilabel=multilabel)
    smooth = checks.number("smooth", smooth, 0, ends="[)")
    scores = at_least(wide(logits), 2, "(batch, *places, classes)")
    yes_or_no = multilabel or scores.shape[-1] == 1
    read = _of_labels if yes_or_no else _of_classes
    predicted, actual, factors = read(scores, targets, from_logits, mask, weights, ignore_index)
    places = tuple(range(1, predicted.ndim - 1))
    example_weights = factors.max((*places, -1))
    factors = ratio(factors, trailing(example_weights, factors.ndim))

    # This is 1 less the quotient above, and 0 where a class is neither predicted nor there.
    total = (factors * (predicted + actual)).sum(places)
    missed = total - 2 * (factors * predicted * actual).sum(places)
    by_classes = ratio(missed, total + smooth)

    shares = factors.any(places).astype(scores.dtype)
    if class_weights is not None:
        shares *= by_class("class_weights", class_weights, shares)
    if not yes_or_no and ignore_index is not None:
        shares = jnp.where(np.arange(scores.shape[-1])[None] == ignore_index, 0, shares)
    values = ratio((by_classes * shares).sum(-1), shares.sum(-1))
    return reduced(values, example_weights, reduction)
