"""Values that are not finite, in the state of a run or in its data."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnkit.compiler.state import ModelState, flat
from nnkit.errors import NonFiniteError, listing, warn
from nnkit.functional.arrays import is_floating
from nnkit.training.data.batches import labelled_arrays
from nnkit.training.objective.supervised import Batch, Objective
from nnkit.training.placement import is_key, to_host
from nnkit.training.step.train_state import TrainState


def causes(objective: Objective, state: ModelState, batch: Batch) -> str:
    """What in a host batch could make a loss non-finite. A label out of range raises."""
    shapes = objective.output_shapes(state, batch.x)
    jax.eval_shape(lambda outputs: objective.head_sums(outputs, outputs, batch), shapes)
    return "".join(
        f" In this batch, {label} holds a NaN or an infinity."
        for label, array in labelled_arrays(batch)
        if not np.isfinite(array).all()
    )


def _changing(state: TrainState) -> dict[str, object]:
    """What training changes, by group."""
    model_state = state.model_state
    return {
        "params": model_state.params,
        "buffers": model_state.buffers,
        "optimizer": state.opt_state,
    }


@jax.jit
def _finite_flags(tree: object) -> Array:
    def is_finite(leaf: Array) -> Array | bool:
        return is_key(leaf) or not is_floating(leaf.dtype) or jnp.isfinite(leaf).all()

    return jnp.array([is_finite(leaf) for leaf in jax.tree.leaves(tree)], bool)


def _non_finite(state: TrainState) -> set[tuple[str, str]]:
    """The group and path of each leaf that training changes, and that is not finite."""
    tree = _changing(state)
    flags = to_host(_finite_flags(tree))
    if flags.all():
        return set()
    name = partial(jax.tree_util.keystr, simple=True, separator="/")
    pairs = zip(jax.tree.leaves_with_path(tree), flags, strict=True)
    return {(name(keys[:1]), name(keys[1:])) for (keys, _), is_finite in pairs if not is_finite}


def _paths(leaves: set[tuple[str, str]], group: str) -> list[str]:
    return sorted(path for owner, path in leaves if owner == group)


class Guard:
    """Watches a run's state. A leaf that starts out infinite, such as a best value, may stay so."""

    def __init__(self, start: TrainState, advice: str) -> None:
        self._advice = advice
        self._excused = _non_finite(start)
        if paths := _paths(self._excused, "params"):
            raise NonFiniteError(
                f"The run would start from non-finite weights, in {listing(paths)}. "
                "Check state=, and the initializers."
            )
        buffers = flat(start.model_state.buffers)
        suspects = _paths(self._excused, "buffers")
        if paths := [path for path in suspects if np.isnan(to_host(buffers[path])).any()]:
            warn(f"The run starts from statistics that hold a NaN, in {listing(paths)}.")

    def check(self, state: TrainState, step: int) -> None:
        spoiled = _non_finite(state) - self._excused
        if paths := _paths(spoiled, "params"):
            raise NonFiniteError(
                f"Step {step} made the weights non-finite, in {listing(paths)}: its gradient was NaN "
                "or too large. Lower the learning rate or clip the gradient. No checkpoint holds "
                f"these weights.{self._advice}"
            )
        if paths := _paths(spoiled, "buffers"):
            raise NonFiniteError(
                f"By step {step}, the running statistics {listing(paths)} are non-finite, and would "
                "stay so. Look for a huge value in the data. No checkpoint holds these statistics."
            )
        # Under `skip_state`, optax notes the norms of the gradients that it did not use.
        if paths := [path for path in _paths(spoiled, "optimizer") if "skip_state" not in path]:
            self._excused |= spoiled
            warn(
                f"By step {step}, the optimizer's state is non-finite, in {listing(paths)}, so those "
                "weights may never move again. Look for a huge value in the data, or clip the gradient."
            )
