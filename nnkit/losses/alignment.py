"""Connectionist temporal classification."""

import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from nnkit import checks
from nnkit.errors import BadValueError
from nnkit.functional.arrays import leading_mask, lenient, wide
from nnkit.losses.multiclass import safe_log
from nnkit.losses.reduction import reduced
from nnkit.losses.targets import check_labels, element_weights, hidden, numeric, poisoned

_IMPOSSIBLE = -1e5  # optax's stand-in for the logarithm of zero


def ctc(
    logits: ArrayLike,
    targets: ArrayLike,
    *,
    blank: int = 0,
    from_logits: bool = True,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduction: str = "mean",
) -> Array:
    """The negative log-probability of all alignments of `targets` with `logits`.

    `logits` is `(batch, time, classes)`, and `mask` marks its real steps. `targets` is
    `(batch, labels)`, padded with `blank`. `weights` is `(batch,)`; weights of shape
    `(batch, time)`, as `fit` may pass them, act as a mask. A target too long for its steps gives
    infinity. The mean is over examples, where PyTorch first divides each by its target's length.
    """
    logits, labels = wide(logits), numeric(targets)
    whole = jnp.issubdtype(labels.dtype, jnp.integer)
    if logits.ndim != 3 or labels.ndim != 2 or len(labels) != len(logits) or not whole:
        raise BadValueError(
            "Expected logits of shape (batch, time, classes) and integer targets of shape "
            f"(batch, labels), got {logits.shape} and {labels.dtype} {labels.shape}."
        )
    count = logits.shape[-1]
    checks.number("blank", checks.integer("blank", blank, 0), 0, count, "[)")
    check_labels(targets, count, None)
    steps = (
        jnp.ones(logits.shape[:2], bool) if mask is None else leading_mask(mask, logits, 2)[..., 0]
    )
    per_step = element_weights(logits[..., 0], steps, weights)
    steps, weights = per_step != 0, per_step.max(axis=1)
    logits = hidden(logits, per_step, 1)
    logits = jnp.maximum(logits if from_logits else safe_log(logits), _IMPOSSIBLE)

    labels = jnp.take_along_axis(labels, jnp.argsort(labels == blank, stable=True), axis=1)
    real = labels != blank
    paddings = [(~keep).astype(logits.dtype) for keep in (steps, real)]
    with lenient():
        values = optax.ctc_loss(
            logits, paddings[0], labels, paddings[1], blank_id=blank, log_epsilon=_IMPOSSIBLE
        )
    needed = real.sum(1) + (real[:, 1:] & (labels[:, 1:] == labels[:, :-1])).sum(1)
    values = jnp.where(needed > steps.sum(1), jnp.inf, values)
    return reduced(poisoned(values, ((labels >= 0) & (labels < count)).all(1)), weights, reduction)
