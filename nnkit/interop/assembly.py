"""The finished model: names and blocks after the module's own, shared weights, and the state.

A module that came to one layer gives it its name, and any other becomes a block.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np

from nnkit.compiler.state import ModelState, from_leaves
from nnkit.errors import BadValueError
from nnkit.graph.analysis import Graph
from nnkit.graph.copying import pinned
from nnkit.graph.nodes import Model, Node
from nnkit.graph.pins import Tie
from nnkit.graph.scopes import Construct, Scope, Slot, only_within
from nnkit.graph.traversal import postorder
from nnkit.interop.marks import Leaf, Mark, Parameter, Path
from nnkit.layers.parameters import parameter
from nnkit.layers.shapes import transpose


def _mark(node: Node) -> Mark:
    return cast(Mark, node.scope)


def _single_layers(nodes: Sequence[Node]) -> set[Path]:
    """The modules that have no module within, and made one layer in each call."""
    marks = [_mark(node) for node in nodes]
    outer = {mark.path[:end] for mark in marks for end in range(len(mark.path))}
    outer |= {mark.path for mark in marks if mark.is_bare}
    counts = Counter((mark.path, mark.call) for mark in marks if not mark.is_helper)
    several = {path for (path, _), count in counts.items() if count > 1}
    return {path for path, _ in counts} - several - outer - {()}


class _Assembly:
    def __init__(self, nodes: Sequence[Node], inputs: Sequence[str]) -> None:
        self._single = _single_layers(nodes)
        self._scopes: dict[Path, Scope | None] = {(): None}
        self._names: dict[Path, set[str]] = defaultdict(set, {(): set(inputs)})
        self._firsts: dict[Hashable, Node] = {}  # the first node with each set of weights
        self._layouts: dict[Hashable, Leaf] = {}  # how a layer holds each parameter
        for node in nodes:
            for leaf in () if _mark(node).is_bare else _mark(node).leaves.values():
                self._layouts.setdefault(leaf.source, leaf)
        self.holders: list[tuple[Node, Mark]] = []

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

    def _placed(self, node: Node, mark: Mark) -> Node:
        path = mark.path
        name = node.layer.name
        if path in self._single:
            name = name if mark.is_helper else path[-1]
            path = path[:-1]
        scope = self._scope(path)
        if mark.in_inference:
            scope = Scope(scope, Construct.INFERENCE)
        weights = tuple((key, leaf.source, leaf.form) for key, leaf in mark.leaves.items())
        identity = replace(node.layer, name=None), weights
        if first := self._firsts.get(identity):
            return replace(node, layer=first.layer, scope=scope, slot=first.slot)
        layer = replace(node.layer, name=name and self._unique(path, name))
        node = replace(node, layer=layer, scope=scope, slot=Slot())
        if weights:
            self._firsts[identity] = node
            self.holders.append((node, mark))
        return node

    def _bare(self, node: Node, mark: Mark) -> Node:
        """A parameter that a layer holds too is a view of that layer's."""
        source = mark.leaves["value"].source
        held = self._layouts.get(source)
        if held is None:
            return self._placed(node, mark)
        if isinstance(held.form, str):
            raise BadValueError(
                f"The parameter {'.'.join(cast(Parameter, source).paths[0])!r} is used both by its "
                "layer, which holds it in another form, and on its own. Import the layer alone."
            )
        view = parameter(held.value.shape, name=node.layer.name)
        view = self._placed(view, replace(mark, leaves={"value": held}))
        if held.form == tuple(sorted(held.form)):
            return view
        with only_within(view.scope):
            return transpose(tuple(np.argsort(held.form).tolist()))(view)

    def copy(self, node: Node, sources: tuple[Node, ...]) -> Node:
        mark = _mark(node)
        node = replace(node, sources=sources)
        return self._bare(node, mark) if mark.is_bare else self._placed(node, mark)


def _weights(graph: Graph, holders: Sequence[tuple[Node, Mark]]) -> tuple[Model, ModelState]:
    """The first layer that has a parameter holds it, and the others are tied to that one."""
    leaves: dict[str, tuple[str, jax.Array]] = {}
    ties: dict[str, Tie] = {}
    paths: dict[Hashable, str] = {}
    for node, mark in sorted(holders, key=lambda holder: holder[1].is_bare):
        for name, leaf in mark.leaves.items():
            path = f"{graph.step(node).owner}/{name}"
            if (leaf.source, leaf.form) in paths:
                ties[path] = Tie(paths[leaf.source, leaf.form], False)
            elif (leaf.source, leaf.form[::-1]) in paths:
                ties[path] = Tie(paths[leaf.source, leaf.form[::-1]], True)
            else:
                paths[leaf.source, leaf.form] = path
                leaves[path] = leaf.group, jnp.asarray(np.asarray(leaf.value, order="C"))
    return pinned(graph, ties=ties) if ties else graph.model, from_leaves(leaves, ())


def assembled(outputs: Model) -> tuple[Model, ModelState]:
    """The model and state of nodes that bear marks."""
    nodes = postorder(jax.tree.leaves(outputs), lambda node: node.sources)
    copies = {id(node): node for node in nodes if node.scope is None}
    inputs = [node.layer.name for node in copies.values()]
    nodes = [node for node in nodes if node.scope is not None]
    assembly = _Assembly(nodes, inputs)
    for node in nodes:
        copies[id(node)] = assembly.copy(node, tuple(copies[id(source)] for source in node.sources))
    model = jax.tree.map(lambda node: copies[id(node)], outputs)
    return _weights(Graph(model), assembly.holders)
