"""Where a yes-or-no metric cuts the output of a regression: halfway between its two targets.

That is at 0.5 for targets of 0 and 1, and at 0 for -1 and 1. A batch of ones does not say which, so
the sums are kept for both cuts, and the whole data decides.
"""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from nnkit.functional.arrays import wide
from nnkit.metrics.verdicts import read_labels
from nnkit.training.objective.measures import Measure

Recut = tuple[Any, Array]  # what a cut at 0.5 adds to the sums, and how many targets are negative


def recut(metric: Measure, output: Array, targets: Array, weights: Array | None) -> Recut:
    """`metric` cuts at 0."""
    at_a_half = replace(metric, options={**metric.options, "from_logits": False})
    both = (one.sums(output, output, targets, weights) for one in (at_a_half, metric))
    *_, counted = read_labels(wide(output), targets, weights, metric.setting("ignore_index"))
    negatives = (counted > 0) & (wide(targets).reshape(counted.shape) < 0)
    return jax.tree.map(jnp.subtract, *both), negatives.sum(dtype=counted.dtype)


def at_best_cut(sums: Any, recut: Recut | None) -> Any:
    """A metric's sums at the cut that its targets call for, in JAX or NumPy."""
    if recut is None:
        return sums
    change, negatives = recut
    return jax.tree.map(lambda a, b: a + b * (negatives == 0).astype(b.dtype), sums, change)
