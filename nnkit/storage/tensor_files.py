"""Reading any safetensors file. Tensors are read, not mapped, so each is in memory once."""

import json
import math
import os
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path
from typing import NamedTuple, TypedDict

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike
from safetensors import SafetensorError, safe_open

from nnkit.errors import BadFileError, DamagedFileError, ForeignFileError, file_errors
from nnkit.paths import StrPath, local_path

MAX_HEADER_BYTES = 32 << 20
SIZE_BYTES = 8  # a file starts with the size of its header
_ALIGNMENT = 64
_PIECE = 1 << 18  # values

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


class Entry(TypedDict):
    dtype: str
    shape: list[int]
    data_offsets: list[int]


class TensorFile(NamedTuple):
    path: Path
    handle: BufferedReader
    data_start: int
    entries: dict[str, Entry]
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


def _header_size(path: Path, handle: BufferedReader) -> int:
    size = int.from_bytes(handle.read(SIZE_BYTES), "little")
    first_character = handle.peek(1)[:1]
    if first_character not in (b"{", b""):
        raise DamagedFileError(f"{path} is not a safetensors file, or its start was altered.")
    if not first_character or SIZE_BYTES + size > os.fstat(handle.fileno()).st_size:
        raise DamagedFileError(f"{path} is truncated: it ends inside its header.")
    if size > MAX_HEADER_BYTES:
        raise BadFileError(f"{path} has a header of {size} bytes; the limit is {MAX_HEADER_BYTES}.")
    return size


@contextmanager
def opened(path: StrPath) -> Iterator[TensorFile]:
    path = local_path(path)
    # One handle serves the whole read, so a save over the file meanwhile does no harm.
    with file_errors("read", path), path.open("rb") as handle:
        size = _header_size(path, handle)
        try:
            with safe_open(path, "numpy"):  # checks every shape and offset
                entries = json.loads(handle.read(size))
        except (SafetensorError, ValueError, RecursionError) as error:
            fault = "is truncated or extended" if "incomplete" in str(error) else "was altered"
            raise DamagedFileError(f"{path} {fault}: {error}") from None
        metadata = entries.pop("__metadata__", None) or {}
        yield TensorFile(path, handle, SIZE_BYTES + size, entries, metadata)
