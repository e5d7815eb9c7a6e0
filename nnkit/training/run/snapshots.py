"""All that a run has reached, and how that is written as tensors and JSON."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

import jax
import numpy as np

from nnkit.compiler.host import put
from nnkit.compiler.state import ModelState
from nnkit.errors import BadTypeError, BadValueError
from nnkit.graph.analysis import Graph
from nnkit.graph.fingerprints import captured
from nnkit.storage.files import state_from, state_parts
from nnkit.storage.values import EXTRA, Decoder, Encoder
from nnkit.training.data.sources import Position
from nnkit.training.placement import like, to_host
from nnkit.training.step.totals import Totals
from nnkit.training.step.train_state import TrainState


@dataclass
class Snapshot:
    state: TrainState
    memories: list[dict[str, Any]]  # one for each callback
    position: Position = field(default_factory=Position)
    totals: Totals | None = None  # of the present epoch
    history: dict[str, list[Any]] = field(default_factory=dict)
    stopped: bool = False


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def _architecture(graph: Graph) -> str:
    """A digest of the wiring, and of the options that are data and not at their default."""

    def option(value: Any) -> Any:
        encoder = Encoder()
        try:
            return encoder.value(value), [
                _digest(np.asarray(a).tolist()) for a in encoder.tensors.values()
            ]
        except BadTypeError:
            return "code"

    records = []
    for step in graph.steps:
        defaults = step.layer.definition.signature.parameters
        options = {name: option(value) for name, value in step.layer.options.items()}
        options = {
            name: value
            for name, value in options.items()
            if value != option(defaults[name].default)
        }
        records.append(
            [
                step.name,
                step.kind,
                sorted(options.items()),
                [source.name for source in step.sources],
            ]
        )
    return _digest([records, sorted(graph.ties.items())])


def _methods(optimizer: Any) -> list[str]:
    """The names of optax's `scale_by_...` parts, which tell Adam from Adamax where states cannot."""
    found, seen, pending = set(), set(), [optimizer]
    while pending:
        item = pending.pop()
        if isinstance(item, tuple):
            pending.extend(item)
        elif isinstance(item, FunctionType) and item not in seen:
            seen.add(item)
            found.add(item.__qualname__.partition(".")[0])
            pending.extend(captured(item))
    return sorted(name for name in found if name.startswith("scale_by_"))


def _layout(tree: Any) -> list[Any]:
    leaves = jax.tree.leaves_with_path(tree)
    return [
        [jax.tree_util.keystr(path, simple=True, separator="/"), list(a.shape), str(a.dtype)]
        for path, a in leaves
    ]


def identity(
    graph: Graph, optimizer: Any, state: TrainState, settings: Mapping[str, Any]
) -> dict[str, Any]:
    """What must be the same for a checkpoint to be this run's."""
    return {
        "model": _digest(
            [_architecture(graph), _layout(state.model_state), state.model_state.frozen_buffers]
        ),
        "optimizer": _digest([_methods(optimizer), _layout(state.opt_state)]),
        **settings,
    }


def _run_leaves(state: TrainState) -> tuple[dict[str, Any], Any]:
    """The leaves beside the model's, by their names in a file, and their tree structure."""
    key = jax.random.key_data(state.key)
    leaves, structure = jax.tree.flatten(
        (state.step, key, state.lr_scale, state.loss_scale, state.opt_state)
    )
    return {f"{EXTRA}run/{number}": leaf for number, leaf in enumerate(leaves)}, structure


def pack(snapshot: Snapshot) -> tuple[dict[str, Any], dict[str, Any]]:
    """Tensors and a description. The model's part is that of a weights file."""
    tensors, record = state_parts(snapshot.state.model_state)
    encoder = Encoder("progress")

    def remembered(name: str, value: Any) -> Any:
        try:
            if isinstance(value, ModelState):
                return {"model_state": encoder.value(state_parts(value))}
            return {"value": encoder.value(value)}
        except BadTypeError as error:
            raise BadValueError(
                f"A checkpoint cannot keep a callback's memory[{name!r}]: {error}."
            ) from None

    position = snapshot.position
    run = {
        "position": encoder.value([position.epoch, position.step, position.cursor]),
        "totals": encoder.value(snapshot.totals and jax.tree.map(to_host, tuple(snapshot.totals))),
        "history": encoder.value(snapshot.history),
        "stopped": snapshot.stopped,
        "memories": [
            {name: remembered(name, value) for name, value in own.items()}
            for own in snapshot.memories
        ],
    }
    return tensors | _run_leaves(snapshot.state)[0] | encoder.tensors, {"state": record, "run": run}


def templates(state: TrainState) -> dict[str, Any]:
    """The arrays whose places those of a checkpoint should take, by name."""
    return state_parts(state.model_state)[0] | _run_leaves(state)[0]


def unpack(
    tensors: Mapping[str, Any], description: Mapping[str, Any], fresh: TrainState
) -> Snapshot:
    """The inverse of `pack`, with every array placed like its counterpart in `fresh`."""
    placed = {name: like(old, tensors[name]) for name, old in templates(fresh).items()}
    names, structure = _run_leaves(fresh)
    step, key, lr_scale, loss_scale, opt_state = jax.tree.unflatten(
        structure, [placed[name] for name in names]
    )
    key = jax.random.wrap_key_data(key, impl=jax.random.key_impl(fresh.key))
    state = TrainState(
        state_from(placed, description["state"]), opt_state, step, key, lr_scale, loss_scale
    )
    run, decode = description["run"], Decoder(tensors).value

    def recalled(record: Mapping[str, Any]) -> Any:
        return (
            decode(record["value"])
            if "value" in record
            else state_from(*decode(record["model_state"]))
        )

    memories = [{name: recalled(record) for name, record in own.items()} for own in run["memories"]]
    position, totals, history = (decode(run[part]) for part in ("position", "totals", "history"))
    totals = totals and put(Totals(*totals), fresh.step.sharding if fresh.step.committed else None)
    return Snapshot(state, memories, Position(*position), totals, history, run["stopped"])
