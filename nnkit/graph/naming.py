"""Layer names, which follow from the graph alone and are part of the file format."""

import fnmatch
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Protocol, Self, runtime_checkable

from jax.tree_util import PyTreeDef

from nnkit.errors import BadTypeError, BadValueError, suggestion
from nnkit.graph.scopes import Scope, Slot, lineage


class Described(Protocol):
    """A layer, as far as names need it."""

    @property
    def name(self) -> str | None: ...
    @property
    def short_kind(self) -> str: ...
    @property
    def origin(self) -> str: ...


@runtime_checkable
class Wired(Protocol):
    """A node, as far as names need it."""

    @property
    def layer(self) -> Described: ...
    @property
    def sources(self) -> tuple[Self, ...]: ...
    @property
    def wiring(self) -> PyTreeDef: ...
    @property
    def scope(self) -> Scope | None: ...
    @property
    def slot(self) -> Slot: ...
    @property
    def use(self) -> int: ...
    @property
    def origin(self) -> str: ...


def prefixes(name: str) -> list[str]:
    """`a/b/c` gives `a`, `a/b` and `a/b/c`."""
    return [name[:end] for end, letter in enumerate(name) if letter == "/"] + [name]


def matches(glob: str, name: str) -> bool:
    """Whether a glob matches, with its brackets taken as a set or as plain text."""
    return fnmatch.fnmatchcase(name, glob) or fnmatch.fnmatchcase(name, glob.replace("[", "[[]"))


def matching(globs: Iterable[str], names: Sequence[str], noun: str) -> set[str]:
    """The names that any glob matches. Each glob must match one."""
    matched: set[str] = set()
    for glob in globs:
        if not isinstance(glob, str):
            raise BadTypeError(f"A glob must be a string, got {glob!r}.")
        hits = {name for name in names if matches(glob, name)}
        if not hits:
            inside = any(matches(f"{glob}/*", name) for name in names)
            hint = f"Did you mean '{glob}/*'?" if inside else suggestion(glob, names)
            raise BadValueError(f"{glob!r} matches no {noun}. {hint}")
        matched |= hits
    return matched


def _namespace(scope: Scope | None) -> Scope | None:
    while scope is not None and not scope.construct.is_named:
        scope = scope.parent
    return scope


class Namer:
    """Names the slots of a graph, when asked in graph order."""

    def __init__(self, nodes: Sequence[Wired]) -> None:
        self.scope_names: dict[Scope, str] = {}
        self.homes: dict[Scope, str] = {}  # the pinned scopes, with the prefix of each
        self._prefixes: dict[Scope | None, str] = {}
        self._counts: Counter[str] = Counter()
        self._taken: set[str] = set()
        self._opened: dict[str, Scope] = {}
        self._slots: dict[Slot, str] = {}

        self._given: dict[Scope | None, set[str]] = defaultdict(set)
        scopes: set[Scope] = set()
        for node in nodes:
            if node.slot.home is None and node.layer.name is not None:
                self._given[_namespace(node.scope)].add(node.layer.name)
            scopes.update(lineage(node.scope), lineage(node.slot.home))
        for scope in scopes:
            names = scope.pins.known if scope.name is None else [scope.name]
            self._given[_namespace(scope.parent)].update(*map(prefixes, names))

    def _counted(self, prefix: str, kind: str) -> str:
        while f"{prefix}{kind}_{self._counts[prefix + kind]}" in self._taken:
            self._counts[prefix + kind] += 1
        name = f"{kind}_{self._counts[prefix + kind]}"
        self._taken.add(prefix + name)
        return name

    def _prefix(self, scope: Scope | None) -> str:
        scope = _namespace(scope)
        if scope not in self._prefixes:
            prefix = ""
            if scope is not None:
                outer = self._prefix(scope.parent)
                self.scope_names[scope] = scope.name or self._counted(outer, scope.construct.value)
                prefix = f"{outer}{self.scope_names[scope]}/"
                if self._opened.setdefault(prefix, scope) is not scope:
                    raise BadValueError(
                        f"Two blocks are named {prefix[:-1]!r}. Give each a name of its own, or "
                        "use nk.shared to apply one block twice with the same weights."
                    )
            self._prefixes[scope] = prefix
            self._taken.update(prefix + name for name in self._given[scope])
        return self._prefixes[scope]

    def name(self, node: Wired) -> str:
        """The name of the node's weights."""
        slot = node.slot
        if slot not in self._slots:
            prefix = self._prefix(slot.home or node.scope)
            if slot.home is not None:
                self.homes[slot.home] = prefix
            name = slot.name or node.layer.name or self._counted(prefix, node.layer.short_kind)
            self._slots[slot] = prefix + name
        return self._slots[slot]
