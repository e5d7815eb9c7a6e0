"""Scopes and weight slots: where in a model a node was made, and whose weights it uses.

A model is one flat graph. A block, loop or branch is a `Scope` that the nodes made inside it point
to, so naming, surgery and saving treat all of them alike.

Layers are named by counting them in graph order. Surgery and loading *pin* those names, so that
weights still find their layers after the graph has changed.
"""

import itertools
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple, TypeVar

from nnkit.errors import BadTypeError, BadValueError
from nnkit.graph.weights import WeightFormat

T = TypeVar("T")


class Tie(NamedTuple):
    """The parameter that a tied parameter is a view of."""

    target: str
    transpose: bool


class GraphMetadata(NamedTuple):
    """What a model with pinned names records beside its nodes."""

    names: tuple[str, ...] = ()  # of its present and former layers, which no new layer may take
    ties: tuple[tuple[str, Tie], ...] = ()  # by the path of the view
    formats: tuple[
        tuple[str, WeightFormat], ...
    ] = ()  # by path, for the weights that are not plain arrays


class Construct(Enum):
    """What a scope stands for. The values are part of layers' names and of the file format."""

    BLOCK = "block"
    REPEAT = "repeat"
    ITERATION = "iteration"
    BIDIRECTIONAL = "bidirectional"
    REMAT = "remat"
    INFERENCE = "inference"  # its layers never run in training mode
    COND = "cond"
    BRANCH = "branch"
    SCAN = "scan"
    LOOP = "loop"  # a repeat that a pass has rolled up
    PINNED = "pinned"  # holds no nodes: it is the home of pinned slots

    @property
    def is_named(self) -> bool:
        """Whether it adds a part to the names inside it."""
        return self not in (Construct.REMAT, Construct.INFERENCE, Construct.PINNED)


@dataclass(frozen=True, eq=False, repr=False)
class Scope:
    """One application of a block, loop or branch."""

    parent: "Scope | None"
    construct: Construct
    name: str | None = None
    metadata: GraphMetadata = field(default_factory=GraphMetadata)  # of a `PINNED` scope


@dataclass(frozen=True, eq=False, repr=False)
class Slot:
    """The identity of a layer's weights: nodes with the same slot share them."""

    name: str | None = None  # a pinned name, relative to `home`
    home: Scope | None = None  # the `PINNED` scope, which has the model's metadata
    original: "Slot | None" = None  # the slot that surgery copied it from
    former: str | None = None  # its name before `as_fragment` put its model into another
    serial: int = field(default_factory=itertools.count().__next__)  # the order of creation


def lineage(scope: Scope | None) -> list[Scope]:
    """A scope and those around it, outermost first."""
    chain = []
    while scope is not None:
        chain.append(scope)
        scope = scope.parent
    return chain[::-1]


def stays_in_inference(scope: Scope | None) -> bool:
    """Whether a scope lies within an `nk.block(..., training=False)`."""
    return any(outer.construct is Construct.INFERENCE for outer in lineage(scope))


def check_name(name: object) -> None:
    if name is not None and not isinstance(name, str):
        raise BadTypeError(f"name must be a string, got {name!r}.")
    if name == "":
        raise BadValueError("name must not be empty.")


class SharedSlots:
    """The slots of an `nk.shared` fragment, by each node's kind and its number among that kind."""

    def __init__(self) -> None:
        self.slots: dict[tuple[str, int], Slot] = {}
        self._token = uuid.uuid4().bytes  # unlike an id, it survives pickling

    def _identity(self) -> bytes:
        return self._token


_scope: ContextVar[Scope | None] = ContextVar("scope", default=None)
# The shared fragments that are being applied, each with how many nodes of each kind it has made.
_sharing: ContextVar[tuple[tuple[SharedSlots, Counter[str]], ...]] = ContextVar(
    "sharing", default=()
)


def current_scope() -> Scope | None:
    return _scope.get()


@contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def new_scope(construct: Construct, name: str | None = None) -> AbstractContextManager[None]:
    """A context whose nodes go into a new scope, within the current one."""
    return setting(_scope, Scope(current_scope(), construct, name))


@contextmanager
def in_scope(scope: Scope | None) -> Iterator[None]:
    """A context whose nodes go into `scope`, whatever is being built or shared around it."""
    with setting(_scope, scope), setting(_sharing, ()):
        yield


def sharing(shared: SharedSlots) -> AbstractContextManager[None]:
    """A context whose n-th node of each kind gets the slot that it got in the first such context."""
    return setting(_sharing, (*_sharing.get(), (shared, Counter())))


def shared_slot(kind: str, fresh: Slot) -> Slot:
    """The slot for a new node: `fresh`, unless a shared fragment has made this node before."""
    places = []
    for shared, counts in _sharing.get():
        places.append((shared.slots, (kind, counts[kind])))
        counts[kind] += 1
    slot = next((slots[key] for slots, key in places if key in slots), fresh)
    for slots, key in places:
        slots.setdefault(key, slot)
    return slot
