"""Giving the translated nodes their names, blocks and weights, after the module's own.

While a program is translated, each node's scope is an `Origin`: the module and the parameters that
it came from. `assemble` then turns a module that became one layer into that layer's name, and any
other module into a block.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from nnkit.compiler.state import ModelState, from_leaves
from nnkit.errors import BadValueError
from nnkit.graph.graph import Graph
from nnkit.graph.nodes import Model, Node
from nnkit.graph.scopes import Construct, Scope, Slot, Tie, current_scope, in_scope
from nnkit.graph.surgery import copy_model
from nnkit.graph.traversal import postorder
from nnkit.interop.fx_nodes import Path
from nnkit.layers.linear import parameter
from nnkit.layers.shapes import transpose

Layout = tuple[int, ...] | str  # an order of a parameter's axes, or the name of another arrangement


@dataclass(frozen=True, eq=False)
class TorchParameter:
    paths: tuple[Path, ...]  # several, where modules share it
    value: np.ndarray
    trainable: bool

    def leaf(self, axes: Sequence[int]) -> "Leaf":
        group = "params" if self.trainable else "frozen"
        return Leaf(self.value.transpose(axes), self, tuple(axes), group)


class Leaf(NamedTuple):
    """A leaf of the model's state, and the tensor that it is made from."""

    value: np.ndarray
    source: Hashable  # a `TorchParameter`, or what identifies a buffer
    layout: Layout
    group: str


@dataclass(frozen=True, eq=False, repr=False)
class Origin(Scope):
    """Where a node came from. It is the node's scope until `assemble`."""

    parent: Scope | None = None
    construct: Construct = Construct.BLOCK
    path: Path = ()
    call: str = ""  # tells apart the calls of one module
    is_auxiliary: bool = False  # it only prepares a value for a layer, or picks from its results
    is_parameter: bool = False  # it is a parameter on its own, outside any layer
    in_inference: bool = False  # it stays in eval mode when the model trains
    leaves: Mapping[str, Leaf] = field(default_factory=dict)


def current_origin() -> Origin:
    return cast(Origin, current_scope())


def origin(**changes: Any) -> AbstractContextManager[None]:
    """Change the origin of the nodes that are made meanwhile."""
    return in_scope(replace(current_origin(), **changes))


def auxiliary() -> AbstractContextManager[None]:
    """The nodes made meanwhile do not count as layers of their module, and never take its name."""
    return origin(is_auxiliary=True, leaves={})


def _single_layer_modules(origins: Sequence[Origin]) -> set[Path]:
    """The modules that have no module within, and made one layer in each call."""
    outer = {each.path[:end] for each in origins for end in range(len(each.path))}
    outer |= {each.path for each in origins if each.is_parameter}
    counts = Counter((each.path, each.call) for each in origins if not each.is_auxiliary)
    several = {path for (path, _), count in counts.items() if count > 1}
    return {path for path, _ in counts} - several - outer - {()}


class _Namer:
    """Copies nodes into their final scopes, under unique names."""

    def __init__(self, origins: Sequence[Origin], inputs: set[str]) -> None:
        self._single_layers = _single_layer_modules(origins)
        self._scopes: dict[Path, Scope | None] = {(): None}
        self._names: dict[Path, set[str]] = defaultdict(set, {(): inputs})
        self._held: dict[Hashable, Leaf] = {}  # each parameter as the first layer holds it
        for leaf in (x for each in origins if not each.is_parameter for x in each.leaves.values()):
            self._held.setdefault(leaf.source, leaf)
        self.holders: dict[Hashable, tuple[Node, Origin]] = {}  # by a layer and its weights

    def _scope(self, path: Path) -> Scope | None:
        if path not in self._scopes:
            self._scopes[path] = Scope(self._scope(path[:-1]), Construct.BLOCK, path[-1])
        return self._scopes[path]

    def _unique(self, path: Path, name: str) -> str:
        taken = self._names[path]
        choices = [name, *(f"{name}_{count + 1}" for count in range(len(taken)))]
        name = next(choice for choice in choices if choice not in taken)
        taken.add(name)
        return name

    def _named(self, node: Node, origin: Origin) -> Node:
        path, name = origin.path, node.layer.name
        if path in self._single_layers:
            path, name = path[:-1], name if origin.is_auxiliary else path[-1]
        scope = self._scope(path)
        if origin.in_inference:
            scope = Scope(scope, Construct.INFERENCE)
        weights = tuple((key, leaf.source, leaf.layout) for key, leaf in origin.leaves.items())
        identity = replace(node.layer, name=None), weights
        if identity in self.holders:  # the module is called again, and shares its weights
            first, _ = self.holders[identity]
            return replace(node, layer=first.layer, scope=scope, slot=first.slot)
        layer = replace(node.layer, name=name and self._unique(path, name))
        node = replace(node, layer=layer, scope=scope, slot=Slot())
        if weights:
            self.holders[identity] = node, origin
        return node

    def copy(self, node: Node) -> Node:
        """A parameter that is used on its own, and that a layer holds too, is tied to that layer's."""
        origin = cast(Origin, node.scope)
        held = self._held.get(origin.leaves["value"].source) if origin.is_parameter else None
        if held is None:
            return self._named(node, origin)
        if isinstance(held.layout, str):
            name = ".".join(cast(TorchParameter, held.source).paths[0])
            raise BadValueError(
                f"The parameter {name!r} is used both by its layer, which holds it in another form, "
                "and on its own. Import the layer alone."
            )
        view = parameter(held.value.shape, name=node.layer.name)
        view = self._named(view, replace(origin, leaves={"value": held}))
        if held.layout == tuple(sorted(held.layout)):
            return view
        with in_scope(view.scope):
            return transpose(tuple(np.argsort(held.layout).tolist()))(view)


def assemble(outputs: Model) -> tuple[Model, ModelState]:
    """The model and its state. The first layer with a parameter holds it; the others are tied."""
    nodes = postorder(jax.tree.leaves(outputs), lambda node: node.sources)
    copies = {id(node): node for node in nodes if node.scope is None}  # the inputs
    nodes = [node for node in nodes if node.scope is not None]
    inputs = {str(node.layer.name) for node in copies.values()}
    namer = _Namer([cast(Origin, node.scope) for node in nodes], inputs)
    for node in nodes:
        sources = tuple(copies[id(source)] for source in node.sources)
        copies[id(node)] = namer.copy(replace(node, sources=sources))
    graph = Graph(jax.tree.map(lambda node: copies[id(node)], outputs))

    leaves: dict[str, tuple[str, jax.Array]] = {}
    ties: dict[str, Tie] = {}
    paths: dict[Hashable, str] = {}
    for node, origin in sorted(namer.holders.values(), key=lambda holder: holder[1].is_parameter):
        for name, (value, source, layout, group) in origin.leaves.items():
            path = f"{graph.step(node).owner}/{name}"
            if (source, layout) in paths:
                ties[path] = Tie(paths[source, layout], False)
            elif (source, layout[::-1]) in paths:
                ties[path] = Tie(paths[source, layout[::-1]], True)
            else:
                paths[source, layout] = path
                leaves[path] = group, jnp.asarray(np.asarray(value, order="C"))
    return copy_model(graph, ties=ties) if ties else graph.model, from_leaves(leaves, ())
