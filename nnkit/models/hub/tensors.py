"""A checkpoint's tensors, under the names of a family's table."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator

import numpy as np
from jax.typing import DTypeLike

from nnkit.errors import BadFileError
from nnkit.functional.arrays import is_floating
from nnkit.storage.tensor_files import TensorFile


class Tensors:
    """The names have lost the prefix of the body. Each tensor is read when it is asked for."""

    def __init__(self, shards: Iterable[TensorFile], prefixes: Collection[str]) -> None:
        self._places: dict[str, tuple[TensorFile, str]] = {}
        self.had_prefix = False
        for shard in shards:
            for stored_name in shard.entries:
                prefix = max(filter(stored_name.startswith, ["", *prefixes]), key=len)
                self.had_prefix |= bool(prefix)
                # Checkpoints that began in TensorFlow call a norm's weights gamma and beta.
                name = re.sub(r"\.gamma$", ".weight", stored_name.removeprefix(prefix))
                name = re.sub(r"\.beta$", ".bias", name)
                self._places[name] = shard, stored_name

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def drop(self, unwanted: Callable[[str], object]) -> None:
        self._places = {name: place for name, place in self._places.items() if not unwanted(name)}

    def read(self, name: str, dtype: DTypeLike | None) -> np.ndarray:
        shard, stored_name = self._places[name]
        if not is_floating(stored := shard.dtype(stored_name)):
            raise BadFileError(
                f"The tensor {name!r} is {stored}. Use a checkpoint that is not quantized."
            )
        return shard.tensor(stored_name, dtype)

    def _equal(self, first: str, second: str) -> bool:
        places = (self._places[first], self._places[second])
        if len({tuple(shard.entries[name]["shape"]) for shard, name in places}) > 1:
            return False
        return all(map(np.array_equal, *(shard.pieces(name) for shard, name in places)))

    def merge(self, copy: str, original: str) -> bool:
        """Make the two one weight, unless they differ. A copy stands in for an absent original."""
        if copy not in self:
            return True
        if original in self and not self._equal(copy, original):
            return False
        self._places.setdefault(original, self._places.pop(copy))
        return True
