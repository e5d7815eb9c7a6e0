"""Bringing older files up to date as they are read. The rest knows only today's format.

Release 1 wrote format 1, and release 2 formats 1 and 2. Their checkpoints name no format.
"""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nnkit.compiler.state import GROUPS, Leaf, ModelState, all_leaves, from_leaves
from nnkit.functional.arrays import is_half
from nnkit.graph.graph import Graph
from nnkit.graph.weights import WeightFormat
from nnkit.storage.container import EXTRA, crc
from nnkit.storage.graphs import ValueDecoder
from nnkit.weights.low_rank import DOWN, UP, LoraFormat, base_format
from nnkit.weights.quantized import Int8Format

Tensors = dict[str, Any]
Record = dict[str, Any]
Label = Sequence[str | None]

CHECKPOINT_FORMAT = 3
_TWO_BIASES = "nnkit.recurrent_with_two_biases"
_RECURRENT = re.compile(".*/(input|recurrent)_kernel")
_RUN = f"{EXTRA}run/"
_LOSS_SCALE = (3, 4)  # its numbers among the tensors of `_RUN`
_MONITORS = ("early_stopping", "keep_best", "reduce_lr_on_plateau")
# Release 2 left out of a run's identity those of these that were None.
_OPTIONS = (
    *("objective", "transform", "ema", "further logs", "scheduled loss_weights"),
    *("validation fraction", "step"),
)


def weights(state: ModelState, graph: Graph) -> ModelState:
    """The state of a weights-only file, with the leaves that its model has gained since."""
    leaves = all_leaves(state)
    for first, second in _second_biases(leaves, graph).items():
        leaves[second] = leaves[first][0], jnp.zeros_like(leaves[first][1])
    marks = list(state.frozen_buffers)
    for path, format in _recurrent_formats(leaves, graph).items():
        matrix, base = leaves[path][1], base_format(format)
        if isinstance(base, Int8Format):
            stored = {path + end: ("buffers", array) for end, array in base.store(matrix).items()}
            leaves |= stored
            marks += stored
        if isinstance(format, LoraFormat):  # `up` is zero, so this one adds nothing
            for end, spec in format.adapter_specs(matrix.shape).items():
                leaves[path + end] = "params", spec.init(jax.random.key(0), spec.shape, np.float32)
    return from_leaves(leaves, marks, state._metadata)


def _recurrent_formats(paths: Collection[str], graph: Graph) -> dict[str, WeightFormat]:
    """Up to release 2, `quantize` and `lora` passed over the recurrent layers that a glob matched."""
    formats = {path: format for path, format in graph.formats.items() if path in paths}
    plain = {p: f for p, f in formats.items() if not any(p + end in paths for end in f.suffixes)}
    is_older = len(plain) < len(formats) and all(map(_RECURRENT.fullmatch, plain))
    return plain if is_older else {}


def adapters(
    saved: dict[str, Leaf], description: Record, fresh: Mapping[str, Leaf]
) -> dict[str, Leaf]:
    """The leaves of a file of adapters. Older ones have none for recurrent layers: those add nothing."""
    if "samples" in description:
        return saved
    added = {
        path + end: (fresh[path + end][0], fresh[path + end][1] * int(end == DOWN))
        for path in filter(_RECURRENT.fullmatch, fresh)
        for end in (DOWN, UP)
        if path + end in fresh
    }
    return added | saved


def changed_base(description: Mapping[str, Any], base: Mapping[str, Any]) -> list[str]:
    """For a file of adapters without samples of its base: the leaves whose checksum differs."""
    checksums = description.get("base", {})
    return [path for path in checksums if path not in base or crc(base[path]) != checksums[path]]


def _second_biases(paths: Collection[str], graph: Graph | None) -> dict[str, str]:
    """Release 2 summed the two biases of an imported LSTM or RNN. These are the paths of the pairs."""
    layers = {path.removesuffix("/recurrent_kernel") for path in paths}
    if graph is not None:
        layers &= {step.owner for step in graph.steps if step.kind == _TWO_BIASES}
    pairs = {f"{layer}/bias": f"{layer}/recurrent_bias" for layer in layers}
    return {
        first: second for first, second in pairs.items() if first in paths and second not in paths
    }


class Resumer(NamedTuple):
    """The run that resumes from a checkpoint. It supplies what older checkpoints did not hold."""

    tensors: Mapping[str, Any]  # of its first state
    labels: Sequence[Label]  # of its callbacks: each one's kind, monitored log and mode
    user_can_stop: bool  # whether it has a user's callback that could stop it
    # The names in a saved identity with which it would agree, had it started from these tensors.
    agreeing: Callable[[Record, Tensors], set[str]]


def checkpoint(tensors: Tensors, description: Record, resumer: Resumer) -> tuple[Tensors, Record]:
    """A checkpoint in today's format."""
    if description["run"].get("format") == CHECKPOINT_FORMAT:
        return tensors, description
    identity = dict.fromkeys(_OPTIONS) | description["identity"]
    identity |= identity.get("options", {}) | description.get("recipe", {})
    description = description | {
        "identity": identity,
        "run": _run(description["run"], tensors, resumer),
    }
    tensors, description = _with_loss_scale(tensors, description, resumer.tensors)
    tensors, description = _with_second_biases(tensors, description, resumer.tensors)
    return _with_master_weights(tensors, description, resumer)


def _run(run: Record, tensors: Tensors, resumer: Resumer) -> Record:
    if "history" in run:  # release 1, which did not say who stopped a run: 2 is for good, 1 for now
        stop = (2 if resumer.user_can_stop else 1) if run["stopped"] else 0
        step = int(np.asarray(tensors[f"{_RUN}0"]))
        run = run | {"step": step, "columns": run["history"], "stop": stop, "due": None}
    epoch, step, iterator = run["position"]
    cursor = None if iterator is None else {"dict": [["iterator", iterator]]}
    if (due := run["due"]) is not None:  # it had the number of the callbacks that were done
        *head, done = due["tuple"]
        due = {"tuple": [*head, {"tuple": list(range(min(done, len(run["memories"]))))}]}
    labels = _labels(run["memories"], resumer.labels)
    decoder = ValueDecoder(tensors)
    memories = [
        _monitor_memory(memory, label, decoder, run["columns"]) if label[0] in _MONITORS else memory
        for memory, label in zip(run["memories"], labels, strict=True)
    ]
    return run | {
        "position": [epoch, step, cursor],
        "due": due,
        "callbacks": labels,
        "memories": memories,
    }


def _labels(memories: Sequence[Record], given: Sequence[Label]) -> Sequence[Label]:
    """Whose the memories are. Where the callbacks are as many as they were, each keeps its place."""

    def kinds(memory: Record) -> tuple[str, ...]:
        if "lowest" in memory or {"state", "waited"} <= memory.keys():
            return _MONITORS[:1]
        if "monitor" in memory or {"best", "waited"} <= memory.keys():
            return _MONITORS[1:]
        return ("own",) if memory else ()

    if len(memories) == len(given):
        return given
    labels: dict[int, Label] = {}
    for label in given:
        fitting = [n for n, a in enumerate(memories) if n not in labels and label[0] in kinds(a)]
        labels |= dict.fromkeys(fitting[:1], label)
    return [labels.get(index, [None] * 3) for index in range(len(memories))]


def _monitor_memory(memory: Record, label: Label, decoder: ValueDecoder, history: object) -> Record:
    """Release 1 did not note what a callback monitored, but its best value shows in which log."""
    kind, name, mode = label
    if "best" not in memory:
        return memory
    if kind == "early_stopping":  # which kept the state of its "best"
        memory = {"lowest": memory["best"]} | memory
    sign = -1 if mode == "max" else 1
    best = decoder.value(memory["best"]["value"])
    columns = {
        log: [value for value in column if isinstance(value, float)]
        for log, column in decoder.value(history).items()
    }
    if name in columns:
        is_same = sign * best in columns[name]
    else:
        is_same = not any(best in column or -best in column for column in columns.values())
    return {"monitor": {"value": [name, sign]}} | memory if is_same else memory


def _numbered(tensors: Mapping[str, Any]) -> list[Any]:
    return [tensors[f"{_RUN}{n}"] for n in range(sum(name.startswith(_RUN) for name in tensors))]


def _renumbered(arrays: Sequence[Any]) -> Tensors:
    return {f"{_RUN}{number}": array for number, array in enumerate(arrays)}


def _without(description: Record, names: Collection[str]) -> Record:
    """A description whose identity lacks these entries, which then count as the same."""
    return description | {
        "identity": {k: v for k, v in description["identity"].items() if k not in names}
    }


def _with_loss_scale(
    tensors: Tensors, description: Record, fresh: Mapping[str, Any]
) -> tuple[Tensors, Record]:
    """Weights in half precision had no `precision` of their own, so float16 had no loss scale."""
    record = description.get("state", {})
    paths = [*record.get("params", ()), *record.get("frozen", ())]
    has_half = any(is_half(tensors[path].dtype) for path in paths)
    if description["identity"].get("precision") is not None or not has_half:
        return tensors, description
    stored = _numbered(tensors)
    if len(stored) + len(_LOSS_SCALE) == len(_numbered(fresh)):
        stored[_LOSS_SCALE[0] : _LOSS_SCALE[0]] = [
            np.array(fresh[f"{_RUN}{n}"]) for n in _LOSS_SCALE
        ]
    return tensors | _renumbered(stored), _without(description, ["precision"])


def _with_second_biases(
    tensors: Tensors, description: Record, fresh: Mapping[str, Any]
) -> tuple[Tensors, Record]:
    """As in `weights`. In a checkpoint the optimizer's state gains their moments too."""
    pairs = {a: b for a, b in _second_biases(tensors, None).items() if b in fresh}
    if not pairs or "state" not in description:
        return tensors, description
    record = dict(description["state"])
    for group in GROUPS:
        record[group] = record[group] + [pairs[path] for path in record[group] if path in pairs]
    added = {path: np.zeros(fresh[path].shape, fresh[path].dtype) for path in pairs.values()}
    stored = _numbered(tensors)
    for number, new in enumerate(_numbered(fresh)):
        # In a layer's leaves, that bias comes just before a matrix.
        if number < len(stored) and (new.ndim, stored[number].ndim) == (1, 2):
            stored.insert(number, np.array(new))
    # These no longer compare. The shapes of all arrays still must.
    changed = ("model", "optimizer", "state to start from")
    names = [name for name in description["identity"] if name.startswith(changed)]
    return tensors | added | _renumbered(stored), _without(description, names) | {"state": record}


def _with_master_weights(
    tensors: Tensors, description: Record, resumer: Resumer
) -> tuple[Tensors, Record]:
    """Weights in half precision were trained as they were, and their identity is of that dtype."""
    fresh = resumer.tensors
    narrowed = {
        name: fresh[name].astype(tensors[name].dtype)
        for name in fresh.keys() & tensors.keys()
        if is_half(tensors[name].dtype) and fresh[name].dtype == np.float32
    }
    if narrowed:
        same = resumer.agreeing(description["identity"], {**fresh, **narrowed})
        description = _without(description, same)
    prefix = f"{EXTRA}averaged/"  # an average was kept apart where it was wider than its weight
    averages = {
        name.removeprefix(prefix): a for name, a in tensors.items() if name.startswith(prefix)
    }
    return tensors | averages, description
