"""How losses and metrics read their targets: as real numbers, yes-or-no labels, or classes.

Nothing is broadcast in silence. A bad value raises if it is on the host, and gives NaN on a device,
where a check would have to wait. Each `check_` function takes the masks and weights as `factors`,
and skips the targets for which one of them is zero.
"""

from collections.abc import Mapping
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from nnkit import checks
from nnkit.errors import BadIndexError, BadTypeError, BadValueError
from nnkit.functional.arrays import broadcast_weight, is_floating, safe_divide, wide, with_min_rank
from nnkit.losses.reduction import element_weights, fill_masked, nan_unless

AnyArray = TypeVar("AnyArray", Array, np.ndarray)
ClassWeights = ArrayLike | Mapping[int, float]
_SUM_TOLERANCE = 0.02  # of a distribution: wide enough for bfloat16, and for rounded shares


def host_mask(shape: tuple[int, ...], *factors: ArrayLike | None) -> np.ndarray:
    """Where all factors are nonzero. One that does not fit is left for `element_weights` to refuse."""
    keep = np.ones(shape, bool)
    for factor in (np.asarray(factor) for factor in factors if factor is not None):
        if factor.shape[: len(shape)] == shape[: factor.ndim] and factor.size <= keep.size:
            keep &= factor.reshape((factor.shape + (1,) * len(shape))[: len(shape)]) != 0
    return keep


def check_labels(
    labels: ArrayLike, classes: int, ignore_index: int | None, *factors: ArrayLike | None
) -> None:
    """Raise on a class id out of range, unless it is ignored."""
    if checks.on_host((labels, factors)) and (ids := np.asarray(labels)).dtype.kind in "iu":
        keep = host_mask(ids.shape, *factors) & (ids != ignore_index)
        checks.ids_in_range("Label", ids, classes, keep)


def check_binary(targets: ArrayLike, low: int, *factors: ArrayLike | None) -> None:
    """Raise on a target outside `[low, 1]`."""
    if not checks.on_host((targets, factors)):
        return
    targets = np.asarray(targets)
    outside = host_mask(targets.shape, *factors) & ((targets < low) | (targets > 1))
    if outside.any():
        raise BadValueError(f"Binary targets must lie in [{low}, 1], got {targets[outside][0]}.")


def _is_not_distribution(targets: AnyArray) -> AnyArray:
    """Which rows have a negative share, or do not sum to 1. Zeros pass, as they may be padding."""
    # A negative share counts as more than 2, so that one pass over the targets finds both faults.
    totals = (abs(targets) + 2 * (targets < 0).astype(targets.dtype)).sum(-1)
    return (totals != 0) & (abs(totals - 1) > _SUM_TOLERANCE)


def check_distributions(targets: ArrayLike, *factors: ArrayLike | None) -> None:
    """Raise on a row that is not a probability distribution."""
    if not checks.on_host((targets, factors)):
        return
    targets = np.asarray(targets, np.float32)
    bad = targets[_is_not_distribution(targets) & host_mask(targets.shape[:-1], *factors)]
    if len(bad):
        fault = f"holds {bad[0].min():g}" if bad[0].min() < 0 else f"sums to {bad[0].sum():g}"
        raise BadValueError(
            "Float targets must be shares that are not negative and sum to 1 over the last axis. "
            f"These are no distributions: one {fault}. Give class ids as integers, or use "
            "binary_cross_entropy for yes-or-no labels. To weigh examples, give weights."
        )


def is_multi_hot(targets: AnyArray) -> AnyArray:
    """Which rows are yes-or-no labels with more than one yes."""
    return ((targets == 1).sum(-1) > 1) & ((abs(targets) == 1) | (targets == 0)).all(-1)


def check_single_label(targets: ArrayLike, *factors: ArrayLike | None) -> None:
    """Raise on a row that marks several classes."""
    if not checks.on_host((targets, factors)):
        return
    several = is_multi_hot(np.asarray(targets, np.float32))
    if (several & host_mask(several.shape, *factors)).any():
        raise BadValueError(
            "The metric expects one class for each example, and some targets mark several classes. "
            "If each is a yes or no, give the metric multilabel=True."
        )


def check_unambiguous(scores: Array, targets: ArrayLike, reader: str) -> None:
    """Raise on integers that a loss or metric, the `reader`, might take as one-hot or multilabel."""
    given = numeric(targets)
    if given.shape == scores.shape and jnp.issubdtype(given.dtype, jnp.integer):
        raise BadValueError(
            f"Integer targets in the scores' shape {scores.shape} are ambiguous. "
            "If they are one-hot, give them a float dtype; "
            f"if each is a yes or no, give {reader} multilabel=True."
        )


def numeric(targets: ArrayLike) -> Array:
    if checks.on_host(targets) and np.asarray(targets).dtype.kind in "OSU":
        raise BadTypeError("Targets must be numbers, not text. Encode each class as an integer id.")
    return jnp.asarray(targets)


def match_shapes(predictions: ArrayLike, targets: ArrayLike) -> tuple[Array, Array]:
    """Both in one shape and wide dtype. A last axis of size one that only one has is dropped."""
    predictions = wide(predictions)
    numeric(targets)
    targets = wide(targets).astype(predictions.dtype)
    shorter, longer = sorted([predictions.shape, targets.shape], key=len)
    if longer not in (shorter, (*shorter, 1)):
        raise BadValueError(
            f"Predictions of shape {predictions.shape} do not match targets of shape {targets.shape}."
        )
    return predictions.reshape(shorter), targets.reshape(shorter)


def read_real(
    predictions: ArrayLike, targets: ArrayLike, mask: ArrayLike | None, *weights: ArrayLike | None
) -> tuple[Array, Array, Array]:
    """Predictions, targets and their weights, in one shape. The first two are 1 where masked."""
    predictions, targets = match_shapes(predictions, targets)
    factors = element_weights(predictions, mask, *weights)
    return fill_masked(predictions, factors, 1), fill_masked(targets, factors, 1), factors


def read_binary(
    scores: ArrayLike,
    targets: ArrayLike,
    mask: ArrayLike | None,
    weights: ArrayLike | None,
    low: int = 0,
    ignore_index: int | None = None,
) -> tuple[Array, Array, Array]:
    """`read_real` for yes-or-no targets, which must lie in `[low, 1]` unless they are ignored."""
    numeric(targets)
    keep = None
    if ignore_index is not None:
        labels = np.asarray(targets) if checks.on_host(targets) else wide(targets)
        keep = labels != checks.integer("ignore_index", ignore_index, None)
    check_binary(targets, low, mask, keep, weights)
    scores, targets, weights = read_real(scores, targets, mask, keep, weights)
    return scores, nan_unless(targets, (targets >= low) & (targets <= 1)), weights


class ClassBatch(NamedTuple):
    """Scores over a last axis of classes, with a target and a weight for each row of scores."""

    scores: Array
    targets: Array  # integer ids, or float distributions
    weights: Array
    valid: Array  # whether an id is in range, or a distribution is one

    @property
    def has_ids(self) -> bool:
        return not is_floating(self.targets.dtype)

    def distributions(self) -> Array:
        """The targets, with ids made one-hot."""
        if not self.has_ids:
            return self.targets
        classes = jnp.arange(self.scores.shape[-1], dtype=self.targets.dtype)
        one_hot = self.targets[..., None] == jnp.broadcast_to(classes, self.scores.shape)
        return one_hot.astype(self.scores.dtype)


def are_distributions(targets: Array, scores: Array) -> bool:
    return targets.shape == scores.shape and (is_floating(targets.dtype) or targets.dtype == bool)


def read_classes(
    scores: ArrayLike,
    targets: ArrayLike,
    mask: ArrayLike | None,
    weights: ArrayLike | None,
    ignore_index: int | None = None,
) -> ClassBatch:
    """Read integer targets as class ids, and others as distributions."""
    scores = with_min_rank(wide(scores), 1, "(..., classes)")
    given = numeric(targets)
    rows, count = scores[..., 0], scores.shape[-1]
    if count < 2:
        raise BadValueError(
            f"Scores of shape {scores.shape} have one class, whose probability is always 1. "
            "For a single yes-or-no output, use a binary loss such as binary_cross_entropy."
        )
    if ignore_index is not None:
        ignore_index = checks.integer("ignore_index", ignore_index, None)
    factors = element_weights(rows, mask, weights)

    if are_distributions(given, scores):
        check_distributions(targets, mask, weights)
        shares = fill_masked(given.astype(scores.dtype), factors)
        valid = ~_is_not_distribution(shares)
        if ignore_index is not None and 0 <= ignore_index < count:
            # A row counts by the share that its other classes have, so one-hot rows act as ids do.
            rest = 1 - shares[..., ignore_index]
            shares = safe_divide(shares.at[..., ignore_index].set(0), rest[..., None])
            factors = factors * rest
        return ClassBatch(fill_masked(scores, factors, 1), shares, factors, valid)

    if is_floating(given.dtype):
        raise BadValueError(
            f"Float targets are distributions: they need the scores' shape {scores.shape}, "
            f"got shape {given.shape}. Class ids must have an integer dtype."
        )
    if given.shape not in (rows.shape, (*rows.shape, 1)):
        raise BadValueError(
            f"Integer targets are class ids: scores of shape {scores.shape} need them in shape "
            f"{rows.shape}, got {given.shape}. One-hot targets must have a float dtype."
        )
    check_labels(targets, count, ignore_index, mask, weights)
    ids = given.reshape(rows.shape)
    if ids.dtype not in (jnp.int32, jnp.int64):
        ids = ids.astype(jnp.int32)
    if ignore_index is not None:
        factors = jnp.where(ids == ignore_index, 0, factors)
    ids = fill_masked(ids, factors)
    valid = (ids >= 0) & (ids < count)
    return ClassBatch(fill_masked(scores, factors, 1), jnp.where(valid, ids, 0), factors, valid)


def read_class_weights(given: ClassWeights, scores: Array) -> Array:
    """A factor for each class on the last axis of `scores`. Those that a dict leaves out are 1."""
    count = scores.shape[-1]
    if isinstance(given, Mapping):
        for key in given:
            if not checks.is_integer(key) or not 0 <= key < count:
                raise BadIndexError(
                    f"class_weights names the class {key!r}, but the classes are the integers from "
                    f"0 to {count - 1}."
                )
        given = jnp.asarray([given.get(index, 1.0) for index in range(count)], scores.dtype)
    return broadcast_weight("class_weights", given, scores)
