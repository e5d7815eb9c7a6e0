"""Tallies that do not add up, but merge: a metric needs one where sums would lose its figure.

A summary is a dict of one entry, from the name of its merger to arrays. So it is plain data to a
compiled loop and to a checkpoint.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from nnkit.functional.arrays import wide_dtype

Summary = dict[str, Any]


class Merger(NamedTuple):
    """Both functions work on a summary's arrays. A total may be larger than a batch's summary."""

    empty: Callable[[Any], Any]  # the total of nothing, as host zeros, from a batch's shapes
    merged: Callable[[Any, Any], Any]  # a total or a batch's, and a later one


_MERGERS: dict[str, Merger] = {}


def summary_kind(name: str, merger: Merger) -> str:
    """Register a merger, and give the key of its summaries."""
    _MERGERS[f"nnkit.{name}"] = merger
    return f"nnkit.{name}"


def is_summary(value: object) -> bool:
    return isinstance(value, dict) and len(value) == 1 and next(iter(value)) in _MERGERS


def zeros(like: Any) -> Any:
    """Host zeros from which to gather tallies with the shapes of `like`."""

    def start(leaf: Any) -> object:
        if is_summary(leaf):
            return {name: _MERGERS[name].empty(arrays) for name, arrays in leaf.items()}
        return np.zeros(leaf.shape, wide_dtype(leaf.dtype))

    return jax.tree.map(start, like, is_leaf=is_summary)


def combined(first: Any, later: Any) -> Any:
    """The tallies of two parts of the data, as those of both."""

    def combine(one: Any, other: Any) -> object:
        if is_summary(one):
            return {name: _MERGERS[name].merged(one[name], other[name]) for name in one}
        return one + other

    return jax.tree.map(combine, first, later, is_leaf=is_summary)
