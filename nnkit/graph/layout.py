"""The order and the names of a model's nodes, and what makes two models equal."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

from nnkit.errors import BadValueError
from nnkit.graph.fingerprints import fingerprint
from nnkit.graph.naming import Namer, Wired
from nnkit.graph.pins import Form, Tie
from nnkit.graph.scopes import Construct, Scope, Slot, lineage
from nnkit.graph.traversal import postorder

N = TypeVar("N", bound=Wired)


class Name(NamedTuple):
    """Later uses of a shared layer `dense_0` are `dense_0@1`, `dense_0@2`, ..."""

    owner: str  # the name under which its weights are stored
    use: int

    def __str__(self) -> str:
        return f"{self.owner}@{self.use}" if self.use else self.owner


def label(name: str, node: Wired) -> str:
    """How an error speaks of a node."""
    made = node.layer.origin
    place = made if node.origin in ("", made) else f"{made}, applied at {node.origin}"
    return f"{name!r} ({node.layer.short_kind}, {place})"


def nesting(
    scopes: Sequence[Scope], numbers: dict[Scope, int]
) -> tuple[tuple[Construct, int], ...]:
    """Scopes in a form that can be compared between graphs. `numbers` counts those seen so far."""
    return tuple((scope.construct, numbers.setdefault(scope, len(numbers))) for scope in scopes)


class Layout(Generic[N]):
    def __init__(self, roots: Sequence[N]) -> None:
        self.roots = roots
        self.nodes = postorder(roots, lambda node: node.sources)
        self._names: dict[int, Name] = {}
        namer = Namer(self.nodes)
        uses: dict[Slot, set[int]] = defaultdict(set)
        by_name: dict[str, N] = {}
        for node in self.nodes:
            taken = uses[node.slot]
            use = node.use if node.use not in taken else max(taken) + 1
            taken.add(use)
            self._names[id(node)] = Name(namer.name(node), use)
            name = str(self.name(node))
            if (other := by_name.setdefault(name, node)) is not node:
                raise BadValueError(
                    f"Two layers have one name: {label(name, other)} and {label(name, node)}. "
                    "Rename one or put it in an nk.block; to use one layer twice with the same "
                    "weights, use nk.shared."
                )
        self.scope_names = namer.scope_names
        self.owners = {name.owner for name in self._names.values()}
        self.retired: set[str] = set()  # layers of the model that this one was cut from
        self.ties: dict[str, Tie] = {}
        self.forms: dict[str, Form] = {}
        for home, prefix in namer.homes.items():
            self.retired.update(prefix + name for name in home.pins.known)
            for view, tie in home.pins.ties:
                self.ties[prefix + view] = tie._replace(target=prefix + tie.target)
            self.forms |= {prefix + path: form for path, form in home.pins.forms}
        self.retired -= self.owners

    def name(self, node: N) -> Name:
        return self._names[id(node)]

    def signature(self) -> tuple[object, ...]:
        """Equal for models with the same layers, names and wiring."""
        numbers: dict[Scope, int] = {}
        nodes = tuple(
            (
                self.name(node),
                fingerprint(node.layer),
                node.wiring,
                tuple(map(self.name, node.sources)),
                nesting(lineage(node.scope), numbers),
            )
            for node in self.nodes
        )
        pins = map(frozenset, (self.retired, self.ties.items(), self.forms.items()))
        return nodes, tuple(map(self.name, self.roots)), *pins
