"""Callbacks for `fit`. A `Callback` is up to four functions of an `Event`."""

import csv
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from nnkit import checks
from nnkit.compiler.state import ModelState
from nnkit.display import plots
from nnkit.errors import BadTypeError, BadValueError, file_errors, import_extra, suggestion
from nnkit.graph.analysis import Graph
from nnkit.graph.nodes import Model
from nnkit.storage import files, graphs
from nnkit.storage.container import StrPath
from nnkit.storage.values import Encoder

__all__ = [
    "Callback",
    "Event",
    "csv_logger",
    "early_stopping",
    "keep_best",
    "live_plot",
    "reduce_lr_on_plateau",
    "tensorboard",
]


class Event(Protocol):
    """A callback's view of the run."""

    model: Model
    epoch: int
    """The epoch that is running or has just ended, counted from 1; at the start, those done."""
    step: int
    """How many steps have been taken."""
    logs: Mapping[str, Any]
    """The loss and metrics of the step or epoch that has just ended."""
    history: Mapping[str, list[Any]]
    memory: dict[str, Any]
    """This callback's own notes, which checkpoints keep: plain data, arrays and `ModelState`s."""
    state: ModelState
    """A copy of the model's state, to keep. Assign to it to replace the run's."""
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


_RISING = ("accuracy", "precision", "recall", "specificity", "f1")
_FALLING = ("loss", "mae", "mse", "perplexity")


def _watcher(monitor: str, mode: str | None, min_delta: float) -> Callable[[Event], int]:
    """A function that says for how many epochs the monitored value has not improved."""
    if mode is None and not str(monitor).endswith(_RISING + _FALLING):
        raise BadValueError(
            f'Say whether {monitor!r} should fall or rise, with mode="min" or "max".'
        )
    mode = mode or ("max" if monitor.endswith(_RISING) else "min")
    sign = -1 if checks.choice("mode", mode, ("min", "max")) == "max" else 1
    margin = checks.number("min_delta", min_delta, 0, ends="[)")

    def waited(event: Event) -> int:
        if monitor not in event.logs:
            raise BadValueError(f"Cannot monitor {monitor!r}. {suggestion(monitor, event.logs)}")
        if np.ndim(event.logs[monitor]):
            raise BadValueError(f"Cannot monitor {monitor!r}, which is not one number.")
        value, memory = sign * float(event.logs[monitor]), event.memory
        if value < memory.get("best", math.inf) - margin:
            memory.update(best=value, waited=0)
        else:
            memory["waited"] = memory.get("waited", 0) + 1
        return int(memory["waited"])

    return waited


def early_stopping(
    monitor: str = "val_loss",
    *,
    patience: int = 3,
    min_delta: float = 0.0,
    mode: str | None = None,
    restore_best: bool = True,
) -> Callback:
    """Stop after `patience` epochs without improvement, and end the run with the best state.

    `mode` is "min" or "max". It follows from the name of a loss or a built-in metric.
    """
    waited = _watcher(monitor, mode, min_delta)
    checks.integer("patience", patience, minimum=0)
    checks.flags(restore_best=restore_best)

    def on_epoch(event: Event) -> None:
        epochs = waited(event)
        if epochs == 0 and restore_best:
            event.memory["state"] = event.state
        elif epochs >= max(patience, 1):
            event.stop()

    def on_end(event: Event) -> None:
        if "state" in event.memory:
            event.state = event.memory["state"]

    return Callback(on_epoch=on_epoch, on_end=on_end)


def keep_best(
    path: StrPath, monitor: str = "val_loss", *, mode: str | None = None, weights_only: bool = False
) -> Callback:
    """Save the model, or only its weights, whenever `monitor` is the best so far."""
    waited = _watcher(monitor, mode, 0.0)
    checks.flags(weights_only=weights_only)

    def on_start(event: Event) -> None:
        if not weights_only:
            graphs.encode(Graph(event.model), Encoder())  # fail now if it cannot be saved

    def on_epoch(event: Event) -> None:
        if waited(event) == 0:
            state = event.state  # which every process helps to gather
            if event.is_first_process and weights_only:
                files.save_weights(path, state)
            elif event.is_first_process:
                files.save(path, event.model, state)

    return Callback(on_start=on_start, on_epoch=on_epoch)


def reduce_lr_on_plateau(
    monitor: str = "val_loss",
    *,
    factor: float = 0.1,
    patience: int = 2,
    min_delta: float = 0.0,
    min_scale: float = 0.0,
    mode: str | None = None,
) -> Callback:
    """Multiply `lr_scale` by `factor`, down to `min_scale`, after each `patience` stale epochs."""
    waited = _watcher(monitor, mode, min_delta)
    checks.number("factor", factor, 0, 1)
    checks.number("min_scale", min_scale, 0, 1, "[]")
    checks.integer("patience", patience, minimum=0)

    def on_epoch(event: Event) -> None:
        if waited(event) >= max(patience, 1):
            event.lr_scale = min(event.lr_scale, max(event.lr_scale * factor, min_scale))
            event.memory["waited"] = 0

    return Callback(on_epoch=on_epoch)


def csv_logger(path: StrPath) -> Callback:
    """Keep a CSV file with a row for each epoch, also across a resume. It replaces an older file."""

    def write(event: Event) -> None:
        columns = plots.scalars(event.history)
        if not (event.is_first_process and columns):
            return
        # A spreadsheet would run a name such as =1+1 as a formula.
        names = [f"'{name}" if name[0] in "=+-@\t\r" else name for name in columns]
        rows = [
            [epoch, *row] for epoch, row in enumerate(zip(*columns.values(), strict=False), start=1)
        ]
        with file_errors("write", path), open(path, "w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([["epoch", *names], *rows])

    return Callback(on_start=write, on_epoch=write)


def tensorboard(directory: StrPath) -> Callback:
    """Write each epoch's scalar logs for TensorBoard. It needs the `tensorboard` extra."""
    library = import_extra("tensorboardX", "tensorboard")
    writers: list[Any] = []

    def on_start(event: Event) -> None:
        if event.is_first_process:
            with file_errors("write", directory):
                writers.append(library.SummaryWriter(str(directory), purge_step=event.epoch + 1))

    def on_epoch(event: Event) -> None:
        for writer in writers[-1:]:
            for name, values in plots.scalars(event.history).items():
                writer.add_scalar(name, values[-1], event.epoch)
            writer.flush()

    def on_end(_: Event) -> None:
        while writers:
            writers.pop().close()

    return Callback(on_start=on_start, on_epoch=on_epoch, on_end=on_end)


def live_plot(*names: str, path: StrPath | None = None) -> Callback:
    """Redraw the curves of `run.plot(*names)` as epochs end. It needs the `plot` extra.

    They appear in the notebook's cell or in a window or, given a `path`, in that image file.
    """
    view = plots.LiveCurves(names, path)

    def draw(event: Event, final: bool = False) -> None:
        if event.is_first_process and event.history:
            view.draw(event.history, final)

    return Callback(
        on_start=lambda _: view.reset(), on_epoch=draw, on_end=lambda event: draw(event, final=True)
    )
