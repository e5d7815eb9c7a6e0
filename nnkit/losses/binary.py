"""Losses for yes-or-no outputs, one for each element."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from nnkit import checks
from nnkit.errors import BadValueError
from nnkit.functional.arrays import spread, wide
from nnkit.losses.host_checks import check_binary
from nnkit.losses.multiclass import focal_power, safe_log
from nnkit.losses.reduction import reduced, times
from nnkit.losses.targets import numeric, poisoned, weighted_pair


def binary_pair(
    scores: ArrayLike,
    targets: ArrayLike,
    mask: ArrayLike | None,
    weights: ArrayLike | None,
    low: int = 0,
) -> tuple[Array, Array, Array]:
    """`weighted_pair` for targets in `[low, 1]`. Others raise, or on the device become NaN."""
    numeric(targets)
    check_binary(targets, low, mask, weights)
    scores, targets, weights = weighted_pair(scores, targets, mask, weights)
    return scores, poisoned(targets, (targets >= low) & (targets <= 1)), weights


def not_ignored(targets: ArrayLike, ignore_index: int | None) -> Array | np.ndarray | None:
    """Which yes-or-no targets count, as a host array if they are one."""
    if ignore_index is None:
        return None
    labels = np.asarray(targets) if checks.on_host(targets) else wide(targets)
    return labels != checks.integer("ignore_index", ignore_index, None)


def _log_both(scores: Array, from_logits: bool) -> tuple[Array, Array]:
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
    scores, targets, weights = binary_pair(logits, targets, mask, weights)
    smoothing = checks.number("label_smoothing", label_smoothing, 0, 1, "[]")
    targets = targets * (1 - smoothing) + smoothing / 2
    factor = jnp.asarray(positive_weight, scores.dtype)
    factor = factor.reshape(()) if factor.size == 1 else spread("positive_weight", factor, scores)
    log_yes, log_no = _log_both(scores, from_logits)
    values = -times(factor * targets, log_yes) - times(1 - targets, log_no)
    return reduced(values, weights, reduction)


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
    scores, targets, weights = binary_pair(logits, targets, mask, weights)
    log_yes, log_no = _log_both(scores, from_logits)
    miss = targets * jnp.exp(log_no) + (1 - targets) * jnp.exp(log_yes)
    values = -focal_power(miss, gamma) * (times(targets, log_yes) + times(1 - targets, log_no))
    if alpha is not None:
        alpha = checks.number("alpha", alpha, 0, 1, "[]")
        values *= alpha * targets + (1 - alpha) * (1 - targets)
    return reduced(values, weights, reduction)


def _margins(
    scores: ArrayLike, targets: ArrayLike, mask: ArrayLike | None, weights: ArrayLike | None
) -> tuple[Array, Array]:
    scores, targets, weights = binary_pair(scores, targets, mask, weights, low=-1)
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
    return reduced(jax.nn.relu(1 - margins), weights, reduction)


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
    return reduced(jax.nn.softplus(-margins), weights, reduction)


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
    return reduced(jnp.where(shortfall < 0, 0, shortfall), weights, reduction)
