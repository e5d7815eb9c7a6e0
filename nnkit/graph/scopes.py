"""What surrounds a node when it is made: scopes, and fragments that share their weights.

A model is one flat graph. Blocks, loops and branches are marks on the nodes made inside them,
so naming, surgery and saving treat all of them alike.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from nnkit.errors import BadTypeError, BadValueError

# Scopes of these kinds add no part to the names inside them.
UNNAMED_KINDS = ("remat", "pinned")


@dataclass(frozen=True, eq=False, repr=False)
class Scope:
    parent: "Scope | None"
    kind: str
    name: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False, repr=False)
class Slot:
    """One set of weights: nodes with the same slot share them.

    A pinned slot has a `name` that is final within `home`, a scope of kind "pinned". That scope's
    options list the `known` names, never to be given again, the `ties` between leaves, and
    the `forms` of leaves that are not stored plainly.
    """

    name: str | None = None
    home: Scope | None = None


def lineage(scope: Scope | None) -> list[Scope]:
    """A scope and those around it, outermost first."""
    chain = []
    while scope is not None:
        chain.append(scope)
        scope = scope.parent
    return chain[::-1]


def check_name(name: object) -> None:
    if name is not None and not isinstance(name, str):
        raise BadTypeError(f"name must be a string, got {name!r}.")
    if name == "":
        raise BadValueError("name must not be empty.")


Shares = dict[tuple[str, int], Slot]

_scope: ContextVar[Scope | None] = ContextVar("scope", default=None)
_sharing: ContextVar[tuple[tuple[Shares, Counter[str]], ...]] = ContextVar("sharing", default=())


def current_scope() -> Scope | None:
    return _scope.get()


@contextmanager
def _setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextmanager
def opened(kind: str, name: str | None = None) -> Iterator[None]:
    """Put the nodes made meanwhile in a new scope, within the current one."""
    with _setting(_scope, Scope(current_scope(), kind, name)):
        yield


@contextmanager
def only_within(scope: Scope | None) -> Iterator[None]:
    """Put the nodes made meanwhile in `scope`, whatever is being built around the call."""
    with _setting(_scope, scope), _setting(_sharing, ()):
        yield


@contextmanager
def sharing(shares: Shares) -> Iterator[None]:
    """Give the n-th node of each kind made meanwhile the slot that it had the last time."""
    with _setting(_sharing, (*_sharing.get(), (shares, Counter()))):
        yield


def shared_slot(kind: str, fresh: Slot) -> Slot:
    """The slot for a new node: `fresh`, unless a shared fragment has made this node before."""
    places = []
    for shares, counts in _sharing.get():
        places.append((shares, (kind, counts[kind])))
        counts[kind] += 1
    slot = next((shares[key] for shares, key in places if key in shares), fresh)
    for shares, key in places:
        shares.setdefault(key, slot)
    return slot
