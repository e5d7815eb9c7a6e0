"""Losses over a last axis of classes. optax's give NaN for a logit of -inf, and wrap bad labels."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from nnkit import checks
from nnkit.functional.derivatives import with_reverse_rule
from nnkit.functional.softmax import below, log_total, shifted
from nnkit.losses.classes import Classes, classes
from nnkit.losses.reduction import reduced, times
from nnkit.losses.targets import ByClass, by_class, poisoned


def safe_log(probabilities: Array) -> Array:
    """The logarithm, whose gradient at zero is zero."""
    zero = probabilities == 0
    return jnp.where(zero, -jnp.inf, jnp.log(jnp.where(zero, 1, probabilities)))


def _log_probabilities(scores: Array, from_logits: bool) -> Array:
    checks.flags(from_logits=from_logits)
    if not from_logits:
        return safe_log(scores)
    logits = shifted(scores, (-1,))
    return logits - log_total(logits, (-1,))


def _surprise(_: None, logits: Array, ids: Array) -> tuple[Array, tuple[Array, ...]]:
    top = jax.lax.stop_gradient(logits.max(-1, keepdims=True))
    total = log_total(below(logits, top), (-1,))
    chosen = below(jnp.take_along_axis(logits, ids[..., None], -1), top)
    return (total - chosen)[..., 0], (logits, ids, top, total)


def _surprise_backward(_: None, saved: tuple[Array, ...], cotangent: Array) -> tuple[Array, None]:
    logits, ids, top, total = saved
    shares = jnp.exp(below(logits, top) - total)
    chosen = jax.lax.broadcasted_iota(ids.dtype, logits.shape, ids.ndim) == ids[..., None]
    return jnp.where(chosen, shares - 1, shares) * cotangent[..., None], None


# The cross-entropy of class ids, in fewer passes over the logits than a one-hot target takes.
_ruled_surprise = with_reverse_rule(
    lambda *args: _surprise(*args)[0], _surprise, _surprise_backward
)


def _expected(
    read: Classes,
    costs: Array,
    label_smoothing: float,
    class_weights: ByClass | None,
    reduction: str,
) -> Array:
    """The target's expectation of a cost for each class."""
    smoothing = checks.number("label_smoothing", label_smoothing, 0, 1, "[]")
    target = read.one_hot()
    counts = read.weights
    shares = target * (1 - smoothing) + smoothing / costs.shape[-1] if smoothing else target
    if class_weights is not None:
        factors = by_class("class_weights", class_weights, costs)
        shares = shares * factors
        if read.ids is not None:
            counts = counts * (target * factors).sum(-1)
    values = poisoned(times(shares, costs).sum(-1), read.valid)
    return reduced(values, read.weights, reduction, counts)


def cross_entropy(
    logits: ArrayLike,
    targets: ArrayLike,
    *,
    from_logits: bool = True,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    class_weights: ByClass | None = None,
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
    read = classes(logits, targets, mask, weights, ignore_index)
    plain = from_logits is True and class_weights is None and label_smoothing == 0
    if plain and read.ids is not None:
        values = poisoned(_ruled_surprise(None, read.scores, read.ids), read.valid)
        return reduced(values, read.weights, reduction)
    costs = -_log_probabilities(read.scores, from_logits)
    return _expected(read, costs, label_smoothing, class_weights, reduction)


def focal_power(miss: Array, gamma: float) -> Array:
    """`miss ** gamma`, whose gradient stays finite at zero."""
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
    class_weights: ByClass | None = None,
    label_smoothing: float = 0.0,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Array:
    """`-sum(targets * (1 - p) ** gamma * log(p))`: `cross_entropy` that discounts easy examples."""
    read = classes(logits, targets, mask, weights, ignore_index)
    log_p = _log_probabilities(read.scores, from_logits)
    impossible = log_p == -jnp.inf
    finite = jnp.where(impossible, 0, log_p)
    discount = focal_power(-jnp.expm1(finite), gamma)
    costs = jnp.where(impossible, jnp.inf, -discount * finite)
    return _expected(read, costs, label_smoothing, class_weights, reduction)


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
    read = classes(logits, targets, mask, weights)
    target = read.one_hot()
    log_target = jnp.log(jnp.where(target == 0, 1, target))
    costs = log_target - _log_probabilities(read.scores, from_logits)
    return _expected(read, costs, 0.0, None, reduction)
