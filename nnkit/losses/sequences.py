"""The loss for sequences without an alignment: connectionist temporal classification."""

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from nnkit import checks
from nnkit.errors import BadValueError
from nnkit.functional.arrays import leading_mask, lenient, wide
from nnkit.losses.reduction import element_weights, fill_masked, nan_unless, reduce_loss, safe_log
from nnkit.losses.targets import AnyArray, check_labels, host_mask, numeric

_IMPOSSIBLE = -1e5  # optax's stand-in for the logarithm of zero


def ctc(
    logits: ArrayLike,
    targets: ArrayLike,
    *,
    blank: int = 0,
    from_logits: bool = True,
    zero_infinity: bool = False,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduction: str = "mean",
) -> Array:
    """The negative log-probability of all alignments of `targets` with `logits`.

    `logits` is `(batch, time, classes)`, and `mask` marks its real steps. `targets` is
    `(batch, labels)`, padded with `blank`. `weights` is `(batch,)`; weights of shape
    `(batch, time)`, as `fit` may pass them, act as a mask. A target too long for its steps gives
    infinity, and `fit` and `evaluate` refuse it; with `zero_infinity` it gives 0 and no gradient.
    The mean is over examples, where PyTorch first divides each by its target's length.
    """
    checks.flags(zero_infinity=zero_infinity)
    logits = wide(logits)
    labels = numeric(targets)
    whole = jnp.issubdtype(labels.dtype, jnp.integer)
    if logits.ndim != 3 or labels.ndim != 2 or len(labels) != len(logits) or not whole:
        raise BadValueError(
            "Expected logits of shape (batch, time, classes) and integer targets of shape "
            f"(batch, labels), got {logits.shape} and {labels.dtype} {labels.shape}."
        )
    count = logits.shape[-1]
    checks.number("blank", checks.integer("blank", blank, 0), 0, count, "[)")
    check_labels(targets, count, None)
    if mask is not None:
        mask = leading_mask(mask, logits, 2)[..., 0]
    step_weights = element_weights(logits[..., 0], mask, weights)
    real_steps = step_weights != 0
    logits = fill_masked(logits, step_weights, 1)
    logits = jnp.maximum(logits if from_logits else safe_log(logits), _IMPOSSIBLE)

    blanks_last = jnp.argsort(labels == blank, stable=True)
    labels = jnp.take_along_axis(labels, blanks_last, axis=1)
    step_padding = (~real_steps).astype(logits.dtype)
    label_padding = (labels == blank).astype(logits.dtype)
    with lenient():
        values = optax.ctc_loss(
            logits, step_padding, labels, label_padding, blank_id=blank, log_epsilon=_IMPOSSIBLE
        )
    values = jnp.where(_steps_needed(labels, blank) > real_steps.sum(1), jnp.inf, values)
    if zero_infinity:  # which also covers a target that needs a class of probability 0
        values = jnp.where(values >= -0.99 * _IMPOSSIBLE, 0, values)
    in_range = ((labels >= 0) & (labels < count)).all(1)
    return reduce_loss(nan_unless(values, in_range), step_weights.max(axis=1), reduction)


def _steps_needed(labels: AnyArray, blank: int) -> AnyArray:
    """The steps that a row takes: one for each label, and one between equal ones. Blanks come last."""
    real = labels != blank
    repeats = real[:, 1:] & (labels[:, 1:] == labels[:, :-1])
    return real.sum(1) + repeats.sum(1)


def check_alignable(targets: np.ndarray, steps: int, blank: int, weights: ArrayLike | None) -> None:
    """Raise on a host target that counts, and that no output of so many steps can spell."""
    blanks_last = np.argsort(targets == blank, axis=1, kind="stable")
    needed = _steps_needed(np.take_along_axis(targets, blanks_last, axis=1), blank)
    available = host_mask((len(targets), steps), weights).sum(1)
    impossible = (needed > available) & (available > 0)
    if impossible.any():
        row = impossible.argmax()
        labels = targets[row][targets[row] != blank]
        raise BadValueError(
            f"The CTC target {labels.tolist()} in row {row} needs {needed[row]} steps, and the "
            f"output has {available[row]}. Each label takes a step, and so does the blank between "
            "two equal labels. Drop the example, or give the model's output more steps."
        )
