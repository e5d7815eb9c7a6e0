"""Bringing older files up to date as they are read. The rest knows only today's format."""

from collections.abc import Collection, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from nnkit.compiler.state import GROUPS, ModelState, all_leaves, from_leaves
from nnkit.functional.arrays import is_half
from nnkit.graph.analysis import Graph
from nnkit.storage.values import EXTRA

Tensors = dict[str, Any]
Record = dict[str, Any]

CHECKPOINT_FORMAT = 3
_STOPPED_BY_UNKNOWN = 3
_TWO_BIASES = "nnkit.recurrent_with_two_biases"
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


def _numbered(tensors: Mapping[str, Any]) -> list[Any]:
    return [tensors[f"{_RUN}{n}"] for n in range(sum(name.startswith(_RUN) for name in tensors))]


def _with_loss_scale(tensors: Tensors, fresh: Mapping[str, Any]) -> Tensors:
    """Weights in float16 were trained without one."""
    tensors = dict(tensors)
    stored = _numbered(tensors)
    if len(stored) + len(_LOSS_SCALE) == len(_numbered(fresh)):
        stored[_LOSS_SCALE[0] : _LOSS_SCALE[0]] = [
            np.array(fresh[f"{_RUN}{n}"]) for n in _LOSS_SCALE
        ]
        tensors |= {f"{_RUN}{number}": tensor for number, tensor in enumerate(stored)}
    return tensors


def _second_biases(paths: Collection[str], graph: Graph | None) -> dict[str, str]:
    """For each bias of an imported LSTM or RNN, the path that a second one would have."""
    layers = {path.removesuffix("/recurrent_kernel") for path in paths}
    if graph is not None:
        layers &= {step.owner for step in graph.steps if step.kind == _TWO_BIASES}
    pairs = {f"{layer}/bias": f"{layer}/recurrent_bias" for layer in layers}
    return {
        first: second for first, second in pairs.items() if first in paths and second not in paths
    }


def weights(state: ModelState, graph: Graph) -> ModelState:
    """Release 2 imported the two biases of PyTorch's recurrent layers as their sum."""
    leaves = all_leaves(state)
    for first, second in _second_biases(leaves, graph).items():
        leaves[second] = leaves[first][0], jnp.zeros_like(leaves[first][1])
    return from_leaves(leaves, state.frozen_buffers, state._metadata)


def _with_second_biases(
    tensors: Tensors, description: Record, fresh: Mapping[str, Any]
) -> tuple[Tensors, Record]:
    """The same in a checkpoint, where the optimizer's state gains their moments too."""
    pairs = {a: b for a, b in _second_biases(tensors, None).items() if b in fresh}
    if not pairs or "state" not in description:
        return tensors, description
    record = dict(description["state"])
    for group in GROUPS:
        record[group] = record[group] + [pairs[path] for path in record[group] if path in pairs]
    added = {
        second: np.zeros(fresh[second].shape, fresh[second].dtype) for second in pairs.values()
    }
    stored = _numbered(tensors)
    for number, new in enumerate(_numbered(fresh)):
        # In a layer's leaves, that bias comes just before a matrix.
        if number < len(stored) and (new.ndim, stored[number].ndim) == (1, 2):
            stored.insert(number, np.array(new))
    added |= {f"{_RUN}{number}": tensor for number, tensor in enumerate(stored)}
    # These no longer compare. The shapes of all arrays still must.
    changed = ("model", "optimizer", "state to start from")
    kept = {k: v for k, v in description["identity"].items() if not k.startswith(changed)}
    return tensors | added, description | {"state": record, "identity": kept}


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
    paths = [
        path
        for group in ("params", "frozen")
        for path in description.get("state", {}).get(group, ())
    ]
    if saved.get("precision") is None and any(is_half(tensors[path].dtype) for path in paths):
        saved.pop("precision", None)  # which now says in what such weights compute
        tensors = _with_loss_scale(tensors, fresh)
    description = description | {"identity": saved, "run": _run(description["run"], tensors)}
    tensors, description = _with_second_biases(tensors, description, fresh)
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
    return tensors, description, narrower
