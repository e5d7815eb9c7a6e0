"""Layer names: how a model's nodes are ordered and named, and how globs match those names.

An unnamed layer is called after its kind and its number in graph order within its block, as in
`encoder/dense_1`. Weights are stored under these names, so the rules are part of the file format.
"""

import fnmatch
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Generic, NamedTuple, Protocol, Self, TypeVar, runtime_checkable

from jax.tree_util import PyTreeDef

from nnkit.errors import BadTypeError, BadValueError, suggestion
from nnkit.graph.fingerprints import fingerprint
from nnkit.graph.scopes import Construct, Scope, Slot, Tie, lineage
from nnkit.graph.traversal import postorder
from nnkit.graph.weights import WeightFormat


class _LayerLike(Protocol):
    @property
    def name(self) -> str | None: ...
    @property
    def short_kind(self) -> str: ...
    @property
    def origin(self) -> str: ...


@runtime_checkable
class NodeLike(Protocol):
    """The fields of `nodes.Node`, for the modules that `nodes` itself imports."""

    @property
    def layer(self) -> _LayerLike: ...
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


N = TypeVar("N", bound=NodeLike)


class Name(NamedTuple):
    """A node's name. Later uses of a shared layer `dense_0` are `dense_0@1`, `dense_0@2`, ..."""

    owner: str  # the name under which its weights are stored
    use: int

    def __str__(self) -> str:
        return f"{self.owner}@{self.use}" if self.use else self.owner


def label(name: str, node: NodeLike) -> str:
    """A node's name, kind and source line, for an error message."""
    made = node.layer.origin
    place = made if node.origin in ("", made) else f"{made}, applied at {node.origin}"
    return f"{name!r} ({node.layer.short_kind}, {place})"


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
    """The innermost scope, from this one outward, that adds a part to names."""
    while scope is not None and not scope.construct.is_named:
        scope = scope.parent
    return scope


class _Namer:
    """Names scopes and slots as they are first asked for, which must be in graph order."""

    def __init__(self, nodes: Sequence[NodeLike]) -> None:
        self.scope_names: dict[Scope, str] = {}
        self.homes: dict[Scope, str] = {}  # the pinned scopes, with the prefix of each
        self._prefixes: dict[Scope | None, str] = {}
        self._blocks: dict[str, Scope] = {}  # the inverse
        self._slot_names: dict[Slot, str] = {}
        self._counts: Counter[str] = Counter()
        self._taken: set[str] = set()

        # Numbering skips the names that are given or pinned anywhere in the same namespace.
        self._reserved: dict[Scope | None, set[str]] = defaultdict(set)
        scopes: set[Scope] = set()
        for node in nodes:
            if node.slot.home is None and node.layer.name is not None:
                self._reserved[_namespace(node.scope)].add(node.layer.name)
            scopes.update(lineage(node.scope), lineage(node.slot.home))
        for scope in scopes:
            names = scope.metadata.names if scope.name is None else [scope.name]
            self._reserved[_namespace(scope.parent)].update(*map(prefixes, names))

    def _numbered(self, prefix: str, kind: str) -> str:
        """The first of `kind_0`, `kind_1`, ... that is free after this prefix."""
        while prefix + (name := f"{kind}_{self._counts[prefix + kind]}") in self._taken:
            self._counts[prefix + kind] += 1
        self._taken.add(prefix + name)
        return name

    def _prefix(self, scope: Scope | None) -> str:
        """What the names in a scope start with, such as `encoder/`."""
        scope = _namespace(scope)
        if scope not in self._prefixes:
            prefix = ""
            if scope is not None:
                outer = self._prefix(scope.parent)
                self.scope_names[scope] = scope.name or self._numbered(outer, scope.construct.value)
                prefix = f"{outer}{self.scope_names[scope]}/"
                if self._blocks.setdefault(prefix, scope) is not scope:
                    raise BadValueError(
                        f"Two blocks are named {prefix[:-1]!r}. Give each a name of its own, or "
                        "use nk.shared to apply one block twice with the same weights."
                    )
            self._prefixes[scope] = prefix
            self._taken.update(prefix + name for name in self._reserved[scope])
        return self._prefixes[scope]

    def owner(self, node: NodeLike) -> str:
        """The name under which a node's weights are stored."""
        slot = node.slot
        if slot not in self._slot_names:
            prefix = self._prefix(slot.home or node.scope)
            if slot.home is not None:
                self.homes[slot.home] = prefix
            name = slot.name or node.layer.name or self._numbered(prefix, node.layer.short_kind)
            self._slot_names[slot] = prefix + name
        return self._slot_names[slot]


def scope_signature(
    scopes: Sequence[Scope], numbers: dict[Scope, int]
) -> tuple[tuple[Construct, int], ...]:
    """Scopes in a form that can be compared between graphs. `numbers` counts those seen so far."""
    return tuple((scope.construct, numbers.setdefault(scope, len(numbers))) for scope in scopes)


class NamedNodes(Generic[N]):
    """All the nodes that `roots` depend on, in graph order, with their names and metadata."""

    def __init__(self, roots: Sequence[N]) -> None:
        self.roots = roots
        self.nodes = postorder(roots, lambda node: node.sources)
        self._names: dict[int, Name] = {}
        namer = _Namer(self.nodes)
        uses: dict[Slot, set[int]] = defaultdict(set)
        by_name: dict[str, N] = {}
        for node in self.nodes:
            taken = uses[node.slot]
            use = node.use if node.use not in taken else max(taken) + 1
            taken.add(use)
            self._names[id(node)] = Name(namer.owner(node), use)
            name = str(self.name(node))
            if (other := by_name.setdefault(name, node)) is not node:
                raise BadValueError(
                    f"Two layers have one name: {label(name, other)} and {label(name, node)}. "
                    "Rename one or put it in an nk.block; to use one layer twice with the same "
                    "weights, use nk.shared."
                )
        self.scope_names = namer.scope_names
        self.owners = {name.owner for name in self._names.values()}
        self.retired: set[str] = set()
        self.ties: dict[str, Tie] = {}
        self.formats: dict[str, WeightFormat] = {}
        for home, prefix in namer.homes.items():
            self.retired.update(prefix + name for name in home.metadata.names)
            for view, tie in home.metadata.ties:
                self.ties[prefix + view] = tie._replace(target=prefix + tie.target)
            self.formats |= {prefix + path: format for path, format in home.metadata.formats}
        self.retired -= self.owners

    def name(self, node: N) -> Name:
        return self._names[id(node)]

    def signature(self) -> tuple[object, ...]:
        """A value that is equal for models with the same layers, names, wiring and metadata."""
        numbers: dict[Scope, int] = {}
        nodes = tuple(
            (
                self.name(node),
                fingerprint(node.layer),
                node.wiring,
                tuple(map(self.name, node.sources)),
                scope_signature(lineage(node.scope), numbers),
            )
            for node in self.nodes
        )
        metadata = map(frozenset, (self.retired, self.ties.items(), self.formats.items()))
        return nodes, tuple(map(self.name, self.roots)), *metadata
