"""The slots of a running batch: a cache for each row, and the programs that fill and extend them.

Each slot's cache is a batch of one, in arrays of its own. So a row joins or leaves without a copy,
a slot that was never used takes no memory, and a free one keeps what it has read.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace
from threading import Thread

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnkit.compiler.caching import jit
from nnkit.compiler.chunks import Caches, Rows, split_rows
from nnkit.compiler.state import ModelState
from nnkit.compiler.stream_program import Cache
from nnkit.generation.decoding import PREFILL_CHUNK, Decoder, Inputs, bucket, check_memory
from nnkit.generation.sampling import Sequences

Extend = Callable[..., tuple[Sequence[Array], list[Caches]]]

SHORT_CHUNK = 32  # tokens, for a short prompt or the rest of a long one
LEAST_CAPACITY = 512  # tokens
PATIENCE = 100  # steps that a batch is padded to a compiled size, before its own is compiled
_POSITIONS_PER_TOKEN = 128  # copying so many positions of a cache costs less than reading one
_FEW_TOKENS = 8  # as a stop string or a template may take off the end of an answer
_NO_CHUNK = Sequences(np.zeros((1, 0), np.int32), np.zeros(1, np.int32))


@dataclass(eq=False)
class Slot:
    cache: Cache | None = None
    tokens: list[int] = field(default_factory=list)  # that the cache has read
    inputs: Inputs = field(default_factory=dict)  # that it was started with
    last_used: int = 0

    def clear(self) -> None:
        self.cache, self.tokens = None, []

    def usable(self, ids: list[int], inputs: Inputs) -> int:
        """How many tokens of a prompt the cache can stand for; -1 if it needs a new start."""
        same = all(
            np.array_equal(array, self.inputs.get(name, ())) for name, array in inputs.items()
        )
        if self.cache is None or not same:
            return -1
        shared = common_length(self.tokens, ids[:-1])  # the last token is read for its logits
        return shared if self.cache.rewinds or shared == len(self.tokens) else -1


def common_length(first: Sequence[object], second: Sequence[object]) -> int:
    length = min(len(first), len(second))
    return next((at for at in range(length) if first[at] != second[at]), length)


def shapes_of(tree: object) -> Hashable:
    return tuple(array.shape for array in jax.tree.leaves(tree))


def _written_into(fresh: Caches, old: Caches) -> Caches:
    return jax.tree.map(lambda a, b: jax.lax.dynamic_update_slice(a, b, (0,) * a.ndim), fresh, old)


_copy_into = jax.jit(_written_into, donate_argnums=0)


class Slots:
    """All caches hold `capacity` positions, which only grows: a step reads just the filled part."""

    def __init__(self, decoder: Decoder, state: ModelState, count: int, inputs: Inputs) -> None:
        self.all = [Slot() for _ in range(count)]
        self.capacity = 0
        self.logits, self._context, self._streams = decoder.shapes(state, 1, 1, 1, inputs)
        self._decoder = decoder
        self._state, self._weights = state, jax.tree.leaves(state)
        self._batch_sizes = sorted({min(1 << n, count) for n in range(count.bit_length() + 1)})
        self._extend = jit(self._extend_rows, donate=(1,))
        self._compiled: dict[Hashable, Future[Extend]] = {}
        self._padded_steps: Counter[Hashable] = Counter()

    def reserve(self, length: int, inputs: Inputs, exact: bool = False) -> None:
        """Raise the capacity to `length` positions at least, or else to the context."""
        wanted = length if exact else bucket(max(length, LEAST_CAPACITY), None)
        capacity = min(wanted, self._context or wanted)
        if capacity > self.capacity and self._streams:
            cache = self._decoder.init_cache.eval_shape(self._state, inputs, _NO_CHUNK, capacity)
            rows = max(sum(slot.cache is not None for slot in self.all), exact * len(self.all), 1)
            advice = f"Give {'a lower max_length' if exact else 'a shorter text'}, or fewer slots."
            check_memory(self._state, [cache] * rows, rows, capacity, advice)
        self.capacity = max(capacity, self.capacity)

    def _new_cache(self, inputs: Inputs) -> Cache:
        if not self._streams:
            encoded = self._decoder.encode(self._state, inputs) if inputs else {}
            return Cache(
                jax.device_put(_NO_CHUNK.lengths), encoded=encoded, max_length=self.capacity
            )
        return self._decoder.init_cache(self._state, inputs, _NO_CHUNK, self.capacity)

    def _start(self, slot: Slot, inputs: Inputs, source: Slot, kept: int) -> None:
        """Give `slot` a cache of the full capacity, with the first `kept` tokens of `source`."""
        old, tokens = source.cache, source.tokens[: max(kept, 0)]
        has_room = old is not None and old.max_length == self.capacity
        if slot is source and kept >= 0 and has_room:
            slot.tokens = tokens
            return
        slot.clear()  # first, so that its memory can serve the new cache
        cache = self._new_cache(inputs)
        if old is not None and tokens and (has_room or (old.rewinds and cache.rewinds)):
            cache, slot.tokens = replace(cache, layers=_copy_into(cache.layers, old.layers)), tokens
        slot.cache, slot.inputs = cache, inputs

    def take(self, free: list[Slot], ids: list[int], inputs: Inputs) -> tuple[Slot, bool]:
        """A free slot that has read as much of the prompt as any, and whether it had the inputs.

        The best slot itself is taken if it loses only a few tokens. Otherwise it is copied into
        the one that has been unused for longest, so a shared system prompt pushes out no chat.
        """
        usable = {slot: slot.usable(ids, inputs) if self._streams else -1 for slot in self.all}

        def is_little_lost(slot: Slot) -> bool:
            lost = len(slot.tokens) - usable[slot]
            return slot in free and (lost <= min(usable[slot] // 4, _FEW_TOKENS) or bool(inputs))

        source = max(self.all, key=lambda slot: (usable[slot], is_little_lost(slot)))
        slot = min(free, key=lambda slot: slot.last_used)
        if usable[source] >= 0 and is_little_lost(source):
            slot = source
        size = max(self.capacity, LEAST_CAPACITY)
        if (usable[source] - max(usable[slot], 0)) * _POSITIONS_PER_TOKEN < size:
            source = slot
        before = slot.cache
        self._start(slot, inputs, source, usable[source])
        return slot, slot.cache is before

    def lengthen(self, slot: Slot) -> None:
        """Bring a slot to the capacity. One whose cache cannot be copied has to read again."""
        if slot.cache is None or slot.cache.max_length != self.capacity:
            self._start(slot, slot.inputs, slot, len(slot.tokens))

    def _extend_rows(
        self,
        state: ModelState,
        carried: list[Caches],
        fixed: list[Cache],
        positions: Array,
        chunk: Sequences,
    ) -> tuple[Sequence[Array], list[Caches]]:
        """Each row's logits, for a chunk of one token, and its caches after the chunk."""
        decoder, rows = self._decoder, len(carried)

        def joined(caches: list[Caches]) -> Caches:
            return {path: Rows(cache[path] for cache in caches) for path in caches[0]}

        cache = replace(
            fixed[0],
            position=positions,
            layers=joined(carried),
            constants=joined([row.constants for row in fixed]),
            encoded=jax.tree.map(lambda *a: jnp.concatenate(a), *(row.encoded for row in fixed)),
        )
        store, ids = decoder.stream.store(state), jnp.asarray(chunk.ids)
        output, cache = decoder.stream.extend(store, cache, {decoder.ids: ids}, chunk.lengths)
        logits = split_rows(decoder.last_logits(output, ids), rows) if ids.shape[1] == 1 else ()
        after = {path: split_rows(value, rows) for path, value in cache.layers.items()}
        return logits, [{path: after[path][row] for path in after} for row in range(rows)]

    def _arguments(
        self, slots: Sequence[Slot], tokens: Sequence[list[int]], width: int
    ) -> tuple[object, ...]:
        """For `_extend_rows`, after the state. Slots beyond `tokens` are padding, and do not change."""
        caches = [slot.cache for slot in slots if slot.cache is not None]
        fixed = [replace(cache, layers={}) for cache in caches[: len(tokens)]]
        fixed += fixed[:1] * (len(slots) - len(tokens))
        chunk = Sequences(np.zeros((len(slots), width), np.int32), np.zeros(len(slots), np.int32))
        for row, ids in enumerate(tokens):
            chunk.ids[row, : len(ids)], chunk.lengths[row] = ids, len(ids)
        positions = np.array([len(slot.tokens) for slot in slots], np.int32)
        return [cache.layers for cache in caches], fixed, positions, chunk

    def _key(self, like: Slot, rows: int, width: int) -> Hashable:
        return self.capacity, shapes_of(like.inputs), rows, width

    def _compile(self, like: Slot, rows: int, width: int) -> Future[Extend]:
        """The program for a chunk of this shape. A new one compiles in a thread."""
        key = self._key(like, rows, width)
        if key not in self._compiled:
            arguments = self._state, *self._arguments([like] * rows, [[0]], width)
            lowered, extend = self._extend.lower(*arguments), self._extend.specialized(*arguments)
            done = Future[Extend]()

            def run() -> None:
                with suppress(Exception):  # the first call raises it again, for its callers
                    lowered.compile()
                done.set_result(extend)

            Thread(target=run, daemon=False).start()
            self._compiled[key] = done
        return self._compiled[key]

    def _run(
        self, slots: Sequence[Slot], tokens: Sequence[list[int]], width: int
    ) -> Sequence[Array]:
        extend = self._compile(slots[0], len(slots), width).result()
        try:
            logits, carried = extend(self._weights, *self._arguments(slots, tokens, width))
            jax.block_until_ready(carried[0])
        except BaseException:
            for slot in slots:
                slot.clear()  # the call has consumed their caches
            raise
        for slot, layers in zip(slots, carried, strict=True):
            slot.cache = slot.cache and replace(slot.cache, layers=layers)
        for slot, ids in zip(slots, tokens, strict=False):
            slot.tokens.extend(ids)
        return logits

    def chunk_size(self, unread: int) -> int:
        return min(PREFILL_CHUNK if 2 * unread > PREFILL_CHUNK else SHORT_CHUNK, self.capacity)

    def prefill(self, slot: Slot, unread: list[int], rows: int) -> None:
        """Read the next chunk of a prompt. XLA meanwhile compiles the step for `rows` running rows."""
        if not self._streams:
            slot.tokens.extend(unread)
            return
        width = self.chunk_size(len(unread))
        for shape in [(1, width), (1, self.chunk_size(1)), (self._batch_size(slot, rows, rows), 1)]:
            self._compile(slot, *shape)
        self._run([slot], [unread[:width]], width)

    def _batch_size(self, like: Slot, rows: int, expected: int) -> int:
        """The size to pad a batch to. If none has been compiled, it has room for the `expected` rows."""
        sizes = [size for size in self._batch_sizes if size >= rows]
        compiled = [size for size in sizes if self._key(like, size, 1) in self._compiled]
        if not compiled:
            return next(size for size in sizes if size >= expected)
        closest = self._key(like, sizes[0], 1)
        self._padded_steps[closest] += 1
        return sizes[0] if self._padded_steps[closest] > PATIENCE else compiled[0]

    def decode(self, slots: list[Slot], tokens: list[int], expected: int) -> Sequence[Array]:
        """The logits, `(1, vocabulary)`, after one more token in each of slots with like inputs."""
        if not self._streams:
            return [self._without_cache(*pair) for pair in zip(slots, tokens, strict=True)]
        like = slots[0]
        assert like.cache is not None
        missing = self._batch_size(like, len(slots), expected) - len(slots)
        others = [slot for slot in self.all if slot not in slots] if missing else []
        shapes = shapes_of(like.cache.layers)
        spare = [slot for slot in others if slot.cache and shapes_of(slot.cache.layers) == shapes]
        unused = [slot for slot in others if slot.cache is None]
        while len(spare) < missing:
            spare.append(unused.pop() if unused else Slot())
            self._start(spare[-1], like.inputs, spare[-1], -1)
        return self._run(slots + spare[:missing], [[token] for token in tokens], 1)[: len(slots)]

    def _without_cache(self, slot: Slot, token: int) -> Array:
        assert slot.cache is not None
        slot.tokens.append(token)
        return self._decoder.whole(
            self._state, slot.cache.encoded, np.array([slot.tokens], np.int32)
        )

    def warm_up(self, every_inputs: Iterable[Inputs]) -> Array:
        """Compile each program for the capacity, and return a row's logits."""
        for slot in self.all:
            if slot.cache is not None:
                self.lengthen(slot)
        for inputs in every_inputs:
            slot = Slot()
            self._start(slot, inputs, slot, -1)
            if not self._streams:
                return self._without_cache(slot, 0)
            shapes = [(1, self.chunk_size(unread)) for unread in (1, self.capacity) if not inputs]
            shapes += [(size, 1) for size in self._batch_sizes]
            for done in [self._compile(slot, *shape) for shape in shapes]:
                done.result()
            (logits,) = self._run([slot], [[0]], 1)
            self._start(Slot(), inputs, slot, 1)
        return logits
