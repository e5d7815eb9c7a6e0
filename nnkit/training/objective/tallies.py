"""Gathering the sums of parts of a batch, among which a metric may have a summary that merges."""

from typing import Any

import jax
import jax.numpy as jnp

from nnkit.metrics.summaries import combined, is_summary, zeros


def empty(like: Any) -> Any:
    """The total of no parts, from the shapes of one. Plain sums keep their dtypes."""

    def start(leaf: Any) -> object:
        return zeros(leaf) if is_summary(leaf) else jnp.zeros(leaf.shape, leaf.dtype)

    return jax.tree.map(start, like, is_leaf=is_summary)


def total_of_stack(stacked: Any) -> Any:
    """The total of parts that lie along the first axis of each array."""

    def total(leaf: Any) -> object:
        if not is_summary(leaf):
            return leaf.sum(0)
        start = zeros(jax.tree.map(lambda array: array[0], leaf))
        return jax.lax.scan(lambda so_far, part: (combined(so_far, part), None), start, leaf)[0]

    return jax.tree.map(total, stacked, is_leaf=is_summary)
