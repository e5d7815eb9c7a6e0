"""Finding layers and blocks by node, name, glob or kind."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from nnkit.errors import BadTypeError, BadValueError, listing, suggestion
from nnkit.graph.graph import Graph, Step
from nnkit.graph.kinds import BUILT_IN
from nnkit.graph.naming import Name, matching, prefixes
from nnkit.graph.nodes import Node

Selector = str | Node | Callable[..., object] | Sequence[str | Node | Callable[..., object]]


class Selected(NamedTuple):
    """A layer or a block that a selector matches."""

    last: Step  # gives its result
    first: Step  # takes its input
    depth: int = 0  # how many of the scopes around `last` belong to the block

    @property
    def name(self) -> str:
        return str(Name(prefixes(self.last.owner)[-1 - self.depth], self.last.use))


def _block_matches(graph: Graph, name: str) -> list[Selected]:
    """One match for each use of the block with this name."""
    inside = {step for step in graph.steps if name in prefixes(step.owner)[:-1]}
    read_inside = {source for step in inside for source in step.sources if source.use == step.use}
    results: dict[int, list[Step]] = defaultdict(list)
    for step in graph.steps:
        if step in inside and step not in read_inside:
            results[step.use].append(step)
    found = []
    for last, *others in results.values():
        if others:
            names = listing(step.name for step in [last, *others])
            raise BadValueError(f"The block {name!r} has several results: {names}. Name one.")
        first = last
        while first.sources and first.sources[0] in inside and first.sources[0].use == last.use:
            first = first.sources[0]
        found.append(Selected(last, first, last.owner.count("/") - name.count("/")))
    return found


def find(graph: Graph, target: str | Node) -> Step:
    """The step that gives the value of a node, or of the layer or block with this name."""
    if isinstance(target, Node):
        if target not in graph:
            raise BadValueError(
                f"{target!r} is not part of this model. Surgery makes new nodes: refer to layers by name."
            )
        return graph.step(target)
    if not isinstance(target, str):
        raise BadTypeError(f"Expected a layer's name or a node, got {target!r}.")
    if target in graph.by_name:
        return graph.by_name[target]
    if blocks := _block_matches(graph, target):
        return blocks[0].last
    raise BadValueError(
        f"No layer or block is named {target!r}. {suggestion(target, graph.by_name)}"
    )


def select(graph: Graph, selector: Selector) -> list[Selected]:
    """What a node, name, glob or kind (such as `nk.dropout`) matches, or a list of these.

    The name of a shared layer matches all its uses. Globs and kinds leave out inputs.
    """
    if isinstance(selector, tuple | list):
        return [match for part in selector for match in select(graph, part)]
    layers = [step for step in graph.steps if not (step.is_input or step.is_control)]
    if isinstance(selector, Node):
        steps = [find(graph, selector)]
    elif isinstance(selector, str):
        steps = [step for step in graph.steps if selector in (step.owner, step.name)]
        if not steps and (blocks := _block_matches(graph, selector)):
            return blocks
        if not steps:
            owners = matching([selector], [step.owner for step in layers], "layer")
            steps = [step for step in layers if step.owner in owners]
    else:
        definition = getattr(selector, "definition", None)  # a wrapper around a built-in has none
        name = getattr(selector, "__name__", selector)
        kind = definition.kind if definition else f"{BUILT_IN}{name}"
        steps = [step for step in layers if step.kind == kind]
        if not steps:
            kinds = listing(dict.fromkeys(step.layer.short_kind for step in layers))
            raise BadValueError(f"The model has no layer of the kind {kind!r}, only {kinds}.")
    return [Selected(step, step) for step in steps]
