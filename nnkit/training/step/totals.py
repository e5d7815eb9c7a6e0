"""Sums over an epoch, kept on the device."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nnkit.functional.arrays import wide_dtype
from nnkit.training.objective.supervised import Sums
from nnkit.training.placement import to_host


class Totals(NamedTuple):
    """Compensated sums: float32 alone would stop counting at 2 ** 24."""

    high: Sums
    low: Sums

    @staticmethod
    def zeros(like: Any) -> "Totals":
        """Host zeros for sums with the shapes of `like`."""
        high, low = (
            jax.tree.map(lambda a: np.zeros(a.shape, wide_dtype(a.dtype)), like) for _ in range(2)
        )
        return Totals(high, low)

    def plus(self, sums: Sums) -> "Totals":
        terms = jax.tree.map(lambda new, low: new.astype(low.dtype) + low, sums, self.low)
        high = jax.tree.map(jnp.add, self.high, terms)
        lost = jax.tree.map(lambda term, new, old: term - (new - old), terms, high, self.high)
        return Totals(high, jax.tree.map(lambda a: jnp.where(jnp.isfinite(a), a, 0), lost))

    def on_host(self) -> Sums:
        return jax.tree.map(lambda a, b: to_host(a).astype(np.float64) + to_host(b), *self)
