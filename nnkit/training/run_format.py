"""A `RunState` as a file's tensors and description, and back. docs/format.md has the layout."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from types import FunctionType
from typing import Any

import jax
import numpy as np

from nnkit.callbacks.protocol import BuiltIn, Callback, Memory
from nnkit.compiler.sharding import is_key, put_like, to_host, unwrap_key, wrap_key_like
from nnkit.compiler.state import GROUPS, Leaves, ModelState, flat, nested
from nnkit.errors import BadTypeError, BadValueError
from nnkit.graph.fingerprints import closure_values
from nnkit.storage import migrations, trees
from nnkit.storage.container import EXTRA
from nnkit.storage.graphs import ValueDecoder, ValueEncoder
from nnkit.training.data.batches import Position, StreamCursor
from nnkit.training.data.sketches import quick_sketch
from nnkit.training.ema import averaged_leaves
from nnkit.training.identity import Record, digest
from nnkit.training.run import PendingHook, RunState, Stop, numeric_logs
from nnkit.training.state import State, TrainState, UserState, visible_state
from nnkit.training.sums import Totals

Tensors = dict[str, Any]  # JAX or NumPy arrays
Label = list[str | None]  # of a callback: its kind, its name, and what tells it from namesakes

_NUMBERED = f"{EXTRA}run/"
_TRAINED = f"{EXTRA}trained/"  # the weights that are trained, where the visible ones differ
_BESIDE_MODEL = ("step", "key", "lr_scale", "loss_scale", "opt_state")
_USERS = "own"  # the kind of a user's callback


# The state, as tensors. Its visible part is laid out as in a file of `save_weights`.


def encode_state(state: State) -> tuple[Tensors, Record]:
    if isinstance(state, UserState):
        return trees.encode_tree(state.tree)
    visible, trained = visible_state(state), state.model_state
    tensors, record = trees.encode_state(visible)
    if visible is not trained:
        leaves = flat(trained.params) | flat(trained.buffers)
        averaged = ModelState(trained.params) if state._averages is None else state._averages
        paths = flat(averaged.params) | flat(averaged.buffers)
        tensors |= {_TRAINED + path: leaves[path] for path in paths}
    return tensors | _numbered([getattr(state, name) for name in _BESIDE_MODEL]), {"state": record}


def decode_state(tensors: Tensors, description: Record, like: State) -> State:
    if isinstance(like, UserState):
        return UserState(trees.decode_tree(tensors, description, like.tree))

    def trained(leaves: Leaves) -> Leaves:
        return nested((path, tensors.get(_TRAINED + path, a)) for path, a in flat(leaves).items())

    start = like.model_state
    visible = trees.decode_state(tensors, description["state"])
    visible = replace(visible, frozen_buffers=start.frozen_buffers, _metadata=start._metadata)
    rest = _unnumbered(tensors, [getattr(like, name) for name in _BESIDE_MODEL])
    return TrainState(
        visible.replace(params=trained(visible.params), buffers=trained(visible.buffers)),
        _averages=None if like._averages is None else averaged_leaves(visible),
        **dict(zip(_BESIDE_MODEL, rest, strict=True)),
    )


def _numbered(tree: object) -> Tensors:
    return {f"{_NUMBERED}{n}": unwrap_key(leaf) for n, leaf in enumerate(jax.tree.leaves(tree))}


def _unnumbered(tensors: Tensors, like: object) -> Any:
    leaves, structure = jax.tree.flatten(like)
    stored = [tensors[f"{_NUMBERED}{number}"] for number in range(len(leaves))]
    return jax.tree.unflatten(structure, map(wrap_key_like, leaves, stored))


def shapes(tensors: Tensors, description: Record) -> dict[str, object]:
    """Those of a state's arrays, by what it means if they differ."""
    record = description.get("state", {})
    weights = {(group, a, tensors[a].shape) for group in GROUPS for a in record.get(group, ())}
    others = {name: a.shape for name, a in tensors.items() if name.startswith(_NUMBERED)}
    return {"model has other leaves": weights, "optimizer keeps another state": others}


# The rest of a run, as JSON with a few tensors


def encode_run(run: RunState, labels: list[Label]) -> tuple[Tensors, Record]:
    tensors, description = encode_state(run.state)
    encoder = ValueEncoder("progress")
    visible = visible_state(run.state)
    position = run.position
    pending = run.pending and tuple(run.pending._replace(logs=numeric_logs(run.pending.logs)))
    description["run"] = {
        "format": migrations.CHECKPOINT_FORMAT,
        "callbacks": labels,
        "step": run.step,
        "epoch": run.epoch,
        "position": [position.passes, position.step, encode_cursor(encoder, position.cursor)],
        "totals": encoder.value(run.totals and jax.tree.map(to_host, tuple(run.totals))),
        "columns": encoder.value({name: _stacked(a) for name, a in run.history.items()}),
        "stop": int(run.stop),
        "due": encoder.value(pending),
        "memories": [_encode_memory(encoder, memory, visible) for memory in run.memories],
    }
    return tensors | encoder.tensors, description


def decode_run(
    record: Record, decoder: ValueDecoder, state: State, labels: list[Label]
) -> RunState:
    """`labels` are those of the callbacks that the run has now."""
    old_index = _match_callbacks(record["callbacks"], labels)
    memories = {new: record["memories"][old] for new, old in old_index.items()}
    if pending := record["due"] and PendingHook(*decoder.value(record["due"])):
        done = tuple(new for new, old in old_index.items() if old in pending.done)
        pending = pending._replace(done=done)
    passes, step, cursor = decoder.value(record["position"])
    totals = decoder.value(record["totals"])
    visible = visible_state(state)
    return RunState(
        state=state,
        memories=[
            _decode_memory(decoder, memories.get(n, {}), visible) for n in range(len(labels))
        ],
        step=record["step"],
        epoch=record.get("epoch", passes),
        position=Position(passes, step, cursor and StreamCursor(**cursor)),
        totals=totals and Totals(*totals),
        history={name: _unstacked(a) for name, a in decoder.value(record["columns"]).items()},
        stop=Stop(record["stop"]),
        pending=pending,
    )


def encode_cursor(encoder: ValueEncoder, cursor: StreamCursor | None) -> object:
    if cursor is None:
        return None
    if not isinstance(cursor.last, list | None):  # only here, as few cursors reach a checkpoint
        cursor = cursor._replace(last=quick_sketch(cursor.last))
    try:
        return encoder.value(cursor._asdict())
    except BadTypeError as error:
        raise BadValueError(
            f"A checkpoint cannot keep the state of the data: {error}. Have its state_dict give "
            "numbers, strings, arrays, and lists and dicts of them."
        ) from None


def _stacked(column: list[Any]) -> object:
    """A column of the history as one array, if it can be: a file takes that sooner than many."""
    kinds = set(map(type, column))
    is_even = kinds == {float} or (kinds == {np.ndarray} and len({a.shape for a in column}) == 1)
    return np.array(column) if is_even else column


def _unstacked(column: np.ndarray | list[object]) -> list[object]:
    """The inverse of `_stacked`. Each NaN is one object, so that equal histories compare equal."""
    if isinstance(column, np.ndarray) and column.ndim == 1:
        return [math.nan if math.isnan(value) else value for value in column.tolist()]
    return list(column)


def _encode_memory(encoder: ValueEncoder, memory: Memory, visible: object) -> Record:
    """A callback's memory. A pytree like the visible state is kept as its leaves."""

    def is_like_state(value: object) -> bool:
        if len({jax.tree.structure(value), jax.tree.structure(visible)}) > 1:
            return False
        pairs = zip(jax.tree.leaves(value), jax.tree.leaves(visible), strict=True)
        return all(isinstance(a, jax.Array) and a.dtype == b.dtype for a, b in pairs)

    record = {}
    for name, value in memory.items():
        try:
            if isinstance(value, ModelState):
                record[name] = {"model_state": encoder.value(trees.encode_state(value))}
            elif is_like_state(value):
                record[name] = {"leaves": encoder.value(_numbered(value))}
            else:
                record[name] = {"value": encoder.value(value)}
        except BadTypeError as error:
            raise BadValueError(
                f"A checkpoint cannot keep a callback's memory[{name!r}]: {error}."
            ) from None
    return record


def _decode_memory(decoder: ValueDecoder, record: Record, visible: object) -> Memory:
    def placed(tree: object) -> object:
        """A copy of the state, split over the devices as the run's is."""

        def put(old: jax.Array, new: jax.Array) -> jax.Array:
            return put_like(old, new) if old.dtype == new.dtype and not is_key(old) else new

        is_alike = jax.tree.flatten(jax.tree.map(np.shape, tree)) == jax.tree.flatten(
            jax.tree.map(np.shape, visible)
        )
        return jax.tree.map(put, visible, tree) if is_alike else tree

    def value(entry: Record) -> object:
        if "leaves" in entry:
            return placed(_unnumbered(jax.device_put(decoder.value(entry["leaves"])), visible))
        if "model_state" in entry:
            return placed(trees.decode_state(*decoder.value(entry["model_state"])))
        return decoder.value(entry["value"])

    return {name: value(entry) for name, entry in record.items()}


# Giving each callback its own memory, also where others were added or dropped


def label(callback: Callback) -> Label:
    if isinstance(callback, BuiltIn):
        return [callback.kind, ",".join(callback.reads), callback.mode]
    hooks = [callback.on_start, callback.on_step, callback.on_epoch, callback.on_end]
    described = [_describe_hook(hook) for hook in hooks if hook is not None]
    plain = [repr(a) for _, values in described for a in values if isinstance(a, str | int | float)]
    return [_USERS, ",".join(name for name, _ in described), digest(plain)]


def _describe_hook(hook: object) -> tuple[str, list[object]]:
    """A function's name, and what tells it from others of that name, such as lambdas."""
    if isinstance(hook, partial):
        name, values = _describe_hook(hook.func)
        return name, [*values, *hook.args, *hook.keywords.values()]
    if isinstance(hook, FunctionType):
        code = hook.__code__
        defaults = hook.__defaults__ or ()
        return hook.__qualname__, [
            *code.co_names,
            *code.co_consts,
            *closure_values(hook),
            *defaults,
        ]
    owner = getattr(hook, "__self__", hook)
    name = getattr(hook, "__qualname__", type(hook).__qualname__)
    return name, list(getattr(owner, "__dict__", {}).values())


def _match_callbacks(saved: Sequence[Label], given: Sequence[Label]) -> dict[int, int]:
    """For each callback that the checkpoint's run had too, its index in that run's list."""

    def was_renamed(old: int, new: int) -> bool:
        return len(saved) == len(given) and old == new and saved[old][0] == given[new][0] == _USERS

    matches: dict[int, int] = {}
    for is_match in (
        lambda old, new: saved[old] == given[new],
        lambda old, new: saved[old][:2] == given[new][:2],
        was_renamed,
    ):
        for new, old in itertools.product(range(len(given)), range(len(saved))):
            if new not in matches and old not in matches.values() and is_match(old, new):
                matches[new] = old
    return matches
