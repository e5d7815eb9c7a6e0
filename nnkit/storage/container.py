"""Safetensors files: reading any, and reading and writing nnkit's own.

nnkit's have three entries in their metadata: a format version, a description in JSON and a
checksum. docs/format.md has the details. Tensors are read, not mapped, so each is in memory once.
"""

import hashlib
import json
import math
import os
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from jax.typing import ArrayLike, DTypeLike
from safetensors import SafetensorError, safe_open

from nnkit.compiler.sharding import placed
from nnkit.errors import (
    BadFileError,
    BadTypeError,
    BadValueError,
    DamagedFileError,
    ForeignFileError,
    file_errors,
)
from nnkit.paths import StrPath, location
from nnkit.urls import Url, local_copy, uploading

FORMATS = ("1", "2", "3")
EXTRA = "__nnkit__/"  # starts the names of tensors that are not leaves of the state
PARTIAL = ".nnkit-partial-"  # starts the name of the folder in which a file is written
MAX_HEADER_BYTES = 32 << 20
_SIZE_BYTES = 8  # a file starts with the size of its header
_ALIGNMENT = 64
_PIECE = 1 << 18  # how many values are converted at a time
_PLACEHOLDER = "?" * 64  # as long as a checksum

DTYPES: dict[str, DTypeLike] = {
    "BOOL": np.bool_, "U8": np.uint8, "U16": np.uint16, "U32": np.uint32, "U64": np.uint64,
    "I8": np.int8, "I16": np.int16, "I32": np.int32, "I64": np.int64, "BF16": jnp.bfloat16,
    "F16": np.float16, "F32": np.float32, "F64": np.float64, "C64": np.complex64,
}  # fmt: skip


def raw_bytes(array: np.ndarray) -> memoryview:
    """The memory of a contiguous array."""
    return array.reshape(-1).view(np.uint8).data


def crc(array: ArrayLike) -> int:
    """The CRC-32 of an array's bytes, in row-major order."""
    return zlib.crc32(raw_bytes(np.ascontiguousarray(array)))


def aligned(shape: Sequence[int], dtype: DTypeLike) -> np.ndarray:
    """An empty array that JAX's CPU backend takes over without a copy."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


class TensorEntry(TypedDict):
    dtype: str
    shape: list[int]
    data_offsets: list[int]


class TensorFile(NamedTuple):
    """An open safetensors file, whose header has been checked."""

    path: Path | Url
    handle: BufferedReader
    data_start: int
    entries: dict[str, TensorEntry]
    metadata: dict[str, str]

    def dtype(self, name: str) -> np.dtype[np.generic]:
        dtype = self.entries[name]["dtype"]
        if dtype not in DTYPES:
            described = f"float8 ({dtype})" if dtype.startswith("F8") else dtype
            raise ForeignFileError(
                f"{self.path} holds {name!r} as {described}, a dtype that nnkit does not read. "
                "Convert it to bfloat16 or float32."
            )
        return np.dtype(DTYPES[dtype])

    def pieces(self, name: str) -> Iterator[np.ndarray]:
        """A tensor's values, in flat pieces of bounded size."""
        dtype = self.dtype(name)
        start, end = self.entries[name]["data_offsets"]
        step = _PIECE * dtype.itemsize
        for offset in range(start, end, step):
            self.handle.seek(self.data_start + offset)
            yield np.frombuffer(self.handle.read(min(step, end - offset)), dtype)

    def tensor(self, name: str, dtype: DTypeLike | None = None) -> np.ndarray:
        """One tensor, converted to `dtype` while it is read."""
        entry = self.entries[name]
        stored = self.dtype(name)
        try:
            array = aligned(entry["shape"], stored if dtype is None else dtype)
        except ValueError as error:
            raise DamagedFileError(
                f"{self.path} holds {name!r} in a form that nnkit cannot read: {error}"
            ) from None
        if array.dtype != stored:
            for index, piece in enumerate(self.pieces(name)):
                array.reshape(-1)[index * _PIECE :][: len(piece)] = piece
            return array
        self.handle.seek(self.data_start + entry["data_offsets"][0])
        self.handle.readinto(raw_bytes(array))
        return array


def _header_size(path: Path | Url, handle: BufferedReader) -> int:
    size = int.from_bytes(handle.read(_SIZE_BYTES), "little")
    first_character = handle.peek(1)[:1]
    if first_character not in (b"{", b""):
        raise DamagedFileError(f"{path} is not a safetensors file, or its start was altered.")
    if not first_character or _SIZE_BYTES + size > os.fstat(handle.fileno()).st_size:
        raise DamagedFileError(f"{path} is truncated: it ends inside its header.")
    if size > MAX_HEADER_BYTES:
        raise BadFileError(f"{path} has a header of {size} bytes; the limit is {MAX_HEADER_BYTES}.")
    return size


@contextmanager
def open_safetensors(source: StrPath | Url) -> Iterator[TensorFile]:
    path = location(source)
    # One handle serves the whole read, so a save over the file meanwhile does no harm.
    with file_errors("read", path), local_copy(path) as local, local.open("rb") as handle:
        size = _header_size(path, handle)
        try:
            with safe_open(local, "numpy"):  # checks every shape and offset
                entries = json.loads(handle.read(size))
        except (SafetensorError, ValueError, RecursionError) as error:
            fault = "is truncated or extended" if "incomplete" in str(error) else "was altered"
            raise DamagedFileError(f"{path} {fault}: {error}") from None
        metadata = entries.pop("__metadata__", None) or {}
        yield TensorFile(path, handle, _SIZE_BYTES + size, entries, metadata)


def _checksum(text: str, table: Iterable[Sequence[object]]) -> str:
    """`table` has the name, dtype, shape and CRC of each tensor."""
    rows = sorted(table, key=lambda row: str(row[0]))
    return hashlib.sha256((text + json.dumps(rows)).encode()).hexdigest()


def _row(name: str, array: np.ndarray) -> list[object]:
    return [name, array.dtype.name, array.shape, crc(array)]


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


class Destination(NamedTuple):
    """Which tensors of a file are wanted, and where. Those without a sharding stay with NumPy."""

    sharding: Callable[[str, tuple[int, ...]], jax.sharding.Sharding | None] = lambda *_: None
    keeps: Callable[[str], bool] = lambda _: True


def read(
    source: StrPath | Url, destination: Destination | None = None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The tensors and description of a file, once its checksum has been verified."""
    destination = destination or Destination()
    tensors: dict[str, Any] = {}
    rows = []
    with open_safetensors(source) as file, ThreadPoolExecutor(1) as pool:
        _check_format(file)
        for name in file.entries:
            array = file.tensor(name)
            rows.append(pool.submit(_row, name, array))
            if destination.keeps(name):
                fits = jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype
                sharding = destination.sharding(name, array.shape) if fits else None
                tensors[name] = array if sharding is None else placed(array, sharding)
            if tensors.get(name) is not array:  # so the host holds one such tensor at a time
                rows[-1].result()
            del array
    path, text = file.path, file.metadata.get("nnkit.description", "")
    if _checksum(text, [row.result() for row in rows]) != file.metadata.get("nnkit.checksum"):
        raise DamagedFileError(f"{path} was altered: its checksum does not match its contents.")
    try:
        return tensors, dict(json.loads(text))
    except (ValueError, TypeError, RecursionError) as error:
        raise BadFileError(
            f"{path} has a description that is malformed or nested too deeply."
        ) from error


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
def atomically(path: StrPath | Url) -> Iterator[Path]:
    """Yield the path of a draft to write, and then move that draft to `path` in one step."""
    if isinstance(path := location(path), Url):
        with file_errors("write", path), uploading(path) as draft:
            yield draft
        return
    target = path.resolve()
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


def check_dtype(name: str, dtype: DTypeLike) -> None:
    if dtype not in DTYPES.values():
        raise BadTypeError(f"Cannot save {name!r}: files do not hold the dtype {dtype}.")


def _fill_in_checksum(draft: Path, checksum: str) -> None:
    field = b'"nnkit.checksum":"'
    with draft.open("r+b") as file:
        size = int.from_bytes(file.read(_SIZE_BYTES), "little")
        if size > MAX_HEADER_BYTES:
            raise BadValueError(f"The header takes {size} bytes; the limit is {MAX_HEADER_BYTES}.")
        field_start = file.read(size).index(field + _PLACEHOLDER.encode())
        file.seek(_SIZE_BYTES + field_start + len(field))
        file.write(checksum.encode())


def write(
    path: StrPath | Url, leaves: Mapping[str, ArrayLike], description: Mapping[str, object]
) -> None:
    """Write a file atomically: whatever goes wrong, an older one at `path` stays whole.

    Its format is the oldest that will do: 1, unless a part of the description has a later "format".
    """
    for name, leaf in leaves.items():
        if isinstance(leaf, jax.Array) and not (
            leaf.is_fully_addressable or leaf.is_fully_replicated
        ):
            raise BadValueError(
                f"{name!r} is spread over several processes, so one cannot save it. In all of them, "
                "first call jax.experimental.multihost_utils.process_allgather(state, tiled=True)."
            )
    # safetensors would scramble an array that is not contiguous.
    tensors = {name: np.asarray(leaf, order="C") for name, leaf in leaves.items()}
    for name, array in tensors.items():
        check_dtype(name, array.dtype)
    formats = [part.get("format") for part in description.values() if isinstance(part, Mapping)]
    text = json.dumps(description, allow_nan=False, separators=(",", ":"))
    metadata = {
        "nnkit.format": str(max([1, *(number for number in formats if type(number) is int)])),
        "nnkit.description": text,
        "nnkit.checksum": _PLACEHOLDER,
    }
    # For speed, another thread works out the checksum while this one writes.
    with atomically(path) as draft, ThreadPoolExecutor(1) as pool:
        table = pool.submit(lambda: [_row(*item) for item in tensors.items()])
        try:
            safetensors.numpy.save_file(tensors, draft, metadata)
        except SafetensorError as error:
            raise OSError(str(error)) from error
        _fill_in_checksum(draft, _checksum(text, table.result()))
