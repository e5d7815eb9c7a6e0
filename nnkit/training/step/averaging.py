"""`ema=`: the exponential moving average of the weights and statistics."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from nnkit.compiler.state import Leaves, ModelState, flat, nested
from nnkit.functional.arrays import is_floating, wide


def averages_of(state: ModelState) -> ModelState:
    """The leaves that are averaged. In half precision, a small change would be rounded away."""
    buffers = [
        (path, leaf)
        for path, leaf in flat(state.buffers).items()
        if is_floating(leaf.dtype) and path not in state.frozen_buffers
    ]
    return jax.tree.map(wide, ModelState(params=state.params, buffers=nested(buffers)))


def overlaid(state: ModelState, averages: ModelState) -> ModelState:
    """`state`, with the averages in place of its leaves and in their dtypes."""

    def over(leaves: Leaves, averaged: Leaves) -> Leaves:
        old = flat(leaves)
        new = {path: leaf.astype(old[path].dtype) for path, leaf in flat(averaged).items()}
        return nested((old | new).items())

    params = over(state.params, averages.params)
    return state.replace(params=params, buffers=over(state.buffers, averages.buffers))


def updated(averages: ModelState, state: ModelState, decay: float, steps: Array) -> ModelState:
    """The averages once step number `steps`, counted from 1, has given `state`.

    Step `i` of `n` counts `decay ** (n - i)` times, and the start not at all.
    """
    log_decay = math.log(decay) if decay else -math.inf

    def one(average: Array, leaf: Array) -> Array:
        share = (1 - decay) / -jnp.expm1(steps.astype(leaf.dtype) * log_decay)
        moved = average + share * (leaf - average)
        return jnp.where((steps > 1) & jnp.isfinite(average), moved, leaf)

    return jax.tree.map(one, averages, averages_of(state))
