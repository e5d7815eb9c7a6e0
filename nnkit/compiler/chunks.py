"""One chunk of a stream as the evaluator sees it: its positions, and the caches that layers read."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from nnkit.functional.arrays import append_axes
from nnkit.graph.scopes import Scope

Caches = dict[str, Any]  # a pytree of arrays with the batch first, by "layer/name"


class CacheKind(Enum):
    CONSTANT = auto()  # never updated, as the keys and values of cross-attention
    CARRIED = auto()  # from each chunk to the next
    FROM_INPUT = auto()  # carried too, but its initial value depends on the first chunk


class StreamedLayer(NamedTuple):
    """How one call of a layer takes part in a stream."""

    input_axes: list[int | None]  # the time axis of each array that it gets, if that has one
    output_axes: list[int | None]
    caches: dict[str, CacheKind]  # with those of the layers that it calls
    handles_padding: bool


@dataclass
class StreamPlan:
    """What `causality.trace_stream` has found out about a model, and every chunk then follows."""

    layers: dict[str, StreamedLayer] = field(default_factory=dict)  # the rest never see a chunk
    caches: dict[str, CacheKind] = field(default_factory=dict)
    rolled: dict[Scope, bool] = field(default_factory=dict)  # which repeats run as loops
    max_length: int | None = None  # the least of the layers' own limits
    outputs: Any = None  # their shapes for one position


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Bits:
    """bfloat16 held as integers. To write into an array of it, XLA on CPU converts all of it twice."""

    array: Array
    dtype: DTypeLike = field(metadata={"static": True})


def packed(tree: Any) -> Any:
    def pack(array: Array) -> Array | Bits:
        return Bits(array.view(jnp.uint16), array.dtype) if array.dtype == jnp.bfloat16 else array

    return jax.tree.map(pack, tree)


def unpacked(tree: Any) -> Any:
    def unpack(leaf: Array | Bits) -> Array:
        return leaf.array.view(leaf.dtype) if isinstance(leaf, Bits) else leaf

    return jax.tree.map(unpack, tree, is_leaf=lambda leaf: isinstance(leaf, Bits))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Write:
    """A layer's update of a cache: all of it, or the `slots` along `axis` of each row."""

    value: Any
    slots: Array | None = None  # its last axis counts the entries, and the others lead the cache's
    axis: int = field(default=1, metadata={"static": True})

    def onto(self, cache: Any) -> Any:
        if self.slots is None:
            return self.value
        slots = jnp.expand_dims(self.slots, range(self.slots.ndim - 1, self.axis))

        def write(array: Array, entries: Array) -> Array:
            *leading, _ = jnp.indices(entries.shape[: self.axis + 1], slots.dtype, sparse=True)
            return array.at[*leading, slots].set(entries, mode="drop", wrap_negative_indices=False)

        return jax.tree.map(write, cache, self.value)

    def onto_copy(self, cache: Any) -> Any:
        """`onto` a cache that has to be copied anyway. XLA fuses a select into that copy."""
        if self.slots is None or self.slots.shape[1] > 1:
            return self.onto(cache)
        slot = self.slots[:, 0]

        def write(array: Array, entry: Array) -> Array:
            places = jnp.indices(array.shape, slot.dtype, sparse=True)[self.axis]
            return jnp.where(places == append_axes(slot, array.ndim), entry, array)

        return jax.tree.map(write, cache, self.value)


@dataclass(frozen=True)
class Chunk:
    plan: StreamPlan
    positions: Array  # `(batch, time)`
    mask: Array | None  # which of them are real
    max_length: int | None
    stored: Mapping[str, Any]  # what the chunk before left; empty at the start
    is_dry_run: bool = False  # it only finds the initial caches, and updates do not count
    packs: bool = False  # whether loops hold their caches as `Bits`, which no gradient passes
    iteration: Array | None = None  # in a loop, whose caches have its iterations on axis 1

    def load(self, path: str) -> Any:
        """A stored cache. One with fewer rows than the chunk serves runs of rows, such as beams."""
        cache = self.stored[path]
        if (iteration := self.iteration) is not None:
            cache = jax.tree.map(
                lambda stack: jax.lax.dynamic_index_in_dim(stack, iteration, 1, False), cache
            )
        rows = len(self.positions)
        return jax.tree.map(
            lambda a: a if len(a) == rows else a.repeat(rows // len(a), axis=0), unpacked(cache)
        )

    def read(self, path: str, initial: Any) -> Any:
        """What `ctx.cache` gives."""
        if path not in self.stored:
            return initial
        if self.plan.caches[path] is CacheKind.FROM_INPUT:
            return where_rows(self.positions[:, 0] > 0, self.load(path), initial)
        return self.load(path)


def where_rows(keep: Array, tree: Any, other: Any) -> Any:
    """`tree` where `keep`, which has the leading axes of each array, and `other` elsewhere."""
    return jax.tree.map(
        lambda a, b: jnp.where(append_axes(keep, a.ndim), a, jnp.asarray(b, a.dtype)), tree, other
    )
