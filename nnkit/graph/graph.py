"""`Graph`: a model as a list of named steps. The compiler, surgery and saving all work on it."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax

from nnkit.graph.naming import Name, NamedNodes, label, prefixes
from nnkit.graph.nodes import Layer, Model, Node, nodes_of
from nnkit.graph.traits import Role, Traits


@dataclass(frozen=True, eq=False, repr=False)
class Step:
    """A node with the name that it has in one model. The same node may have another elsewhere."""

    node: Node
    owner: str  # the name under which its weights are stored
    use: int  # 0, or which later use of a shared layer it is
    sources: tuple["Step", ...]

    @property
    def name(self) -> str:
        return str(Name(self.owner, self.use))

    @property
    def layer(self) -> Layer:
        return self.node.layer

    @property
    def kind(self) -> str:
        return self.node.layer.kind

    @property
    def traits(self) -> Traits:
        return self.node.layer.traits

    @property
    def is_input(self) -> bool:
        return self.traits.role is Role.INPUT

    @property
    def is_control(self) -> bool:
        """Whether this step starts or ends a loop or a branch."""
        return self.traits.role not in (Role.LAYER, Role.INPUT)

    @property
    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The sources as the layer's positional and named arguments."""
        args, named = jax.tree.unflatten(self.node.wiring, self.sources)
        return args, named

    def __str__(self) -> str:
        return label(self.name, self.node)


class Graph:
    """The steps of a model in an order in which they can run, with its inputs and outputs."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._named = named = NamedNodes(nodes_of(model))
        self._by_node: dict[int, Step] = {}
        for node in named.nodes:
            sources = tuple(map(self.step, node.sources))
            self._by_node[id(node)] = Step(node, *named.name(node), sources)
        self.steps = list(self._by_node.values())
        self.by_name = {step.name: step for step in self.steps}
        self.inputs = {step.name: step for step in self.steps if step.is_input}
        self.outputs = [self.step(node) for node in named.roots]
        self.structure = jax.tree.structure(model)  # the dicts and tuples around the outputs
        self.scope_names = named.scope_names
        self.owners = named.owners  # the `owner` of every step
        self.retired = named.retired  # the names of layers that surgery has taken out
        self.ties = named.ties
        self.formats = named.formats

    def step(self, node: Node) -> Step:
        return self._by_node[id(node)]

    def __contains__(self, node: Node) -> bool:
        return id(node) in self._by_node

    def owner_of(self, layer: str) -> str | None:
        """The present or retired layer that a state's `layer` belongs to.

        That is the layer of this name, or the one whose `ctx.call` runs it.
        """
        names = reversed(prefixes(layer))
        return next((name for name in names if name in self.owners or name in self.retired), None)

    @cached_property
    def readers(self) -> dict[Step, list[Step | None]]:
        """The steps that read each step. None stands for the model's output."""
        readers: dict[Step, list[Step | None]] = {step: [] for step in self.steps}
        for step in self.steps:
            for source in step.sources:
                readers[source].append(step)
        for step in self.outputs:
            readers[step].append(None)
        return readers

    @cached_property
    def signature(self) -> Hashable:
        """A value that is equal for graphs with the same layers, names, wiring and outputs."""
        return self._named.signature(), self.structure
