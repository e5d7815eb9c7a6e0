"""Finding layers and blocks by node, name, glob or kind."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from nnkit.errors import BadTypeError, BadValueError, listing, suggestion
from nnkit.graph.analysis import Graph, Step
from nnkit.graph.kinds import BUILT_IN
from nnkit.graph.layout import Name
from nnkit.graph.naming import matching, prefixes
from nnkit.graph.nodes import Node

Selector = str | Node | Callable[..., object] | Sequence[str | Node | Callable[..., object]]


class Span(NamedTuple):
    """A layer or a block: the step that gives its result, and the one that takes its input."""

    last: Step
    first: Step
    depth: int = 0  # how many of the scopes around `last` belong to the block

    @property
    def name(self) -> str:
        return str(Name(prefixes(self.last.owner)[-1 - self.depth], self.last.use))


def _block_spans(graph: Graph, name: str) -> list[Span]:
    """One span for each use of the block."""
    inside = {step for step in graph.steps if name in prefixes(step.owner)[:-1]}
    fed = {source for step in inside for source in step.sources if source.use == step.use}
    ends: dict[int, list[Step]] = defaultdict(list)
    for step in graph.steps:
        if step in inside and step not in fed:
            ends[step.use].append(step)
    spans = []
    for last, *others in ends.values():
        if others:
            names = listing(step.name for step in [last, *others])
            raise BadValueError(f"The block {name!r} has several results: {names}. Name one.")
        first = last
        while first.sources and first.sources[0] in inside and first.sources[0].use == last.use:
            first = first.sources[0]
        spans.append(Span(last, first, last.owner.count("/") - name.count("/")))
    return spans


def _of_node(graph: Graph, node: Node) -> Step:
    if node not in graph:
        raise BadValueError(
            f"{node!r} is not part of this model. Surgery makes new nodes: refer to layers by name."
        )
    return graph.step(node)


def find(graph: Graph, target: str | Node) -> Step:
    """The step that a node, a layer's name or a block's name stands for."""
    if isinstance(target, Node):
        return _of_node(graph, target)
    if not isinstance(target, str):
        raise BadTypeError(f"Expected a layer's name or a node, got {target!r}.")
    if target in graph.by_name:
        return graph.by_name[target]
    if spans := _block_spans(graph, target):
        return spans[0].last
    raise BadValueError(
        f"No layer or block is named {target!r}. {suggestion(target, graph.by_name)}"
    )


def select(graph: Graph, selector: Selector) -> list[Span]:
    """What a node, name, glob or kind (such as `nk.dropout`) matches, or a list of these.

    The name of a shared layer matches all its uses. Globs and kinds leave out inputs.
    """
    if isinstance(selector, tuple | list):
        return [span for part in selector for span in select(graph, part)]
    layers = [step for step in graph.steps if not (step.is_input or step.is_control)]
    if isinstance(selector, Node):
        steps = [_of_node(graph, selector)]
    elif isinstance(selector, str):
        steps = [step for step in graph.steps if selector in (step.owner, step.name)]
        if not steps and (spans := _block_spans(graph, selector)):
            return spans
        if not steps:
            owners = matching([selector], [step.owner for step in layers], "layer")
            steps = [step for step in layers if step.owner in owners]
    else:
        definition = getattr(selector, "definition", None)
        kind = (
            definition.kind
            if definition
            else f"{BUILT_IN}{getattr(selector, '__name__', selector)}"
        )
        steps = [step for step in layers if step.kind == kind]
        if not steps:
            kinds = listing(dict.fromkeys(step.layer.short_kind for step in layers))
            raise BadValueError(f"The model has no layer of the kind {kind!r}, only {kinds}.")
    return [Span(step, step) for step in steps]
