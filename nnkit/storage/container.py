"""One safetensors file with a JSON description, a format version and a checksum."""

import hashlib
import json
import math
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from nnkit.errors import BadFileError, BadTypeError, BadValueError, DamagedFileError, file_errors
from nnkit.paths import StrPath, local_path

FORMAT = 1
MAX_HEADER_BYTES = 32 << 20
PARTIAL = ".nnkit-partial-"  # starts the name of the folder in which a file is written

_DTYPES: dict[str, Any] = {
    "BOOL": np.bool_, "U8": np.uint8, "U16": np.uint16, "U32": np.uint32, "U64": np.uint64,
    "I8": np.int8, "I16": np.int16, "I32": np.int32, "I64": np.int64, "BF16": jnp.bfloat16,
    "F16": np.float16, "F32": np.float32, "F64": np.float64, "C64": np.complex64,
}  # fmt: skip
_UNSET = "?" * 64


def _bytes(array: np.ndarray) -> Any:
    return array.reshape(-1).view(np.uint8)


def _checksum(text: str, tensors: Mapping[str, np.ndarray], sums: Mapping[str, int]) -> str:
    table = [
        [name, tensors[name].dtype.name, tensors[name].shape, sums[name]]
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
        draft, plain = Path(folder, "draft"), Path(folder, "plain")
        yield draft
        plain.touch()
        shutil.copymode(target if target.is_file() else plain, draft)
        flush(draft)
        draft.replace(target)
        flush(target.parent)


def _host(name: str, leaf: Any) -> np.ndarray:
    # safetensors would scramble an array that is not contiguous.
    array = np.asarray(leaf, order="C")
    if array.dtype not in _DTYPES.values():
        raise BadTypeError(f"Cannot save {name!r}: files do not hold the dtype {array.dtype}.")
    return array


def write(path: StrPath, leaves: Mapping[str, Any], description: Mapping[str, Any]) -> None:
    """Write a file atomically: whatever goes wrong, an older one at `path` stays whole."""
    tensors = {name: _host(name, leaf) for name, leaf in leaves.items()}
    text = json.dumps(description, allow_nan=False, separators=(",", ":"))
    metadata = {"nnkit.format": str(FORMAT), "nnkit.description": text, "nnkit.checksum": _UNSET}
    with atomically(path) as draft, ThreadPoolExecutor(1) as pool:
        sums = pool.submit(
            lambda: {name: zlib.crc32(_bytes(array)) for name, array in tensors.items()}
        )
        try:
            safetensors.numpy.save_file(tensors, draft, metadata)
        except SafetensorError as error:
            raise OSError(str(error)) from error
        # The checksum was worked out beside the write, and now takes its placeholder's spot.
        with draft.open("r+b") as file:
            size = int.from_bytes(file.read(8), "little")
            if size > MAX_HEADER_BYTES:
                raise BadValueError(
                    f"The header takes {size} bytes; the limit is {MAX_HEADER_BYTES}."
                )
            field = b'"nnkit.checksum":"'
            file.seek(8 + file.read(size).index(field + _UNSET.encode()) + len(field))
            file.write(_checksum(text, tensors, sums.result()).encode())


def aligned(shape: Sequence[int], dtype: Any) -> np.ndarray:
    """An empty array that JAX's CPU backend takes over without a copy."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + 64, np.uint8)
    start = -memory.ctypes.data % 64
    return memory[start : start + size].view(dtype).reshape(shape)


def _header(path: StrPath, file: BinaryIO) -> tuple[int, dict[str, Any], dict[str, str]]:
    """Where the data starts, the tensors' entries, and the metadata."""
    lead = file.read(9)
    size = int.from_bytes(lead[:8], "little")
    if len(lead) == 9 and lead[8:] != b"{":
        raise DamagedFileError(f"{path} is not a safetensors file, or its start was altered.")
    if len(lead) < 9 or 8 + size > os.fstat(file.fileno()).st_size:
        raise DamagedFileError(f"{path} is truncated: it ends inside its header.")
    if size > MAX_HEADER_BYTES:
        raise BadFileError(f"{path} has a header of {size} bytes; the limit is {MAX_HEADER_BYTES}.")
    try:
        with safetensors.safe_open(path, "numpy"):  # checks every shape and offset
            entries = json.loads(lead[8:] + file.read(size - 1))
    except (SafetensorError, ValueError, RecursionError) as error:
        fault = "is truncated or extended" if "incomplete" in str(error) else "was altered"
        raise DamagedFileError(f"{path} {fault}: {error}") from None
    return 8 + size, entries, entries.pop("__metadata__", None) or {}


class OpenFile(NamedTuple):
    """Any safetensors file. Tensors are read, not mapped, so each is in memory once."""

    path: StrPath
    handle: BinaryIO
    start: int
    entries: dict[str, Any]
    metadata: dict[str, str]

    def tensor(self, name: str) -> np.ndarray:
        entry = self.entries[name]
        try:
            array = aligned(entry["shape"], _DTYPES[entry["dtype"]])
        except (KeyError, ValueError) as error:
            raise DamagedFileError(
                f"{self.path} holds {name!r} in a form that nnkit cannot read: {error}"
            ) from None
        self.handle.seek(self.start + entry["data_offsets"][0])
        self.handle.readinto(_bytes(array))  # type: ignore[attr-defined]
        return array


@contextmanager
def opened(path: StrPath) -> Iterator[OpenFile]:
    path = local_path(path)
    # One handle serves the whole read, so a save over the file meanwhile does no harm.
    with file_errors("read", path), open(path, "rb") as handle:
        yield OpenFile(path, handle, *_header(path, handle))


def read(path: StrPath) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """The tensors and description of a file, once its checksum has been verified."""
    with opened(path) as file, ThreadPoolExecutor(1) as pool:
        metadata = file.metadata
        version = metadata.get("nnkit.format")
        if version is None:
            raise DamagedFileError(f"{path} is a safetensors file, but not one that nnkit wrote.")
        if version != str(FORMAT):
            raise BadFileError(
                f"{path} has format {version[:20]}, from a newer nnkit; this one reads up to {FORMAT}. "
                "Upgrade nnkit."
            )
        tensors, sums = {}, {}
        for name in file.entries:
            tensors[name] = file.tensor(name)
            sums[name] = pool.submit(zlib.crc32, _bytes(tensors[name]))
    text = metadata.get("nnkit.description", "")
    if _checksum(text, tensors, {name: crc.result() for name, crc in sums.items()}) != metadata.get(
        "nnkit.checksum"
    ):
        raise DamagedFileError(f"{path} was altered: its checksum does not match its contents.")
    try:
        return tensors, dict(json.loads(text))
    except (ValueError, TypeError, RecursionError) as error:
        raise BadFileError(
            f"{path} has a description that is malformed or nested too deeply."
        ) from error
