"""`Family`: all that is needed to load and save the Hugging Face checkpoints of one builder."""

import inspect
from collections.abc import Callable, Collection, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from nnkit.models.families.config import Config, Options
from nnkit.models.families.links import CLASSIFIER, LinksByModule
from nnkit.models.families.parts import Outputs

_EMPTY: Any = MappingProxyType({})


class Architecture(NamedTuple):
    """One of transformers' classes, such as `BertForMaskedLM`: the family's body under a head."""

    head: str  # the builder's option
    prefix: str = ""  # of the names of the body's tensors
    tensors: LinksByModule = _EMPTY  # of the head
    tie: tuple[str, str] | None = None  # the head's weight, and the table that it may be tied to
    copies: Mapping[str, str] = _EMPTY  # tensors that must equal another, each with that original


class HeadSpec(NamedTuple):
    """The head to build. It depends on the checkpoint's tensors and the caller, not on the config."""

    name: str
    classes: int | None = None
    tied: bool = False
    pooler: bool = True  # whether a model without classes has its optional pooling layer


class Family(NamedTuple):
    """How a `model_type` of transformers maps onto a builder: its config, classes and tensors."""

    builder: Callable[..., Outputs]
    options: Mapping[str, str]  # the builder's option for each key of the config
    architectures: Mapping[str, Architecture]  # the first serves a config that names none
    tensors: LinksByModule  # of the body
    fixed: Mapping[str, object] = _EMPTY  # keys of which nnkit implements only this value
    spare: str = ""  # a pattern of the tensors that a checkpoint may hold and a model leave unused
    # Gives the options that no table can. It gets those that are known so far, defaults included.
    derive: Callable[[Config, HeadSpec, Options], Options] = lambda *_: {}
    defaults: Mapping[str, object] = _EMPTY  # of options, where a config's are not the builder's
    copies: Mapping[str, str] = _EMPTY  # as `Architecture.copies`, for every architecture
    # In place of `tensors`, if transformers 5 renames modules as it loads them. peft uses these names.
    modules: LinksByModule = _EMPTY
    classes: int = 2  # of a config that gives no number
    zeros: Collection[str] = ()  # tensors that a checkpoint may leave out, as they are zero
    ties: Callable[[Config], bool] = lambda config: config.get("tie_word_embeddings", True)
    # Edits the config and tensors that are to be saved, where transformers needs more than a model has.
    complete: Callable[[dict[str, object], dict[str, np.ndarray]], None] = lambda *_: None

    def build(self, config: Config, head: HeadSpec) -> Outputs:
        """The model that the config describes, under this head."""
        options = dict(inspect.getfullargspec(self.builder).kwonlydefaults or {})
        of_head = {"head": head.name, "classes": head.classes, "tied": head.tied}
        options |= {name: value for name, value in of_head.items() if name in options}
        options |= {**self.defaults, **config.options(self.options)}
        return self.builder(**options | self.derive(config, head, options))


# By the config's `model_type`. Each family's file adds its own, and `nnkit.models` imports them all.
FAMILIES: dict[str, Family] = {}


def classifies(architecture: str) -> bool:
    return architecture.endswith("Classification")


def image_architectures(
    name: str, prefix: str, classifier: LinksByModule = CLASSIFIER
) -> dict[str, Architecture]:
    """The two classes that transformers has for a model of images."""
    return {
        f"{name}Model": Architecture("pooled"),
        f"{name}ForImageClassification": Architecture("pooled", prefix, classifier),
    }
