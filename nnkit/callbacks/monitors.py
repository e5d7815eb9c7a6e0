"""Callbacks that act on whether one of the logs improves."""

import math

import jax
import numpy as np

from nnkit import checks
from nnkit.callbacks.protocol import BuiltIn, Callback, Event, Hook, check_readable, check_writable
from nnkit.compiler.sharding import is_key, to_host
from nnkit.errors import BadValueError, NonFiniteError
from nnkit.functional.arrays import is_floating
from nnkit.graph.graph import Graph
from nnkit.paths import StrPath, location
from nnkit.storage import files
from nnkit.storage.container import crc
from nnkit.storage.graphs import ValueEncoder, encode_graph

_RISING = ("accuracy", "precision", "recall", "specificity", "f1", "_roc_auc", "_r2", "_iou")
_FALLING = ("loss", "mae", "mse", "perplexity")


class _Monitor:
    """Monitors one log. It keeps its best value in the event's memory, negated if more is better."""

    def __init__(self, name: str, mode: str | None, min_delta: float) -> None:
        if mode is None and not f"_{name}".endswith(_RISING + _FALLING):
            raise BadValueError(
                f'Say whether {name!r} should fall or rise, with mode="min" or "max".'
            )
        mode = mode or ("max" if f"_{name}".endswith(_RISING) else "min")
        self.name = name
        self._mode = checks.choice("mode", mode, ("min", "max"))
        self._sign = -1 if mode == "max" else 1
        self._margin = checks.number("min_delta", min_delta, 0, ends="[)")

    def callback(self, kind: str, start: Hook, epoch: Hook, end: Hook | None = None) -> Callback:
        def on_start(event: Event) -> None:
            if event.memory.get("monitor") != [self.name, self._sign]:
                event.memory.clear()  # of a resumed run that monitored another log
            event.memory["monitor"] = [self.name, self._sign]
            start(event)

        return BuiltIn(
            kind=kind,
            reads=(self.name,),
            mode=self._mode,
            on_start=on_start,
            on_epoch=epoch,
            on_end=end,
        )

    def value(self, event: Event) -> float:
        if self.name not in event.logs:
            check_readable(self.name, dict.fromkeys(event.logs, ()))
        log = event.logs[self.name]
        check_readable(self.name, {self.name: np.shape(log)})
        return self._sign * float(log)

    def check_any_finite(self, event: Event) -> None:
        """Raise if there have been epochs, and the log was finite in none."""
        if "waited" in event.memory and "best" not in event.memory:
            raise NonFiniteError(
                f"The monitored {self.name!r} was not finite in any epoch, so there is no best one. "
                "Look at the validation data, or monitor another log."
            )

    def update(self, event: Event) -> int:
        """Note this epoch's value, and give the epochs since the last improvement. NaN is none."""
        value = self.value(event)
        memory = event.memory
        if value < memory.get("best", math.inf) - self._margin:
            memory.update(best=value, waited=0)
        else:
            memory["waited"] = memory.get("waited", 0) + 1
        return int(memory["waited"])


def early_stopping(
    monitor: str = "val_loss",
    *,
    patience: int = 3,
    min_delta: float = 0.0,
    mode: str | None = None,
    restore_best: bool = True,
) -> Callback:
    """Stop after `patience` epochs without improvement, and end the run with the best state.

    `mode` is "min" or "max". It follows from the name of a loss or a built-in metric. A gain of
    less than `min_delta` does not renew the patience, but its state is the best one all the same.
    """
    watched = _Monitor(monitor, mode, min_delta)
    patience = max(checks.integer("patience", patience, minimum=0), 1)
    checks.flags(restore_best=restore_best)

    def on_start(event: Event) -> None:
        if not restore_best:
            event.memory.pop("state", None)
        if event.memory.get("waited", 0) >= patience:
            event.stop()

    def on_epoch(event: Event) -> None:
        memory = event.memory
        value = watched.value(event)
        if value < memory.get("lowest", math.inf):
            memory["lowest"] = value
            if restore_best:
                memory["state"] = event.state
        if watched.update(event) >= patience:
            watched.check_any_finite(event)
            event.stop()

    def on_end(event: Event) -> None:
        if "state" in event.memory:
            event.state = event.memory["state"]

    return watched.callback("early_stopping", on_start, on_epoch, on_end)


def _checksums(state: object) -> set[int]:
    """Those of a state's arrays, whichever of them are frozen."""
    return {crc(to_host(array)) for array in jax.tree.leaves(state) if is_floating(array.dtype)}


def keep_best(
    path: StrPath, monitor: str = "val_loss", *, mode: str | None = None, weights_only: bool = False
) -> Callback:
    """Save the model, or only its weights, whenever `monitor` is the best so far.

    A second run with this callback has to beat the first, if it starts from that run's weights.
    In `nk.loop` it saves the state, as `nk.save_weights` does.
    """
    target = location(path)
    watched = _Monitor(monitor, mode, 0.0)
    checks.flags(weights_only=weights_only)
    best = None  # of the run before
    reached: list[set[int]] = []  # the best and the last weights of that run

    def on_start(event: Event) -> None:
        if best is not None and not event.step and _checksums(event.state) in reached:
            event.memory["best"] = best
        if not weights_only and event.model is not None:
            encode_graph(Graph(event.model), ValueEncoder())  # fail now if it cannot be saved
        if event.is_first_process:
            check_writable(target)

    def on_epoch(event: Event) -> None:
        if watched.update(event) == 0:
            state = event.state
            if jax.process_count() > 1:  # all of them help to gather it
                state = jax.tree.map(lambda a: a if is_key(a) else to_host(a), state)
            if event.is_first_process and (weights_only or event.model is None):
                files.save_weights(target, state)
            elif event.is_first_process:
                files.save(target, event.model, state)
            reached[:] = [_checksums(state)]

    def on_end(event: Event) -> None:
        nonlocal best
        watched.check_any_finite(event)
        best = event.memory.get("best")
        reached.append(_checksums(event.state))

    return watched.callback("keep_best", on_start, on_epoch, on_end)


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
    watched = _Monitor(monitor, mode, min_delta)
    checks.number("factor", factor, 0, 1)
    checks.number("min_scale", min_scale, 0, 1, "[]")
    patience = max(checks.integer("patience", patience, minimum=0), 1)

    def on_start(event: Event) -> None:
        _ = event.lr_scale  # which raises in a run that has none

    def on_epoch(event: Event) -> None:
        if watched.update(event) >= patience:
            watched.check_any_finite(event)
            event.lr_scale = min(event.lr_scale, max(event.lr_scale * factor, min_scale))
            event.memory["waited"] = 0

    return watched.callback("reduce_lr_on_plateau", on_start, on_epoch)
