"""Checkpoints: a folder with one writer at a time, and always a good checkpoint on the disk.

A checkpoint is `step-N.safetensors`, and holds a `RunState` and the run's `Identity`. With several
processes, Orbax first writes the tensors to a folder; the file then holds the rest, and marks the
checkpoint complete. docs/format.md has the layout.
"""

import errno
import itertools
import math
import shutil
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple

import filelock
import jax
import numpy as np

from nnkit.callbacks.protocol import BuiltIn, Callback, Memory
from nnkit.compiler.host import to_devices
from nnkit.compiler.state import GROUPS, Leaves, ModelState, flat, nested
from nnkit.errors import (
    BadFileError,
    BadTypeError,
    BadValueError,
    DamagedFileError,
    FileError,
    ForeignFileError,
    NNKitError,
    file_errors,
    import_extra,
    warn,
)
from nnkit.graph.fingerprints import closure_values
from nnkit.storage import container, migrations
from nnkit.storage.container import EXTRA
from nnkit.storage.files import description_errors
from nnkit.storage.graphs import ValueDecoder, ValueEncoder
from nnkit.storage.trees import decode_state, decode_tree, encode_state, encode_tree
from nnkit.training.data.batches import Position, StreamCursor
from nnkit.training.data.sketches import agree, quick_sketch
from nnkit.training.ema import averaged_leaves
from nnkit.training.identity import Identity, Record, differences, digest
from nnkit.training.run import LoopOptions, PendingHook, RunState, Stop, numeric_logs
from nnkit.training.sharding import Placement, put_like, to_host, unwrap_key, wrap_key_like
from nnkit.training.state import State, TrainState, UserState, visible_state
from nnkit.training.sums import Totals

Tensors = dict[str, Any]  # JAX or NumPy arrays
Label = list[str | None]  # of a callback: its kind, its name, and what tells it from namesakes

LEASE_SECONDS = 10.0
_KEPT = 2
_NUMBERED = f"{EXTRA}run/"
_TRAINED = f"{EXTRA}trained/"  # the weights that are trained, where the visible ones differ
_BESIDE_MODEL = ("step", "key", "lr_scale", "loss_scale", "opt_state")
_USERS = "own"  # the kind of a user's callback


class Restored(NamedTuple):
    run: RunState
    path: Path
    adjustments: list[str]  # what differs from that run, and may while steps are left


class Checkpoints:
    """The folder of a run from `start`. It is locked from `open` until `close`."""

    def __init__(
        self,
        options: LoopOptions,
        placement: Placement,
        start: State,
        identify: Callable[[State], Identity],
    ) -> None:
        assert options.folder is not None
        self._folder = options.folder.resolve()
        self._options = options
        self._placement = placement
        self._identify = identify
        self._identity = identify(start)
        self._labels = list(map(_label, options.callbacks))
        self._lock: filelock.BaseFileLock | None = None

    def open(self, start: State, cursor: StreamCursor | None) -> Restored | None:
        """Claim the folder, and read its newest checkpoint that is whole, if it has any."""
        # What cannot be saved fails now.
        _encode_cursor(ValueEncoder(), cursor)
        fresh = _encode_state(start)
        if jax.process_count() > 1:
            _orbax()
        self._in_first_process(self._claim)
        damage = []
        for path in self._files():
            try:
                restored = self._read(path, start, *fresh)
            except (DamagedFileError, ForeignFileError) as error:
                damage.append(str(error))
                continue
            if damage and jax.process_index() == 0:
                warn(
                    f"The checkpoint is damaged, so the run resumes from the one before. {damage[0]}"
                )
            return restored
        if damage:
            raise DamagedFileError(f"No checkpoint in {self._folder} is whole. {damage[-1]}")
        return None

    def close(self) -> None:
        if self._lock is not None:
            self._lock.release()

    def save(self, run: RunState) -> None:
        tensors, description = _encode_run(run, self._labels)
        description["identity"] = self._identity.record()
        path = self._folder / f"step-{run.step:010d}.safetensors"
        if jax.process_count() > 1:
            description["orbax"] = self._write_sharded(tensors, path)

        def finish() -> None:
            # This process may have stood still for so long that its lease has lapsed.
            if getattr(self._lock, "compromise", None) is not None:
                raise FileError(
                    f"Another run has taken over {self._folder}, so this one may not write."
                )
            container.write(path, tensors, description)
            self._prune(path, description.get("orbax", {}).get("folder"))

        self._in_first_process(finish)

    def _read(self, path: Path, start: State, fresh: Tensors, own: Record) -> Restored:
        """`fresh` and `own` are the tensors and the description of `start`."""
        tensors: Tensors
        tensors, description = container.read(path)
        if not isinstance(description.get("identity"), dict):
            raise BadFileError(f"{path} is not a checkpoint.")
        if "orbax" in description:
            everywhere = self._placement.replicated or jax.tree.leaves(start)[0].sharding
            tensors |= self._read_sharded(description["orbax"], fresh, everywhere)

        def agreeing(saved: Record, first: Tensors) -> set[str]:
            record = self._identify(_decode_state(first, own, start)).record()
            return {name for name in saved.keys() & record if agree(saved[name], record[name])}

        users = [one for one in self._options.callbacks if not isinstance(one, BuiltIn)]
        can_stop = any(callback.on_step or callback.on_epoch for callback in users)
        resumer = migrations.Resumer(fresh, self._labels, can_stop, agreeing)
        with description_errors(path):
            tensors, description = migrations.checkpoint(tensors, description, resumer)
        saved = description["identity"]
        self._identity.check_settings(path, saved, self._options.anyway)
        with description_errors(path):
            shapes = _shapes(tensors, description)
        for difference, wanted in _shapes(fresh, own).items():
            if shapes[difference] != wanted:
                raise BadValueError(
                    f"{path} is from a run whose {difference}, so this one cannot go on from it. "
                    "Start it in another folder, with state=nk.load_weights(...)."
                )
        with description_errors(path):
            placed = {
                name: put_like(a, tensors[name]) for name, a in fresh.items() if name in tensors
            }
            state = _decode_state(placed, description, start)
            run = _decode_run(description["run"], ValueDecoder(tensors), state, self._labels)
            run.totals = run.totals and to_devices(run.totals, self._placement.replicated)
        if self._options.anyway:
            return Restored(run, path, [])
        self._identity.check_contents(path, saved, state)
        return Restored(run, path, differences(saved, self._identity.adjustable))

    def _in_first_process(self, action: Callable[[], None]) -> None:
        """Have the first process act, and all of them wait for it and fail with it."""
        try:
            if jax.process_index() == 0:
                with file_errors("use", self._folder):
                    action()
        except NNKitError:
            self._placement.all_max(1)
            raise
        if self._placement.all_max(0)[0]:
            raise FileError(f"The first process could not use {self._folder}.")

    def _claim(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        self._lock = lock_folder(self._folder)
        if self._files() and not self._options.resume:
            raise BadValueError(
                f"{self._folder} holds a run. Pass resume=True to go on with it, or use another folder."
            )
        for leftover in self._folder.glob(f"{container.PARTIAL}*"):
            shutil.rmtree(leftover)

    def _files(self) -> list[Path]:
        """The checkpoints, newest first."""
        return sorted(self._folder.glob(f"step-{'[0-9]' * 10}.safetensors"), reverse=True)

    def _prune(self, newest: Path, newest_folder: str | None) -> None:
        kept = [path for path in self._files() if path <= newest][:_KEPT]
        for path in self._files():
            if path not in kept:
                path.unlink()
        older = tuple(path.stem for path in kept[1:])
        for folder in self._folder.glob("step-*.orbax*"):
            if folder.name != newest_folder and not folder.name.startswith(older):
                shutil.rmtree(folder)

    def _write_sharded(self, tensors: Tensors, path: Path) -> Record:
        """Move the tensors that span processes out of `tensors`, into a folder of Orbax's."""
        # Orbax takes no empty array, and names go by number as it reads slashes as folders.
        sharded = {
            name: tensor
            for name, tensor in tensors.items()
            if isinstance(tensor, jax.Array) and tensor.size and not tensor.is_fully_addressable
        }
        earlier = self._folder.glob(f"{path.stem}.*.orbax")
        attempts = [int(folder.name.split(".")[1]) for folder in earlier]
        (attempt,) = self._placement.all_max(1 + max(attempts, default=0))
        folder = f"{path.stem}.{attempt}.orbax"
        by_number = {str(number): tensors.pop(name) for number, name in enumerate(sharded)}
        with _orbax().StandardCheckpointer() as orbax, file_errors("write", self._folder):
            orbax.save(self._folder / folder, by_number)
        table = [[name, tensor.shape, tensor.dtype.name] for name, tensor in sharded.items()]
        return {"folder": folder, "tensors": table}

    def _read_sharded(self, record: Record, fresh: Tensors, everywhere: object) -> Tensors:
        wanted = {}
        for number, (name, shape, dtype) in enumerate(record["tensors"]):
            fits = name in fresh and fresh[name].shape == tuple(shape)
            sharding = getattr(fresh[name], "sharding", everywhere) if fits else everywhere
            wanted[str(number)] = jax.ShapeDtypeStruct(shape, np.dtype(dtype), sharding=sharding)
        folder = self._folder / Path(record["folder"]).name
        with _orbax().StandardCheckpointer() as orbax:
            try:
                arrays = orbax.restore(folder, wanted)
            except Exception as error:  # Orbax raises bare exceptions for damaged files
                raise DamagedFileError(f"{folder} cannot be read: {error}") from error
        return {name: arrays[str(number)] for number, (name, *_) in enumerate(record["tensors"])}


def _orbax() -> Any:
    return import_extra("orbax.checkpoint", "orbax")


def lock_folder(folder: Path) -> filelock.BaseFileLock:
    """Keep a second run out of the folder, but never the successor of a killed one."""
    lock: filelock.BaseFileLock = filelock.FileLock(folder / ".lock", fallback_to_soft=False)
    try:
        try:
            lock.acquire(timeout=0)
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            # Without flock, only the renewal of a lease shows that a process elsewhere lives.
            lock = filelock.SoftFileLease(folder / ".lease", lease_duration=LEASE_SECONDS)
            lock.acquire(timeout=1.5 * LEASE_SECONDS)
    except filelock.Timeout:
        raise FileError(
            f"Another run is using {folder}. Give each run a folder of its own."
        ) from None
    return lock


# The state, as tensors. Its visible part is laid out as in a file of `save_weights`.


def _encode_state(state: State) -> tuple[Tensors, Record]:
    if isinstance(state, UserState):
        return encode_tree(state.tree)
    visible, trained = visible_state(state), state.model_state
    tensors, record = encode_state(visible)
    if visible is not trained:
        leaves = flat(trained.params) | flat(trained.buffers)
        averaged = ModelState(trained.params) if state._averages is None else state._averages
        paths = flat(averaged.params) | flat(averaged.buffers)
        tensors |= {_TRAINED + path: leaves[path] for path in paths}
    return tensors | _numbered([getattr(state, name) for name in _BESIDE_MODEL]), {"state": record}


def _decode_state(tensors: Tensors, description: Record, like: State) -> State:
    if isinstance(like, UserState):
        return UserState(decode_tree(tensors, description, like.tree))

    def trained(leaves: Leaves) -> Leaves:
        return nested((path, tensors.get(_TRAINED + path, a)) for path, a in flat(leaves).items())

    start = like.model_state
    visible = decode_state(tensors, description["state"])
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


def _shapes(tensors: Tensors, description: Record) -> dict[str, object]:
    """Those of a state's arrays, by what it means if they differ."""
    record = description.get("state", {})
    weights = {(group, a, tensors[a].shape) for group in GROUPS for a in record.get(group, ())}
    others = {name: a.shape for name, a in tensors.items() if name.startswith(_NUMBERED)}
    return {"model has other leaves": weights, "optimizer keeps another state": others}


# The rest of a run, as JSON with a few tensors


def _encode_run(run: RunState, labels: list[Label]) -> tuple[Tensors, Record]:
    tensors, description = _encode_state(run.state)
    encoder = ValueEncoder("progress")
    visible = visible_state(run.state)
    position = run.position
    pending = run.pending and tuple(run.pending._replace(logs=numeric_logs(run.pending.logs)))
    description["run"] = {
        "format": migrations.CHECKPOINT_FORMAT,
        "callbacks": labels,
        "step": run.step,
        "position": [position.passes, position.step, _encode_cursor(encoder, position.cursor)],
        "totals": encoder.value(run.totals and jax.tree.map(to_host, tuple(run.totals))),
        "columns": encoder.value({name: _stacked(a) for name, a in run.history.items()}),
        "stop": int(run.stop),
        "due": encoder.value(pending),
        "memories": [_encode_memory(encoder, memory, visible) for memory in run.memories],
    }
    return tensors | encoder.tensors, description


def _decode_run(
    record: Record, decoder: ValueDecoder, state: State, labels: list[Label]
) -> RunState:
    """`labels` are those of the callbacks that the run has now."""
    old_index = _match_callbacks(record["callbacks"], labels)
    memories = {new: record["memories"][old] for new, old in old_index.items()}
    if pending := record["due"] and PendingHook(*decoder.value(record["due"])):
        done = tuple(new for new, old in old_index.items() if old in pending.done)
        pending = pending._replace(done=done)
    epoch, step, cursor = decoder.value(record["position"])
    totals = decoder.value(record["totals"])
    visible = visible_state(state)
    return RunState(
        state=state,
        memories=[
            _decode_memory(decoder, memories.get(n, {}), visible) for n in range(len(labels))
        ],
        step=record["step"],
        epoch=epoch,
        position=Position(epoch, step, cursor and StreamCursor(**cursor)),
        totals=totals and Totals(*totals),
        history={name: _unstacked(a) for name, a in decoder.value(record["columns"]).items()},
        stop=Stop(record["stop"]),
        pending=pending,
    )


def _encode_cursor(encoder: ValueEncoder, cursor: StreamCursor | None) -> object:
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
                record[name] = {"model_state": encoder.value(encode_state(value))}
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
    def value(entry: Record) -> object:
        if "leaves" in entry:
            return _unnumbered(jax.device_put(decoder.value(entry["leaves"])), visible)
        if "model_state" in entry:
            return decode_state(*decoder.value(entry["model_state"]))
        return decoder.value(entry["value"])

    return {name: value(entry) for name, entry in record.items()}


# Giving each callback its own memory, also where others were added or dropped


def _label(callback: Callback) -> Label:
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
