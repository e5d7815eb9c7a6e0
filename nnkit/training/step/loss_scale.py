"""Dynamic loss scaling, which keeps float16 gradients from flushing to zero."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

_GROWTH_INTERVAL = 2000


class LossScale(NamedTuple):
    factor: Array
    good_steps: Array

    @staticmethod
    def start() -> "LossScale":
        return LossScale(jnp.float32(2**15), jnp.int32(0))

    def adjusted(self, finite: Array) -> "LossScale":
        """Halved after an overflow, and doubled after many steps without one."""
        good = jnp.where(finite, self.good_steps + 1, 0)
        grow = good >= _GROWTH_INTERVAL
        factor = jnp.where(finite, jnp.where(grow, 2 * self.factor, self.factor), self.factor / 2)
        return LossScale(jnp.clip(factor, 2.0**-14, 2.0**24), jnp.where(grow, 0, good))

    @property
    def exhausted(self) -> Array:
        """Whether gradients are not finite at any scale."""
        return self.factor <= 2.0**-14


def all_finite(tree: object) -> Array:
    return jnp.all(jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)], bool))
