"""The training of a model, as a task for the loop."""

from functools import partial
from typing import Any

import jax
import numpy as np

from nnkit.callbacks.protocol import Logs, LogShapes
from nnkit.compiler.state import ModelState, check_state, flat
from nnkit.errors import BadValueError, NonFiniteError, listing
from nnkit.graph.nodes import Model
from nnkit.training.data.blocks import Block
from nnkit.training.placement import copied, like, to_host
from nnkit.training.run.steps import Outcome, Span
from nnkit.training.run.tasks import Record, Task, Tensors
from nnkit.training.run.totals import Sums, Totals
from nnkit.training.step import packing
from nnkit.training.step.engine import Engine
from nnkit.training.step.scoring import Scorer
from nnkit.training.step.soundness import Guard, causes, spoiled_arrays
from nnkit.training.step.train_state import TrainState


class Training(Task[TrainState, Any]):
    def __init__(
        self,
        model: Model,
        engine: Engine,
        start: TrainState,
        *,
        validation: Scorer | None,
        debug: bool,
    ) -> None:
        super().__init__(engine.steps, engine.stepper.placement)
        self.model = model
        self._engine = engine
        self._objective = engine.objective
        self._optimizer = engine.stepper.optimizer
        self._validation = validation
        self._debug = debug
        self._advice = "" if debug else " To find the layer that is to blame, pass debug=True."
        self._guard = Guard(start, self._advice)
        if debug:
            self.most_steps = 1

    def advance(
        self, state: TrainState, totals: Totals, block: Block[Any], span: Span
    ) -> Outcome[TrainState]:
        if self._debug:
            self._engine.examine(state, block.batches(span.start))
        if len(block.parts) > 1:
            return self._engine.accumulate(state, totals, block.parts, span)
        return super().advance(state, totals, block, span)

    def logs(self, sums: Sums) -> Logs:
        return self._objective.host_logs(sums)

    def epoch_logs(self, state: TrainState, sums: Sums) -> Logs:
        self._objective.check_counted(sums)
        logs = self.logs(sums)
        if self._validation is not None:
            scores = self._validation.score(self.shown(state), state.step)
            logs |= {f"val_{name}": value for name, value in scores.items()}
        return logs

    def _log_shapes(self, sums: Sums) -> dict[str, tuple[int, ...]]:
        return {name: np.shape(value) for name, value in self._engine.log_shapes(sums).items()}

    def rehearse(self, state: TrainState, sums: Sums, thorough: bool) -> LogShapes | None:
        held_out = None
        if self._validation is not None:
            held_out = self._validation.trace(self.shown(state))
            if thorough:
                self._validation.rehearse(self.shown(state))
        try:
            shapes = self._log_shapes(sums)
            validated = {} if held_out is None else self._log_shapes(held_out)
        except TypeError:  # a user's metric may work out its result with NumPy
            return None
        validated |= dict.fromkeys(self._objective.host_metrics, ())
        validated = {f"val_{name}": shape for name, shape in validated.items()}
        if taken := shapes.keys() & validated.keys():
            raise BadValueError(f"Two logs would be named {listing(taken)}.")
        return shapes | validated

    def _causes(self, state: TrainState, batches: list[Any]) -> str:
        """What in the batches of the step that gave `state` could have made its loss non-finite."""
        explained = partial(causes, self._objective, state.model_state)
        if self._engine.transformer is None:
            return "".join(map(explained, batches))
        if cause := "".join(map(spoiled_arrays, batches)):
            return cause
        key = jax.random.fold_in(state.key, state.step - 1)
        transformed = jax.tree.map(to_host, self._engine.as_seen(batches, key)[0])
        cause = "".join(map(explained, transformed))
        return cause and f"{cause} That is after the transform: look for a label out of range."

    def failure(self, block: Block[Any], outcome: Outcome[TrainState], when: str) -> Exception:
        model_state = outcome.state.model_state
        cause = self._causes(outcome.state, block.batches(int(outcome.reached) - 1))
        frozen = flat(model_state.frozen)
        if spoiled := [path for path, leaf in frozen.items() if np.isnan(to_host(leaf)).any()]:
            cause += f" The frozen weights {listing(spoiled)} hold a NaN."
        cause = cause or " The learning rate may be too high, or an id out of range."
        loss = float(self._objective.loss(jax.tree.map(to_host, outcome.last)))
        what = f"The loss is non-finite ({loss})"
        if np.isfinite(loss):
            what = "The float16 gradient is non-finite at every loss scale"
        return NonFiniteError(f"{what} {when}.{cause}{self._advice}")

    def check(self, state: TrainState, step: int) -> None:
        self._guard.check(state, step)

    def shown(self, state: TrainState) -> ModelState:
        return self._engine.evaluated(state)

    def with_shown(self, state: TrainState, shown: object) -> TrainState:
        old_shapes = jax.tree.map(np.shape, state.model_state)
        new_shapes = jax.tree.map(np.shape, check_state(shown))
        if jax.tree.flatten(old_shapes) != jax.tree.flatten(new_shapes):
            raise BadValueError("A new state must have the run's leaves, shapes and frozen marks.")
        model_state = copied(jax.tree.map(like, state.model_state, shown))
        opt_state = state.opt_state
        if self._optimizer.averages(opt_state):
            opt_state = copied(self._optimizer.restarted_at(model_state.params, opt_state))
        averaged = None if state.averaged is None else copied(model_state)
        return state.replace(model_state=model_state, opt_state=opt_state, averaged=averaged)

    def train_state(self, state: TrainState) -> TrainState:
        return state

    def lr_scale(self, state: TrainState) -> float:
        return float(state.lr_scale)

    def with_lr_scale(self, state: TrainState, scale: float) -> TrainState:
        return state.replace(lr_scale=scale)

    def pack(self, state: TrainState) -> tuple[Tensors, Record]:
        return packing.pack(state, self.shown(state))

    def unpack(self, tensors: Tensors, description: Record, fresh: TrainState) -> TrainState:
        return packing.unpack(tensors, description, fresh)
