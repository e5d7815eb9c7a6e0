"""Sums over an epoch, kept on the device."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nnkit.errors import BadValueError, listing
from nnkit.metrics import summaries
from nnkit.metrics.summaries import is_summary
from nnkit.training.placement import to_host

Sums = dict[str, Any]  # what a step logs: by name, pytrees of arrays that add up over steps


def _map(function: Callable[..., object], *trees: Sums) -> Sums:
    """`jax.tree.map`, for which a summary is one leaf."""
    return jax.tree.map(function, *trees, is_leaf=is_summary)


def _names(sums: Sums) -> set[str]:
    """Those of the logs, some of which are in groups."""
    groups = [value for value in sums.values() if isinstance(value, dict) and not is_summary(value)]
    return {str(name) for group in [sums, *groups] for name in group}


def check_alike(first: Sums, later: Sums) -> None:
    if odd := _names(first) ^ _names(later):
        raise BadValueError(
            f"Every batch must log the same names, but only some have {listing(sorted(odd))}."
        )


class Totals(NamedTuple):
    """Compensated sums: float32 alone would stop counting at 2 ** 24.

    A metric's summary merges by its own rule, and has None in `low`.
    """

    high: Sums
    low: Sums

    @staticmethod
    def zeros(like: Sums) -> "Totals":
        """Host zeros for sums with the shapes of `like`."""
        plain = _map(lambda leaf: None if is_summary(leaf) else leaf, like)
        return Totals(summaries.zeros(like), summaries.zeros(plain))

    def completed(self, like: Sums) -> "Totals":
        """With zeros for the sums that `like` has and these lack, as a checkpoint's may."""
        zeros = Totals.zeros({name: like[name] for name in like.keys() - self.high.keys()})
        return Totals(self.high | zeros.high, self.low | zeros.low)

    def plus(self, sums: Sums) -> "Totals":
        check_alike(self.high, sums)

        def term(new: Any, low: Any) -> object:
            return new if low is None else new.astype(low.dtype) + low

        def lost(term: Any, new: Any, old: Any) -> object:
            if is_summary(term):
                return None
            error = term - (new - old)
            return jnp.where(jnp.isfinite(error), error, 0)

        terms = _map(term, sums, self.low)
        high = summaries.combined(self.high, terms)
        return Totals(high, _map(lost, terms, high, self.high))

    def on_host(self) -> Sums:
        def total(high: Any, low: Any) -> object:
            if low is None:
                return jax.tree.map(to_host, high)
            return to_host(high).astype(np.float64) + to_host(low)

        return _map(total, *self)
