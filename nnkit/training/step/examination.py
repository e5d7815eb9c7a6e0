"""`debug=True` in training: each step is tried under watch before it is taken."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from nnkit.compiler.caching import jit
from nnkit.compiler.debug import faults
from nnkit.compiler.debug.faults import Ranges
from nnkit.compiler.debug.probes import judged, observe, probes_for, spoiled
from nnkit.compiler.frames import Observer
from nnkit.compiler.host import put
from nnkit.compiler.state import Leaves
from nnkit.errors import NonFiniteError
from nnkit.training.objective.base import Moment
from nnkit.training.objective.batches import AnyBatch
from nnkit.training.step.stepping import Stepper
from nnkit.training.step.train_state import TrainState, key_of


class Evidence(NamedTuple):
    step: Array
    loss: Array
    notes: list[Ranges]  # of the forward pass of each call of the model
    probes: list[Ranges]  # of their backward passes
    has_bad_gradient: Array


def _is_flawed(probes: Ranges) -> bool:
    """Whether a gradient in one call of the model is not finite."""
    gradients = [np.asarray(numbers)[..., 3:] for numbers in jax.tree.leaves(probes)]
    return any(not np.isfinite(ranges).all() or ranges[..., 2].any() for ranges in gradients)


class Examiner:
    def __init__(self, stepper: Stepper) -> None:
        self._stepper = stepper
        self._compiled = jit(self._evidence)

    def _evidence(self, state: TrainState, batch: AnyBatch, first_row: Array) -> Evidence:
        def loss(params: Leaves, probes: list[Ranges] | None) -> tuple[Array, list[Ranges]]:
            def observer(call: int) -> Observer:
                return partial(observe, None if probes is None else probes[call])

            moment = Moment(True, key_of(state), state.step, first_row, observer)
            model_state = state.model_state.replace(params=params)
            value, scored = self._stepper.loss(model_state, batch, moment)
            return value, scored.notes

        params = state.model_state.params
        probes = [probes_for(notes) for notes in jax.eval_shape(loss, params, None)[1]]
        both = jax.value_and_grad(loss, (0, 1), has_aux=True)
        (value, notes), (gradient, probes) = both(params, probes)
        return Evidence(state.step, value, notes, probes, spoiled(gradient))

    def _judge(self, evidence: Evidence) -> None:
        graph = self._stepper.objective.program.graph
        prefix = f"Step {int(evidence.step) + 1}: "
        is_bad = not np.isfinite(evidence.loss)
        for notes in evidence.notes:
            faults.check_forward(graph, notes, [is_bad] * 2, prefix)
        if is_bad:
            raise NonFiniteError(
                f"{prefix}The loss is {evidence.loss}, and no layer made it so. Check the targets, "
                "and what the loss function does with the output."
            )
        latest = next(filter(_is_flawed, reversed(evidence.probes)), {})
        faults.check_backward(graph, latest, evidence.has_bad_gradient, prefix)

    def __call__(self, state: TrainState, batches: Sequence[AnyBatch], size: int | None) -> None:
        """Raise if a step on these batches, `size` rows at a time, would not be finite."""
        first_row = 0
        for batch in batches:
            for start in range(0, batch.rows, size or batch.rows):
                part = jax.tree.map(lambda a, at=start: a[at : at + size], batch) if size else batch
                if part.rows == 1 < batch.rows and part.real is None:
                    part = part.marked(np.ones(1, bool))
                placed = put(part, self._stepper.placement.replicated)
                judged(self._judge, self._compiled(state, placed, np.int32(first_row)))
                first_row += part.rows
