"""Copies of a graph: with its names pinned, or applied to new nodes."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax

from nnkit.errors import BadTypeError, BadValueError, listing
from nnkit.graph.analysis import Form, Graph, Step, Tie
from nnkit.graph.nodes import Combinator, Fragment, Model, Node
from nnkit.graph.primitives import INPUT
from nnkit.graph.scopes import Scope, Slot, current_scope, lineage, shared_slot

Edit = Callable[[Step, Node], Node]


def _scope_copier(
    copies: dict[Scope | None, Scope | None], names: Mapping[Scope, str]
) -> Callable[[Scope | None], Scope | None]:
    def copy(scope: Scope | None) -> Scope | None:
        for old in lineage(scope):
            if old not in copies:
                copies[old] = replace(old, parent=copies[old.parent], name=names.get(old, old.name))
        return copies[scope]

    return copy


def pinned_nodes(
    graph: Graph,
    edit: Edit = lambda _, node: node,
    ties: Mapping[str, Tie] | None = None,
    forms: Mapping[str, Form] | None = None,
) -> dict[Step, Node]:
    """A copy of each node that keeps its name in any later graph.

    `edit` sees each copy in graph order, and returns the node that is to stand for it.
    """
    known = sorted((graph.owners - graph.inputs.keys()) | graph.retired)
    links = sorted((view, *tie) for view, tie in (graph.ties if ties is None else ties).items())
    stored = [
        (path, *own) for path, own in (graph.forms if forms is None else forms).items() if any(own)
    ]
    home = Scope(None, "pinned", options={"known": known, "ties": links, "forms": stored})
    copy_scope = _scope_copier({None: None}, graph.scope_names)
    slots = {owner: Slot(owner, home) for owner in graph.owners}
    copies: dict[Step, Node] = {}
    for step in graph.steps:
        node = step.node
        if step.kind != INPUT:
            sources = tuple(copies[source] for source in step.sources)
            scope = copy_scope(node.scope)
            node = replace(node, sources=sources, scope=scope, slot=slots[step.owner], use=step.use)
        copies[step] = edit(step, node)
    return copies


def pinned(graph: Graph, edit: Edit = lambda _, node: node, **changes: Any) -> Model:
    """The model of `pinned_nodes`."""
    copies = pinned_nodes(graph, edit, **changes)
    return jax.tree.unflatten(graph.structure, [copies[step] for step in graph.outputs])


def _bound_inputs(graph: Graph, args: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Node]:
    required = [name for name, step in graph.inputs.items() if not step.layer.options["optional"]]
    if len(args) == 1 and isinstance(args[0], Mapping):
        named = {**args[0], **named}
    elif len(args) == 1 and len(free := [name for name in required if name not in named]) == 1:
        named = {free[0]: args[0], **named}
    elif args:
        raise BadTypeError(f"Give this model's inputs by name: {listing(graph.inputs)}.")
    named = {name: node for name, node in named.items() if node is not None}
    if not set(required) <= named.keys() <= graph.inputs.keys():
        raise BadValueError(f"Expected the inputs {listing(graph.inputs)}, got {listing(named)}.")
    if not all(isinstance(node, Node) for node in named.values()):
        raise BadTypeError(f"Each input must be one node, got {named!r}.")
    return named


def as_fragment(model: Model) -> Fragment:
    """A fragment that applies a whole model to new nodes, with fresh weights each time.

    Give it a node for the one required input, or nodes by input name. An optional input that is
    left out stays an input. Names that are pinned are kept, within the current block.
    """
    graph = Graph(model)
    around = [None, *lineage(current_scope())]

    def expand(*args: Any, **named: Any) -> Any:
        given = _bound_inputs(graph, args, named)
        copy_scope = _scope_copier(dict.fromkeys(around, current_scope()), {})
        slots: dict[Slot, Slot] = {}
        copies: dict[Step, Node] = {}
        for step in graph.steps:
            node, old = step.node, step.node.slot
            if step.kind == INPUT:
                copies[step] = given.get(step.name, node)
                continue
            fresh = slots.setdefault(old, Slot(old.name, old.home and copy_scope(old.home)))
            copies[step] = replace(
                node,
                sources=tuple(copies[source] for source in step.sources),
                scope=copy_scope(node.scope),
                slot=shared_slot(step.kind, fresh),
            )
        return jax.tree.unflatten(graph.structure, [copies[step] for step in graph.outputs])

    return Combinator("as_fragment", expand)
