"""Epochs and blocks, and all that happens between two compiled calls."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Generic

import jax
import numpy as np

from nnkit.callbacks.protocol import BuiltIn, check_reads
from nnkit.compiler.host import put
from nnkit.display.progress import Progress
from nnkit.training.data.blocks import Block, Position
from nnkit.training.data.formats import BatchT, row_count
from nnkit.training.data.sources import Source
from nnkit.training.placement import to_host
from nnkit.training.run import history
from nnkit.training.run.checkpoints import Checkpoints
from nnkit.training.run.events import Dispatcher
from nnkit.training.run.options import Options
from nnkit.training.run.signals import Signals
from nnkit.training.run.snapshots import Due, Snapshot, Stop
from nnkit.training.run.steps import Span, StateT, training_key
from nnkit.training.run.tasks import Task
from nnkit.training.run.totals import Totals, check_alike

# How long one compiled call should last: short enough for the bar and for Ctrl-C.
CALL_SECONDS = 0.2


def _form(totals: Totals) -> object:
    return jax.tree.flatten(jax.tree.map(np.size, totals))


class Epochs(Generic[StateT, BatchT]):
    """Advances `run`. Whenever it calls foreign code, a checkpoint of `run` would resume exactly."""

    def __init__(
        self,
        task: Task[StateT, BatchT],
        run: Snapshot[StateT],
        data: Source[BatchT],
        options: Options,
        *,
        progress: Progress,
        signals: Signals,
        checkpoints: Checkpoints[StateT, BatchT] | None,
    ) -> None:
        self._task = task
        self._run = run
        self._data = data
        self._options = options
        self._progress = progress
        self._signals = signals
        self._checkpoints = checkpoints
        self._callbacks = Dispatcher(task, run, options.callbacks, undoes=checkpoints is not None)
        self._periods = [callback.every for callback in options.callbacks if callback.on_step]
        key = training_key(options.seed)
        self._key_data = np.asarray(jax.random.key_data(key))
        self._sum_shapes = task.steps.sum_shapes(run.state, data.first_batch(), key)
        run.totals = run.totals and run.totals.completed(self._sum_shapes)
        self._trace_short_batch(key)
        self._steps_per_call = 1
        self._checked: StateT | None = None
        # Such a run has yet to end the epoch in which a callback stops it.
        self._was_amid_callbacks = run.stop != Stop.NO or run.due is not None
        self._loader_is_gone = False
        self.signal = 0  # the one that any process has received
        self.has_unsaved_work = False

    def _trace_short_batch(self, key: jax.Array) -> None:
        """Raise now what an epoch's last batch would."""
        if (batch := self._data.short_batch()) is None:
            return
        try:
            check_alike(self._sum_shapes, self._task.steps.sum_shapes(self._run.state, batch, key))
        except Exception as error:
            error.add_note(f"This is for the last batch, which has only {row_count(batch)} rows.")
            raise

    @property
    def _is_ending(self) -> bool:
        return bool(self.signal or self._run.stop)

    def _agree(self, steps_per_call: int) -> None:
        """Make all processes take the same turn."""
        votes = self._task.placement.anyone(self._signals.received, self._run.stop, -steps_per_call)
        self.signal = votes[0]
        self._run.stop = Stop(votes[1])
        self._steps_per_call = -votes[2]
        self._signals.raise_held_back()

    @contextmanager
    def _reading_data(self) -> Iterator[None]:
        """A signal to the process group kills a loader's workers too, which is then no error."""
        try:
            yield
        except Exception:
            if not self._signals.received or jax.process_count() > 1:
                raise
            self.signal = self._signals.received
            self._loader_is_gone = True

    def _next_block(self, blocks: Iterator[Block[BatchT]]) -> Block[BatchT] | None:
        with self._reading_data():
            return next(blocks, None)
        return None

    def _check(self) -> None:
        if self._checked is not self._run.state:
            self._task.check(self._run.state, self._run.step)
            self._checked = self._run.state

    def save(self) -> None:
        if self._checkpoints is not None and self.has_unsaved_work:
            self._check()
            self._checkpoints.save(self._run)
            self.has_unsaved_work = False

    def _no_totals(self) -> Totals:
        """The compiled call sends zeros to one device sooner than `put` would."""
        zeros = Totals.zeros(self._sum_shapes)
        everywhere = self._task.placement.replicated
        return zeros if everywhere is None else put(zeros, everywhere)

    def _call(self, block: Block[BatchT], start: int, count: int) -> None:
        """Take steps, and bring the snapshot up to date."""
        run = self._run
        totals = run.totals or self._no_totals()
        span = Span(start, start + count, run.step, self._key_data)
        outcome = self._task.advance(run.state, totals, block, span)
        is_sound = bool(outcome.sound)
        run.state = outcome.state
        run.totals = outcome.totals
        self.has_unsaved_work = is_sound
        epoch = run.position.epoch
        if not is_sound:
            step = run.step + int(outcome.reached) - start
            raise self._task.failure(block, outcome, f"at step {step}, in epoch {epoch + 1}")
        run.step += count
        run.position = Position(epoch, run.position.step + count, block.cursor)
        if any(run.step % every == 0 for every in self._periods):
            logs = self._task.logs(jax.tree.map(to_host, outcome.last))
            run.due = Due("on_step", epoch + 1, logs)

    def _take(self, block: Block[BatchT], start: int) -> int:
        """Take steps of a block, up to the next one after which something is to be done."""
        run = self._run
        save_every = self._options.checkpoint_every
        pauses = [*self._periods, save_every] if save_every else self._periods
        distances = [every - run.step % every for every in pauses]
        count = min(block.steps - start, self._steps_per_call, *distances)
        began = time.perf_counter()
        self._call(block, start, count)
        fitting = int(count * CALL_SECONDS / (time.perf_counter() - began))
        if self._progress.due and run.totals is not None:
            logs = self._task.logs(run.totals.on_host())
            self._progress.step(run.position.epoch + 1, run.position.step, logs)
        self._callbacks.catch_up()
        self._agree(min(max(fitting, 1), self._task.most_steps))
        if save_every and run.step % save_every == 0:
            self.save()
        return start + count

    def _take_epoch(self) -> bool:
        """Take the rest of an epoch's steps, and tell whether nothing cut it short."""
        blocks = self._data.blocks(self._run.position, resumable=self._checkpoints is not None)
        with closing(blocks):
            while block := self._next_block(blocks):
                done = 0
                while done < block.steps:
                    if self._is_ending:
                        return False
                    done = self._take(block, done)
        return not self._loader_is_gone

    def _end_epoch(self) -> None:
        run = self._run
        assert run.totals is not None
        self._check()
        with self._reading_data():
            logs = self._task.epoch_logs(run.state, run.totals.on_host())
        if self._loader_is_gone:
            return
        epoch = run.position.epoch + 1
        steps = run.position.step
        history.record(run.history, epoch, logs)
        run.position = Position(epoch, 0, self._data.cursor() if self._checkpoints else None)
        run.totals = None
        run.due = Due("on_epoch", epoch, logs)
        self.has_unsaved_work = True
        self._progress.epoch(epoch, steps, logs)
        self._callbacks.catch_up()
        self._agree(self._steps_per_call)

    def _lift_stop(self) -> None:
        """Let built-in callbacks decide anew whether a resumed run is over."""
        could_stop = [
            callback
            for callback in self._options.callbacks
            if (callback.on_step or callback.on_epoch) and not isinstance(callback, BuiltIn)
        ]
        is_final = self._run.stop == Stop.FOR_GOOD or (
            self._run.stop == Stop.UNKNOWN and could_stop
        )
        self._run.stop = Stop.FOR_GOOD if is_final else Stop.NO

    def start(self) -> None:
        """Refuse what can be known to fail, and start the callbacks."""
        run = self._run
        shapes = self._task.rehearse(run.state, self._sum_shapes, thorough=run.step == 0)
        if shapes is not None:
            check_reads(self._options.callbacks, shapes)
        if self._options.anyway and run.totals and _form(run.totals) != _form(self._no_totals()):
            run.position, run.totals = Position(run.position.epoch), None  # it has other logs now
            self._data.resume(None, anyway=True)
        self._lift_stop()
        self._callbacks.announce("on_start", {})

    def train(self) -> None:
        run = self._run
        if run.due is not None:
            self.has_unsaved_work = True
            self._callbacks.catch_up()
            self._agree(1)
        if self._was_amid_callbacks and run.stop and run.totals is not None:
            self._end_epoch()
        while run.position.epoch < self._options.epochs and not self._is_ending:
            if self._take_epoch() or not self.signal:
                self._end_epoch()
            if self._options.checkpoint_every is None:
                self.save()
        self._check()
        self.save()
        last = {name: values[-1] for name, values in run.history.items() if values}
        self._callbacks.announce("on_end", last)
