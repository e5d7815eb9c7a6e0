"""A run's folder of checkpoints: one writer at a time, and always a good one on the disk.

A checkpoint is `step-N.safetensors`. With several processes, Orbax first writes the tensors to
the folder `step-N.orbax`; the file, which comes last, then holds the rest and marks it complete.
"""

import re
import shutil
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from types import ModuleType
from typing import Generic, NamedTuple, cast

import jax
import numpy as np
from jax.typing import DTypeLike

from nnkit.compiler.state import GROUPS
from nnkit.errors import (
    BadFileError,
    BadValueError,
    DamagedFileError,
    FileError,
    ForeignFileError,
    NNKitError,
    file_errors,
    import_extra,
    warn,
)
from nnkit.storage import container, migrations
from nnkit.storage.files import decoding
from nnkit.storage.values import EXTRA
from nnkit.training.data.formats import BatchT
from nnkit.training.run import snapshots
from nnkit.training.run.identity import Identity, other_run
from nnkit.training.run.locking import FolderLock
from nnkit.training.run.memories import label
from nnkit.training.run.options import Options
from nnkit.training.run.snapshots import Snapshot
from nnkit.training.run.steps import StateT
from nnkit.training.run.tasks import Record, Task, Tensors

_KEPT = 2


def _orbax() -> ModuleType:
    return import_extra("orbax.checkpoint", "orbax")


def _shapes(tensors: Tensors, description: Record) -> dict[str, object]:
    """Those of a run's arrays, by the part of the state that holds them."""
    record = description.get("state", {})
    weights = {
        (group, path, tensors[path].shape) for group in GROUPS for path in record.get(group, ())
    }
    others = {name: a.shape for name, a in tensors.items() if name.startswith(f"{EXTRA}run/")}
    return {"model has other leaves": weights, "optimizer keeps another state": others}


class Restored(NamedTuple, Generic[StateT]):
    snapshot: Snapshot[StateT]
    path: Path
    adjustments: list[str]  # what differs from that run, and may while steps are left


class Checkpoints(ExitStack, Generic[StateT, BatchT]):
    """Holds the folder's lock from its making until it is closed."""

    def __init__(
        self,
        folder: Path,
        options: Options,
        task: Task[StateT, BatchT],
        start: StateT,
        identify: Callable[[StateT], Identity],
    ) -> None:
        super().__init__()
        self.folder = folder.resolve()
        self._identify = identify
        self._identity = identify(start)
        self._labels = list(map(label, options.callbacks))
        self._anyway = options.anyway
        self._task = task
        self._is_first = jax.process_index() == 0
        if jax.process_count() > 1:
            _orbax()
        try:
            self._by_first(lambda: self._claim(options.resume))
        except BaseException:
            self.close()
            raise

    def _by_first(self, action: Callable[[], None]) -> None:
        """Have the first process act, and all of them wait for it and fail with it."""
        try:
            if self._is_first:
                with file_errors("use", self.folder):
                    action()
        except NNKitError:
            self._task.placement.anyone(1)
            raise
        if self._task.placement.anyone(0)[0]:
            raise FileError(f"The first process could not use {self.folder}.")

    def _claim(self, resume: bool) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        self._lock = self.enter_context(closing(FolderLock(self.folder)))
        if self._files() and not resume:
            raise BadValueError(
                f"{self.folder} holds a run. Pass resume=True to go on with it, or use another folder."
            )
        for leftover in self.folder.glob(f"{container.PARTIAL}*"):
            shutil.rmtree(leftover)

    def _files(self) -> list[Path]:
        """The checkpoints, newest first."""
        pattern = re.compile(r"step-\d{10}\.safetensors")
        paths = [path for path in self.folder.iterdir() if pattern.fullmatch(path.name)]
        return sorted(paths, reverse=True)

    def _write_spread(self, tensors: Tensors, path: Path) -> Record:
        """Move the tensors that span processes out of `tensors`, into a folder of Orbax's."""
        # Orbax takes no empty array, and names go by number as it reads slashes as folders.
        spread = {
            name: tensor
            for name, tensor in tensors.items()
            if isinstance(tensor, jax.Array) and tensor.size and not tensor.is_fully_addressable
        }
        earlier = self.folder.glob(f"{path.stem}.*.orbax")
        attempts = [int(folder.name.split(".")[1]) for folder in earlier]
        (attempt,) = self._task.placement.anyone(1 + max(attempts, default=0))
        folder = f"{path.stem}.{attempt}.orbax"
        by_number = {str(number): tensors.pop(name) for number, name in enumerate(spread)}
        with _orbax().StandardCheckpointer() as orbax, file_errors("write", self.folder):
            orbax.save(self.folder / folder, by_number)
        table = [[name, tensor.shape, tensor.dtype.name] for name, tensor in spread.items()]
        return {"folder": folder, "tensors": table}

    def save(self, snapshot: Snapshot[StateT]) -> None:
        tensors, description = snapshots.pack(self._task, snapshot, self._labels)
        path = self.folder / f"step-{snapshot.step:010d}.safetensors"
        description["identity"] = self._identity.record()
        if jax.process_count() > 1:
            description["orbax"] = self._write_spread(tensors, path)

        def finish() -> None:
            self._lock.check()
            container.write(path, tensors, description)
            self._prune(path, description.get("orbax", {}).get("folder"))

        self._by_first(finish)

    def _prune(self, newest: Path, newest_folder: str | None) -> None:
        kept = [path for path in self._files() if path <= newest][:_KEPT]
        for path in self._files():
            if path not in kept:
                path.unlink()
        older = tuple(path.stem for path in kept[1:])
        for folder in self.folder.glob("step-*.orbax*"):
            if folder.name != newest_folder and not folder.name.startswith(older):
                shutil.rmtree(folder)

    def _read_spread(self, record: Record, fresh: StateT) -> Tensors:
        templates = self._task.pack(fresh)[0]
        everywhere = self._task.placement.replicated or jax.tree.leaves(fresh)[0].sharding
        names = []
        wanted = {}
        for number, (name, shape, dtype) in enumerate(record["tensors"]):
            template = templates.get(name)
            fits = template is not None and template.shape == tuple(shape)
            sharding = getattr(template, "sharding", everywhere) if fits else everywhere
            wanted[str(number)] = jax.ShapeDtypeStruct(shape, np.dtype(dtype), sharding=sharding)
            names.append(name)
        folder = self.folder / Path(record["folder"]).name
        with _orbax().StandardCheckpointer() as orbax:
            try:
                arrays = orbax.restore(folder, wanted)
            except Exception as error:  # Orbax raises bare exceptions for damaged files
                raise DamagedFileError(f"{folder} cannot be read: {error}") from error
        return {name: arrays[str(number)] for number, name in enumerate(names)}

    def _identity_then(self, fresh: StateT, dtypes: Mapping[str, DTypeLike]) -> Identity:
        """That of this run, had some of its tensors these dtypes, as in an older checkpoint."""
        if not dtypes:
            return self._identity
        tensors, own = self._task.pack(fresh)
        narrowed = {name: a.astype(dtypes.get(name, a.dtype)) for name, a in tensors.items()}
        return self._identify(self._task.unpack(narrowed, own, fresh))

    def _read(self, path: Path, fresh: StateT) -> Restored[StateT]:
        stored, description = container.read(path)
        if not isinstance(description.get("identity"), dict):
            raise BadFileError(f"{path} is not a checkpoint.")
        tensors = cast(Tensors, stored)
        if "orbax" in description:
            tensors |= self._read_spread(description["orbax"], fresh)
        templates, own = self._task.pack(fresh)
        with decoding(path):
            tensors, description, dtypes = migrations.checkpoint(tensors, description, templates)
        saved = description["identity"]
        identity = self._identity_then(fresh, dtypes)
        identity.check_settings(path, saved, self._anyway)
        with decoding(path):
            held = _shapes(tensors, description)
        for difference, shapes in _shapes(templates, own).items():
            if held[difference] != shapes:
                raise BadValueError(
                    f"{path} is from a run whose {difference}, so this one cannot go on from it. "
                    "Start it in another folder, with state=nk.load_weights(...)."
                )
        with decoding(path):
            snapshot = snapshots.unpack(self._task, tensors, description, fresh, self._labels)
        if self._anyway:
            return Restored(snapshot, path, [])
        if names := identity.changed_contents(saved, self._task.shown(snapshot.state)):
            raise other_run(path, names)
        return Restored(snapshot, path, identity.adjustments(saved))

    def restore(self, fresh: StateT) -> Restored[StateT] | None:
        """The newest checkpoint that is whole, or None in an empty folder."""
        damage = []
        for path in self._files():
            try:
                restored = self._read(path, fresh)
            except (DamagedFileError, ForeignFileError) as error:
                damage.append(str(error))
                continue
            if damage and self._is_first:
                warn(
                    f"The checkpoint is damaged, so the run resumes from the one before. {damage[0]}"
                )
            return restored
        if damage:
            raise DamagedFileError(f"No checkpoint in {self.folder} is whole. {damage[-1]}")
        return None
