"""What a family's file declares, so that its checkpoints load and save."""

from collections.abc import Callable, Collection, Mapping
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from nnkit.models.families.blocks import Outputs
from nnkit.models.families.config import Config
from nnkit.models.families.links import LinksByModule


class Architecture(NamedTuple):
    """One of transformers' classes: the family's body under a head."""

    head: str  # the builder's option
    prefix: str = ""  # which the names of the body's tensors have
    tensors: LinksByModule = MappingProxyType({})  # of the head
    tie: tuple[str, str] | None = None  # the head's weight, and the table that it may be tied to
    copies: Mapping[str, str] = MappingProxyType({})  # of tensors, each with its original


class Head(NamedTuple):
    """What is to be built on the body. The config alone does not say."""

    name: str
    classes: int | None = None
    tied: bool = False
    pooler: bool = True  # whether a bare model has its optional pooling layer


class Family(NamedTuple):
    build: Callable[[Config, Head], Outputs]  # reads the keys that become options
    architectures: Mapping[str, Architecture]  # the first serves a config that names none
    tensors: LinksByModule  # of the body
    fixed: Mapping[str, object]  # keys of which nnkit implements only this value
    spare: str = ""  # a pattern of the tensors that a checkpoint may hold and a model leave unused
    copies: Mapping[str, str] = MappingProxyType({})  # as an architecture's, for them all
    classes: int = 2  # of a config that gives no number
    zeros: Collection[str] = ()  # tensors that a checkpoint may leave out, as they are zero
    ties: Callable[[Config], bool] = lambda config: config.get("tie_word_embeddings", True)
    # Edits the config and tensors that are to be saved, where transformers needs more than a model has.
    complete: Callable[[dict[str, object], dict[str, np.ndarray]], None] = lambda *_: None


def classifies(architecture: str) -> bool:
    return architecture.endswith("Classification")
