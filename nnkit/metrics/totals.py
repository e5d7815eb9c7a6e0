"""Gathering a metric's sums over batches into totals.

Most sums are arrays, which add up. An accumulator, such as a running variance or a sketch of scores,
merges by a rule of its own. It is a dict of one entry, from the name of that rule to a tuple of
arrays, so that it is plain data to a compiled loop and to a checkpoint.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from nnkit.functional.arrays import wide_dtype

Arrays = tuple[Any, ...]
Accumulator = dict[str, Arrays]

# By an accumulator's name, which checkpoints hold: how it merges with that of later data, and how it
# starts from the shapes of one batch's, if not as zeros of just those shapes.
MERGE: dict[str, Callable[[Arrays, Arrays], Arrays]] = {}
START: dict[str, Callable[[Arrays], Arrays]] = {}


def is_accumulator(value: object) -> bool:
    return isinstance(value, dict) and len(value) == 1 and next(iter(value)) in MERGE


def zero_totals(like: Any) -> Any:
    """The totals of no batches, as host zeros, for sums with the shapes of `like`."""

    def start(leaf: Any) -> object:
        if is_accumulator(leaf):
            return {name: START.get(name, zero_totals)(arrays) for name, arrays in leaf.items()}
        return np.zeros(leaf.shape, wide_dtype(leaf.dtype))

    return jax.tree.map(start, like, is_leaf=is_accumulator)


def merge_totals(first: Any, later: Any) -> Any:
    """The totals of two parts of the data, from those of each."""

    def merge(one: Any, other: Any) -> object:
        if is_accumulator(one):
            return {name: MERGE[name](one[name], other[name]) for name in one}
        return one + other

    return jax.tree.map(merge, first, later, is_leaf=is_accumulator)
