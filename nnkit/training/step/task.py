"""Supervised training, as a task for the loop."""

from dataclasses import replace

import jax
import numpy as np

from nnkit.callbacks.protocol import Logs, LogShapes
from nnkit.compiler.state import ModelState, check_state, flat, nested
from nnkit.errors import BadValueError, NonFiniteError, listing
from nnkit.graph.nodes import Model
from nnkit.storage.files import state_from, state_parts
from nnkit.storage.values import EXTRA
from nnkit.training.data.blocks import Block
from nnkit.training.data.sources import Source
from nnkit.training.objective.supervised import Batch
from nnkit.training.placement import copied, like, to_host
from nnkit.training.run.steps import Outcome, Span
from nnkit.training.run.tasks import Record, Task, Tensors, numbered, unnumbered
from nnkit.training.run.totals import Sums, Totals
from nnkit.training.step import scoring
from nnkit.training.step.engine import Engine
from nnkit.training.step.soundness import Guard, causes
from nnkit.training.step.train_state import TrainState

# A checkpoint's weights are those to evaluate. Trained ones that differ have this in their names.
_TRAINED = f"{EXTRA}trained/"


def _beside_model(state: TrainState) -> tuple[object, ...]:
    """The rest of the state, in the order of a checkpoint."""
    return state.step, state.key, state.lr_scale, state.loss_scale, state.opt_state


class Training(Task[TrainState, Batch]):
    def __init__(
        self,
        model: Model,
        engine: Engine,
        start: TrainState,
        *,
        validation: Source[Batch] | None,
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
        self, state: TrainState, totals: Totals, block: Block[Batch], span: Span
    ) -> Outcome[TrainState]:
        if self._debug:
            self._engine.examine(state, block.batches(span.start), self._engine.slice_size)
        if len(block.parts) > 1:
            return self._engine.accumulate(state, totals, block.parts, span)
        return super().advance(state, totals, block, span)

    def logs(self, sums: Sums) -> Logs:
        return self._objective.host_logs(sums)

    def epoch_logs(self, state: TrainState, sums: Sums) -> Logs:
        self._objective.check_counted(sums)
        logs = self.logs(sums)
        if self._validation is not None:
            scores = scoring.score(self._engine, self.shown(state), self._validation, strict=True)
            logs |= {f"val_{name}": value for name, value in scores.items()}
        return logs

    def rehearse(self, state: TrainState, sums: Sums, thorough: bool) -> LogShapes | None:
        if self._validation is not None:
            scoring.rehearse(self._engine, self.shown(state), self._validation, thorough)
        try:
            logs = self._engine.log_shapes(sums)
        except TypeError:  # a user's metric may work out its result with NumPy
            return None
        shapes = {name: np.shape(value) for name, value in logs.items()}
        if self._validation is not None:
            shapes |= {f"val_{name}": shape for name, shape in shapes.items()}
        return shapes

    def failure(self, block: Block[Batch], outcome: Outcome[TrainState], when: str) -> Exception:
        model_state = outcome.state.model_state
        batches = block.batches(int(outcome.reached) - 1)
        cause = "".join(causes(self._objective, model_state, batch) for batch in batches)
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
        return replace(state, model_state=model_state, opt_state=opt_state)

    def lr_scale(self, state: TrainState) -> float:
        return float(state.lr_scale)

    def with_lr_scale(self, state: TrainState, scale: float) -> TrainState:
        return state.replace(lr_scale=scale)

    def pack(self, state: TrainState) -> tuple[Tensors, Record]:
        """The model's part is that of a weights file."""
        tensors, record = state_parts(self.shown(state))
        if self._optimizer.averages(state.opt_state):
            trained = flat(state.model_state.params)
            tensors |= {_TRAINED + path: leaf for path, leaf in trained.items()}
        return tensors | numbered(_beside_model(state)), {"state": record}

    def unpack(self, tensors: Tensors, description: Record, fresh: TrainState) -> TrainState:
        model_state = state_from(tensors, description["state"])
        params = flat(model_state.params)
        trained = nested(
            (path, tensors.get(_TRAINED + path, leaf)) for path, leaf in params.items()
        )
        rest = unnumbered(tensors, _beside_model(fresh))
        names = ("step", "key", "lr_scale", "loss_scale", "opt_state")
        fields = dict(zip(names, rest, strict=True))
        return fresh.replace(model_state=model_state.replace(params=trained), **fields)
