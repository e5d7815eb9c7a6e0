"""`debug=True` in training: each step is tried under watch before it is taken."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

from nnkit.compiler.caching import jit
from nnkit.compiler.debug import faults
from nnkit.compiler.debug.probes import judged, observe, probes_for, spoiled
from nnkit.compiler.host import put
from nnkit.errors import NonFiniteError
from nnkit.training.objective.supervised import Batch
from nnkit.training.step.stepping import Stepper
from nnkit.training.step.train_state import TrainState


class Examiner:
    def __init__(self, stepper: Stepper) -> None:
        self._stepper, self._compiled = stepper, jit(self._evidence)

    def _evidence(self, state: TrainState, batch: Batch, first_row: Array) -> tuple[Any, ...]:
        def loss(params: Any, probes: Any) -> tuple[Array, Any]:
            value, _, result = self._stepper.loss(
                state, params, batch, first_row=first_row, observer=partial(observe, probes)
            )
            return value, result.notes

        params = state.model_state.params
        probes = probes_for(jax.eval_shape(loss, params, None)[1])
        (value, notes), (gradient, probes) = jax.value_and_grad(loss, (0, 1), has_aux=True)(
            params, probes
        )
        return state.step, value, notes, probes, spoiled(gradient)

    def _judge(self, step: Any, loss: Any, notes: Any, probes: Any, bad_gradient: Any) -> None:
        graph, prefix = self._stepper.objective.program.graph, f"Step {int(step) + 1}: "
        faults.check_forward(graph, notes, [not np.isfinite(loss)] * 2, prefix)
        if not np.isfinite(loss):
            raise NonFiniteError(
                f"{prefix}The loss is {loss}, and no layer made it so. Check the targets, and "
                "what the loss function does with the output."
            )
        faults.check_backward(graph, probes, bad_gradient, prefix)

    def __call__(
        self, state: TrainState, batches: Sequence[Batch], size: int | None = None
    ) -> None:
        """Raise if a step on these batches, `size` rows at a time, would not be finite."""
        first_row, replicated = 0, self._stepper.placement.replicated
        for batch in batches:
            for start in range(0, batch.rows, size or batch.rows):
                part = jax.tree.map(lambda a, at=start: a[at : at + size], batch) if size else batch
                if part.rows == 1 < batch.rows and part.real is None:
                    part = part._replace(real=np.ones(1, bool))
                judged(
                    self._judge, *self._compiled(state, put(part, replicated), np.int32(first_row))
                )
                first_row += part.rows
