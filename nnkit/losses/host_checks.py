"""Checks of targets whose values can be read without waiting for a device.

Each takes the masks and weights as `factors`, and skips the targets where one of those is zero.
"""

import numpy as np
from jax.typing import ArrayLike

from nnkit import checks
from nnkit.errors import BadValueError, warn

_SUM_TOLERANCE = 0.02  # wide enough for bfloat16, and for shares that were rounded


def counted(shape: tuple[int, ...], *factors: ArrayLike | None) -> np.ndarray:
    """Where all factors are nonzero. One that does not fit the shape is refused elsewhere."""
    keep = np.ones(shape, bool)
    for given in factors:
        if given is None:
            continue
        factor = np.asarray(given)
        if factor.shape[: len(shape)] == shape[: factor.ndim] and factor.size <= keep.size:
            padded_shape = factor.shape + (1,) * len(shape)
            keep &= factor.reshape(padded_shape[: len(shape)]) != 0
    return keep


def check_labels(
    labels: ArrayLike, classes: int, ignore_index: int | None, *factors: ArrayLike | None
) -> None:
    """Raise on a label out of range, unless it is ignored."""
    if not checks.on_host((labels, factors)):
        return
    labels = np.asarray(labels)
    if labels.dtype.kind in "iu":
        keep = counted(labels.shape, *factors) & (labels != ignore_index)
        checks.ids_in_range("Label", labels, classes, keep)


def check_binary(targets: ArrayLike, low: int, *factors: ArrayLike | None) -> None:
    """Raise on a target outside `[low, 1]`."""
    if not checks.on_host((targets, factors)):
        return
    targets = np.asarray(targets)
    outside = counted(targets.shape, *factors) & ((targets < low) | (targets > 1))
    if outside.any():
        raise BadValueError(f"Binary targets must lie in [{low}, 1], got {targets[outside][0]}.")


def check_distributions(targets: ArrayLike, *factors: ArrayLike | None) -> None:
    """Warn of a row that is no distribution. One of zeros passes, since it may be padding."""
    if not checks.on_host((targets, factors)):
        return
    targets = np.asarray(targets, np.float32)
    keep = counted(targets.shape[:-1], *factors)
    totals = targets.sum(-1)
    if (keep & (targets.min(-1) < 0)).any():
        fault = "hold negative values"
    elif (keep & (totals != 0) & (np.abs(totals - 1) > _SUM_TOLERANCE)).any():
        fault = "do not sum to 1 over the last axis"
    else:
        return
    warn(
        f"These float targets are no distributions: they {fault}. Give class ids as integers, or "
        "use binary_cross_entropy for yes-or-no labels. To weigh examples, give weights."
    )


def check_one_class_a_row(targets: ArrayLike, *factors: ArrayLike | None) -> None:
    """Warn of rows of zeros and ones that mark several classes, where only one will be read."""
    if not checks.on_host((targets, factors)):
        return
    targets = np.asarray(targets)
    marked = targets == 1
    several = (marked.sum(-1) > 1) & (marked | (targets == 0)).all(-1)
    if (several & counted(several.shape, *factors)).any():
        warn(
            "Some targets mark several classes, and a metric reads only the first of each. "
            "If each is a yes or no, give the metric multilabel=True."
        )


def check_several_groups(ids: ArrayLike | None) -> None:
    """Warn of ids that put all rows in one group, as placeholders would."""
    if ids is None or not checks.on_host(ids):
        return
    ids = np.asarray(ids)
    if ids.size > 1 and ids.min() == ids.max():
        warn(
            f"Every target is {ids.flat[0]}, so all rows belong together, and none is a negative. "
            "If each row matches only its own partner, give None as the targets."
        )
