"""Calling a loss or metric that nnkit did not write, and checking what it returns."""

import numbers

import jax
import numpy as np
from jax import Array

from nnkit.errors import BadTypeError, BadValueError, warn
from nnkit.functional.arrays import describe, wide
from nnkit.losses.alignment import Arguments, Scoring, Trial, aligned


def _follows_the_batch(trial: Trial | None, result: object, arguments: Arguments) -> bool | None:
    """Whether the result changes shape with the batch size, or None if that is not known."""
    sizes = [np.shape(array)[:1] for array in jax.tree.leaves(arguments)]
    if trial is None or (trial.flow.rows,) in sizes:
        return None
    return trial.shapes != [np.shape(leaf) for leaf in jax.tree.leaves(result)]


def unreduced(name: str, function: Scoring, arguments: Arguments, is_metric: bool) -> Array:
    """The values of a plain function, which has one or more for each example."""
    arguments, trial = aligned(name, function, arguments, batch_first=True)
    values = function(arguments)
    shape = getattr(values, "shape", ())
    follows = _follows_the_batch(trial, values, arguments)
    weighed_rows = getattr(arguments.weights, "shape", ())[:1]
    lost_the_rows = shape[:1] != weighed_rows or (follows is False and weighed_rows > (1,))
    if not shape or (weighed_rows and lost_the_rows):
        raise BadValueError(
            f"{name} must return unreduced values with the batch first, got {describe(values)}. "
            'nnkit takes their mean; from one of nk.losses, ask for reduction="none".'
        )
    if follows is False or (is_metric and trial and trial.flow.poolings):
        warn(
            f"{name} reduces over the batch axis, so its figure depends on batch_size. Return a "
            "value for each example, or make a metric from sums with nk.metrics.metric."
        )
    return wide(values)


def tallied(name: str, function: Scoring, arguments: Arguments) -> object:
    """The sums of a function that was given to `nk.metrics.metric`."""
    arguments, trial = aligned(name, function, arguments, batch_first=False)
    sums = function(arguments)
    numeric = jax.Array | np.ndarray | np.generic | numbers.Number
    if not all(isinstance(leaf, numeric) for leaf in jax.tree.leaves(sums)) or sums is None:
        raise BadTypeError(
            f"{name} must return arrays that add up over batches, got {describe(sums)}."
        )
    if _follows_the_batch(trial, sums, arguments):
        warn(
            f"{name} returns values that keep the batch axis, so those of different examples would "
            "be added together. Sum over that axis."
        )
    return sums
