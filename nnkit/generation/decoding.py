"""From prompts to new tokens: prefill the KV cache in chunks, then decode one token at a time."""

from collections.abc import Callable, Collection, Hashable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnkit.compiler import inputs as input_specs
from nnkit.compiler.caching import cached, jit
from nnkit.compiler.causality import CannotStreamError
from nnkit.compiler.chunks import Caches
from nnkit.compiler.host import AnyArray, platform_of
from nnkit.compiler.initialization import device_memory
from nnkit.compiler.passes.folding import merge_norms
from nnkit.compiler.passes.logits import ending
from nnkit.compiler.programs import Program
from nnkit.compiler.state import ModelState, check_state
from nnkit.compiler.stream import given_inputs, streamed_inputs
from nnkit.compiler.stream_program import Cache, Encoded, StreamProgram
from nnkit.errors import BadValueError, NNKitError, OutOfMemoryError, listing, warn
from nnkit.functional.arrays import describe, wide
from nnkit.generation.beams import BeamSearch
from nnkit.generation.logits_processors import traced
from nnkit.generation.params import SamplingParams
from nnkit.generation.sampling import SamplingSearch, Search, Sequences
from nnkit.graph.graph import Graph
from nnkit.graph.nodes import Model

T = TypeVar("T")
Inputs = Mapping[str, AnyArray]  # the model's inputs beside the ids
# `decode(search, until)` adds at least one token, and stops once there are `until` new ones.
Decode = Callable[[Search, int], Search]

PREFILL_CHUNK = 256  # tokens


class ModelShapes(NamedTuple):
    """What a trace has shown of a model."""

    logits: jax.ShapeDtypeStruct  # of one step
    context: int | None  # the most tokens that it takes
    streams: bool


def bucket(length: int, limit: int | None) -> int:
    """Few sizes, so that few programs compile."""
    return min(max(32, 1 << (length - 1).bit_length()), limit or 1 << 62)


def check_memory(state: ModelState, arrays: object, rows: int, capacity: int, advice: str) -> None:
    """Raise on arrays that the state's devices could not hold: XLA would abort the process."""
    size = sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(arrays))
    devices = {device for leaf in jax.tree.leaves(state) for device in leaf.devices()}
    if size > (memory := sum(map(device_memory, devices or jax.devices()[:1]))):
        raise OutOfMemoryError(
            f"Generating {rows:,} rows of up to {capacity:,} tokens needs {size / 1e9:,.1f} GB, and "
            f"the device has {memory / 1e9:,.1f} GB. {advice}"
        )


class _Fixed(NamedTuple):
    """The parts of a `Cache` that no token changes. They are neither donated nor reordered."""

    constants: Caches
    encoded: Encoded


def _split(cache: Cache, beams: int) -> tuple[Cache, _Fixed]:
    """The part of a cache that tokens change, and the rest. Beams share one copy of the constants."""
    carried, encoded = replace(cache, constants={}, encoded={}), cache.encoded
    if beams > 1:
        carried, encoded = _for_each_beam((carried, encoded), beams)
    return carried, _Fixed(cache.constants, encoded)


def _joined(carried: Cache, fixed: _Fixed) -> Cache:
    return replace(carried, constants=fixed.constants, encoded=fixed.encoded)


@partial(jax.jit, static_argnums=1)
def _for_each_beam(tree: T, beams: int) -> T:
    return jax.tree.map(lambda array: array.repeat(beams, axis=0), tree)


def _take_rows(cache: Cache, rows: Array) -> Cache:
    return jax.tree.map(lambda array: jnp.take(array, rows, 0, mode="clip"), cache)


@jax.jit
def _extended(search: Search, logits: AnyArray, params: SamplingParams) -> Search:
    return search.extended(jnp.asarray(logits), params)[0]


class Decoder:
    """The compiled programs that continue the input `ids` of one model, as a client of `StreamProgram`."""

    def __init__(self, graph: Graph, ids: str, given: Collection[str], platform: str) -> None:
        self._program = Program(graph)
        self.ids = ids
        self.stream = stream = StreamProgram(self._program, [ids], given, platform, packs=True)
        self._traced: dict[Hashable, ModelShapes] = {}
        self._sizes_that_fit: set[Hashable] = set()
        self._sizes_compiled: set[Hashable] = set()
        self.init_cache = jit(self._start_cache, static=(3,))
        self._prefill = jit(self._prefill_chunk, donate=(1,))
        self._decode = jit(self._decode_until, donate=(1,))
        self.encode = jit(lambda state, inputs: stream.encode(stream.store(state), inputs))
        self.whole = jit(
            lambda state, encoded, x: self.last_logits(stream.whole(state, encoded, {ids: x}), x)
        )

    def start(
        self,
        state: ModelState,
        prompts: list[np.ndarray],
        inputs: Inputs,
        count: int,
        params: SamplingParams,
    ) -> tuple[Search, Decode]:
        """The search for `count` new tokens for each prompt, and the function that carries it on."""
        longest = max(map(len, prompts))
        table = np.stack([np.pad(row, (0, longest - len(row)), "edge") for row in prompts])
        self._program.inputs.prepare({**inputs, self.ids: table})  # which checks the ids
        logits, context, streams = self.shapes(state, len(prompts), len(prompts[0]), count, inputs)
        if context and longest + count > context:
            raise BadValueError(
                f"A prompt of {longest} tokens and {count} new ones make {longest + count}, "
                f"but the model's context holds {context}."
            )

        rows = len(prompts) * params.beams
        capacity = bucket(longest + count, context)
        logits = jax.ShapeDtypeStruct((rows, logits.shape[1]), logits.dtype)
        first, *later = self._chunks(prompts, capacity)
        starting = state, inputs, first, capacity
        sizes = (rows, params.beams, capacity, *(array.shape for array in inputs.values()))
        if sizes not in self._sizes_that_fit:
            arrays: list[object] = [logits, jax.ShapeDtypeStruct((rows, capacity), np.int32)]
            if streams:
                cache = self.init_cache.eval_shape(*starting)
                arrays += [cache.constants, *[cache.layers] * params.beams]
            advice = "Give fewer prompts at once, fewer beams, or a lower max_new_tokens."
            check_memory(state, arrays, rows, capacity, advice)
            self._sizes_that_fit.add(sizes)

        tokens = Sequences.of(prompts, capacity)
        search: Search = SamplingSearch.at_start(tokens, count)
        if params.beams > 1:
            search = BeamSearch.at_start(tokens, count, params.beams, logits.dtype)
        if params.process is not None:
            params = replace(params, process=traced(params.process, logits, capacity))
        if not streams:
            return search, self._without_cache(state, inputs, params)

        with ThreadPoolExecutor(1) as pool:
            if sizes not in self._sizes_compiled and not jax.config.jax_disable_jit:  # type: ignore[attr-defined]
                # XLA compiles the decoding loop while this thread compiles and runs the prefill.
                shapes = self.init_cache.eval_shape(*starting)
                carried, fixed = jax.eval_shape(lambda a: _split(a, params.beams), shapes)
                lowered = self._decode.lower(state, (carried, search), np.int32(0), fixed, params)
                pool.submit(lowered.compile)
                self._sizes_compiled.add(sizes)
            cache = self.init_cache(*starting)
            for chunk in later:
                carried, fixed = _split(cache, 1)
                cache = _joined(self._prefill(state, carried, fixed, chunk), fixed)
        carried, fixed = _split(cache, params.beams)

        def decode(search: Search, until: int) -> Search:
            nonlocal carried
            carried, search = self._decode(state, (carried, search), np.int32(until), fixed, params)
            return search

        return search, decode

    def last_logits(self, output: object, ids: Array) -> Array:
        array, *more = jax.tree.leaves(output, is_leaf=lambda part: part is None)
        if more or array.shape[:-1] != ids.shape:
            raise BadValueError(
                "generate needs a model that gives logits as (batch, time, vocabulary); for ids of "
                f"shape {ids.shape}, this one gives {describe(output)}."
            )
        end = ending(self._program.graph.outputs[0])
        last = wide(array[:, -1])
        return jnp.log(last) if end and end.squash == "softmax" else last

    def shapes(
        self, state: ModelState, rows: int, length: int, count: int, inputs: Inputs
    ) -> ModelShapes:
        """For prompts of `length` and `count` new tokens. It warns if the model cannot stream."""
        try:
            return self._trace(state, rows, inputs)
        except CannotStreamError as error:
            logits = self._trace_without_cache(state, length, count, inputs, error)
            return ModelShapes(logits, None, False)

    def _trace(self, state: ModelState, rows: int, inputs: Inputs) -> ModelShapes:
        leaves, structure = jax.tree.flatten((state, inputs))
        key = (rows, structure, *map(jax.typeof, leaves))
        if key not in self._traced:
            ids = jax.ShapeDtypeStruct((rows, 1), np.int32)
            plan = self.stream.plan(state, self.encode.eval_shape(state, inputs), {self.ids: ids})
            output = jax.tree.map(lambda y: y.update(shape=(rows, *y.shape[1:])), plan.outputs)
            logits = jax.eval_shape(self.last_logits, output, ids)
            self._traced[key] = ModelShapes(logits, plan.max_length, True)
        return self._traced[key]

    @staticmethod
    def _chunks(prompts: list[np.ndarray], capacity: int) -> list[Sequences]:
        """All tokens but each prompt's last, which the first step of decoding reads.

        The first chunk is read by the program that makes the cache. Where more follow it is empty,
        so that only one program has the model's arithmetic to compile.
        """
        longest = max(map(len, prompts)) - 1
        width = min(bucket(longest, capacity), PREFILL_CHUNK)
        ids, lengths = Sequences.of([row[:-1] for row in prompts], -(-longest // width) * width)
        chunks = [
            Sequences(ids[:, at : at + width], (lengths - at).clip(0, width))
            for at in range(0, longest, width)
        ]
        if len(chunks) == 1:
            return chunks
        return [Sequences(ids[:, :0], lengths * 0), *chunks]

    def _start_cache(
        self, state: ModelState, inputs: Inputs, chunk: Sequences, capacity: int
    ) -> Cache:
        """`init_cache`, and the first chunk. XLA drops the logits, which nothing reads."""
        store, rows = self.stream.store(state), len(chunk.ids)
        empty = Cache(jnp.zeros(rows, jnp.int32), max_length=capacity)
        cache = self.stream.begin(store, empty, inputs)
        if chunk.ids.size:
            _, cache = self.stream.extend(store, cache, {self.ids: chunk.ids}, chunk.lengths)
        else:
            ids = jnp.zeros((rows, 1), jnp.int32)
            _, cache = self.stream.extend(store, cache, {self.ids: ids}, is_dry_run=True)
        store.check_all_read()
        return cache

    def _prefill_chunk(
        self, state: ModelState, carried: Cache, fixed: _Fixed, chunk: Sequences
    ) -> Cache:
        store, x = self.stream.store(state), {self.ids: chunk.ids}
        return _split(self.stream.extend(store, _joined(carried, fixed), x, chunk.lengths)[1], 1)[0]

    def _decode_until(
        self,
        state: ModelState,
        carry: tuple[Cache, Search],
        until: Array,
        fixed: _Fixed,
        params: SamplingParams,
    ) -> tuple[Cache, Search]:
        def decode_one_token(carry: tuple[Cache, Search]) -> tuple[Cache, Search]:
            carried, search = carry
            ids = jnp.asarray(search.sequences.last())[:, None]
            store, cache = self.stream.store(state), _joined(carried, fixed)
            output, cache = self.stream.extend(store, cache, {self.ids: ids})
            search, parents = search.extended(self.last_logits(output, ids), params)
            carried, _ = _split(cache, 1)
            return carried if parents is None else _take_rows(carried, parents), search

        def goes_on(carry: tuple[Cache, Search]) -> AnyArray:
            return carry[1].goes_on() & (carry[1].generated < until)

        return jax.lax.while_loop(goes_on, decode_one_token, carry)

    def _trace_without_cache(
        self, state: ModelState, length: int, count: int, inputs: Inputs, error: CannotStreamError
    ) -> jax.ShapeDtypeStruct:
        """Warn, and give the shape of a step's logits. A model that cannot run gets its own error."""

        def whole(state: ModelState, x: Mapping[str, Array]) -> Array:
            return self.last_logits(self._program.apply(state, x, False).outputs, x[self.ids])

        def logits_after(length: int) -> jax.ShapeDtypeStruct:
            x = {name: array[:1] for name, array in inputs.items()}
            ids = jax.ShapeDtypeStruct((1, length), np.int32)
            return jax.eval_shape(whole, state, {**x, self.ids: ids})

        logits = logits_after(length)
        try:
            logits = logits_after(length + 1) if inputs else logits
        except NNKitError as failure:
            raise BadValueError(
                f"The inputs {listing(inputs)} stay as they are while the ids grow, so none can "
                "have a value for each id. In place of a mask, give a list of prompts without "
                f"padding. With one more id: {failure}"
            ) from None
        if count > 1:
            logits_after(length + count - 1)  # a layer's max_length is to raise now
        warn(
            f"generate has no cache for this model, since {error.cause} Without one, it runs and "
            "compiles the whole model for each token."
        )
        return logits

    def _without_cache(self, state: ModelState, inputs: Inputs, params: SamplingParams) -> Decode:
        """Rows of each length run together, since any padding might change a result."""
        encoded: Encoded = self.encode(state, inputs) if inputs else {}

        def decode(search: Search, until: int) -> Search:
            ids, lengths = search.sequences
            batch = (len(ids) // params.beams,)
            logits: dict[int, np.ndarray] = {}
            for length in np.unique(lengths):
                (rows,) = np.nonzero(lengths == length)
                prompts = rows // params.beams
                part = jax.tree.map(
                    lambda a, at=prompts: a[at] if a.shape[:1] == batch else a, encoded
                )
                last = np.asarray(self.whole(state, part, ids[rows, :length]))
                logits.update(zip(rows, last, strict=True))
            return _extended(search, np.stack([logits[row] for row in range(len(ids))]), params)

        return decode


def decoder_of(
    model: Model, state: ModelState, inputs: Mapping[str, object] | None
) -> tuple[Decoder, ModelState]:
    """The decoder of a model that is given these `inputs`, and the state that it runs on."""
    graph, state = merge_norms(Graph(model), check_state(state))
    specs = input_specs.Inputs(graph)
    given = given_inputs(specs, inputs)
    names = streamed_inputs(specs, given)
    if len(names) != 1 or len(graph.outputs) != 1:
        raise BadValueError(
            "generate needs a model from ids to logits, whose other inputs are optional or given "
            f"in inputs=; this one has the inputs {listing(names)} and {len(graph.outputs)} outputs."
        )
    settings = names[0], tuple(sorted(given)), platform_of(state)
    decoder = cached(graph, (Decoder, *settings), lambda: Decoder(graph, *settings))
    return decoder, jax.device_put(state)
