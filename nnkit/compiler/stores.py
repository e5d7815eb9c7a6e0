"""Where a trace gets its leaves: from a state, or from nowhere while it lists what it needs."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, MutableMapping
from dataclasses import replace

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from nnkit.compiler.state import Leaf, ModelState, all_leaves, compute_dtype, flat, nested
from nnkit.errors import BadValueError, listing
from nnkit.graph.graph import Graph
from nnkit.graph.weights import LeafSpec, Weight
from nnkit.weights.plain import PLAIN

OTHER_MODEL = (
    "The state may be from another model. To run part of a model with the whole model's state, "
    "take the part with nk.extract; to reuse some weights, call init(key, start=state)."
)


class Store:
    """Hands out leaves by path, following ties, and notes which were asked for."""

    def __init__(self, graph: Graph, dtype: DTypeLike | None) -> None:
        self.graph = graph
        self.dtype = dtype
        self.asked: set[str] = set()
        self.skipped: set[str] = set()  # layers that an absent optional input switched off
        self.frozen_buffers: tuple[str, ...] = ()

    def weight(self, path: str, spec: LeafSpec, buffers: MutableMapping[str, Array]) -> Weight:
        """`buffers` holds those that have changed, and gets the ones that the weight updates."""
        self.asked.add(path)
        tie = self.graph.ties.get(path)
        if tie is None:
            return self._weight(path, spec, buffers, view=None)
        if spec.is_buffer:
            raise BadValueError(f"Only parameters can be tied, and {path!r} is a buffer.")
        if tie.transpose:
            turned = replace(spec, shape=spec.shape[::-1], transposed=True)
            return self._weight(tie.target, turned, buffers, view=path).transposed()
        return self._weight(tie.target, spec, buffers, view=path)

    def _weight(
        self, path: str, spec: LeafSpec, buffers: MutableMapping[str, Array], view: str | None
    ) -> Weight:
        def leaf(end: str, part: LeafSpec) -> Array:
            return buffers.get(path + end, self._leaf(path + end, part, view))

        def update(end: str, value: Array) -> None:
            if view is None and path + end not in self.frozen_buffers:
                buffers[path + end] = value

        if path in self.graph.formats and len(spec.shape) < 2:
            raise BadValueError(
                f"Only a matrix can be adapted or quantized, not shape {spec.shape}."
            )
        return self.graph.formats.get(path, PLAIN).load(spec, leaf, update)

    def _leaf(self, path: str, spec: LeafSpec, view: str | None) -> Array:
        raise NotImplementedError

    def is_frozen(self, layer: str) -> bool:
        return False

    def buffers_of(self, owners: Iterable[str]) -> dict[str, Array]:
        """The stored buffers of these layers."""
        return {}

    def runs(self, path: str) -> bool:
        """Whether the trace went through the layer that this leaf belongs to."""
        owner = self.graph.owner_of(path.rpartition("/")[0])
        return owner not in self.graph.retired and owner not in self.skipped

    def check_ties(self) -> None:
        for view, tie in self.graph.ties.items():
            for path in (view, tie.target):
                if path not in self.asked and self.runs(path):
                    layer = path.rpartition("/")[0]
                    leaves = sorted(other for other in self.asked if other.startswith(f"{layer}/"))
                    raise BadValueError(
                        f"The tied weight {path!r} does not exist; there are: {listing(leaves)}."
                    )


def _shape_error(
    path: str, held: tuple[int, ...], spec: LeafSpec, view: str | None, hint: str
) -> BadValueError:
    if view is not None:
        hint = f"It is tied to {view!r}: check transpose=."
    return BadValueError(
        f"Expected {path!r} of shape {spec.shape}, but it has shape {held}. {hint}"
    )


class Collector(Store):
    """Gives zeros, and keeps the spec of every leaf."""

    def __init__(self, graph: Graph, dtype: DTypeLike) -> None:
        super().__init__(graph, dtype)
        self.specs: dict[str, LeafSpec] = {}
        self._borrowed: dict[str, str] = {}  # leaves so far seen only through a view

    def _leaf(self, path: str, spec: LeafSpec, view: str | None) -> Array:
        if path not in self.specs:
            self.specs[path] = spec
            if view is not None:
                self._borrowed[path] = view
        held = self.specs[path]
        if (held.shape, held.is_buffer) != (spec.shape, spec.is_buffer):
            hint = "Every use of a shared layer must need the same weights."
            raise _shape_error(path, held.shape, spec, view or self._borrowed.get(path), hint)
        if view is None and self._borrowed.pop(path, None) is not None:
            self.specs[path] = spec
        return jnp.zeros(spec.shape, spec.dtype or self.dtype)


class Reader(Store):
    """Gives the leaves of a state."""

    def __init__(self, graph: Graph, state: ModelState) -> None:
        self.leaves: MutableMapping[str, Leaf] = all_leaves(state)
        super().__init__(graph, compute_dtype(state))
        self.state = state
        self.frozen_buffers = state.frozen_buffers
        self.by_owner: dict[str | None, list[str]] = defaultdict(list)
        for path in self.leaves:
            self.by_owner[graph.owner_of(path.rpartition("/")[0])].append(path)
        self._frozen = {path.rpartition("/")[0] for path in state.frozen_buffers}
        self._frozen |= state.frozen.keys() - state.params.keys() - state.buffers.keys()
        self._read: set[str] = set()

    def _leaf(self, path: str, spec: LeafSpec, view: str | None) -> Array:
        if path not in self.leaves:
            raise BadValueError(
                f"The state has no leaf {path!r}, only {listing(self.leaves)}. {OTHER_MODEL}"
            )
        group, value = self.leaves[path]
        if (group == "buffers") != spec.is_buffer:
            wanted = "buffer" if spec.is_buffer else "parameter"
            raise BadValueError(f"{path!r} is a {wanted}, but the state holds it in {group}.")
        if value.shape != spec.shape:
            hint = "The input's size differs from that at init, or the state is from another model."
            raise _shape_error(path, value.shape, spec, view, hint)
        self._read.add(path)
        return jnp.asarray(value)

    def is_frozen(self, layer: str) -> bool:
        return layer in self._frozen

    def buffers_of(self, owners: Iterable[str]) -> dict[str, Array]:
        paths = [path for owner in owners for path in self.by_owner.get(owner, ())]
        return {path: self.leaves[path][1] for path in paths if self.leaves[path][0] == "buffers"}

    def adopt(
        self, inner: "Reader", paths: Mapping[str, list[str]], owners: Mapping[str, list[str]]
    ) -> None:
        """Note what was asked of `inner`, whose leaves and layers each stood for several."""
        self._read.update(path for first in inner._read for path in paths[first])
        self.skipped.update(owner for first in inner.skipped for owner in owners.get(first, ()))

    def check_layers(self) -> None:
        """Before a trace: refuse leaves of layers that the model does not have."""
        self._refuse(self.by_owner.get(None, []))

    def check_all_read(self) -> None:
        """After a trace: refuse leaves that their layers did not ask for."""
        self.check_ties()
        self._refuse([path for path in self.leaves if path not in self._read and self.runs(path)])

    def _refuse(self, paths: list[str]) -> None:
        if paths:
            raise BadValueError(
                f"The state has leaves that this model does not know: {listing(paths)}. {OTHER_MODEL}"
            )

    def updated(self, buffers: Mapping[str, Array]) -> ModelState:
        stored = flat(self.state.buffers)
        return self.state.replace(buffers=nested((stored | dict(buffers)).items()))
