"""Losses over a last axis of classes, and losses for yes-or-no outputs, one for each element.

They are not optax's, which give NaN for a logit of -inf, and wrap a bad label around.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from nnkit import checks
from nnkit.errors import BadValueError
from nnkit.functional.activations import log_normalizer, shift_logits, subtract_max
from nnkit.functional.arrays import broadcast_weight, wide
from nnkit.functional.derivatives import with_reverse_rule
from nnkit.losses.reduction import nan_unless, reduce_loss, safe_log, safe_multiply
from nnkit.losses.targets import (
    ClassBatch,
    ClassWeights,
    read_binary,
    read_class_weights,
    read_classes,
)


def _log_probabilities(scores: Array, from_logits: bool) -> Array:
    checks.flags(from_logits=from_logits)
    if not from_logits:
        return safe_log(scores)
    logits = shift_logits(scores, (-1,))
    return logits - log_normalizer(logits, (-1,))


def _nll_forward(_: None, logits: Array, ids: Array) -> tuple[Array, tuple[Array, ...]]:
    top = jax.lax.stop_gradient(logits.max(-1, keepdims=True))
    total = log_normalizer(subtract_max(logits, top), (-1,))
    chosen = subtract_max(jnp.take_along_axis(logits, ids[..., None], -1), top)
    return (total - chosen)[..., 0], (logits, ids, top, total)


def _nll_backward(_: None, saved: tuple[Array, ...], cotangent: Array) -> tuple[Array, None]:
    logits, ids, top, total = saved
    shares = jnp.exp(subtract_max(logits, top) - total)
    chosen = jax.lax.broadcasted_iota(ids.dtype, logits.shape, ids.ndim) == ids[..., None]
    return jnp.where(chosen, shares - 1, shares) * cotangent[..., None], None


# The negative log-likelihood of class ids, in fewer passes over the logits than one-hot rows take.
_nll = with_reverse_rule(lambda *args: _nll_forward(*args)[0], _nll_forward, _nll_backward)


def _expected_cost(
    batch: ClassBatch,
    costs: Array,
    label_smoothing: float,
    class_weights: ClassWeights | None,
    reduction: str,
) -> Array:
    """The loss `sum(targets * costs)`, where each class of a row has a cost."""
    smoothing = checks.number("label_smoothing", label_smoothing, 0, 1, "[]")
    target, counts = batch.distributions(), batch.weights
    shares = target * (1 - smoothing) + smoothing / costs.shape[-1] if smoothing else target
    if class_weights is not None:
        factors = read_class_weights(class_weights, costs)
        shares = shares * factors
        if batch.has_ids:
            counts = counts * (target * factors).sum(-1)
    values = nan_unless(safe_multiply(shares, costs).sum(-1), batch.valid)
    return reduce_loss(values, batch.weights, reduction, counts)


def cross_entropy(
    logits: ArrayLike,
    targets: ArrayLike,
    *,
    from_logits: bool = True,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    class_weights: ClassWeights | None = None,
    label_smoothing: float = 0.0,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Array:
    """`-sum(targets * log_softmax(logits))` over the last axis.

    Integer targets are class ids, and float targets distributions. `class_weights` is an array,
    or a dict in which a missing class weighs 1. With it and ids, the mean divides by the targets'
    weights, as in PyTorch. Unlike there, it is 0 when nothing counts, no label is ignored by
    default, and `ignore_index` also takes that class's share out of a distribution.

    >>> round(float(nk.losses.cross_entropy(jnp.zeros((1, 2)), jnp.array([0]))), 4)
    0.6931
    """
    batch = read_classes(logits, targets, mask, weights, ignore_index)
    if from_logits is True and class_weights is None and label_smoothing == 0 and batch.has_ids:
        values = nan_unless(_nll(None, batch.scores, batch.targets), batch.valid)
        return reduce_loss(values, batch.weights, reduction)
    costs = -_log_probabilities(batch.scores, from_logits)
    return _expected_cost(batch, costs, label_smoothing, class_weights, reduction)


def _focal_factor(miss: Array, gamma: float) -> Array:
    """`miss ** gamma`, with a gradient that stays finite at zero."""
    gamma = checks.number("gamma", gamma, 0, ends="[)")
    return jnp.where(miss <= 0, 0.0**gamma, jnp.where(miss <= 0, 1, miss) ** gamma)


def focal(
    logits: ArrayLike,
    targets: ArrayLike,
    *,
    gamma: float = 2.0,
    from_logits: bool = True,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    class_weights: ClassWeights | None = None,
    label_smoothing: float = 0.0,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Array:
    """`-sum(targets * (1 - p) ** gamma * log(p))`: `cross_entropy` that discounts easy examples."""
    batch = read_classes(logits, targets, mask, weights, ignore_index)
    log_p = _log_probabilities(batch.scores, from_logits)
    impossible = log_p == -jnp.inf
    finite = jnp.where(impossible, 0, log_p)
    costs = jnp.where(impossible, jnp.inf, -_focal_factor(-jnp.expm1(finite), gamma) * finite)
    return _expected_cost(batch, costs, label_smoothing, class_weights, reduction)


def kl_divergence(
    logits: ArrayLike,
    targets: ArrayLike,
    *,
    from_logits: bool = True,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduction: str = "mean",
) -> Array:
    """`sum(targets * (log(targets) - log_softmax(logits)))`; the mean is PyTorch's "batchmean"."""
    batch = read_classes(logits, targets, mask, weights)
    target = batch.distributions()
    log_target = jnp.log(jnp.where(target == 0, 1, target))
    costs = log_target - _log_probabilities(batch.scores, from_logits)
    return _expected_cost(batch, costs, 0.0, None, reduction)


def _log_yes_and_no(scores: Array, from_logits: bool) -> tuple[Array, Array]:
    checks.flags(from_logits=from_logits)
    if from_logits:
        return jax.nn.log_sigmoid(scores), jax.nn.log_sigmoid(-scores)
    return safe_log(scores), safe_log(1 - scores)


def binary_cross_entropy(
    logits: ArrayLike,
    targets: ArrayLike,
    *,
    from_logits: bool = True,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    positive_weight: ArrayLike = 1.0,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> Array:
    """`-(positive_weight * t * log(p) + (1 - t) * log(1 - p))`, with `p = sigmoid(logits)`.

    `positive_weight` is one number, or one for each column. Unlike PyTorch, this does not clamp
    the logarithm of a probability at -100.
    """
    scores, targets, weights = read_binary(logits, targets, mask, weights)
    smoothing = checks.number("label_smoothing", label_smoothing, 0, 1, "[]")
    targets = targets * (1 - smoothing) + smoothing / 2
    factor = jnp.asarray(positive_weight, scores.dtype)
    is_one = factor.size == 1
    factor = factor.reshape(()) if is_one else broadcast_weight("positive_weight", factor, scores)
    log_yes, log_no = _log_yes_and_no(scores, from_logits)
    values = -safe_multiply(factor * targets, log_yes) - safe_multiply(1 - targets, log_no)
    return reduce_loss(values, weights, reduction)


def binary_focal(
    logits: ArrayLike,
    targets: ArrayLike,
    *,
    gamma: float = 2.0,
    alpha: float | None = None,
    from_logits: bool = True,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduction: str = "mean",
) -> Array:
    """`binary_cross_entropy` times `(1 - p_target) ** gamma`.

    With `alpha`, positives weigh `alpha` and negatives `1 - alpha`.
    """
    scores, targets, weights = read_binary(logits, targets, mask, weights)
    log_yes, log_no = _log_yes_and_no(scores, from_logits)
    values = -_focal_factor(targets * jnp.exp(log_no) + (1 - targets) * jnp.exp(log_yes), gamma)
    values *= safe_multiply(targets, log_yes) + safe_multiply(1 - targets, log_no)
    if alpha is not None:
        alpha = checks.number("alpha", alpha, 0, 1, "[]")
        values *= alpha * targets + (1 - alpha) * (1 - targets)
    return reduce_loss(values, weights, reduction)


def _margins(
    scores: ArrayLike, targets: ArrayLike, mask: ArrayLike | None, weights: ArrayLike | None
) -> tuple[Array, Array]:
    """`scores * targets`, in which a target of 0 is -1, and the weights."""
    scores, targets, weights = read_binary(scores, targets, mask, weights, low=-1)
    return scores * jnp.where(targets == 0, -1, targets), weights


def hinge(
    predictions: ArrayLike,
    targets: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduction: str = "mean",
) -> Array:
    """`max(0, 1 - targets * predictions)`. A target is 1 for yes, and -1 or 0 for no."""
    margins, weights = _margins(predictions, targets, mask, weights)
    return reduce_loss(jax.nn.relu(1 - margins), weights, reduction)


def soft_margin(
    predictions: ArrayLike,
    targets: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduction: str = "mean",
) -> Array:
    """`log(1 + exp(-targets * predictions))`. A target is 1 for yes, and -1 or (here) 0 for no."""
    margins, weights = _margins(predictions, targets, mask, weights)
    return reduce_loss(jax.nn.softplus(-margins), weights, reduction)


def margin_ranking(
    predictions: tuple[ArrayLike, ArrayLike],
    targets: ArrayLike,
    *,
    margin: float = 0.0,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduction: str = "mean",
) -> Array:
    """`max(0, margin - targets * (first - second))`, where `predictions` is `(first, second)`.

    A target is 1 where the first should rank higher, and -1 or (here) 0 where the second should.
    """
    shapes = [jnp.shape(part) for part in predictions] if isinstance(predictions, tuple) else []
    if len(shapes) != 2 or shapes[0] != shapes[1]:
        raise BadValueError("margin_ranking takes its predictions as a tuple of two equal shapes.")
    margins, weights = _margins(wide(predictions[0]) - wide(predictions[1]), targets, mask, weights)
    shortfall = checks.number("margin", margin) - margins
    return reduce_loss(jnp.where(shortfall < 0, 0, shortfall), weights, reduction)
