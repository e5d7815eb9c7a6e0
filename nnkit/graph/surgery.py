"""Copying, cutting and rewiring models. A model never changes: each function makes a new one.

Copies keep their layers' names, so the state of the original serves them too.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial

import jax

from nnkit import checks
from nnkit.errors import BadTypeError, BadValueError, listing, suggestion
from nnkit.graph.graph import Graph, Step
from nnkit.graph.nodes import Combinator, Fragment, FragmentLike, Model, Node, apply, check_fragment
from nnkit.graph.primitives import input
from nnkit.graph.scopes import (
    Construct,
    GraphMetadata,
    Scope,
    SharedSlots,
    Slot,
    Tie,
    current_scope,
    in_scope,
    lineage,
    shared_slot,
    sharing,
)
from nnkit.graph.selection import Selector, find, select
from nnkit.graph.weights import WeightFormat

Edit = Callable[[Step, Node], Node]  # from a step and its copy to the node that is to stand for it


def _copy_scope(
    scope: Scope | None,
    copies: dict[Scope | None, Scope | None],
    names: Mapping[Scope, str],
    constructs: Mapping[Scope, Construct],
    recomputed: Collection[Scope] = (),
) -> Scope | None:
    """A scope's entry in `copies`. New entries take the name and the construct given for them."""
    for old in lineage(scope):
        if old not in copies:
            construct, name = constructs.get(old, old.construct), names.get(old, old.name)
            copies[old] = Scope(copies[old.parent], construct, name, old.metadata)
            if old in recomputed:
                copies[old] = Scope(copies[old], Construct.REMAT)
    return copies[scope]


def copy_nodes(
    graph: Graph,
    edit: Edit = lambda _, node: node,
    ties: Mapping[str, Tie] | None = None,
    formats: Mapping[str, WeightFormat] | None = None,
    constructs: Mapping[Scope, Construct] | None = None,
    recomputed: Collection[Scope] = (),
) -> dict[Step, Node]:
    """A copy of each node with its name pinned, so that it keeps that name in any later graph.

    `edit` sees each copy in graph order. `ties` and `formats` replace the graph's, and `constructs`
    changes what some scopes stand for. All that is in a `recomputed` scope goes under a remat.
    """
    names = (graph.owners - graph.inputs.keys()) | graph.retired
    ties = graph.ties if ties is None else ties
    formats = graph.formats if formats is None else formats
    not_plain = tuple(item for item in formats.items() if item[1].suffixes)
    metadata = GraphMetadata(tuple(sorted(names)), tuple(sorted(ties.items())), not_plain)
    home = Scope(None, Construct.PINNED, metadata=metadata)
    slots = {
        step.owner: Slot(step.owner, home, step.node.slot.original or step.node.slot)
        for step in graph.steps
    }
    scopes: dict[Scope | None, Scope | None] = {None: None}
    copies: dict[Step, Node] = {}
    for step in graph.steps:
        node = step.node
        if not step.is_input:
            node = dataclasses.replace(
                node,
                sources=tuple(copies[source] for source in step.sources),
                scope=_copy_scope(
                    node.scope, scopes, graph.scope_names, constructs or {}, recomputed
                ),
                slot=slots[step.owner],
                use=step.use,
            )
        copies[step] = edit(step, node)
    return copies


def copy_model(
    graph: Graph,
    edit: Edit = lambda _, node: node,
    ties: Mapping[str, Tie] | None = None,
    formats: Mapping[str, WeightFormat] | None = None,
    constructs: Mapping[Scope, Construct] | None = None,
    recomputed: Collection[Scope] = (),
) -> Model:
    """The model that ends in the outputs of `copy_nodes`."""
    copies = copy_nodes(graph, edit, ties, formats, constructs, recomputed)
    return jax.tree.unflatten(graph.structure, [copies[step] for step in graph.outputs])


def _bind_inputs(
    graph: Graph, args: tuple[object, ...], named: dict[str, object]
) -> dict[str, Node]:
    """The nodes that a model is applied to, by the name of the input that each stands for."""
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


def _apply_model(model: Model, around: list[Scope], /, *args: object, **named: object) -> Model:
    """A copy of a model on new inputs, with fresh weights, in the current scope.

    `around` are the scopes that `as_fragment` was called in, which are not copied.
    """
    graph = Graph(model)
    given = _bind_inputs(graph, args, named)
    scopes: dict[Scope | None, Scope | None] = dict.fromkeys([None, *around], current_scope())
    slots: dict[Slot, Slot] = {}
    copies: dict[Step, Node] = {}
    for step in graph.steps:
        if step.is_input:
            copies[step] = given.get(step.name, step.node)
            continue
        old = step.node.slot
        home = old.home and _copy_scope(old.home, scopes, {}, {})
        fresh = slots.setdefault(old, Slot(old.name, home, former=step.owner))
        copies[step] = dataclasses.replace(
            step.node,
            sources=tuple(copies[source] for source in step.sources),
            scope=_copy_scope(step.node.scope, scopes, {}, {}),
            slot=shared_slot(step.kind, fresh),
        )
    return jax.tree.unflatten(graph.structure, [copies[step] for step in graph.outputs])


def as_fragment(model: Model) -> Fragment:
    """A fragment that applies a whole model to new nodes, with fresh weights each time.

    Give it a node for the one required input, or nodes by input name. An optional input that is
    left out stays an input. Names that are pinned are kept, within the current block.
    """
    Graph(model)  # refuses a bad model now
    return Combinator("as_fragment", partial(_apply_model, model, lineage(current_scope())))


def extract(
    model: Model,
    outputs: object = None,
    inputs: str | Node | Sequence[str | Node] | Mapping[str, str | Node] | None = None,
) -> Model:
    """The part of a model that computes `outputs`, starting from the results of `inputs`.

    Both are nodes, or names of layers or blocks; `outputs` may be a dict or tuple of them, and
    defaults to the model's. Each of `inputs` becomes an input of that name or, in a dict, of
    its key. The part's `predict` takes the whole model's state.

    >>> model = nk.input("x", (None, 4)) >> nk.dense(8) >> nk.relu() >> nk.dense(2)
    >>> _, features = nk.build(nk.extract(model, "relu_0"))
    >>> features(nk.build(model)[0](0), jnp.ones((3, 4))).shape
    (3, 8)
    """
    graph = Graph(model)
    if not isinstance(inputs, Mapping):
        targets = jax.tree.leaves(inputs)
        inputs = {t if isinstance(t, str) else find(graph, t).name: t for t in targets}
    cuts = {find(graph, target): name for name, target in inputs.items()}

    def cut(step: Step, node: Node) -> Node:
        if step not in cuts:
            return node
        return input(cuts[step], **step.layer.options) if step.is_input else input(cuts[step])

    copies = copy_nodes(graph, cut)
    part = jax.tree.map(
        lambda target: copies[find(graph, target)], model if outputs is None else outputs
    )
    if unused := set(cuts.values()) - Graph(part).inputs.keys():
        raise BadValueError(f"The outputs do not depend on the inputs {listing(sorted(unused))}.")
    return part


def _outer_scope(scope: Scope | None, depth: int) -> Scope | None:
    """The scope that lies `depth` named scopes further out."""
    while depth and scope is not None:
        depth -= scope.construct.is_named
        scope = scope.parent
    return scope


def substitute(model: Model, where: Selector, change: Callable[[Node, Node, str], object]) -> Model:
    """Put `change(last node, first node, name)` in place of each layer or block that matches."""
    graph = Graph(model)
    matches = {match.last: match for match in select(graph, where)}
    copies: dict[Step, Node] = {}
    shared: dict[str, SharedSlots] = defaultdict(SharedSlots)

    def edit(step: Step, node: Node) -> Node:
        copies[step] = node
        if (match := matches.get(step)) is None:
            return node
        if step.is_control and not match.depth:
            raise BadValueError(f"{step} is part of a loop or branch: name the block around it.")
        with in_scope(_outer_scope(node.scope, match.depth)), sharing(shared[step.owner]):
            result = change(node, copies[match.first], match.name)
        if not isinstance(result, Node):
            raise BadTypeError(f"What takes the place of {step} must be one node, got {result!r}.")
        return result

    return copy_model(Graph(copy_model(graph, edit)))  # the second copy pins the new layers' names


def _arguments(node: Node) -> tuple[tuple[Model, ...], dict[str, Model]]:
    args, named = jax.tree.unflatten(node.wiring, node.sources)
    if not args:
        raise BadValueError(
            f"{node.layer} has no input, so nothing can take its place or precede it."
        )
    return args, named


def replace(model: Model, where: Selector, fragment: FragmentLike) -> Model:
    """Put `fragment` in place of the layers or blocks that `where` matches.

    `where` is a name, a glob, a node, a kind such as `nk.relu`, or a list of these. The fragment
    gets a layer's arguments, or a block's input. What replaces a shared layer is shared too.

    Weights go by name. New layers are given names that the model has never used, so `start=` makes
    fresh weights for them; one that you give the old layer's name keeps that layer's weights.
    """
    check_fragment(fragment)

    def change(last: Node, first: Node, _: str) -> object:
        args, named = _arguments(first)
        return apply(fragment, *args, **named) if first is last else apply(fragment, args[0])

    return substitute(model, where, change)


def remove(model: Model, where: Selector) -> Model:
    """Drop what `where` matches, as in `replace`, and pass each one's first input on."""
    return substitute(model, where, lambda _, first, __: _arguments(first)[0][0])


def insert(
    model: Model,
    fragment: FragmentLike,
    *,
    after: Selector | None = None,
    before: Selector | None = None,
) -> Model:
    """Apply `fragment` to the result of each match of `after`, or the input of each of `before`."""
    check_fragment(fragment)
    if after is not None and before is None:
        return substitute(model, after, lambda last, *_: apply(fragment, last))
    if before is None or after is not None:
        raise BadTypeError("insert takes exactly one of after= and before=.")

    def change(last: Node, first: Node, _: str) -> Node:
        if first is not last:
            raise BadValueError(
                "before= takes layers. For a block, use after= with what precedes it."
            )
        args, named = _arguments(last)
        sources, wiring = jax.tree.flatten(((apply(fragment, args[0]), *args[1:]), named))
        return dataclasses.replace(last, sources=tuple(sources), wiring=wiring)

    return substitute(model, before, change)


def tie(model: Model, view: str, target: str, *, transpose: bool = False) -> Model:
    """Make the parameter `view` a view of `target`, both given as `layer/leaf`.

    The state then holds only `target`, which gets the gradients of both.
    """
    graph = Graph(model)
    checks.flags(transpose=transpose)
    for path in (view, target):
        if not isinstance(path, str) or graph.owner_of(path.rpartition("/")[0]) not in graph.owners:
            hint = suggestion(str(path).rpartition("/")[0] or path, sorted(graph.owners))
            raise BadValueError(f"{path!r} is not the layer/leaf path of a weight. {hint}")
    if view in graph.ties:
        raise BadValueError(f"{view!r} is already tied to {graph.ties[view].target!r}.")
    # Ties form no chains: each view points at the parameter that the state holds.
    stored = graph.ties.get(target, Tie(target, False))
    if stored.target == view:
        raise BadValueError(f"{view!r} cannot be a view of itself.")
    new = Tie(stored.target, stored.transpose != transpose)
    ties = {
        other: Tie(new.target, old.transpose != new.transpose) if old.target == view else old
        for other, old in graph.ties.items()
    }
    return copy_model(graph, ties={**ties, view: new})
