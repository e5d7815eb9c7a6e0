"""The loop over epochs and blocks, and all that happens between two compiled calls."""

import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from nnkit.callbacks import Callback
from nnkit.compiler.host import put
from nnkit.display.progress import Progress
from nnkit.errors import NonFiniteError
from nnkit.graph.nodes import Model
from nnkit.training.data.sources import Block, Position, Source
from nnkit.training.evaluate import explain, score
from nnkit.training.placement import to_host
from nnkit.training.run.checkpoints import Checkpoints
from nnkit.training.run.events import RunEvent
from nnkit.training.run.snapshots import Snapshot
from nnkit.training.step.engine import Engine, Outcome
from nnkit.training.step.loss_scale import all_finite
from nnkit.training.step.totals import Totals

# How long one compiled call should last: short enough for the bar and for Ctrl-C.
CALL_SECONDS = 0.2

_finite = jax.jit(all_finite)


@dataclass
class Loop:
    model: Model
    engine: Engine
    run: Snapshot
    data: Source
    validation: Source | None
    callbacks: Sequence[Callback]
    progress: Progress
    signals: list[int]
    checkpoints: Checkpoints | None
    checkpoint_every: int | None
    identity: Mapping[str, Any]
    debug: bool

    signal: int = 0  # the one that any process has received
    _steps_per_call: int = 1
    _shapes: Any = None  # of one step's sums
    _step: int = field(init=False)

    def __post_init__(self) -> None:
        self._step = int(self.run.state.step)

    def _notify(self, hook: str, epoch: int, logs: Mapping[str, Any]) -> None:
        for callback, memory in zip(self.callbacks, self.run.memories, strict=True):
            function = getattr(callback, hook)
            if function and (hook != "on_step" or self._step % callback.every == 0):
                first = jax.process_index() == 0
                function(
                    RunEvent(
                        self.run,
                        self.model,
                        epoch,
                        self._step,
                        logs,
                        self.run.history,
                        memory,
                        first,
                    )
                )

    def _agree(self, steps_per_call: int) -> None:
        """Make all processes take the same turn."""
        own = (self.signals or [0])[0], self.run.stopped, -steps_per_call
        self.signal, stopped, fewest = self.engine.stepper.placement.anyone(*own)
        self.run.stopped, self._steps_per_call = bool(stopped), -fewest

    @property
    def _advice(self) -> str:
        return "" if self.debug else " To find the layer that is to blame, pass debug=True."

    def _check_weights(self) -> None:
        if not _finite(self.run.state.model_state.params):
            raise NonFiniteError(
                f"Step {self._step} made the weights non-finite: its gradient was NaN or too large. "
                "Lower the learning rate or clip the gradient. No checkpoint holds these weights."
                + self._advice
            )

    def _save(self) -> None:
        if self.checkpoints is not None:
            self._check_weights()
            self.checkpoints.save(self.run, self._step, self.identity)

    def _call(self, block: Block, start: int, stop: int) -> Outcome:
        state, size = self.run.state, self.data.slice_size
        if self.run.totals is None:
            self._shapes = self._shapes or self.engine.sum_shapes(state, block.parts[0], size)
            replicated = self.engine.stepper.placement.replicated
            self.run.totals = put(Totals.zeros(self._shapes), replicated)
        if self.debug:
            self.engine.examine(state, block.batches(start), size)
        if len(block.parts) > 1:
            return self.engine.accumulate(state, self.run.totals, block.parts)
        return self.engine.advance(
            state, self.run.totals, block.parts[0], np.int32(start), np.int32(stop), size
        )

    def _fail(self, block: Block, outcome: Outcome, start: int) -> NonFiniteError:
        index, objective = int(outcome.reached) - 1, self.engine.objective
        causes = "".join(
            explain(objective, outcome.state.model_state, batch) for batch in block.batches(index)
        )
        loss = float(objective.loss(jax.tree.map(to_host, outcome.last)))
        what = (
            "The float16 gradient is non-finite at every loss scale"
            if np.isfinite(loss)
            else f"The loss is non-finite ({loss})"
        )
        return NonFiniteError(
            f"{what} at step {self._step + index - start + 1}, in epoch {self.run.position.epoch + 1}."
            + (causes or " The learning rate may be too high, or an id out of range.")
            + self._advice
        )

    def _take(self, block: Block, start: int) -> int:
        """Take steps of a block, up to the next one after which something is to be done."""
        periods = [callback.every for callback in self.callbacks if callback.on_step]
        pauses = [*periods, *([self.checkpoint_every] if self.checkpoint_every else [])]
        count = min(
            block.steps - start,
            1 if self.debug else self._steps_per_call,
            *(every - self._step % every for every in pauses),
        )
        began = time.perf_counter()
        outcome = self._call(block, start, start + count)
        self.run.state, self.run.totals = outcome.state, outcome.totals
        if not outcome.sound:
            raise self._fail(block, outcome, start)
        fitting = int(count * CALL_SECONDS / (time.perf_counter() - began))
        position = self.run.position
        self._step, position.step, position.cursor = (
            self._step + count,
            position.step + count,
            block.cursor,
        )

        logs = self.engine.objective.host_logs
        if self.progress.due:
            self.progress.step(position.epoch + 1, position.step, logs(outcome.totals.on_host()))
        if any(self._step % every == 0 for every in periods):
            self._notify("on_step", position.epoch + 1, logs(jax.tree.map(to_host, outcome.last)))
        self._agree(min(max(fitting, 1), 1 << 20))
        if self.checkpoint_every and self._step % self.checkpoint_every == 0:
            self._save()
        return start + count

    def _steps(self) -> bool:
        """Take the rest of an epoch's steps, and tell whether nothing cut it short."""
        blocks = self.data.blocks(replace(self.run.position), self.checkpoints is not None)
        with closing(blocks):
            for block in blocks:
                done = 0
                while done < block.steps:
                    if self.signal or self.run.stopped:
                        return False
                    done = self._take(block, done)
        return True

    def _end_epoch(self) -> None:
        assert self.run.totals is not None
        logs = self.engine.objective.host_logs(self.run.totals.on_host())
        if self.validation is not None:
            scores = score(self.engine, self.run.state.model_state, self.validation)
            logs |= {f"val_{name}": value for name, value in scores.items()}
        for name, value in logs.items():
            self.run.history.setdefault(name, []).append(value)
        epoch, steps = self.run.position.epoch + 1, self.run.position.step
        self.run.position, self.run.totals = Position(epoch), None
        self.progress.epoch(epoch, steps, logs)
        self._notify("on_epoch", epoch, logs)
        self._agree(self._steps_per_call)

    def train(self, epochs: int) -> None:
        self._notify("on_start", self.run.position.epoch, {})
        while self.run.position.epoch < epochs and not (self.signal or self.run.stopped):
            if self._steps() or not self.signal:
                self._end_epoch()
            if (
                self.checkpoint_every is None
                or self.signal
                or self.run.stopped
                or self.run.position.epoch == epochs
            ):
                self._save()
        self._check_weights()
        last = {name: values[-1] for name, values in self.run.history.items()}
        self._notify("on_end", self.run.position.epoch, last)
