"""Tensors that span processes. Orbax writes them, to a folder beside the file that lists them."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from nnkit.errors import BadValueError, DamagedFileError, FileError, import_extra
from nnkit.storage.container import Destination
from nnkit.urls import Url

Record = dict[str, Any]  # the folder's name, and the name, shape and dtype of each tensor


def _orbax() -> Any:
    return import_extra("orbax.checkpoint", "orbax")


def checked_folder(folder: Path | Url) -> str:
    """The folder as Orbax takes it. It raises if Orbax is missing, or cannot go there."""
    _orbax()
    if isinstance(folder, Url) and not (folder.text == str(folder) and folder.text[:5] == "gs://"):
        raise BadValueError(
            f"Orbax holds the tensors of several processes, and cannot use {folder}. It takes a "
            "folder that all of them can reach, or a gs:// URL without credentials."
        )
    return str(folder)


def spans_processes(tensor: object) -> bool:
    """Whether it is for Orbax, which takes no empty array."""
    return isinstance(tensor, jax.Array) and tensor.size > 0 and not tensor.is_fully_addressable


def start_writing(
    folder: Path | Url, tensors: Mapping[str, jax.Array]
) -> tuple[Record, Callable[[], None]]:
    """Copy this process's shards. Any thread may then call the function, which waits for all."""
    checkpointer = _orbax().StandardCheckpointer()
    # Names go by number, as Orbax reads slashes as folders.
    numbered = {str(number): tensor for number, tensor in enumerate(tensors.values())}

    def guarded(action: Callable[[], object]) -> None:
        try:
            action()
        except Exception as error:  # Orbax raises bare exceptions
            raise FileError(f"Cannot write {folder}: {error}") from error

    guarded(lambda: checkpointer.save(checked_folder(folder), numbered))
    table = [[name, tensor.shape, tensor.dtype.name] for name, tensor in tensors.items()]
    return {"folder": folder.name, "tensors": table}, lambda: guarded(checkpointer.close)


def read(file: Path | Url, record: Record, destination: Destination) -> dict[str, Any]:
    """The tensors that `file` lists in `record`. All processes must call this."""
    orbax, name = _orbax(), Path(record["folder"]).name
    folder = file.with_name(name) if isinstance(file, Path) else file.beside(name)
    names, options = {}, {}
    for number, (name, shape, _) in enumerate(record["tensors"]):
        if destination.keeps(name):
            names[str(number)] = name
            options[str(number)] = (
                orbax.RestoreArgs(restore_type=np.ndarray)
                if (sharding := destination.sharding(name, tuple(shape))) is None
                else orbax.ArrayRestoreArgs(sharding=sharding)
            )
    wanted = orbax.args.PyTreeRestore(dict.fromkeys(names, 0), options, partial_restore=True)
    where = checked_folder(folder)
    with orbax.PyTreeCheckpointer() as checkpointer:
        try:
            arrays = checkpointer.restore(where, wanted)
        except Exception as error:  # Orbax raises bare exceptions for damaged files
            raise DamagedFileError(f"{folder} cannot be read: {error}") from error
    return {name: arrays[number] for number, name in names.items()}
