"""Checks of host targets against the loss and the metrics that will read them."""

from collections.abc import Callable

import jax
import numpy as np
import optax

from nnkit import losses, metrics
from nnkit.errors import warn
from nnkit.losses.host_checks import (
    check_binary,
    check_distributions,
    check_labels,
    check_one_class_a_row,
    check_several_groups,
    counted,
)
from nnkit.losses.sequences import check_alignable
from nnkit.training.objective.measures import (
    BINARY_LOSSES,
    CATEGORICAL_LOSSES,
    COMPARING_LOSSES,
    MARGIN_LOSSES,
    Measure,
)

OutputShape = Callable[[], jax.ShapeDtypeStruct]  # called only where needed, since it traces
_OPTAX_CATEGORICAL = (
    optax.softmax_cross_entropy,
    optax.safe_softmax_cross_entropy,
    optax.softmax_cross_entropy_with_integer_labels,
)
_OPTAX_BINARY = (optax.sigmoid_binary_cross_entropy, optax.sigmoid_focal_loss)
_OPTAX_ELEMENTWISE = (*_OPTAX_BINARY, optax.huber_loss, optax.log_cosh, optax.hinge_loss)
_CLASS_METRICS = (
    *(metrics.accuracy, metrics.top_k_accuracy, metrics.confusion_matrix),
    *(metrics.precision, metrics.recall, metrics.f1, metrics.specificity, metrics.iou),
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


def check_for_loss(
    loss: Measure, shape: OutputShape, targets: np.ndarray, weights: np.ndarray | None
) -> None:
    on_the_last_axis = not loss.options.keys() & {"axis", "where"}
    if loss.function in CATEGORICAL_LOSSES + _OPTAX_CATEGORICAL and on_the_last_axis:
        _check_classes(loss, _row_shape(shape), targets, weights)
    elif loss.function in BINARY_LOSSES + _OPTAX_BINARY:
        check_binary(targets, 0, weights)
    elif loss.function is losses.dice and not loss.setting("multilabel"):
        _check_classes(loss, _row_shape(shape), targets, weights)
    elif loss.function in COMPARING_LOSSES and targets.dtype.kind in "iu" and targets.ndim < 3:
        check_several_groups(targets)
    elif loss.function in MARGIN_LOSSES:
        check_binary(targets, -1, weights)
    if loss.function in _OPTAX_ELEMENTWISE:
        _check_sizes(loss, _row_shape(shape), targets.shape[1:])


def _check_sizes(loss: Measure, row_shape: tuple[int, ...], target_shape: tuple[int, ...]) -> None:
    if len(row_shape) == len(target_shape) and row_shape != target_shape:
        warn(
            f"{loss.name} would broadcast each example's output of shape {row_shape} against its "
            f"target of shape {target_shape}. Give the model one output for each target, or repeat "
            "the targets."
        )


def check_for_metric(
    metric: Measure, shape: OutputShape, targets: np.ndarray, weights: np.ndarray | None
) -> None:
    if metric.function not in _CLASS_METRICS:
        return
    if metric.setting("multilabel") or _row_shape(shape)[-1:] in ((), (1,)):
        _check_cut(metric, targets, weights)
    elif targets.shape[1:] == _row_shape(shape):
        check_one_class_a_row(targets, weights)


def _check_cut(metric: Measure, targets: np.ndarray, weights: np.ndarray | None) -> None:
    """A regression on targets of -1 and 1 is rightly cut at 0, so only the targets can tell."""
    if not metric.doubtful_cut:
        return
    labels = targets[counted(targets.shape, weights, targets != metric.setting("ignore_index"))]
    if labels.size and 0 <= labels.min() < 0.5:
        warn(
            f"{metric.name} takes the output for logits and cuts it at 0, but the loss pulls it "
            "toward targets of 0 and 1. To cut at 0.5, pass "
            f"functools.partial(nk.metrics.{metric.name}, from_logits=False)."
        )
