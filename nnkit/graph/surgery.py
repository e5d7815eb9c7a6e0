"""Cutting and rewiring. Each function returns a new model whose layers keep their names."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace as changed

import jax

from nnkit import checks
from nnkit.errors import BadTypeError, BadValueError, listing, suggestion
from nnkit.graph.analysis import Graph, Step
from nnkit.graph.copying import pinned, pinned_nodes
from nnkit.graph.nodes import FragmentLike, Model, Node, apply, check_fragment
from nnkit.graph.pins import Tie
from nnkit.graph.primitives import input
from nnkit.graph.scopes import Scope, Shares, only_within, sharing
from nnkit.graph.selection import Selector, Span, find, select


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

    copies = pinned_nodes(graph, cut)
    part = jax.tree.map(
        lambda target: copies[find(graph, target)], model if outputs is None else outputs
    )
    if unused := set(cuts.values()) - Graph(part).inputs.keys():
        raise BadValueError(f"The outputs do not depend on the inputs {listing(sorted(unused))}.")
    return part


def _around(scope: Scope | None, depth: int) -> Scope | None:
    while depth and scope is not None:
        depth -= scope.construct.is_named
        scope = scope.parent
    return scope


def operate(model: Model, where: Selector, change: Callable[[Node, Node, str], object]) -> Model:
    """Put `change(last node, first node, name)` in place of each match."""
    graph = Graph(model)
    spans: dict[Step, Span] = {span.last: span for span in select(graph, where)}
    copies: dict[Step, Node] = {}
    shares: dict[str, Shares] = defaultdict(Shares)

    def edit(step: Step, node: Node) -> Node:
        copies[step] = node
        if step not in spans:
            return node
        if step.is_control and not spans[step].depth:
            raise BadValueError(f"{step} is part of a loop or branch: name the block around it.")
        with only_within(_around(node.scope, spans[step].depth)), sharing(shares[step.owner]):
            result = change(node, copies[spans[step].first], spans[step].name)
        if not isinstance(result, Node):
            raise BadTypeError(f"What takes the place of {step} must be one node, got {result!r}.")
        return result

    return pinned(Graph(pinned(graph, edit)))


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

    return operate(model, where, change)


def remove(model: Model, where: Selector) -> Model:
    """Drop what `where` matches, as in `replace`, and pass each one's first input on."""
    return operate(model, where, lambda _, first, __: _arguments(first)[0][0])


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
        return operate(model, after, lambda last, *_: apply(fragment, last))
    if before is None or after is not None:
        raise BadTypeError("insert takes exactly one of after= and before=.")

    def change(last: Node, first: Node, _: str) -> Node:
        if first is not last:
            raise BadValueError(
                "before= takes layers. For a block, use after= with what precedes it."
            )
        args, named = _arguments(last)
        sources, wiring = jax.tree.flatten(((apply(fragment, args[0]), *args[1:]), named))
        return changed(last, sources=tuple(sources), wiring=wiring)

    return operate(model, before, change)


def tie(model: Model, view: str, target: str, *, transpose: bool = False) -> Model:
    """Make the parameter `view` a view of `target`, both given as `layer/leaf`.

    The state then holds only `target`, which gets the gradients of both.
    """
    graph = Graph(model)
    checks.flags(transpose=transpose)
    for path in (view, target):
        if not isinstance(path, str) or graph.owner_of(path.rpartition("/")[0]) not in graph.owners:
            layer = str(path).rpartition("/")[0] or path
            raise BadValueError(
                f"{path!r} is not the layer/leaf path of a weight. {suggestion(layer, sorted(graph.owners))}"
            )
    if view in graph.ties:
        raise BadValueError(f"{view!r} is already tied to {graph.ties[view].target!r}.")
    final = graph.ties.get(target, Tie(target, False))
    if final.target == view:
        raise BadValueError(f"{view!r} cannot be a view of itself.")
    link = Tie(final.target, final.transpose != transpose)
    ties = {
        other: Tie(link.target, old.transpose != link.transpose) if old.target == view else old
        for other, old in graph.ties.items()
    }
    return pinned(graph, ties={**ties, view: link})
