"""The Dice loss: how little a predicted region overlaps the true one."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from nnkit import checks
from nnkit.errors import BadValueError
from nnkit.functional.activations import softmax
from nnkit.functional.arrays import append_axes, safe_divide, wide, with_min_rank
from nnkit.losses.reduction import nan_unless, reduce_loss
from nnkit.losses.targets import (
    ClassWeights,
    check_unambiguous,
    read_binary,
    read_class_weights,
    read_classes,
)


def dice(
    logits: ArrayLike,
    targets: ArrayLike,
    *,
    smooth: float = 1.0,
    from_logits: bool = True,
    multilabel: bool = False,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    class_weights: ClassWeights | None = None,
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
    scores = with_min_rank(wide(logits), 2, "(batch, *places, classes)")
    is_binary = multilabel or scores.shape[-1] == 1
    if is_binary:
        shape = scores.shape if scores.ndim > 2 else (*scores.shape, 1)
        arrays = read_binary(scores, targets, mask, weights, ignore_index=ignore_index)
        scores, actual, factors = (array.reshape(shape) for array in arrays)
        predicted = jax.nn.sigmoid(scores) if from_logits else scores
    else:
        check_unambiguous(scores, targets, "dice")
        if scores.ndim < 3:
            raise BadValueError(
                f"dice takes scores of shape (batch, *places, classes), got {scores.shape}. If each "
                "score is a yes or no for one place, give it multilabel=True."
            )
        batch = read_classes(scores, targets, mask, weights, ignore_index)
        predicted = softmax(batch.scores) if from_logits else batch.scores
        factors = jnp.broadcast_to(nan_unless(batch.weights, batch.valid)[..., None], scores.shape)
        actual = batch.distributions()
    places = tuple(range(1, predicted.ndim - 1))
    example_weights = factors.max((*places, -1))
    factors = safe_divide(factors, append_axes(example_weights, factors.ndim))

    # The docstring's formula, arranged to give 0 for a class that is neither predicted nor there.
    total = (factors * (predicted + actual)).sum(places)
    per_class = safe_divide(total - 2 * (factors * predicted * actual).sum(places), total + smooth)

    shares = factors.any(places).astype(scores.dtype)
    if class_weights is not None:
        shares *= read_class_weights(class_weights, shares)
    if not is_binary and ignore_index is not None:
        shares = jnp.where(np.arange(scores.shape[-1])[None] == ignore_index, 0, shares)
    values = safe_divide((per_class * shares).sum(-1), shares.sum(-1))
    return reduce_loss(values, example_weights, reduction)
