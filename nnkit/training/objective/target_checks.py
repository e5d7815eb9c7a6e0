"""Checks of host targets against the loss and the metrics that will read them."""

from collections.abc import Callable

import jax
import numpy as np
import optax

from nnkit import losses, metrics
from nnkit.losses.host_checks import (
    ONE_GROUP,
    check_binary,
    check_distributions,
    check_labels,
    check_one_class_a_row,
    counted,
)
from nnkit.losses.sequences import check_alignable
from nnkit.training.objective.measures import (
    BINARY_LOSSES,
    CATEGORICAL_LOSSES,
    COMPARING_LOSSES,
    CUTTING_METRICS,
    MARGIN_LOSSES,
    PER_TOKEN_LOSSES,
    Measure,
)

OutputShape = Callable[[], jax.ShapeDtypeStruct]  # called only where needed, since it traces
_OPTAX_CATEGORICAL = (
    optax.softmax_cross_entropy,
    optax.safe_softmax_cross_entropy,
    optax.softmax_cross_entropy_with_integer_labels,
)
_OPTAX_BINARY = (optax.sigmoid_binary_cross_entropy, optax.sigmoid_focal_loss)
_CLASS_METRICS = (
    *CUTTING_METRICS,
    *(metrics.top_k_accuracy, metrics.roc_auc, metrics.average_precision),
)
NOTHING_COUNTS = (
    "every weight is 0, or every label is ignored. Check the weights, and ignore_index."
)


def _row_shape(shape: OutputShape) -> tuple[int, ...]:
    """That of one example's output, and `()` for a tree of outputs."""
    return getattr(shape(), "shape", ())[1:]


def _check_classes(
    loss: Measure, row_shape: tuple[int, ...], targets: np.ndarray, weights: np.ndarray | None
) -> None:
    """Targets of a shape that the loss cannot take are left for it to refuse."""
    if row_shape[-1:] < (2,):
        return
    if loss.function is losses.ctc:
        if len(row_shape) == 2 and targets.ndim == 2 and targets.dtype.kind in "iu":
            check_labels(targets, row_shape[-1], None)
            if not loss.setting("zero_infinity"):
                check_alignable(targets, row_shape[0], loss.setting("blank"), weights)
    elif targets.shape[1:] != row_shape:
        check_labels(targets, row_shape[-1], loss.setting("ignore_index"), weights)
    elif targets.dtype.kind not in "iu":
        check_distributions(targets, weights)


def check_targets(
    measure: Measure, shape: OutputShape, targets: np.ndarray, weights: np.ndarray | None
) -> None:
    """Raise on a target that the loss or metric cannot read."""
    function = measure.function
    is_dice = function is losses.dice and not measure.setting("multilabel")
    if function in (*CATEGORICAL_LOSSES, *_OPTAX_CATEGORICAL, metrics.perplexity) or is_dice:
        if not measure.options.keys() & {"axis", "where"}:
            _check_classes(measure, _row_shape(shape), targets, weights)
    elif function in BINARY_LOSSES + _OPTAX_BINARY:
        check_binary(targets, 0, weights)
    elif function in MARGIN_LOSSES:
        check_binary(targets, -1, weights)
    elif function in _CLASS_METRICS and not measure.setting("multilabel"):
        row_shape = _row_shape(shape)
        if row_shape[-1:] > (1,) and targets.shape[1:] == row_shape:
            check_one_class_a_row(targets, weights)


def emptiness(measure: Measure, name: str, targets: object, weights: np.ndarray | None) -> str:
    """Why host targets give the measure nothing to measure, or "". Sound data has such batches."""
    nothing = f"No example counts toward {name!r}: {NOTHING_COUNTS}"
    if weights is not None and not weights.any():
        return nothing
    if not isinstance(targets, np.ndarray):
        return ""
    are_ids = targets.dtype.kind in "iu"
    if are_ids and (ignored := measure.setting("ignore_index")) is not None:
        return "" if counted(targets.shape, weights, targets != ignored).any() else nothing
    if are_ids and measure.function in COMPARING_LOSSES and targets.size == len(targets):
        return "" if np.ptp(targets[counted(targets.shape, weights)]) else ONE_GROUP
    if not are_ids and measure.function in PER_TOKEN_LOSSES and not targets.any():
        return "These float targets are no distributions: all are 0. Give class ids as integers."
    return ""
