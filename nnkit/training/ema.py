"""`ema=`: the exponential moving average of the weights and statistics."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from nnkit.compiler.state import Leaves, ModelState, flat, nested
from nnkit.functional.arrays import is_floating, wide
from nnkit.training.optimizers import OptState, eval_params, update_count


def averaged_leaves(state: ModelState) -> ModelState:
    """The leaves to average, in at least float32: half precision rounds a small change away."""
    buffers = [
        (path, leaf)
        for path, leaf in flat(state.buffers).items()
        if is_floating(leaf.dtype) and path not in state.frozen_buffers
    ]
    return jax.tree.map(wide, ModelState(params=state.params, buffers=nested(buffers)))


def with_averages(state: ModelState, averages: ModelState) -> ModelState:
    """`state`, with the averages in place of its leaves and in their dtypes."""

    def over(leaves: Leaves, averaged: Leaves) -> Leaves:
        old = flat(leaves)
        new = {path: leaf.astype(old[path].dtype) for path, leaf in flat(averaged).items()}
        return nested((old | new).items())

    params = over(state.params, averages.params)
    return state.replace(params=params, buffers=over(state.buffers, averages.buffers))


def update(
    averages: ModelState, decay: float, state: ModelState, opt_state: OptState, step: Array
) -> ModelState:
    """The averages once `step` steps have given this state. They move once for each update.

    Update `i` of `n` counts `decay ** (n - i)` times, and the start not at all.
    """
    state = state.replace(params=eval_params(state.params, opt_state))
    updates, has_updated = update_count(opt_state, state.params, step)
    log_decay = math.log(decay) if decay else -math.inf

    def one(average: Array, leaf: Array) -> Array:
        share = (1 - decay) / -jnp.expm1(updates.astype(leaf.dtype) * log_decay)
        moved = average + share * (leaf - average)
        return jnp.where((updates > 1) & jnp.isfinite(average), moved, leaf)

    new = jax.tree.map(one, averages, averaged_leaves(state))
    if has_updated is None:
        return new
    return jax.tree.map(partial(jnp.where, has_updated), new, averages)
