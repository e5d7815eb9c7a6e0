"""A run's folder of checkpoints: one writer at a time, and always a good one on the disk.

A checkpoint is `step-N.safetensors`. With several processes, Orbax first writes the tensors to
the folder `step-N.orbax`; the file, which comes last, then holds the rest and marks it complete.
"""

import re
import shutil
import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import jax
import numpy as np

from nnkit.errors import (
    BadFileError,
    BadValueError,
    DamagedFileError,
    FileError,
    NNKitError,
    file_errors,
    import_extra,
)
from nnkit.storage import container
from nnkit.storage.container import StrPath
from nnkit.storage.files import decoding
from nnkit.training.placement import Placement
from nnkit.training.run import snapshots
from nnkit.training.run.snapshots import Snapshot
from nnkit.training.step.train_state import TrainState

_KEPT = 2


class Checkpoints(ExitStack):
    """Holds the folder's lock from its making until it is closed."""

    def __init__(self, directory: StrPath, resume: bool, placement: Placement) -> None:
        super().__init__()
        self.folder, self.placement = Path(directory).resolve(), placement
        self.first = jax.process_index() == 0
        if jax.process_count() > 1:
            import_extra("orbax.checkpoint", "orbax")
        try:
            self._by_first(lambda: self._claim(resume))
        except BaseException:
            self.close()
            raise

    def _by_first(self, action: Any) -> None:
        """Have the first process act, and all of them wait for it and fail with it."""
        try:
            if self.first:
                with file_errors("use", self.folder):
                    action()
        except NNKitError:
            self.placement.anyone(1)
            raise
        if self.placement.anyone(0)[0]:
            raise FileError(f"The first process could not use {self.folder}.")

    def _claim(self, resume: bool) -> None:
        import fcntl  # noqa: PLC0415 (Windows lacks it, and needs it only here)

        self.folder.mkdir(parents=True, exist_ok=True)
        lock = self.enter_context((self.folder / ".lock").open("a"))
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FileError(
                f"Another run is using {self.folder}. Give each run a folder of its own."
            ) from None
        self.callback(fcntl.flock, lock, fcntl.LOCK_UN)  # forked workers hold the file open too
        if self._files() and not resume:
            raise BadValueError(
                f"{self.folder} holds a run. Pass resume=True to go on with it, or use another folder."
            )
        for leftover in self.folder.glob(f"{container.PARTIAL}*"):
            shutil.rmtree(leftover)

    def _files(self) -> list[Path]:
        """The checkpoints, newest first."""
        found = [
            path
            for path in self.folder.iterdir()
            if re.fullmatch(r"step-\d{10}\.safetensors", path.name)
        ]
        return sorted(found, reverse=True)

    def save(self, snapshot: Snapshot, step: int, identity: Mapping[str, Any]) -> None:
        tensors, description = snapshots.pack(snapshot)
        path = self.folder / f"step-{step:010d}.safetensors"
        description["identity"] = identity
        if jax.process_count() > 1:
            # Orbax takes no empty array, and names go by number as it reads slashes as folders.
            spread = [
                name
                for name, a in tensors.items()
                if isinstance(a, jax.Array) and a.size and not a.is_fully_addressable
            ]
            taken = [folder.name for folder in self.folder.glob(f"{path.stem}.*.orbax")]
            (attempt,) = self.placement.anyone(
                1 + max((int(name.split(".")[1]) for name in taken), default=0)
            )
            description["orbax"] = {
                "folder": f"{path.stem}.{attempt}.orbax",
                "tensors": [
                    [name, tensors[name].shape, tensors[name].dtype.name] for name in spread
                ],
            }
            with _orbax() as orbax, file_errors("write", self.folder):
                orbax.save(
                    self.folder / description["orbax"]["folder"],
                    {str(i): tensors.pop(name) for i, name in enumerate(spread)},
                )

        def finish() -> None:
            container.write(path, tensors, description)
            self._prune(path, description.get("orbax", {}).get("folder"))

        self._by_first(finish)

    def _prune(self, newest: Path, own_folder: str | None) -> None:
        kept = [path for path in self._files() if path <= newest][:_KEPT]
        for path in self._files():
            if path not in kept:
                path.unlink()
        for folder in self.folder.glob("step-*.orbax*"):
            if folder.name != own_folder and not any(
                folder.name.startswith(path.stem) for path in kept[1:]
            ):
                shutil.rmtree(folder)

    def _read(self, path: Path, fresh: TrainState, identity: Mapping[str, Any]) -> Snapshot:
        tensors: dict[str, Any]
        tensors, description = container.read(path)
        saved = description.get("identity")
        if not isinstance(saved, dict):
            raise BadFileError(f"{path} is not a checkpoint.")
        if different := [
            name for name in identity if saved.get(name, identity[name]) != identity[name]
        ]:
            said = [
                f"another {name}"
                if name in ("model", "optimizer")
                else f"{name}={saved[name]!r}, not {identity[name]!r}"
                for name in different
            ]
            raise BadValueError(
                f"{path} is from a different run, with {'; '.join(said)}. Use another folder."
            )
        if "orbax" in description:
            tensors |= self._read_spread(description["orbax"], fresh)
        with decoding(path):
            return snapshots.unpack(tensors, description, fresh)

    def _read_spread(self, record: Mapping[str, Any], fresh: TrainState) -> dict[str, Any]:
        places = {name: a.sharding for name, a in snapshots.templates(fresh).items()}
        wanted = {
            str(i): jax.ShapeDtypeStruct(
                shape, np.dtype(dtype), sharding=places.get(name, fresh.step.sharding)
            )
            for i, (name, shape, dtype) in enumerate(record["tensors"])
        }
        folder = self.folder / Path(record["folder"]).name
        with _orbax() as orbax:
            try:
                arrays = orbax.restore(folder, wanted)
            except Exception as error:  # Orbax raises bare exceptions for damaged files
                raise DamagedFileError(f"{folder} cannot be read: {error}") from error
        return {name: arrays[str(i)] for i, (name, _, _) in enumerate(record["tensors"])}

    def restore(self, fresh: TrainState, identity: Mapping[str, Any]) -> Snapshot | None:
        """The newest checkpoint that is whole, or None in an empty folder."""
        files = self._files()
        for path in files:
            try:
                return self._read(path, fresh, identity)
            except DamagedFileError as error:
                if path == files[-1]:
                    raise DamagedFileError(
                        f"No checkpoint in {self.folder} is whole. {error}"
                    ) from None
                if self.first:
                    warnings.warn(
                        f"The checkpoint is damaged, so the run resumes from the one before. {error}",
                        stacklevel=4,
                    )
        return None


def _orbax() -> Any:
    return import_extra("orbax.checkpoint", "orbax").StandardCheckpointer()
