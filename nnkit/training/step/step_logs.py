"""The logs `learning_rate` and `gradient_norm`. An epoch's figure is the mean over its steps."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import Array

from nnkit.compiler.state import Leaves
from nnkit.errors import BadValueError
from nnkit.functional.arrays import wide
from nnkit.training.objective.base import Pair
from nnkit.training.step.optimizers import Optimizer, OptState
from nnkit.training.step.train_state import TrainState


def _rate(state: TrainState, stepped: OptState) -> Pair:
    """The rate that the step used, with `lr_scale`."""
    rates = Optimizer.rates(stepped)
    if not rates:
        raise BadValueError(
            "To log learning_rate, the optimizer must keep it in its state: write "
            "optax.inject_hyperparams(optax.adam)(learning_rate=schedule)."
        )
    if len(rates) > 1 or rates[0].shape:
        raise BadValueError(
            "The optimizer has more than one learning_rate. Use optax.inject_hyperparams on the "
            "one to log."
        )
    return rates[0].astype(jnp.float32) * state.lr_scale, jnp.float32(1)


def _norm(state: TrainState, grads: Leaves) -> Pair:
    """That of all gradients, before any clipping. A float16 step that overflowed does not count."""
    squares = [jnp.square(wide(leaf)).sum().astype(jnp.float32) for leaf in jax.tree.leaves(grads)]
    norm: Array = jnp.sqrt(sum(squares, jnp.float32(0)))
    counts = jnp.isfinite(norm) | (state.loss_scale is None)
    return jnp.where(counts, norm, 0), counts.astype(jnp.float32)


def step_figures(
    asked: Mapping[str, str], state: TrainState, grads: Leaves, stepped: OptState
) -> dict[str, Pair]:
    """`state` is that before the step, and `stepped` the optimizer's after it."""
    return {
        name: _rate(state, stepped) if log == "learning_rate" else _norm(state, grads)
        for name, log in asked.items()
    }
