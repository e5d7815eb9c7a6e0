"""What a state remembers of its model, where the names and shapes of its leaves do not say enough.

Weights go by name, and unnamed layers are counted in the order of the outputs. So `dense_1` may be
one head in one model, and another once an output is renamed. And an adapter's leaves do not show
the `alpha` that they were trained with.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import jax

from nnkit.errors import BadValueError, listing
from nnkit.graph.analysis import Graph, Step
from nnkit.graph.layout import Layout
from nnkit.graph.nodes import nodes_of
from nnkit.graph.traversal import postorder
from nnkit.weights.low_rank import UP

T = TypeVar("T")
Outputs = tuple[str, ...]


class Metadata(NamedTuple):
    """Sorted pairs, which can be the static part of a pytree. Most states have none."""

    outputs: tuple[tuple[str, Outputs], ...] = ()  # for layers whose names follow their order
    alphas: tuple[tuple[str, float], ...] = ()  # by the path of each adapter's second leaf

    @staticmethod
    def of(outputs: Mapping[str, Outputs], alphas: Mapping[str, float]) -> "Metadata":
        return Metadata(tuple(sorted(outputs.items())), tuple(sorted(alphas.items())))

    def __or__(self, other: "Metadata") -> "Metadata":
        return Metadata.of(dict(self.outputs + other.outputs), dict(self.alphas + other.alphas))

    def under(self, scope: str) -> "Metadata":
        return Metadata(
            tuple((f"{scope}/{layer}", outputs) for layer, outputs in self.outputs),
            tuple((f"{scope}/{path}", alpha) for path, alpha in self.alphas),
        )

    def about(self, names: Collection[str]) -> "Metadata":
        """The part that concerns these layers and leaves."""
        return Metadata(
            tuple(pair for pair in self.outputs if pair[0] in names),
            tuple(pair for pair in self.alphas if pair[0] in names),
        )


NO_METADATA = Metadata()


def feeding(
    outputs: object, sources: Callable[[T], Iterable[T]], owner: Callable[[T], str]
) -> dict[str, Outputs]:
    """For each layer behind a tree of outputs, the keys of those that depend on it."""
    fed: dict[str, list[str]] = defaultdict(list)
    for path, root in jax.tree.leaves_with_path(outputs):
        key = jax.tree_util.keystr(path, simple=True, separator="/")
        for name in {owner(node) for node in postorder([root], sources)}:
            fed[name].append(key)
    return {name: tuple(keys) for name, keys in fed.items()}


_ordered: WeakKeyDictionary[Graph, dict[str, Outputs]] = WeakKeyDictionary()


def _named_by_order(graph: Graph) -> dict[str, Outputs]:
    """The layers that another order of the outputs would rename, each with the outputs it feeds."""
    if len(graph.outputs) < 2:
        return {}
    if graph not in _ordered:
        roots = nodes_of(graph.model)
        layouts = [Layout(roots[::-1]), Layout([*roots[1:], roots[0]])]
        steps = [s for s in graph.steps if any(a.name(s.node).owner != s.owner for a in layouts)]
        outputs = jax.tree.unflatten(
            graph.structure, graph.outputs if steps else [None] * len(roots)
        )
        fed = feeding(outputs, lambda step: step.sources, lambda step: step.owner)
        _ordered[graph] = {step.owner: fed[step.owner] for step in steps}
    return _ordered[graph]


def outputs_fed(graph: Graph, layers: Collection[str]) -> dict[str, Outputs]:
    """The same for those of a state's `layers` that the order names, which may be in `ctx.call`."""
    fed = _named_by_order(graph)
    owners = {layer: graph.owner_of(layer) for layer in layers if fed}
    return {layer: fed[owner] for layer, owner in owners.items() if owner in fed}


def _alphas(graph: Graph) -> dict[str, float]:
    return {path + UP: form.alpha for path, form in graph.forms.items() if form.rank}


def graph_metadata(graph: Graph, layers: Collection[str]) -> Metadata:
    """That of a state of this model, which has weights for these layers."""
    return Metadata.of(outputs_fed(graph, layers), _alphas(graph))


def _check_copies(graph: Graph, layers: Collection[str]) -> None:
    """A part that surgery copied keeps its names, so the model that it came from gets new ones."""
    owners = {step.node.slot: step.owner for step in graph.steps}
    pairs = {
        name: owners[slot.original] for slot, name in owners.items() if slot.original in owners
    }
    given = {graph.owner_of(layer) for layer in layers if pairs}
    if copies := {a: b for a, b in pairs.items() if a in given and b not in given}:
        raise BadValueError(
            f"The weights of {listing(copies)} would go to copies that surgery made, and the layers "
            f"that they were copied from are now called {listing(copies.values())}. Take all parts "
            'in one call, as in nk.extract(model, {"y": model, "features": "relu_0"}).'
        )


def _check_heads(made_for: Mapping[str, Outputs], graph: Graph, layers: Collection[str]) -> None:
    steps: dict[str | None, Step] = {step.owner: step for step in graph.steps if made_for}
    feeds = outputs_fed(graph, layers)
    keys_then = {key for keys in made_for.values() for key in keys}
    keys_now = {key for keys in _named_by_order(graph).values() for key in keys}
    for layer, then in made_for.items():
        step = steps.get(graph.owner_of(layer))
        if feeds.get(layer) == then:
            continue
        if step is not None and (former := step.node.slot.former) is not None:
            if not f"/{step.owner}".endswith(f"/{former}"):
                raise BadValueError(
                    f"The weights of {layer!r} would go to the layer that was {former!r} before "
                    "as_fragment: unnamed layers are counted in the order in which they are used. "
                    "Fix their names first, with nk.as_fragment(nk.extract(model))."
                )
        elif layer in feeds:
            kept = set(then) & keys_now
            if not kept or kept != set(feeds[layer]) & keys_then:
                raise BadValueError(
                    f"The weights of {layer!r} were made for the output {listing(then)}, and would "
                    f"go to {listing(feeds[layer])}: unnamed layers are counted in the order of the "
                    f"outputs. Give the layer that they are for name={layer.rpartition('/')[2]!r}, "
                    "and a new head a name of its own."
                )


def check_new_heads(
    metadata: Metadata, graph: Graph, given: Collection[str], new: Collection[str]
) -> None:
    """Raise if some unnamed heads are new, and the weights do not say which of the others they are."""
    doubtful = sorted(outputs_fed(graph, given).keys() - dict(metadata.outputs).keys())
    if doubtful and outputs_fed(graph, set(new) - set(given)):
        raise BadValueError(
            f"The weights of {listing(doubtful)} could belong to any of this model's unnamed heads, "
            "which are counted in the order of the outputs. Give each new head a name=."
        )


def check_made_for(metadata: Metadata, graph: Graph, layers: Collection[str]) -> None:
    """Raise if the weights of these layers would serve otherwise than they were made to."""
    _check_copies(graph, layers)
    _check_heads(dict(metadata.outputs), graph, layers)
    alphas = _alphas(graph)
    for path, alpha in metadata.alphas:
        if alphas.get(path, alpha) != alpha:
            raise BadValueError(
                f"The adapter of {path.removesuffix(UP)!r} was made with alpha={alpha:g}, but the "
                f"model has alpha={alphas[path]:g}. Pass alpha={alpha:g} to models.lora."
            )
