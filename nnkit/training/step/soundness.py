"""Values that are not finite, in the state of a run or in its data."""

from functools import partial
from typing import Any

import jax
import numpy as np

from nnkit.compiler.state import ModelState, flat
from nnkit.errors import NonFiniteError, listing
from nnkit.training.objective.base import Objective
from nnkit.training.objective.batches import AnyBatch
from nnkit.training.placement import to_host
from nnkit.training.run.finiteness import flagged, is_non_finite
from nnkit.training.step.train_state import TrainState


def spoiled_arrays(batch: AnyBatch) -> str:
    return "".join(
        f" In this batch, {label} holds a NaN or an infinity."
        for label, array in batch.labelled()
        if not np.isfinite(array).all()
    )


def causes(objective: Objective[Any], state: ModelState, batch: AnyBatch) -> str:
    """What in a host batch could make a loss non-finite. A label out of range raises."""
    objective.check_labels(state, batch)
    return spoiled_arrays(batch)


def _changing(state: TrainState) -> dict[str, object]:
    """What training changes, by group."""
    model_state = state.model_state
    return {
        "params": model_state.params,
        "buffers": model_state.buffers,
        "optimizer": state.opt_state,
    }


def _non_finite(state: TrainState) -> set[tuple[str, str]]:
    """The group and path of each leaf that training changes, and that is not finite."""
    name = partial(jax.tree_util.keystr, simple=True, separator="/")
    return {(name(path[:1]), name(path[1:])) for path in flagged(is_non_finite, _changing(state))}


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
            raise NonFiniteError(
                f"The run would start from statistics that hold a NaN, in {listing(paths)}. "
                "Check state=, and the initializers."
            )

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
            raise NonFiniteError(
                f"By step {step}, the optimizer's state is non-finite, in {listing(paths)}, so those "
                "weights would never move again. Look for a huge value in the data, or clip the "
                "gradient. No checkpoint holds this state."
            )
