"""What a callback is, what it sees of a run, and what is checked before the first step."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from nnkit import checks
from nnkit.errors import BadTypeError, BadValueError, FileError, file_errors, suggestion
from nnkit.graph.nodes import Model
from nnkit.urls import Url

Logs = dict[str, Any]  # floats and arrays, and whatever callbacks add
History = dict[str, list[Any]]
Memory = dict[str, Any]
LogShapes = Mapping[str, tuple[int, ...]]


class Event(Protocol):
    """A callback's view of the run."""

    model: Model
    """None in `nk.loop`."""
    epoch: int
    """The epoch that is running or has just ended, counted from 1; at the start, those done. Under
    `validate_every=`, so many steps are an epoch."""
    step: int
    """How many steps have been taken."""
    logs: Logs
    """The loss and metrics of the step or epoch that has just ended. Later callbacks see what you
    add. After an epoch, numbers that you add reach the history and the loggers too."""
    history: History
    memory: Memory
    """This callback's own notes, which checkpoints keep: plain data, arrays and states."""
    state: Any
    """A copy of the model's state, or of the pytree of `nk.loop`, to keep, sharded as the run's is.
    Assign to it to replace the run's. Under `ema=` it is the average, and an assignment sets both."""
    train_state: Any
    """A copy of the `TrainState`, with the optimizer's state. None in `nk.loop`."""
    lr_scale: float
    """The factor on the optimizer's updates. Assign to it to change the learning rate."""
    is_first_process: bool
    """Whether this is the one process of a run that should write files."""

    def stop(self) -> None:
        """End the run once this step's or epoch's callbacks have been called."""


Hook = Callable[[Event], object]


@dataclass(frozen=True, kw_only=True)
class Callback:
    """Functions to call at the start, after `every` steps, after each epoch, and at the end.

    Only `on_step` makes `fit` leave its compiled loop early.

    >>> halve = nk.callbacks.Callback(on_epoch=lambda event: setattr(event, "lr_scale", 0.5**event.epoch))
    """

    on_start: Hook | None = None
    on_step: Hook | None = None
    on_epoch: Hook | None = None
    on_end: Hook | None = None
    every: int = 1

    def __post_init__(self) -> None:
        checks.integer("every", self.every)
        for hook in (self.on_start, self.on_step, self.on_epoch, self.on_end):
            if hook is not None and not callable(hook):
                raise BadTypeError(
                    f"A callback's hook must be a function of the event, got {hook!r}."
                )


@dataclass(frozen=True, kw_only=True)
class BuiltIn(Callback):
    """One of nnkit's, which adds no logs. If it stops a run, it decides anew on a resume."""

    kind: str  # by which a checkpoint knows whose memory it holds
    reads: tuple[str, ...] = ()  # the logs that it needs, each of them one number
    mode: str | None = None  # "min" or "max", if it monitors one


@dataclass(frozen=True, kw_only=True)
class Logger(BuiltIn):
    """One that shows the logs. It is called a second time if a later callback adds to them."""


def as_callbacks(given: Sequence[Callback | Hook] | Callback | Hook) -> list[Callback]:
    items = given if isinstance(given, Sequence) else [given]
    return [item if isinstance(item, Callback) else Callback(on_epoch=item) for item in items]


def check_readable(name: str, shapes: LogShapes) -> None:
    """Raise unless the log `name` is one number."""
    if name not in shapes:
        advice = suggestion(name, shapes)
        if name.startswith("val_") and not any(known.startswith("val_") for known in shapes):
            advice = f"The run has no validation data: pass validation=. {advice}"
        raise BadValueError(f"Cannot monitor {name!r}. {advice}")
    if shapes[name]:
        raise BadValueError(f"Cannot monitor {name!r}, which is not one number.")


def check_reads(callbacks: Sequence[Callback], shapes: LogShapes) -> None:
    """Raise if a callback reads a log that the run lacks, and that no user's callback may add."""
    for index, callback in enumerate(callbacks):
        if not isinstance(callback, BuiltIn):
            continue
        sources = callbacks if isinstance(callback, Logger) else callbacks[:index]
        if not any(other.on_epoch and not isinstance(other, BuiltIn) for other in sources):
            for name in callback.reads:
                check_readable(name, shapes)


def check_writable(path: Path | Url) -> None:
    """Make the folder of `path`, and raise if a callback could not put its file there."""
    if isinstance(path, Url):
        return path.check_writable()
    if path.is_dir():
        raise FileError(f"Cannot write {path}, which is a folder. Give the name of a file.")
    with file_errors("write", path):
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
