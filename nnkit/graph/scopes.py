"""What surrounds a node when it is made: scopes, and fragments that share their weights.

A model is one flat graph. Blocks, loops and branches are marks on the nodes made inside them,
so naming, surgery and saving treat all of them alike.
"""

import itertools
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import Enum
from typing import TypeVar

from nnkit.errors import BadTypeError, BadValueError
from nnkit.graph.pins import Pins

T = TypeVar("T")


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
    parent: "Scope | None"
    construct: Construct
    name: str | None = None
    pins: Pins = field(default_factory=Pins)


@dataclass(frozen=True, eq=False, repr=False)
class Slot:
    """One set of weights: nodes with the same slot share them.

    A pinned slot has a `name` that is final within its `home`, and may be a copy of an `original`.
    One that `as_fragment` made knows its `former` name, in the model on its own.
    """

    name: str | None = None
    home: Scope | None = None
    original: "Slot | None" = None
    former: str | None = None
    serial: int = field(default_factory=itertools.count().__next__)  # in the order of their making


def lineage(scope: Scope | None) -> list[Scope]:
    """A scope and those around it, outermost first."""
    chain = []
    while scope is not None:
        chain.append(scope)
        scope = scope.parent
    return chain[::-1]


def stays_in_inference(scope: Scope | None) -> bool:
    """Whether it lies within a block of `training=False`."""
    return any(outer.construct is Construct.INFERENCE for outer in lineage(scope))


def check_name(name: object) -> None:
    if name is not None and not isinstance(name, str):
        raise BadTypeError(f"name must be a string, got {name!r}.")
    if name == "":
        raise BadValueError("name must not be empty.")


class Shares:
    """The slots of a shared fragment, by each node's kind and its number among that kind."""

    def __init__(self) -> None:
        self.slots: dict[tuple[str, int], Slot] = {}
        self._token = uuid.uuid4().bytes

    def _identity(self) -> bytes:
        return self._token


_scope: ContextVar[Scope | None] = ContextVar("scope", default=None)
_sharing: ContextVar[tuple[tuple[Shares, Counter[str]], ...]] = ContextVar("sharing", default=())


def current_scope() -> Scope | None:
    return _scope.get()


@contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextmanager
def opened(construct: Construct, name: str | None = None) -> Iterator[None]:
    """Put the nodes made meanwhile in a new scope, within the current one."""
    with setting(_scope, Scope(current_scope(), construct, name)):
        yield


@contextmanager
def only_within(scope: Scope | None) -> Iterator[None]:
    """Put the nodes made meanwhile in `scope`, whatever is being built around the call."""
    with setting(_scope, scope), setting(_sharing, ()):
        yield


@contextmanager
def sharing(shares: Shares) -> Iterator[None]:
    """Give the n-th node of each kind made meanwhile the slot that it had the last time."""
    with setting(_sharing, (*_sharing.get(), (shares, Counter()))):
        yield


def shared_slot(kind: str, fresh: Slot) -> Slot:
    """The slot for a new node: `fresh`, unless a shared fragment has made this node before."""
    places = []
    for shares, counts in _sharing.get():
        places.append((shares.slots, (kind, counts[kind])))
        counts[kind] += 1
    slot = next((slots[key] for slots, key in places if key in slots), fresh)
    for slots, key in places:
        slots.setdefault(key, slot)
    return slot
