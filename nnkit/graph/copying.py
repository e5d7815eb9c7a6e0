"""Copies of a graph: with its names pinned, or applied to new nodes."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import jax

from nnkit.errors import BadTypeError, BadValueError, listing
from nnkit.graph.analysis import Graph, Step
from nnkit.graph.nodes import Combinator, Fragment, Model, Node
from nnkit.graph.pins import Form, Pins, Tie
from nnkit.graph.scopes import Construct, Scope, Slot, current_scope, lineage, shared_slot

Edit = Callable[[Step, Node], Node]


def _scope_copier(
    copies: dict[Scope | None, Scope | None],
    names: Mapping[Scope, str],
    constructs: Mapping[Scope, Construct],
) -> Callable[[Scope | None], Scope | None]:
    def copy(scope: Scope | None) -> Scope | None:
        for old in lineage(scope):
            if old not in copies:
                construct = constructs.get(old, old.construct)
                copies[old] = Scope(
                    copies[old.parent], construct, names.get(old, old.name), old.pins
                )
        return copies[scope]

    return copy


def pinned_nodes(
    graph: Graph,
    edit: Edit = lambda _, node: node,
    ties: Mapping[str, Tie] | None = None,
    forms: Mapping[str, Form] | None = None,
    constructs: Mapping[Scope, Construct] | None = None,
) -> dict[Step, Node]:
    """A copy of each node that keeps its name in any later graph.

    `edit` sees each copy in graph order, and returns the node that is to stand for it. The
    other arguments change the ties, the forms of weights, and what some scopes stand for.
    """
    known = (graph.owners - graph.inputs.keys()) | graph.retired
    ties = graph.ties if ties is None else ties
    forms = graph.forms if forms is None else forms
    stored = tuple((path, form) for path, form in forms.items() if any(form))
    pins = Pins(tuple(sorted(known)), tuple(sorted(ties.items())), stored)
    home = Scope(None, Construct.PINNED, pins=pins)
    copy_scope = _scope_copier({None: None}, graph.scope_names, constructs or {})
    slots = {
        step.owner: Slot(step.owner, home, step.node.slot.original or step.node.slot)
        for step in graph.steps
    }
    copies: dict[Step, Node] = {}
    for step in graph.steps:
        node = step.node
        if not step.is_input:
            sources = tuple(copies[source] for source in step.sources)
            scope = copy_scope(node.scope)
            node = replace(node, sources=sources, scope=scope, slot=slots[step.owner], use=step.use)
        copies[step] = edit(step, node)
    return copies


def pinned(
    graph: Graph,
    edit: Edit = lambda _, node: node,
    ties: Mapping[str, Tie] | None = None,
    forms: Mapping[str, Form] | None = None,
    constructs: Mapping[Scope, Construct] | None = None,
) -> Model:
    """The model of `pinned_nodes`."""
    copies = pinned_nodes(graph, edit, ties, forms, constructs)
    return jax.tree.unflatten(graph.structure, [copies[step] for step in graph.outputs])


def _bound_inputs(
    graph: Graph, args: tuple[object, ...], named: dict[str, object]
) -> dict[str, Node]:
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
    nodes = {name: node for name, node in named.items() if isinstance(node, Node)}
    if len(nodes) < len(named):
        raise BadTypeError(f"Each input must be one node, got {named!r}.")
    return nodes


def _applied(model: Model, around: list[Scope], /, *args: object, **named: object) -> Model:
    """A copy of the model on new inputs. The scopes `around` it give way to the current one."""
    graph = Graph(model)
    given = _bound_inputs(graph, args, named)
    copy_scope = _scope_copier(dict.fromkeys([None, *around], current_scope()), {}, {})
    slots: dict[Slot, Slot] = {}
    copies: dict[Step, Node] = {}
    for step in graph.steps:
        if step.is_input:
            copies[step] = given.get(step.name, step.node)
            continue
        old = step.node.slot
        fresh = slots.setdefault(
            old, Slot(old.name, old.home and copy_scope(old.home), former=step.owner)
        )
        copies[step] = replace(
            step.node,
            sources=tuple(copies[source] for source in step.sources),
            scope=copy_scope(step.node.scope),
            slot=shared_slot(step.kind, fresh),
        )
    return jax.tree.unflatten(graph.structure, [copies[step] for step in graph.outputs])


def as_fragment(model: Model) -> Fragment:
    """A fragment that applies a whole model to new nodes, with fresh weights each time.

    Give it a node for the one required input, or nodes by input name. An optional input that is
    left out stays an input. Names that are pinned are kept, within the current block.
    """
    Graph(model)  # refuses a bad model now
    return Combinator("as_fragment", partial(_applied, model, lineage(current_scope())))
