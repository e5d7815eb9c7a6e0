"""What a family's file declares, so that its checkpoints load."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nnkit.models.blocks import Outputs
from nnkit.models.config import Config
from nnkit.models.links import LinksByModule


@dataclass
class Tensors:
    """A checkpoint's tensors by name, without the family's prefix. Each is read when asked for."""

    readers: dict[str, Callable[[], np.ndarray]]

    def __contains__(self, name: str) -> bool:
        return name in self.readers

    def read(self, name: str) -> np.ndarray:
        return self.readers[name]()

    def can_tie(self, copy: str, original: str) -> bool:
        """Whether the two are one weight. As in transformers, a copy stands in for its original."""
        if copy not in self:
            return True
        if original not in self:
            self.readers[original] = self.readers[copy]
            return True
        return np.array_equal(self.read(copy), self.read(original))


class Family(NamedTuple):
    build: Callable[[Config, Tensors], Outputs]  # reads the keys that become options
    fixed: Mapping[str, object]  # keys of which nnkit implements only this value
    harmless: Collection[str]  # keys that change no output
    tensors: LinksByModule
    prefix: str  # which the names of the body's tensors may have
    spare: str  # a pattern of the tensors that a checkpoint may hold and a model leave unused
