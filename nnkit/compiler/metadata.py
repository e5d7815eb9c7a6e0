"""What a state remembers of its model, where the names and shapes of its leaves do not say enough.

Weights go by name, and unnamed layers are counted in the order of the outputs. So `dense_1` may be
one head in one model, and another once an output is renamed. Where outputs have no keys, as in a
tuple, a head is known by when it was made and by its layers. And an adapter's leaves do not show the
`alpha` that they were trained with.
"""

import itertools
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar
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
Head = tuple[int, int]  # its place in the order of making, and a digest of its layers


class Metadata(NamedTuple):
    """Sorted pairs, which can be the static part of a pytree. Most states have none."""

    outputs: tuple[tuple[str, Outputs], ...] = ()  # for layers whose names follow their order
    alphas: tuple[tuple[str, float], ...] = ()  # by the path of each adapter's second leaf
    heads: tuple[tuple[str, Head], ...] = ()  # for the first kind, if outputs go by position

    @staticmethod
    def of(**fields: Mapping[str, Any]) -> "Metadata":
        return Metadata(**{name: tuple(sorted(pairs.items())) for name, pairs in fields.items()})

    def dicts(self) -> dict[str, dict[str, Any]]:
        """The inverse of `of`."""
        return {name: dict(pairs) for name, pairs in self._asdict().items()}

    def __or__(self, other: "Metadata") -> "Metadata":
        theirs = other.dicts()
        return Metadata.of(**{name: ours | theirs[name] for name, ours in self.dicts().items()})

    def _renamed(self, rename: Callable[[str], str | None]) -> "Metadata":
        def kept(values: dict[str, Any]) -> dict[str, Any]:
            return {new: value for key, value in values.items() if (new := rename(key))}

        return Metadata.of(**{name: kept(values) for name, values in self.dicts().items()})

    def under(self, scope: str) -> "Metadata":
        return self._renamed(lambda key: f"{scope}/{key}")

    def about(self, names: Collection[str]) -> "Metadata":
        """The part that concerns these layers and leaves."""
        return self._renamed(lambda key: key if key in names else None)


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


_sources, _owner = attrgetter("sources"), attrgetter("owner")


def _output_steps(graph: Graph) -> object:
    return jax.tree.unflatten(graph.structure, graph.outputs)


_ordered: WeakKeyDictionary[Graph, dict[str, Outputs]] = WeakKeyDictionary()


def _named_by_order(graph: Graph) -> dict[str, Outputs]:
    """The layers that another order of the outputs would rename, each with the outputs it feeds."""
    if len(graph.outputs) < 2:
        return {}
    if graph not in _ordered:
        roots = nodes_of(graph.model)
        layouts = [Layout(roots[::-1]), Layout([*roots[1:], roots[0]])]
        steps = [s for s in graph.steps if any(a.name(s.node).owner != s.owner for a in layouts)]
        fed = feeding(_output_steps(graph), _sources, _owner) if steps else {}
        _ordered[graph] = {step.owner: fed[step.owner] for step in steps}
    return _ordered[graph]


def outputs_fed(graph: Graph, layers: Collection[str]) -> dict[str, Outputs]:
    """The same for those of a state's `layers` that the order names, which may be in `ctx.call`."""
    fed = _named_by_order(graph)
    owners = {layer: graph.owner_of(layer) for layer in layers if fed}
    return {layer: fed[owner] for layer, owner in owners.items() if owner in fed}


def positional_heads(graph: Graph) -> dict[str, Head]:
    """The layers that the order of the outputs names, if some of those have only a position."""
    fed = _named_by_order(graph)
    paths = [path for path, _ in jax.tree.leaves_with_path(graph.model)] if fed else []
    if not any(isinstance(key, jax.tree_util.SequenceKey) for path in paths for key in path):
        return {}
    made = {step.owner: step.node.slot.serial for step in graph.steps if step.owner in fed}
    feeds = feeding(_output_steps(graph), _sources, _owner)
    texts: dict[Outputs, str] = defaultdict(str)
    for step in graph.steps:
        texts[feeds[step.owner]] += repr(step.layer)
    digests = {
        outputs: zlib.crc32(re.sub(" at 0x[0-9a-f]+", "", text).encode())
        for outputs, text in texts.items()
    }
    ranked = enumerate(sorted(made, key=made.__getitem__))
    return {owner: (rank, digests[fed[owner]]) for rank, owner in ranked}


def _alphas(graph: Graph) -> dict[str, float]:
    return {path + UP: form.alpha for path, form in graph.forms.items() if form.rank}


def graph_metadata(graph: Graph, layers: Collection[str]) -> Metadata:
    """That of a state of this model, which has weights for these layers."""
    return Metadata.of(
        outputs=outputs_fed(graph, layers), alphas=_alphas(graph), heads=positional_heads(graph)
    )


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


def _check_positions(then: Mapping[str, Head], graph: Graph) -> None:
    now = positional_heads(graph) if then else {}
    for a, b in itertools.combinations(sorted(then.keys() & now.keys()), 2):
        reordered = (then[a][0] < then[b][0]) != (now[a][0] < now[b][0])
        exchanged = then[a][1] == now[b][1] != now[a][1] == then[b][1]
        if reordered or exchanged:
            raise BadValueError(
                f"The heads of {a!r} and {b!r} have changed places since these weights were made, "
                "and unnamed layers are counted in the order of the outputs. Give each layer the "
                "name= that its weights have."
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
    _check_positions(dict(metadata.heads), graph)
    alphas = _alphas(graph)
    for path, alpha in metadata.alphas:
        if alphas.get(path, alpha) != alpha:
            raise BadValueError(
                f"The adapter of {path.removesuffix(UP)!r} was made with alpha={alpha:g}, but the "
                f"model has alpha={alphas[path]:g}. Pass alpha={alpha:g} to models.lora."
            )
