"""How losses and metrics read targets, masks and weights. Nothing is broadcast in silence."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from nnkit import checks
from nnkit.errors import BadTypeError, BadValueError
from nnkit.functional.arrays import at_least, boolean, is_floating, trailing, wide


def _squeezes_to(given: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    return wanted in (given, (*given, 1)) or given == (*wanted, 1)


def numeric(targets: ArrayLike) -> Array:
    if checks.on_host(targets) and np.asarray(targets).dtype.kind in "OSU":
        raise BadTypeError("Targets must be numbers, not text. Encode each class as an integer id.")
    return jnp.asarray(targets)


def paired(predictions: ArrayLike, targets: ArrayLike) -> tuple[Array, Array]:
    """Both in one shape and wide dtype. A last axis of size one that only one has is dropped."""
    predictions = wide(predictions)
    numeric(targets)
    targets = wide(targets).astype(predictions.dtype)
    if not _squeezes_to(targets.shape, predictions.shape):
        raise BadValueError(
            f"Predictions of shape {predictions.shape} do not match targets of shape {targets.shape}."
        )
    shape = min(predictions.shape, targets.shape, key=len)
    return predictions.reshape(shape), targets.reshape(shape)


def element_weights(like: Array, mask: ArrayLike | None, *weights: ArrayLike | None) -> Array:
    """The product of a mask and weights over leading axes, in the shape and dtype of `like`."""
    total = jnp.ones_like(like)
    for factor in (None if mask is None else boolean(mask), *weights):
        if factor is None:
            continue
        factor = jnp.asarray(factor).astype(like.dtype)
        if factor.shape != like.shape[: factor.ndim] and factor.shape != (*like.shape, 1):
            raise BadValueError(
                f"A mask or weights of shape {factor.shape} must cover the leading axes of the "
                f"loss's elements, of shape {like.shape}."
            )
        total *= (
            factor.reshape(like.shape) if factor.ndim > like.ndim else trailing(factor, like.ndim)
        )
    return total


def hidden(x: Array, weights: Array, fill: float = 0) -> Array:
    """`x` with `fill` where the weight is zero, so that no NaN there reaches a gradient."""
    return jnp.where(trailing(weights, x.ndim) == 0, fill, x)


def poisoned(values: Array, valid: Array) -> Array:
    """`values`, with NaN in value and gradient where they are not valid."""
    return values * jnp.where(valid, 1.0, jnp.nan)


def weighted_pair(
    predictions: ArrayLike, targets: ArrayLike, mask: ArrayLike | None, weights: ArrayLike | None
) -> tuple[Array, Array, Array]:
    """Matched predictions and targets, both 1 where they do not count, and their weights."""
    predictions, targets = paired(predictions, targets)
    weights = element_weights(predictions, mask, weights)
    return hidden(predictions, weights, 1), hidden(targets, weights, 1), weights


def host_keep(shape: tuple[int, ...], *factors: ArrayLike | None) -> np.ndarray | None:
    """Where all factors are nonzero, or None if that cannot be known without the device."""
    if not checks.on_host(factors):
        return None
    keep = np.ones(shape, bool)
    for factor in (np.asarray(factor) for factor in factors if factor is not None):
        if factor.shape[: len(shape)] == shape[: factor.ndim] and factor.size <= keep.size:
            keep &= factor.reshape((*factor.shape, *[1] * len(shape))[: len(shape)]) != 0
    return keep


def check_labels(
    labels: ArrayLike, classes: int, ignore_index: int | None, *factors: ArrayLike | None
) -> None:
    """Raise on a host label out of range, unless it is ignored, masked or without weight."""
    if checks.on_host(labels):
        labels = np.asarray(labels)
        keep = host_keep(labels.shape, *factors)
        if labels.dtype.kind in "iu" and keep is not None:
            checks.ids_in_range("Label", labels, classes, keep & (labels != ignore_index))


def check_binary(targets: ArrayLike, low: int, *factors: ArrayLike | None) -> None:
    """Raise on a host target outside `[low, 1]`, unless it is masked or without weight."""
    if checks.on_host(targets):
        targets = np.asarray(targets)
        keep = host_keep(targets.shape, *factors)
        if keep is not None and (bad := keep & ((targets < low) | (targets > 1))).any():
            raise BadValueError(f"Binary targets must lie in [{low}, 1], got {targets[bad][0]}.")


class Classes(NamedTuple):
    """Scores over a last axis of classes, with either `ids` or a `distribution` as their target."""

    scores: Array
    ids: Array | None
    distribution: Array | None
    weights: Array
    valid: Array

    def one_hot(self) -> Array:
        """The target as a distribution."""
        if self.ids is None:
            assert self.distribution is not None
            return self.distribution
        classes = jnp.arange(self.scores.shape[-1], dtype=self.ids.dtype)
        chosen = self.ids[..., None] == jnp.broadcast_to(classes, self.scores.shape)
        return chosen.astype(self.scores.dtype)


def classes(
    scores: ArrayLike,
    targets: ArrayLike,
    mask: ArrayLike | None,
    weights: ArrayLike | None,
    ignore_index: int | None = None,
) -> Classes:
    """Read integer targets as class ids, and others as distributions."""
    scores, given = at_least(wide(scores), 1, "(..., classes)"), numeric(targets)
    rows, count = scores[..., 0], scores.shape[-1]
    if count < 2:
        raise BadValueError(
            f"Scores of shape {scores.shape} have one class, whose probability is always 1. "
            "For a single yes-or-no output, use a binary loss such as binary_cross_entropy."
        )
    if is_floating(given.dtype) or (given.dtype == bool and given.shape == scores.shape):
        if given.shape != scores.shape or ignore_index is not None:
            raise BadValueError(
                f"Float targets are distributions: they need the scores' shape {scores.shape} and "
                f"no ignore_index, got shape {given.shape}. Class ids must have an integer dtype."
            )
        total = element_weights(rows, mask, weights)
        distribution = hidden(given.astype(scores.dtype), total)
        return Classes(hidden(scores, total, 1), None, distribution, total, jnp.asarray(True))

    if given.shape not in (rows.shape, (*rows.shape, 1)):
        raise BadValueError(
            f"Integer targets are class ids: scores of shape {scores.shape} need them in shape "
            f"{rows.shape}, got {given.shape}. One-hot targets must have a float dtype."
        )
    check_labels(targets, count, ignore_index, mask, weights)
    ids = given.reshape(rows.shape)
    ids = ids.astype(jnp.int32) if ids.dtype.itemsize < 4 else ids
    counted = (
        None if ignore_index is None else ids != checks.integer("ignore_index", ignore_index, None)
    )
    total = element_weights(rows, mask, weights, counted)
    ids = hidden(ids, total)
    valid = (ids >= 0) & (ids < count)
    return Classes(hidden(scores, total, 1), jnp.where(valid, ids, 0), None, total, valid)
