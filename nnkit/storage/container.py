"""One safetensors file with a JSON description, a format version and a checksum."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from jax.typing import ArrayLike
from safetensors import SafetensorError

from nnkit.errors import (
    BadFileError,
    BadTypeError,
    BadValueError,
    DamagedFileError,
    ForeignFileError,
    file_errors,
)
from nnkit.paths import StrPath, local_path
from nnkit.storage.tensor_files import (
    DTYPES,
    MAX_HEADER_BYTES,
    SIZE_BYTES,
    TensorFile,
    crc,
    opened,
)

FORMATS = ("1", "2", "3")
PARTIAL = ".nnkit-partial-"  # starts the name of the folder in which a file is written
_PLACEHOLDER = "?" * 64  # as long as a checksum


def _checksum(text: str, tensors: Mapping[str, np.ndarray], crcs: Mapping[str, int]) -> str:
    table = [
        [name, tensors[name].dtype.name, tensors[name].shape, crcs[name]]
        for name in sorted(tensors)
    ]
    return hashlib.sha256((text + json.dumps(table)).encode()).hexdigest()


def flush(path: StrPath) -> None:
    """Wait until a file, or a folder's list of files, is on the disk."""
    if os.name == "nt" and os.path.isdir(path):
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def atomically(path: StrPath) -> Iterator[Path]:
    """Gives a draft to write, which then takes the place of `path` in one step."""
    target = local_path(path).resolve()
    with (
        file_errors("write", path),
        tempfile.TemporaryDirectory(prefix=PARTIAL, dir=target.parent) as folder,
    ):
        draft = Path(folder, "draft")
        yield draft
        # The draft gets the permissions of the file that it replaces, or those of any new file.
        new_file = Path(folder, "new")
        new_file.touch()
        shutil.copymode(target if target.is_file() else new_file, draft)
        flush(draft)
        draft.replace(target)
        flush(target.parent)


def _on_host(name: str, leaf: ArrayLike) -> np.ndarray:
    # safetensors would scramble an array that is not contiguous.
    array = np.asarray(leaf, order="C")
    if array.dtype not in DTYPES.values():
        raise BadTypeError(f"Cannot save {name!r}: files do not hold the dtype {array.dtype}.")
    return array


def _fill_in_checksum(draft: Path, checksum: str) -> None:
    field = b'"nnkit.checksum":"'
    with draft.open("r+b") as file:
        size = int.from_bytes(file.read(SIZE_BYTES), "little")
        if size > MAX_HEADER_BYTES:
            raise BadValueError(f"The header takes {size} bytes; the limit is {MAX_HEADER_BYTES}.")
        field_start = file.read(size).index(field + _PLACEHOLDER.encode())
        file.seek(SIZE_BYTES + field_start + len(field))
        file.write(checksum.encode())


def _format(description: Mapping[str, object]) -> int:
    """The oldest that will do: 1, unless a part of the description has a later "format"."""
    parts = [part for part in description.values() if isinstance(part, Mapping)]
    return max([1, *(part["format"] for part in parts if type(part.get("format")) is int)])


def write(
    path: StrPath, leaves: Mapping[str, ArrayLike], description: Mapping[str, object]
) -> None:
    """Write a file atomically: whatever goes wrong, an older one at `path` stays whole."""
    tensors = {name: _on_host(name, leaf) for name, leaf in leaves.items()}
    text = json.dumps(description, allow_nan=False, separators=(",", ":"))
    metadata = {
        "nnkit.format": str(_format(description)),
        "nnkit.description": text,
        "nnkit.checksum": _PLACEHOLDER,
    }
    # For speed, another thread works out the checksum while this one writes.
    with atomically(path) as draft, ThreadPoolExecutor(1) as pool:
        crcs = pool.submit(lambda: {name: crc(array) for name, array in tensors.items()})
        try:
            safetensors.numpy.save_file(tensors, draft, metadata)
        except SafetensorError as error:
            raise OSError(str(error)) from error
        _fill_in_checksum(draft, _checksum(text, tensors, crcs.result()))


def _check_format(file: TensorFile) -> None:
    if not any(key.startswith("nnkit.") for key in file.metadata):
        raise ForeignFileError(
            f"{file.path} is a sound safetensors file, but not one that nnkit wrote. For a Hugging "
            "Face checkpoint, pass its folder to models.from_pretrained; read any other with "
            "safetensors.numpy.load_file."
        )
    version = file.metadata.get("nnkit.format", "")
    if not version.isdecimal() or version.startswith("0"):
        raise DamagedFileError(f"{file.path} was altered: it has no format number.")
    if version not in FORMATS:
        raise BadFileError(
            f"{file.path} has format {version[:20]}, from a newer nnkit; this one reads up to "
            f"{FORMATS[-1]}. Upgrade nnkit."
        )


def read(path: StrPath) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """The tensors and description of a file, once its checksum has been verified."""
    tensors = {}
    pending_crcs = {}
    with opened(path) as file, ThreadPoolExecutor(1) as pool:
        _check_format(file)
        for name in file.entries:
            tensors[name] = file.tensor(name)
            pending_crcs[name] = pool.submit(crc, tensors[name])
    crcs = {name: pending.result() for name, pending in pending_crcs.items()}
    text = file.metadata.get("nnkit.description", "")
    if _checksum(text, tensors, crcs) != file.metadata.get("nnkit.checksum"):
        raise DamagedFileError(f"{path} was altered: its checksum does not match its contents.")
    try:
        return tensors, dict(json.loads(text))
    except (ValueError, TypeError, RecursionError) as error:
        raise BadFileError(
            f"{path} has a description that is malformed or nested too deeply."
        ) from error
