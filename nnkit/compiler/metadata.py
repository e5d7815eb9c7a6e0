"""What a state records of its model, and the checks that its weights reach the right layers.

Weights find their layers by name, but unnamed layers are numbered in the order of the outputs. So
`dense_1` may be one head in one model, and another once an output is renamed. For each layer with
such an *order-dependent* name, a state records which outputs it served. It also records the `alpha`
of each LoRA adapter, which the adapter's leaves do not show.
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
from nnkit.graph.graph import Graph, Step
from nnkit.graph.naming import NamedNodes
from nnkit.graph.traversal import postorder
from nnkit.weights.low_rank import UP, LoraFormat

T = TypeVar("T")
OutputKeys = tuple[str, ...]
# Outputs in a tuple have no keys to tell their heads apart. There a layer is known by its rank in
# the order of creation, and by a digest of all the layers of its head.
HeadId = tuple[int, int]


class StateMetadata(NamedTuple):
    """Three dicts as sorted pairs, so that they can be the static part of a pytree. Most are empty."""

    outputs: tuple[tuple[str, OutputKeys], ...] = ()  # by layer, for order-dependent names
    alphas: tuple[tuple[str, float], ...] = ()  # by the path of each adapter's second leaf
    heads: tuple[tuple[str, HeadId], ...] = ()  # like `outputs`, if some outputs are in a tuple

    @classmethod
    def of(cls, **fields: Mapping[str, Any]) -> "StateMetadata":
        return cls(**{name: tuple(sorted(pairs.items())) for name, pairs in fields.items()})

    def dicts(self) -> dict[str, dict[str, Any]]:
        """The inverse of `of`."""
        return {name: dict(pairs) for name, pairs in self._asdict().items()}

    def __or__(self, other: "StateMetadata") -> "StateMetadata":
        theirs = other.dicts()
        return self.of(**{name: ours | theirs[name] for name, ours in self.dicts().items()})

    def under(self, scope: str) -> "StateMetadata":
        """The same for a model inside the block `scope`."""
        fields = self.dicts().items()
        return self.of(**{name: {f"{scope}/{k}": v for k, v in d.items()} for name, d in fields})

    def about(self, names: Collection[str]) -> "StateMetadata":
        """The part that concerns these layers and leaves."""
        fields = self.dicts().items()
        return self.of(**{name: {k: v for k, v in d.items() if k in names} for name, d in fields})


NO_METADATA = StateMetadata()


def outputs_by_layer(
    outputs: object, sources: Callable[[T], Iterable[T]], owner: Callable[[T], str]
) -> dict[str, OutputKeys]:
    """For each layer behind a tree of outputs, the keys of the outputs that depend on it."""
    served: dict[str, OutputKeys] = {}
    for path, root in jax.tree.leaves_with_path(outputs):
        key = jax.tree_util.keystr(path, simple=True, separator="/")
        for name in {owner(node) for node in postorder([root], sources)}:
            served[name] = (*served.get(name, ()), key)
    return served


def _outputs_served(graph: Graph) -> dict[str, OutputKeys]:
    outputs = jax.tree.unflatten(graph.structure, graph.outputs)
    return outputs_by_layer(outputs, attrgetter("sources"), attrgetter("owner"))


_order_dependent_cache: WeakKeyDictionary[Graph, dict[str, OutputKeys]] = WeakKeyDictionary()


def _order_dependent(graph: Graph) -> dict[str, OutputKeys]:
    """The layers that another order of the outputs would rename, with the outputs that each serves."""
    if len(graph.outputs) < 2:
        return {}
    if graph not in _order_dependent_cache:
        roots = [step.node for step in graph.outputs]
        orders = [NamedNodes(roots[::-1]), NamedNodes([*roots[1:], roots[0]])]
        steps = [s for s in graph.steps if any(a.name(s.node).owner != s.owner for a in orders)]
        served = _outputs_served(graph) if steps else {}
        _order_dependent_cache[graph] = {step.owner: served[step.owner] for step in steps}
    return _order_dependent_cache[graph]


def order_dependent_layers(graph: Graph, layers: Collection[str]) -> dict[str, OutputKeys]:
    """Those of a state's `layers` whose names are order-dependent, with the outputs that each serves."""
    served = _order_dependent(graph)
    owners = {layer: graph.owner_of(layer) for layer in layers if served}
    return {layer: served[owner] for layer, owner in owners.items() if owner in served}


def positional_heads(graph: Graph) -> dict[str, HeadId]:
    """An id for each layer with an order-dependent name, if some outputs are in a tuple or list."""
    layers = _order_dependent(graph)
    paths = [path for path, _ in jax.tree.leaves_with_path(graph.model)] if layers else []
    if not any(isinstance(key, jax.tree_util.SequenceKey) for path in paths for key in path):
        return {}
    served = _outputs_served(graph)
    heads: dict[OutputKeys, str] = defaultdict(str)
    for step in graph.steps:
        heads[served[step.owner]] += re.sub(" at 0x[0-9a-f]+", "", repr(step.layer))
    digests = {outputs: zlib.crc32(text.encode()) for outputs, text in heads.items()}
    created = {step.owner: step.node.slot.serial for step in graph.steps if step.owner in layers}
    ranked = enumerate(sorted(created, key=created.__getitem__))
    return {owner: (rank, digests[served[owner]]) for rank, owner in ranked}


def _alphas(graph: Graph) -> dict[str, float]:
    formats = graph.formats.items()
    return {path + UP: format.alpha for path, format in formats if isinstance(format, LoraFormat)}


def metadata_for(graph: Graph, layers: Collection[str]) -> StateMetadata:
    """The metadata of a state of this model, which has weights for these layers."""
    outputs = order_dependent_layers(graph, layers)
    return StateMetadata.of(outputs=outputs, alphas=_alphas(graph), heads=positional_heads(graph))


def check_weights_match(metadata: StateMetadata, graph: Graph, layers: Collection[str]) -> None:
    """Raise if the weights of a state's `layers` would go to other layers than they were made for."""
    _check_copies(graph, layers)
    _check_outputs(dict(metadata.outputs), graph, layers)
    _check_heads(dict(metadata.heads), graph)
    alphas = _alphas(graph)
    for path, alpha in metadata.alphas:
        if alphas.get(path, alpha) != alpha:
            raise BadValueError(
                f"The adapter of {path.removesuffix(UP)!r} was made with alpha={alpha:g}, but the "
                f"model has alpha={alphas[path]:g}. Pass alpha={alpha:g} to models.lora."
            )


def _check_copies(graph: Graph, layers: Collection[str]) -> None:
    """In a model that holds both a layer and surgery's copy of it, the copy has taken the name."""
    owners = {step.node.slot: step.owner for step in graph.steps}
    originals = {
        name: owners[slot.original] for slot, name in owners.items() if slot.original in owners
    }
    given = {graph.owner_of(layer) for layer in layers if originals}
    if copies := {a: b for a, b in originals.items() if a in given and b not in given}:
        raise BadValueError(
            f"The weights of {listing(copies)} would go to copies that surgery made, and the layers "
            f"that they were copied from are now called {listing(copies.values())}. Take all parts "
            'in one call, as in nk.extract(model, {"y": model, "features": "relu_0"}).'
        )


def _check_outputs(
    recorded: Mapping[str, OutputKeys], graph: Graph, layers: Collection[str]
) -> None:
    """Each layer must serve the outputs that it served, as far as both models have them."""
    steps: dict[str | None, Step] = {step.owner: step for step in graph.steps if recorded}
    now = order_dependent_layers(graph, layers)
    keys_then = {key for keys in recorded.values() for key in keys}
    keys_now = {key for keys in _order_dependent(graph).values() for key in keys}
    for layer, then in recorded.items():
        step = steps.get(graph.owner_of(layer))
        if now.get(layer) == then:
            continue
        if step is not None and (former := step.node.slot.former) is not None:
            if not f"/{step.owner}".endswith(f"/{former}"):
                raise BadValueError(
                    f"The weights of {layer!r} would go to the layer that was {former!r} before "
                    "as_fragment: unnamed layers are counted in the order in which they are used. "
                    "Fix their names first, with nk.as_fragment(nk.extract(model))."
                )
        elif layer in now:
            kept = set(then) & keys_now
            if not kept or kept != set(now[layer]) & keys_then:
                raise BadValueError(
                    f"The weights of {layer!r} were made for the output {listing(then)}, and would "
                    f"go to {listing(now[layer])}: unnamed layers are counted in the order of the "
                    f"outputs. Give the layer that they are for name={layer.rpartition('/')[2]!r}, "
                    "and a new head a name of its own."
                )


def _check_heads(then: Mapping[str, HeadId], graph: Graph) -> None:
    """No two heads in a tuple may have changed places, by their order of creation or their layers."""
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
    metadata: StateMetadata, graph: Graph, given: Collection[str], new: Collection[str]
) -> None:
    """Raise if some unnamed heads are new, and the weights do not say which of the others they are."""
    doubtful = sorted(order_dependent_layers(graph, given).keys() - dict(metadata.outputs).keys())
    if doubtful and order_dependent_layers(graph, set(new) - set(given)):
        raise BadValueError(
            f"The weights of {listing(doubtful)} could belong to any of this model's unnamed heads, "
            "which are counted in the order of the outputs. Give each new head a name=."
        )
