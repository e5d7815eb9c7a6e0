"""A model laid out as named steps in graph order: the form that everything else works on."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax

from nnkit.errors import BadValueError
from nnkit.graph.fingerprints import fingerprint
from nnkit.graph.naming import Namer, prefixes
from nnkit.graph.nodes import Layer, Model, Node, nodes_of
from nnkit.graph.primitives import INPUT
from nnkit.graph.scopes import Scope, Slot, lineage
from nnkit.graph.traversal import postorder


class Tie(NamedTuple):
    target: str
    transpose: bool


class Form(NamedTuple):
    """How a weight is stored: with a LoRA adapter unless `rank` is 0, and perhaps as int8."""

    rank: int = 0
    alpha: float = 0.0
    int8: bool = False


@dataclass(frozen=True, eq=False, repr=False)
class Step:
    """A node within one model. Later uses of a shared layer `dense_0` are `dense_0@1`, ..."""

    node: Node
    owner: str  # the name under which its weights are stored
    use: int
    sources: tuple["Step", ...]

    @property
    def name(self) -> str:
        return f"{self.owner}@{self.use}" if self.use else self.owner

    @property
    def layer(self) -> Layer:
        return self.node.layer

    @property
    def kind(self) -> str:
        return self.node.layer.kind

    @property
    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The sources, arranged as the layer was given them."""
        args, named = jax.tree.unflatten(self.node.wiring, self.sources)
        return args, named

    def __str__(self) -> str:
        made, applied = self.layer.origin, self.node.origin
        place = made if applied in ("", made) else f"{made}, applied at {applied}"
        return f"{self.name!r} ({self.layer.short_kind}, {place})"


class Graph:
    """The steps, names, inputs and outputs of a model."""

    def __init__(self, model: Model) -> None:
        roots = nodes_of(model)
        nodes = postorder(roots, lambda node: node.sources)
        namer = Namer(nodes)
        self.by_name: dict[str, Step] = {}
        self._by_node: dict[int, Step] = {}
        uses: dict[Slot, set[int]] = defaultdict(set)
        for node in nodes:
            taken = uses[node.slot]
            use = node.use if node.use not in taken else max(taken) + 1
            taken.add(use)
            step = Step(node, namer.name(node), use, tuple(map(self.step, node.sources)))
            self._by_node[id(node)] = step
            if (other := self.by_name.setdefault(step.name, step)) is not step:
                raise BadValueError(
                    f"Two layers have one name: {other} and {step}. Rename one or put it in an "
                    "nk.block; to use one layer twice with the same weights, use nk.shared."
                )
        self.steps = list(self.by_name.values())
        self.inputs = {step.name: step for step in self.steps if step.kind == INPUT}
        self.outputs: list[Step] = [self.step(node) for node in roots]
        self.structure: Any = jax.tree.structure(model)
        self.scope_names = namer.scope_names

        self.owners = {step.owner for step in self.steps}
        self.retired: set[str] = set()  # layers of the model that this one was cut from
        self.ties: dict[str, Tie] = {}
        self.forms: dict[str, Form] = {}
        for home, prefix in namer.homes.items():
            self.retired.update(prefix + name for name in home.options["known"])
            for view, target, transpose in home.options["ties"]:
                self.ties[prefix + view] = Tie(prefix + target, transpose)
            self.forms |= {prefix + path: Form(*form) for path, *form in home.options["forms"]}
        self.retired -= self.owners

    def step(self, node: Node) -> Step:
        return self._by_node[id(node)]

    def __contains__(self, node: Node) -> bool:
        return id(node) in self._by_node

    def owner_of(self, layer: str) -> str | None:
        """The present or retired layer that stores weights as `layer`, itself or by `ctx.call`."""
        names = reversed(prefixes(layer))
        return next((name for name in names if name in self.owners or name in self.retired), None)

    @cached_property
    def signature(self) -> Hashable:
        """Equal for graphs that compile to the same program over the same state."""
        numbers: dict[Scope, int] = {}
        steps = tuple(
            (
                step.name,
                fingerprint(step.layer),
                step.node.wiring,
                tuple(source.name for source in step.sources),
                tuple(
                    (s.kind, numbers.setdefault(s, len(numbers))) for s in lineage(step.node.scope)
                ),
            )
            for step in self.steps
        )
        outputs = tuple(step.name for step in self.outputs)
        return (
            steps,
            outputs,
            self.structure,
            *map(frozenset, (self.retired, self.ties.items(), self.forms.items())),
        )
