"""Checks of targets whose values can be read without waiting for a device.

Each takes the masks and weights as `factors`, and skips the targets where one of those is zero.
"""

from typing import TypeVar

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from nnkit import checks
from nnkit.errors import BadValueError

Rows = TypeVar("Rows", Array, np.ndarray)
ONE_GROUP = (
    "The targets put all rows in one group, so no row has a negative. Give rows that do not belong "
    "together different ids; if each row matches only its own partner, give None as the targets."
)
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


def are_no_distributions(targets: Rows) -> Rows:
    """Which rows are not. One of zeros passes, since it may be padding."""
    # A negative share counts as more than 2, so that one pass over the targets tells both.
    totals = (abs(targets) + 2 * (targets < 0).astype(targets.dtype)).sum(-1)
    return (totals != 0) & (abs(totals - 1) > _SUM_TOLERANCE)


def check_distributions(targets: ArrayLike, *factors: ArrayLike | None) -> None:
    """Raise on a row that is no distribution."""
    if not checks.on_host((targets, factors)):
        return
    targets = np.asarray(targets, np.float32)
    bad = targets[are_no_distributions(targets) & counted(targets.shape[:-1], *factors)]
    if len(bad):
        fault = f"holds {bad[0].min():g}" if bad[0].min() < 0 else f"sums to {bad[0].sum():g}"
        raise BadValueError(
            "Float targets must be shares that are not negative and sum to 1 over the last axis. "
            f"These are no distributions: one {fault}. Give class ids as integers, or use "
            "binary_cross_entropy for yes-or-no labels. To weigh examples, give weights."
        )


def mark_several(targets: Rows) -> Rows:
    """Which rows are yes-or-no labels with more than one yes."""
    return ((targets == 1).sum(-1) > 1) & ((abs(targets) == 1) | (targets == 0)).all(-1)


def check_one_class_a_row(targets: ArrayLike, *factors: ArrayLike | None) -> None:
    """Raise on a row that marks several classes."""
    if not checks.on_host((targets, factors)):
        return
    several = mark_several(np.asarray(targets, np.float32))
    if (several & counted(several.shape, *factors)).any():
        raise BadValueError(
            "The metric expects one class for each example, and some targets mark several classes. "
            "If each is a yes or no, give the metric multilabel=True."
        )
