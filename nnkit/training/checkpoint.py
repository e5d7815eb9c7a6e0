"""Checkpoints: a folder with one writer at a time, and always a good checkpoint on the disk.

A checkpoint is `step-N.safetensors`, and holds a `RunState` and the run's `Identity`. Another thread
writes it, from a copy. With several processes, Orbax first writes the tensors to a folder; the file
then holds the rest, and marks the checkpoint complete. docs/format.md has the layout.
"""

import shutil
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from nnkit.callbacks.protocol import BuiltIn
from nnkit.compiler.host import platform_of, to_devices
from nnkit.compiler.sharding import Placement, copied, put_like
from nnkit.errors import (
    BadFileError,
    BadValueError,
    DamagedFileError,
    FileError,
    ForeignFileError,
    file_errors,
    warn,
)
from nnkit.storage import container, files, migrations, sharded
from nnkit.storage.container import Destination
from nnkit.storage.files import description_errors
from nnkit.storage.graphs import ValueDecoder, ValueEncoder
from nnkit.storage.locks import FolderLock, UrlLease, lock_folder
from nnkit.training import run_format
from nnkit.training.data.batches import Position, StreamCursor
from nnkit.training.data.sketches import agree
from nnkit.training.identity import Identity, Record, differences
from nnkit.training.run import LoopOptions, RunState
from nnkit.training.run_format import Tensors
from nnkit.training.state import State
from nnkit.urls import Url

_STEP = f"step-{'[0-9]' * 10}"


class Restored(NamedTuple):
    run: RunState
    path: Path | Url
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
        folder = options.folder
        assert folder is not None
        self._folder = folder.resolve() if isinstance(folder, Path) else folder
        self._options = options
        self._placement = placement
        self._identify = identify
        self._identity = identify(start)
        self._labels = list(map(run_format.label, options.callbacks))
        # How many processes read data of their own, and so have a place in it to keep.
        self._hosts = jax.process_count() if options.per_host else 1
        self._lock: FolderLock | UrlLease | None = None
        self._writer = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None
        self._copies: dict[str, np.ndarray] = {}

    def open(self, start: State, cursor: StreamCursor | None) -> Restored | None:
        """Claim the folder, and read its newest checkpoint that is whole, if it has any."""
        # What cannot be saved fails now.
        self._placement.together(lambda: run_format.encode_cursor(ValueEncoder(), cursor))
        fresh = run_format.encode_state(start)
        if jax.process_count() > 1:
            sharded.checked_folder(self._folder)
        self._placement.together(self._claim)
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
        self._writer.shutdown()
        self._copies.clear()
        if self._lock is not None:
            self._lock.release()

    # Writing

    def save(self, run: RunState) -> None:
        """Copy the run, and begin to write it. The write before must have been waited for."""
        tensors, description = run_format.encode_run(run, self._labels)
        description["identity"] = self._identity.record()
        stem = f"step-{run.step:010d}"
        wait_for_shards: Callable[[], object] = lambda: None  # noqa: E731
        prefix = None  # of the names of what belongs to this file
        if jax.process_count() > 1:
            earlier = [int(path.name.split(".")[1]) for path in self._folder.glob(f"{stem}.*.*")]
            prefix = f"{stem}.{self._placement.all_max(1 + max(earlier, default=0))[0]}"
            if self._hosts > 1:
                description["hosts"] = [prefix, self._hosts]
                self._placement.together(lambda: self._write_own_part(prefix, run))
            names = [name for name, tensor in tensors.items() if sharded.spans_processes(tensor)]
            shards = {name: tensors.pop(name) for name in names}
            shards = copied(shards) if platform_of(shards) == "cpu" else shards
            folder = self._folder / f"{prefix}.orbax"
            description["orbax"], wait_for_shards = sharded.start_writing(folder, shards)
        tensors = self._snapshot(tensors)

        def finish() -> None:
            wait_for_shards()
            if self._lock is not None:  # as it is in the first process
                with file_errors("use", self._folder):
                    self._check_lock(self._lock)
                    container.write(self._folder / f"{stem}.safetensors", tensors, description)
                    tensors.clear()
                    self._prune(stem, prefix)

        self._writing = self._writer.submit(finish)

    def _snapshot(self, tensors: Tensors) -> Tensors:
        """Host copies, which the next steps leave alone. On CPU, `np.asarray` would share the memory.

        Those copies go into the memory of the ones before, since fresh pages take far longer.
        """
        spare, self._copies = self._copies, {}

        def copy(name: str) -> np.ndarray:
            tensor = tensors[name]
            if isinstance(tensor, jax.Array) and platform_of(tensor) != "cpu":
                return np.asarray(tensor)
            into = spare.pop(name, None)
            if into is None or (into.shape, into.dtype) != (tensor.shape, tensor.dtype):
                into = np.empty(tensor.shape, tensor.dtype)
            np.copyto(into, tensor)
            self._copies[name] = into
            return into

        with ThreadPoolExecutor(4) as pool:
            return dict(zip(tensors, pool.map(copy, tensors), strict=True))

    @property
    def has_failed(self) -> bool:
        """Whether `wait` would raise at once."""
        return bool(self._writing and self._writing.done() and self._writing.exception())

    def wait(self) -> None:
        """Wait for the write that has begun, and raise in all processes if it has failed in any."""
        if (writing := self._writing) is not None:
            self._writing = None
            self._placement.together(writing.result)

    def _check_lock(self, lock: FolderLock | UrlLease) -> None:
        if lock.is_lost():
            raise FileError(
                f"Another run has taken over {self._folder}, so this one may not write."
            )

    def _own_file(self, prefix: str) -> Path | Url:
        return self._folder / f"{Path(prefix).name}.host-{jax.process_index()}"

    def _write_own_part(self, prefix: str, run: RunState) -> None:
        encoder = ValueEncoder()
        cursor = run_format.encode_cursor(encoder, run.position.cursor)
        description = {"cursor": cursor, "identity": self._identity.record()}
        container.write(self._own_file(prefix), encoder.tensors, description)

    def _prune(self, newest: str, newest_prefix: str | None) -> None:
        stems = [path.name.partition(".")[0] for path in self._files()]
        _, *older = [stem for stem in stems if stem <= newest][: self._options.keep_checkpoints]
        kept = (f"{newest}.safetensors", f"{newest_prefix}.", *older)
        # Those that mark a checkpoint as complete go first.
        for path in [*self._files(), *self._folder.glob(f"{_STEP}.[0-9]*.*")]:
            if not path.name.startswith(kept):
                _remove(path)

    # Reading

    def _claim(self) -> None:
        if jax.process_index() > 0:
            return
        with file_errors("use", self._folder):
            self._lock = lock_folder(self._folder)
            if self._files() and not self._options.resume:
                raise BadValueError(
                    f"{self._folder} holds a run. Pass resume=True to go on with it, or use another "
                    "folder."
                )
            for leftover in self._folder.glob(f"{container.PARTIAL}*"):
                _remove(leftover)

    def _files(self) -> list[Path | Url]:
        """The checkpoints, newest first."""
        paths: list[Path | Url] = [*self._folder.glob(f"{_STEP}.safetensors")]
        return sorted(paths, key=lambda path: path.name, reverse=True)

    def _read(self, path: Path | Url, start: State, fresh: Tensors, own: Record) -> Restored:
        """`fresh` and `own` are the tensors and the description of `start`."""

        def sharding(name: str, shape: tuple[int, ...]) -> jax.sharding.Sharding | None:
            fits = self._placement.mesh and name in fresh and fresh[name].shape == shape
            return fresh[name].sharding if fits else None

        tensors, description = files.read(path, Destination(sharding))
        if not isinstance(description.get("identity"), dict):
            raise BadFileError(f"{path} is not a checkpoint.")
        return self._placement.together(
            lambda: self._restore(path, tensors, description, start, fresh, own)
        )

    def _restore(
        self,
        path: Path | Url,
        tensors: Tensors,
        description: Record,
        start: State,
        fresh: Tensors,
        own: Record,
    ) -> Restored:
        def agreeing(saved: Record, first: Tensors) -> set[str]:
            record = self._identify(run_format.decode_state(first, own, start)).record()
            return {name for name in saved.keys() & record if agree(saved[name], record[name])}

        users = [one for one in self._options.callbacks if not isinstance(one, BuiltIn)]
        can_stop = any(callback.on_step or callback.on_epoch for callback in users)
        resumer = migrations.Resumer(fresh, self._labels, can_stop, agreeing)
        with description_errors(path):
            tensors, description = migrations.checkpoint(tensors, description, resumer)
            prefix, hosts = description.get("hosts", (None, 1))
        saved, own_part = description["identity"], None
        if hosts != self._hosts and not self._options.anyway:
            raise BadValueError(
                f"{path} is from a run whose data came in {hosts} parts, and this one's comes in "
                f'{self._hosts}. Pass resume="anyway" to go on, from the start of a pass.'
            )
        if hosts == self._hosts > 1:
            own_tensors, own_part = container.read(self._own_file(prefix))
            saved = own_part["identity"]
        self._identity.check_settings(path, saved, self._options.anyway)
        with description_errors(path):
            shapes = run_format.shapes(tensors, description)
        for difference, wanted in run_format.shapes(fresh, own).items():
            if shapes[difference] != wanted:
                raise BadValueError(
                    f"{path} is from a run whose {difference}, so this one cannot go on from it. "
                    "Start it in another folder, with state=nk.load_weights(...)."
                )
        with description_errors(path):
            placed = {
                name: put_like(a, tensors[name]) for name, a in fresh.items() if name in tensors
            }
            state = run_format.decode_state(placed, description, start)
            decoder = ValueDecoder(tensors)
            run = run_format.decode_run(description["run"], decoder, state, self._labels)
            run.totals = run.totals and to_devices(run.totals, self._placement.replicated)
            if own_part is not None:
                cursor = ValueDecoder(own_tensors).value(own_part["cursor"])
                run.position = replace(run.position, cursor=cursor and StreamCursor(**cursor))
            elif hosts != self._hosts:
                run.position = Position(run.position.passes)
        if self._options.anyway:
            return Restored(run, path, [])
        self._identity.check_contents(path, saved, state)
        return Restored(run, path, differences(saved, self._identity.adjustable))


def _remove(path: Path | Url) -> None:
    if isinstance(path, Url):
        path.remove()
    elif path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink()
