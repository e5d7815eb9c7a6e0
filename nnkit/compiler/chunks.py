"""One chunk of a stream as the evaluator sees it: its positions, and the caches that layers read."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from nnkit.functional.arrays import append_axes
from nnkit.graph.scopes import Scope

Caches = dict[str, Any]  # a pytree of arrays with the batch first, by "layer/name"
T = TypeVar("T")

# On CPU, `reduce_blocks` reads so many positions at a time, which stay in the processor's cache.
BLOCK = 256
MOST_BLOCKS = 64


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


class Rows(tuple[Any, ...]):
    """A cache whose rows lie in arrays of their own, so that a batch forms without a copy."""


jax.tree_util.register_pytree_node(Rows, lambda rows: (tuple(rows), None), lambda _, a: Rows(a))


def split_rows(tree: Any, count: int) -> Rows:
    if isinstance(tree, Rows):
        return tree
    return Rows(jax.tree.map(lambda a, at=at: a[at : at + 1], tree) for at in range(count))


def read_cache(cache: Any, iteration: Array | None, cut: Callable[[Array], Array]) -> Any:
    """A part of each array of a stored cache, as one batch. Only that part is copied."""

    def read(array: Array) -> Array:
        if iteration is not None:
            array = jax.lax.dynamic_index_in_dim(array, iteration, 1, False)
        return cut(array)

    parts = jax.tree.map(read, cache if isinstance(cache, Rows) else Rows([cache]))
    return unpacked(jax.tree.map(lambda *rows: jnp.concatenate(rows), *parts))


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
        if isinstance(cache, Rows):
            return Rows(map(Write.onto, split_rows(self, len(cache)), cache))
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
    packs: bool = False  # whether caches are held as `Bits`, which no gradient passes, or as `Rows`
    iteration: Array | None = None  # in a loop, whose caches have its iterations on axis 1
    platform: str = "cpu"
    by_position: set[str] = field(default_factory=set)  # gets the caches of `ctx.reduce_cache`

    def load(self, path: str) -> Any:
        """A stored cache. One with fewer rows than the chunk serves runs of rows, such as beams."""
        cache = read_cache(self.stored[path], self.iteration, lambda array: array)
        rows = len(self.positions)
        return jax.tree.map(lambda a: a if len(a) == rows else a.repeat(rows // len(a), 0), cache)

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


def reduce_blocks(
    function: Callable[[T, Any, Array], T],
    initial: T,
    cache: Any,
    axis: int,
    chunk: Chunk | None,
    path: str,
    write: Write | None,
) -> T:
    """`ctx.reduce_cache`, for a `cache` as it is after `write`. Blocks come from where it is stored."""
    slots = jax.tree.leaves(cache)[0].shape[axis]
    size = slots
    # On an accelerator each block would wait for the host, which only a long chunk earns back.
    if chunk is not None and (chunk.platform == "cpu" or chunk.positions.shape[1] > BLOCK):
        size = min(max(BLOCK, slots // MOST_BLOCKS), slots)
    iteration = pending = None
    if chunk is not None and write is not None:
        if write.slots is not None and path in chunk.stored:  # a loop has put the write off
            cache, iteration, pending = chunk.stored[path], chunk.iteration, write
        elif write.slots is None and not chunk.is_dry_run:
            cache = write.value

    def reduce(carry: T, first: Array, size: int = size) -> T:
        start = jnp.minimum(first, slots - size)
        cut = partial(jax.lax.dynamic_slice_in_dim, start_index=start, slice_size=size, axis=axis)
        block = read_cache(cache, iteration, cut)
        if pending is not None and pending.slots is not None:
            block = replace(pending, slots=pending.slots.astype(jnp.int32) - start).onto_copy(block)
        positions = start + jnp.arange(size, dtype=jnp.int32)
        return function(carry, block, jnp.where(positions < first, -1, positions))

    if chunk is None or size == slots:
        return reduce(initial, jnp.int32(0))
    last = jnp.where(True if chunk.mask is None else chunk.mask, chunk.positions, 0).max()

    def step(carry: T, first: Array) -> tuple[T, None]:
        return jax.lax.cond(first <= last, reduce, lambda carry, _: carry, carry, first), None

    def in_blocks(carry: T) -> T:
        return jax.lax.scan(step, carry, jnp.arange(0, slots, size, dtype=jnp.int32))[0]

    if len(chunk.positions) == 1:
        return in_blocks(initial)
    half = size // 2  # to a batch of short rows, the empty part of a block is a sixth of a step
    return jax.lax.cond(last < half, lambda it: reduce(it, jnp.int32(0), half), in_blocks, initial)
