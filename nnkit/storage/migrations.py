"""Bringing older checkpoints up to date as they are read. The rest knows only today's format."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from nnkit.functional.arrays import is_half
from nnkit.storage.values import EXTRA

Tensors = dict[str, Any]
Record = dict[str, Any]

CHECKPOINT_FORMAT = 3
_STOPPED_BY_UNKNOWN = 3
_RUN = f"{EXTRA}run/"
_LOSS_SCALE = (3, 4)  # its places among the tensors of `_RUN`
# Format 2 left out those of these that were None.
_OPTIONS = (
    *("objective", "transform", "ema", "further logs", "scheduled loss_weights"),
    *("validation fraction", "step"),
)


def _from_release_1(run: Record, tensors: Tensors) -> Record:
    stop = _STOPPED_BY_UNKNOWN if run["stopped"] else 0
    step = int(np.asarray(tensors[f"{_RUN}0"]))
    return run | {"step": step, "columns": run["history"], "stop": stop, "due": None}


def _label(memory: Record) -> list[str | None]:
    """Which kinds of callback may have left such a memory."""
    if "lowest" in memory or {"state", "waited"} <= memory.keys():
        return ["early_stopping", None, None]
    if "monitor" in memory or {"best", "waited"} <= memory.keys():
        return ["keep_best|reduce_lr_on_plateau", None, None]
    return ["own" if memory else "", None, None]


def _run(run: Record, tensors: Tensors) -> Record:
    if "history" in run:
        run = _from_release_1(run, tensors)
    epoch, step, iterator = run["position"]
    cursor = None if iterator is None else {"dict": [["iterator", iterator]]}
    if (due := run["due"]) is not None:  # it had the number of the callbacks that were done
        *head, done = due["tuple"]
        due = {"tuple": [*head, {"tuple": list(range(min(done, len(run["memories"]))))}]}
    labels = list(map(_label, run["memories"]))
    return run | {"position": [epoch, step, cursor], "due": due, "callbacks": labels}


def _with_loss_scale(tensors: Tensors, fresh: Mapping[str, Any]) -> Tensors:
    """Weights in float16 were trained without one."""
    tensors = dict(tensors)
    stored = [tensors[f"{_RUN}{n}"] for n in range(sum(name.startswith(_RUN) for name in tensors))]
    if len(stored) + len(_LOSS_SCALE) == sum(name.startswith(_RUN) for name in fresh):
        stored[_LOSS_SCALE[0] : _LOSS_SCALE[0]] = [
            np.array(fresh[f"{_RUN}{n}"]) for n in _LOSS_SCALE
        ]
        tensors |= {f"{_RUN}{number}": tensor for number, tensor in enumerate(stored)}
    return tensors


def checkpoint(
    tensors: Tensors, description: Record, fresh: Mapping[str, Any]
) -> tuple[Tensors, Record, dict[str, np.dtype[np.generic]]]:
    """A checkpoint in today's format, for a run whose state now has the tensors `fresh`.

    The third result has the dtypes that tensors had in that run, where they are wider now.
    """
    if description["run"].get("format") == CHECKPOINT_FORMAT:
        return tensors, description, {}
    saved = dict.fromkeys(_OPTIONS) | description["identity"]
    saved |= saved.get("options", {}) | description.get("recipe", {})
    weights = [
        path
        for group in ("params", "frozen")
        for path in description.get("state", {}).get(group, ())
    ]
    if saved.get("precision") is None and any(is_half(tensors[path].dtype) for path in weights):
        saved.pop("precision", None)  # which now says in what such weights compute
        tensors = _with_loss_scale(tensors, fresh)
    narrower = {
        name: tensors[name].dtype
        for name in fresh.keys() & tensors.keys()
        if is_half(tensors[name].dtype) and fresh[name].dtype == np.float32
    }
    averaged = f"{EXTRA}averaged/"  # an average was kept apart where it was wider than its weight
    tensors = tensors | {
        name.removeprefix(averaged): tensor
        for name, tensor in tensors.items()
        if name.startswith(averaged)
    }
    return (
        tensors,
        description | {"identity": saved, "run": _run(description["run"], tensors)},
        narrower,
    )
