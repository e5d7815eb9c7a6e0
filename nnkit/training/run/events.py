"""Calling callbacks, and the `Event` that they get."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Generic

import jax
import numpy as np

from nnkit import checks
from nnkit.callbacks.protocol import BuiltIn, Callback, Logger, Logs, Memory
from nnkit.errors import BadTypeError
from nnkit.training.data.formats import BatchT
from nnkit.training.placement import copied, whole
from nnkit.training.run import history
from nnkit.training.run.snapshots import Due, Snapshot, Stop
from nnkit.training.run.steps import StateT
from nnkit.training.run.tasks import Task


class RunEvent(Generic[StateT, BatchT]):
    def __init__(
        self,
        task: Task[StateT, BatchT],
        run: Snapshot[StateT],
        due: Due,
        memory: Memory,
        stop: Stop,
    ) -> None:
        self._task = task
        self._run = run
        self._stop = stop
        self.model = task.model
        self.epoch = due.epoch
        self.step = run.step
        self.logs = dict(due.logs)
        self.history = run.history
        self.memory = memory
        self.is_first_process = jax.process_index() == 0

    @property
    def state(self) -> object:
        return whole(copied(self._task.shown(self._run.state)))

    @state.setter
    def state(self, state: object) -> None:
        self._run.state = self._task.with_shown(self._run.state, state)

    @property
    def train_state(self) -> object:
        return whole(copied(self._task.train_state(self._run.state)))

    @train_state.setter
    def train_state(self, _: object) -> None:
        raise BadTypeError("event.train_state is a copy. Assign to event.state or event.lr_scale.")

    @property
    def lr_scale(self) -> float:
        return self._task.lr_scale(self._run.state)

    @lr_scale.setter
    def lr_scale(self, scale: float) -> None:
        scale = checks.number("lr_scale", scale, 0, ends="[)")
        self._run.state = self._task.with_lr_scale(self._run.state, scale)

    def stop(self) -> None:
        self._run.stop = max(self._run.stop, self._stop)


def _backup(memory: Memory) -> Memory:
    changeable = (list, dict, np.ndarray)
    return {
        name: copy.copy(value) if isinstance(value, changeable) else value
        for name, value in memory.items()
    }


class Dispatcher(Generic[StateT, BatchT]):
    """Calls each callback once. If `undoes`, one that raises leaves the run as it found it."""

    def __init__(
        self,
        task: Task[StateT, BatchT],
        run: Snapshot[StateT],
        callbacks: Sequence[Callback],
        undoes: bool,
    ) -> None:
        self._task = task
        self._run = run
        self._callbacks = callbacks
        self._undoes = undoes

    def _call(self, place: int, due: Due) -> Logs:
        """The logs as this callback leaves them."""
        run = self._run
        callback = self._callbacks[place]
        hook = getattr(callback, due.hook)
        if hook is None or (due.hook == "on_step" and run.step % callback.every):
            return due.logs
        stop = Stop.FOR_NOW if isinstance(callback, BuiltIn) else Stop.FOR_GOOD
        event = RunEvent(self._task, run, due, run.memories[place], stop)
        before = replace(run)
        memory = _backup(event.memory) if self._undoes else event.memory
        try:
            hook(event)
        except BaseException:
            run.state = before.state
            run.stop = before.stop
            run.memories[place] = memory
            raise
        return dict(event.logs)

    def _deliver(self, due: Due, resumable: bool) -> None:
        """If `resumable`, the snapshot says at every moment who has yet to be called."""
        run = self._run
        is_recorded = due.hook in ("on_epoch", "on_end") and due.epoch > 0
        last_to_add = 0
        for place in range(len(self._callbacks)):
            if place in due.done:
                continue
            logs = self._call(place, due)
            added = {name: value for name, value in logs.items() if due.logs.get(name) is not value}
            if added and is_recorded:
                history.record(run.history, due.epoch, added)
                last_to_add = place
            due = due._replace(logs=logs, done=(*due.done, place))
            if resumable:
                run.due = due
        for place in range(last_to_add):
            if isinstance(self._callbacks[place], Logger):
                self._call(place, due)
        if is_recorded:
            history.fill_gaps(run.history, due.epoch)

    def announce(self, hook: str, logs: Logs) -> None:
        """Call `on_start` or `on_end`, which every resume calls anew."""
        self._deliver(Due(hook, self._run.position.epoch, logs), resumable=False)

    def catch_up(self) -> None:
        """Call the `on_step` or `on_epoch` that is due, if any."""
        if self._run.due is not None:
            self._deliver(self._run.due, resumable=True)
            self._run.due = None
