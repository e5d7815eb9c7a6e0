"""Targets for scores over a last axis of classes: integers are ids, and floats distributions."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from nnkit import checks
from nnkit.errors import BadValueError
from nnkit.functional.arrays import at_least, is_floating, ratio, wide
from nnkit.losses.host_checks import are_no_distributions, check_distributions, check_labels
from nnkit.losses.targets import element_weights, hidden, numeric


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


def are_distributions(targets: Array, scores: Array) -> bool:
    return targets.shape == scores.shape and (is_floating(targets.dtype) or targets.dtype == bool)


def check_unambiguous(scores: Array, targets: ArrayLike, reader: str) -> None:
    """For a `reader` that takes both classes and yes-or-no labels."""
    given = numeric(targets)
    if given.shape == scores.shape and jnp.issubdtype(given.dtype, jnp.integer):
        raise BadValueError(
            f"Integer targets in the scores' shape {scores.shape} are ambiguous. "
            "If they are one-hot, give them a float dtype; "
            f"if each is a yes or no, give {reader} multilabel=True."
        )


def _from_distributions(
    scores: Array, targets: Array, weights: Array, ignore_index: int | None
) -> Classes:
    distribution = hidden(targets.astype(scores.dtype), weights)
    valid = ~are_no_distributions(distribution)
    if ignore_index is not None and 0 <= ignore_index < scores.shape[-1]:
        # A row counts by the share that its other classes have, so one-hot rows act as ids do.
        share = 1 - distribution[..., ignore_index]
        others = distribution.at[..., ignore_index].set(0)
        distribution = ratio(others, share[..., None])
        weights = weights * share
    return Classes(hidden(scores, weights, 1), None, distribution, weights, valid)


def _from_ids(scores: Array, targets: Array, weights: Array, ignore_index: int | None) -> Classes:
    ids = targets.reshape(weights.shape)
    if ids.dtype not in (jnp.int32, jnp.int64):
        ids = ids.astype(jnp.int32)
    if ignore_index is not None:
        weights = jnp.where(ids == ignore_index, 0, weights)
    ids = hidden(ids, weights)
    valid = (ids >= 0) & (ids < scores.shape[-1])
    return Classes(hidden(scores, weights, 1), jnp.where(valid, ids, 0), None, weights, valid)


def classes(
    scores: ArrayLike,
    targets: ArrayLike,
    mask: ArrayLike | None,
    weights: ArrayLike | None,
    ignore_index: int | None = None,
) -> Classes:
    """Read integer targets as class ids, and others as distributions."""
    scores = at_least(wide(scores), 1, "(..., classes)")
    given = numeric(targets)
    rows = scores[..., 0]
    if scores.shape[-1] < 2:
        raise BadValueError(
            f"Scores of shape {scores.shape} have one class, whose probability is always 1. "
            "For a single yes-or-no output, use a binary loss such as binary_cross_entropy."
        )
    if ignore_index is not None:
        ignore_index = checks.integer("ignore_index", ignore_index, None)
    row_weights = element_weights(rows, mask, weights)
    if are_distributions(given, scores):
        check_distributions(targets, mask, weights)
        return _from_distributions(scores, given, row_weights, ignore_index)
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
    check_labels(targets, scores.shape[-1], ignore_index, mask, weights)
    return _from_ids(scores, given, row_weights, ignore_index)
