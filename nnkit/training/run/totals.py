"""Sums over an epoch, kept on the device."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nnkit.functional.arrays import wide_dtype
from nnkit.training.placement import to_host

Sums = dict[str, Any]  # what a step logs: by name, pytrees of arrays that add up over steps


class Totals(NamedTuple):
    """Compensated sums: float32 alone would stop counting at 2 ** 24."""

    high: Sums
    low: Sums

    @staticmethod
    def zeros(like: Sums) -> "Totals":
        """Host zeros for sums with the shapes of `like`."""
        high = jax.tree.map(lambda leaf: np.zeros(leaf.shape, wide_dtype(leaf.dtype)), like)
        return Totals(high, jax.tree.map(np.copy, high))

    def plus(self, sums: Sums) -> "Totals":
        terms = jax.tree.map(lambda new, low: new.astype(low.dtype) + low, sums, self.low)
        high = jax.tree.map(jnp.add, self.high, terms)
        lost = jax.tree.map(lambda term, new, old: term - (new - old), terms, high, self.high)
        return Totals(high, jax.tree.map(lambda a: jnp.where(jnp.isfinite(a), a, 0), lost))

    def on_host(self) -> Sums:
        return jax.tree.map(lambda a, b: to_host(a).astype(np.float64) + to_host(b), *self)
