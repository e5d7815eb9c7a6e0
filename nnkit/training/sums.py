"""Sums: what a step logs, in a form that adds up over batches.

A mean is kept as a total and a count. A metric may instead have an accumulator, which merges by a rule
of its own.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnkit.compiler.sharding import to_host
from nnkit.errors import BadValueError, listing
from nnkit.metrics.totals import is_accumulator, merge_totals, zero_totals

Sums = dict[str, Any]  # pytrees of arrays, by the log's name
TotalAndCount = tuple[Array, Array]
Counts = Mapping[str, Array]  # what each loss of a step's whole batch is divided by

# An objective's sums are by log name, but for these groups. Checkpoints hold the strings.
LAYER_LOSSES = ""  # those of `ctx.add_loss`
SCHEDULED = " scheduled"  # losses times their weights at each step, where those change
EXTRA_LOGS = " figures"  # means that are only logged
THRESHOLD_SHIFTS = " recuts"  # see `OutputHead.threshold_shifts`


def total_and_count(mean: Array, rows: Array) -> TotalAndCount:
    count = rows.astype(mean.dtype)
    return mean * count, count


def _map(function: Callable[..., object], *trees: object) -> Any:
    """`jax.tree.map`, for which an accumulator is one leaf."""
    return jax.tree.map(function, *trees, is_leaf=is_accumulator)


def zero_sums(like: Any) -> Any:
    """The sums of no rows, from the shapes of some. Those that add up keep their dtypes."""
    return _map(
        lambda a: zero_totals(a) if is_accumulator(a) else jnp.zeros(a.shape, a.dtype), like
    )


def sum_over_first_axis(stacked: Any) -> Any:
    def total(leaf: Any) -> object:
        if not is_accumulator(leaf):
            return leaf.sum(0)
        start = zero_totals(jax.tree.map(lambda array: array[0], leaf))
        return jax.lax.scan(lambda so_far, part: (merge_totals(so_far, part), None), start, leaf)[0]

    return _map(total, stacked)


def check_same_names(first: Sums, later: Sums) -> None:
    def names(sums: Sums) -> set[str]:
        groups = [a for a in sums.values() if isinstance(a, dict) and not is_accumulator(a)]
        return {str(name) for group in [sums, *groups] for name in group}

    if odd := names(first) ^ names(later):
        raise BadValueError(
            f"Every batch must log the same names, but only some have {listing(sorted(odd))}."
        )


class Totals(NamedTuple):
    """Sums over many steps, by Kahan summation: float32 alone would stop counting at 2 ** 24.

    `low` holds what rounding has lost of `high`, and None for an accumulator.
    """

    high: Sums
    low: Sums

    @staticmethod
    def zeros(like: Sums) -> "Totals":
        """Host zeros for sums with the shapes of `like`."""
        return Totals(
            zero_totals(like), zero_totals(_map(lambda a: None if is_accumulator(a) else a, like))
        )

    def completed(self, like: Sums) -> "Totals":
        """With zeros for the sums that `like` has and these lack, as a checkpoint's may."""
        zeros = Totals.zeros(like)
        return Totals(zeros.high | self.high, zeros.low | self.low)

    def plus(self, sums: Sums) -> "Totals":
        check_same_names(self.high, sums)

        def term(new: Any, low: Any) -> object:
            return new if low is None else new.astype(low.dtype) + low

        def lost(term: Any, new: Any, old: Any) -> object:
            if is_accumulator(term):
                return None
            error = term - (new - old)
            return jnp.where(jnp.isfinite(error), error, 0)

        terms = _map(term, sums, self.low)
        high = merge_totals(self.high, terms)
        return Totals(high, _map(lost, terms, high, self.high))

    def on_host(self) -> Sums:
        """The sums, in float64."""

        def total(high: Any, low: Any) -> object:
            if low is None:
                return jax.tree.map(to_host, high)
            return to_host(high).astype(np.float64) + to_host(low)

        return _map(total, *self)
