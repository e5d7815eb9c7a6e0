"""What a node remembers of its making, until `assembly` gives it a name and weights."""

from collections.abc import Hashable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, cast

import numpy as np

from nnkit.graph.scopes import Construct, Scope, current_scope, only_within

Path = tuple[str, ...]  # of a module, from the root


class UnsupportedError(Exception):
    """An operation has no translation. The message says why, if there is more to say."""


@dataclass(frozen=True, eq=False)
class Parameter:
    paths: tuple[Path, ...]  # several, where modules share it
    value: np.ndarray
    trainable: bool


class Leaf(NamedTuple):
    """A leaf of the state, and what it is made from."""

    value: np.ndarray
    source: Hashable  # a `Parameter`, or what identifies a buffer
    form: tuple[int, ...] | str  # the order of the source's axes, or the name of another form
    group: str

    @staticmethod
    def of(parameter: Parameter, axes: tuple[int, ...] | None = None) -> "Leaf":
        axes = tuple(range(parameter.value.ndim)) if axes is None else axes
        group = "params" if parameter.trainable else "frozen"
        return Leaf(parameter.value.transpose(axes), parameter, axes, group)

    def reformed(self, form: str, value: np.ndarray) -> "Leaf":
        return self._replace(form=form, value=value)


@dataclass(frozen=True, eq=False, repr=False)
class Mark(Scope):
    """Stands in the place of a node's scope."""

    parent: Scope | None = None
    construct: Construct = Construct.BLOCK
    path: Path = ()
    call: str = ""  # tells apart the calls of one module
    is_helper: bool = False  # it only prepares a value for a layer, or picks from its results
    is_bare: bool = False  # it is a parameter on its own, outside any layer
    in_inference: bool = False
    leaves: Mapping[str, Leaf] = field(default_factory=dict)


def current_mark() -> Mark:
    return cast(Mark, current_scope())


def marked(**changes: Any) -> AbstractContextManager[None]:
    """Change the mark of the nodes that are made meanwhile."""
    return only_within(replace(current_mark(), **changes))


def helping() -> AbstractContextManager[None]:
    return marked(is_helper=True, leaves={})
