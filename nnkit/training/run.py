"""A run: its options, all that it has reached, the callbacks that watch it, and its result."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, cast

import jax
import numpy as np

from nnkit import checks
from nnkit.callbacks.protocol import (
    BuiltIn,
    Callback,
    History,
    Hook,
    Logger,
    Logs,
    Memory,
    as_callbacks,
)
from nnkit.compiler.sharding import copied
from nnkit.compiler.state import ModelState
from nnkit.display.plots import curves, progress_axis
from nnkit.errors import BadTypeError, BadValueError
from nnkit.functional.arrays import is_floating
from nnkit.graph.nodes import Model
from nnkit.paths import StrPath, location
from nnkit.training.data.batches import Position
from nnkit.training.state import State, TrainState, UserState, visible_state, with_visible_state
from nnkit.training.sums import Totals

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Resume = bool | Literal["anyway"]


class LoopOptions:
    """The arguments that `fit` and `loop` share, checked."""

    def __init__(
        self,
        *,
        epochs: int | None,
        steps: int | None,
        validate_every: int | None,
        seed: int,
        callbacks: Sequence[Callback | Hook],
        per_host: bool,
        checkpoint_dir: StrPath | None,
        checkpoint_every: int | None,
        keep_checkpoints: int,
        resume: Resume,
        progress: bool,
    ) -> None:
        def count(name: str, value: int | None) -> int | None:
            return None if value is None else checks.integer(name, value)

        if epochs is not None and steps is not None:
            raise BadValueError("Give steps= or epochs=, not both: each says how long the run is.")
        self.anyway = isinstance(resume, str)  # whether to resume a run with other data or code
        if self.anyway and resume != "anyway":
            raise BadValueError(f'resume must be True, False or "anyway", got {resume!r}.')
        checks.flags(resume=self.anyway or resume, progress=progress, per_host=per_host)
        self.checkpoint_every = count("checkpoint_every", checkpoint_every)
        if checkpoint_dir is None and (resume or checkpoint_every):
            raise BadValueError("resume= and checkpoint_every= need a checkpoint_dir.")
        self.steps = count("steps", steps)
        self.epochs = count("epochs", epochs) or (None if self.steps else 1)  # passes over the data
        self.validate_every = count("validate_every", validate_every)
        self.counts_steps = bool(self.steps or self.validate_every)
        self.keep_checkpoints = checks.integer("keep_checkpoints", keep_checkpoints)
        self.per_host = per_host
        self.seed = checks.integer("seed", seed, minimum=None)
        self.callbacks = as_callbacks(callbacks)
        self.folder = None if checkpoint_dir is None else location(checkpoint_dir)
        self.resume = bool(resume)
        self.progress = progress


@dataclass(frozen=True, eq=False, repr=False)
class Run:
    """What `fit` and `loop` return. `history` has one value an epoch for each log.

    Under `steps=` or `validate_every=`, it also has the `"step"` with which each row ended.
    """

    train_state: TrainState
    history: History
    interrupted: bool = False
    _evaluated: Any = field(default=None, kw_only=True)

    @property
    def state(self) -> ModelState:
        """The state to evaluate: the average under `ema=`, lookahead or a schedule-free optimizer.

        After `loop` it is the step's pytree, and `train_state` is None.
        """
        return self.train_state.model_state if self._evaluated is None else self._evaluated

    def plot(self, *names: str) -> "Figure":
        """The curves of these logs, by default all, each beside its validation curve.

        It needs the `plot` extra.
        """
        return curves(self.history, names)

    def __repr__(self) -> str:
        last = [
            f"{name}={values[-1]:.4g}"
            for name, values in self.history.items()
            if isinstance(values[-1], float)
        ]
        unit, counts = progress_axis(self.history)
        parts = [f"{unit}s={counts[-1] if counts else 0}", *last]
        if self.interrupted:
            parts.append("interrupted")
        return f"Run({', '.join(parts)})"


class LoopRun(Run):
    """The `Run` of `loop`."""

    @property
    def state(self) -> Any:
        return self._evaluated


class Stop(IntEnum):
    """Whether a callback has stopped the run. Checkpoints hold the numbers."""

    NO = 0
    FOR_NOW = 1  # by a built-in callback, which decides anew on a resume
    FOR_GOOD = 2


class PendingHook(NamedTuple):
    """A hook that all callbacks have yet to get, but for those at the indices `done`."""

    hook: str
    epoch: int
    logs: Logs
    done: tuple[int, ...] = ()


@dataclass
class RunState:
    """All that a run has reached, and that a checkpoint holds."""

    state: State
    memories: list[Memory]  # one for each callback
    step: int = 0
    epoch: int = 0  # how many have ended, each with a row of the history
    position: Position = field(default_factory=Position)  # in the data
    totals: Totals | None = None  # since the history's last row
    history: History = field(default_factory=dict)
    stop: Stop = Stop.NO
    pending: PendingHook | None = None

    def record(self, epoch: int, logs: Mapping[str, object]) -> None:
        """Set values in a row of the history. Epochs count from 1."""
        for name, value in numeric_logs(logs).items():
            column = self.history.setdefault(name, [])
            column.extend([_missing(value)] * (epoch - 1 - len(column)))
            column[epoch - 1 : epoch] = [value]

    def record_step(self) -> None:
        """Note the step with which the newest row ends. Unlike a log, it is an int."""
        self.record(self.epoch, {"step": self.step})
        self.history["step"][-1] = self.step

    def last_logs(self) -> Logs:
        return {name: column[-1] for name, column in self.history.items() if column}

    def result(self, interrupted: bool) -> Run:
        state, visible = self.state, visible_state(self.state)
        if isinstance(state, UserState):
            return LoopRun(cast(TrainState, None), self.history, interrupted, _evaluated=visible)
        evaluated = None if visible is state.model_state else visible
        return Run(state, self.history, interrupted, _evaluated=evaluated)


def numeric_logs(logs: Mapping[str, object]) -> Logs:
    """Those of the logs that are numbers or arrays of them, as floats and NumPy arrays."""
    kept: Logs = {}
    for name, value in logs.items():
        if isinstance(value, int | float):
            kept[str(name)] = float(value)
        elif hasattr(value, "__array__"):
            array = np.array(np.asarray(value.detach() if hasattr(value, "detach") else value))
            if array.dtype.kind in "biu" or is_floating(array.dtype):
                kept[str(name)] = array if array.ndim else float(array)
    return kept


def _missing(like: object) -> float | np.ndarray:
    """What stands in the history for an epoch in which a log had no value."""
    return np.full(like.shape, np.nan) if isinstance(like, np.ndarray) else math.nan


class CallbackList:
    """Calls each callback once. With `undo`, one that raises also gets its old memory back."""

    def __init__(self, callbacks: Sequence[Callback], model: Model | None, undo: bool) -> None:
        self._callbacks = callbacks
        self._model = model
        self._undo = undo

    def call(self, run: RunState, hook: str, logs: Logs) -> None:
        """Call `on_start` or `on_end`, which every resume calls anew."""
        self._call_all(run, PendingHook(hook, run.epoch, logs), resumable=False)

    def call_pending(self, run: RunState) -> None:
        """Call the `on_step` or `on_epoch` that is pending, if any."""
        if run.pending is not None:
            self._call_all(run, run.pending, resumable=True)
            run.pending = None

    def _call_all(self, run: RunState, pending: PendingHook, resumable: bool) -> None:
        """If `resumable`, `run.pending` says at every moment who has yet to be called."""
        has_row = pending.hook in ("on_epoch", "on_end") and pending.epoch > 0
        last_to_add = 0
        for index in range(len(self._callbacks)):
            if index in pending.done:
                continue
            logs = self._call_one(run, index, pending)
            added = {name: log for name, log in logs.items() if pending.logs.get(name) is not log}
            if added and has_row:
                run.record(pending.epoch, added)
                last_to_add = index
            pending = pending._replace(logs=logs, done=(*pending.done, index))
            if resumable:
                run.pending = pending
        for index in range(last_to_add):
            if isinstance(self._callbacks[index], Logger):
                self._call_one(run, index, pending)
        for column in filter(None, run.history.values()) if has_row else ():
            column.extend([_missing(column[-1])] * (pending.epoch - len(column)))

    def _call_one(self, run: RunState, index: int, pending: PendingHook) -> Logs:
        """The logs as this callback leaves them. If it raises, the run is as it found it."""
        callback = self._callbacks[index]
        hook = getattr(callback, pending.hook)
        if hook is None or (pending.hook == "on_step" and run.step % callback.every):
            return pending.logs
        memory = run.memories[index]
        stop = Stop.FOR_NOW if isinstance(callback, BuiltIn) else Stop.FOR_GOOD
        event = RunEvent(run, self._model, pending, memory, stop)
        if self._undo:
            mutable = (list, dict, np.ndarray)
            memory = {k: copy.copy(a) if isinstance(a, mutable) else a for k, a in memory.items()}
        before = run.state, run.stop, memory
        try:
            hook(event)
        except BaseException:
            run.state, run.stop, run.memories[index] = before
            raise
        return dict(event.logs)


class RunEvent:
    """The `nk.callbacks.Event` that a callback gets."""

    def __init__(
        self, run: RunState, model: Model | None, pending: PendingHook, memory: Memory, stop: Stop
    ) -> None:
        self._run = run
        self._stop = stop
        self.model = model
        self.epoch = pending.epoch
        self.step = run.step
        self.logs = dict(pending.logs)
        self.history = run.history
        self.memory = memory
        self.is_first_process = jax.process_index() == 0

    @property
    def state(self) -> object:
        return copied(visible_state(self._run.state))

    @state.setter
    def state(self, state: object) -> None:
        self._run.state = with_visible_state(self._run.state, state)

    @property
    def train_state(self) -> TrainState | None:
        state = self._run.state
        return copied(state) if isinstance(state, TrainState) else None

    @train_state.setter
    def train_state(self, _: object) -> None:
        raise BadTypeError("event.train_state is a copy. Assign to event.state or event.lr_scale.")

    def _with_lr_scale(self) -> TrainState:
        if not isinstance(self._run.state, TrainState):
            raise BadValueError("This run has no lr_scale: its step sets the learning rate itself.")
        return self._run.state

    @property
    def lr_scale(self) -> float:
        return float(self._with_lr_scale().lr_scale)

    @lr_scale.setter
    def lr_scale(self, scale: float) -> None:
        scale = checks.number("lr_scale", scale, 0, ends="[)")
        self._run.state = self._with_lr_scale().replace(lr_scale=scale)

    def stop(self) -> None:
        self._run.stop = max(self._run.stop, self._stop)
