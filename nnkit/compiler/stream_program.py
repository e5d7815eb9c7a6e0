"""The evaluator's streaming mode: a model that takes a sequence chunk by chunk, with a `Cache`.

The plan is split in two. What depends only on the model's other inputs, such as an encoder, runs
once. The rest runs for each chunk. `stream.py` is the public face of this, and `generate` a client.
"""

from collections.abc import Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from nnkit.compiler.causality import CannotStreamError, StreamTracer, trial_length
from nnkit.compiler.chunked_layers import call_on_chunk
from nnkit.compiler.chunks import CacheKind, Caches, Chunk, StreamPlan, packed
from nnkit.compiler.evaluation import run_plan
from nnkit.compiler.frames import Frame, Observer, Results
from nnkit.compiler.host import AnyArray
from nnkit.compiler.independence.layers import dependents
from nnkit.compiler.inputs import Shaped
from nnkit.compiler.passes.loops import roll_repeats
from nnkit.compiler.planning import Plan, Region, members, plan
from nnkit.compiler.programs import Program
from nnkit.compiler.state import ModelState, check_metadata
from nnkit.compiler.stores import Reader
from nnkit.errors import BadValueError, listing
from nnkit.functional.arrays import describe
from nnkit.graph.graph import Step
from nnkit.graph.scopes import Construct

Data = Mapping[str, Any]  # arrays by input name
Encoded = dict[str, Any]  # what the chunks read of the part that runs once, by step

FEWEST_ITERATIONS = 4  # of a repeat that runs as a loop


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Cache:
    """Where each row of a stream stands. It is a pytree of arrays that all have the batch first.

    `position`, `(batch,)`, counts the positions that each row has read.
    """

    position: Array
    layers: Caches = field(default_factory=dict)  # what each chunk leaves for the next
    constants: Caches = field(default_factory=dict)  # the layers' caches that never change
    encoded: Encoded = field(default_factory=dict)
    max_length: int | None = field(default=None, metadata={"static": True})  # as it was asked for
    limit: int | None = field(default=None, metadata={"static": True})  # that, or the model's own
    origin: Hashable = field(default=None, metadata={"static": True})  # which stream made it
    # Whether lowering `position` takes a row back, as it does where only KV caches are carried.
    rewinds: bool = field(default=False, metadata={"static": True})

    def __repr__(self) -> str:
        return f"Cache(position={self.position}, {describe(self.layers | self.constants)})"


def _opened(body: Plan, first: set[Step], second: set[Step]) -> Iterator[Step | Region]:
    """The units of a plan, without the loops and remats that have steps of both sets."""
    for unit in body:
        steps = members([unit])
        in_both = not (first.isdisjoint(steps) or second.isdisjoint(steps))
        # The body of either gives the same results without it.
        optional = (Construct.LOOP, Construct.REMAT)
        if in_both and isinstance(unit, Region) and unit.scope.construct in optional:
            yield from _opened(unit.body, first, second)
        else:
            yield unit


class StreamProgram:
    """A program whose `streamed` inputs come in chunks, and whose `given` ones come at the start.

    Its methods are meant to be traced. With `packs`, no gradient passes through a bfloat16 cache.
    """

    def __init__(
        self,
        program: Program,
        streamed: Collection[str],
        given: Collection[str],
        platform: str,
        packs: bool = False,
    ) -> None:
        self.program = program
        self.streamed = {name: program.inputs.specs[name] for name in streamed}
        self.platform = platform
        self._packs = packs
        self._plans: dict[Hashable, StreamPlan] = {}
        # On an accelerator, each choice of a matrix in a loop would wait for the host.
        graph = program.graph
        self._graph = graph = roll_repeats(graph, FEWEST_ITERATIONS) if platform == "cpu" else graph
        timed = dependents(graph, set(streamed))
        fixed = dependents(graph, set(given)) - timed
        units = list(_opened(plan(graph), fixed, timed))
        # Steps that depend on no input run in both parts.
        self._once = [unit for unit in units if timed.isdisjoint(members([unit]))]
        done = set(members([unit for unit in self._once if not fixed.isdisjoint(members([unit]))]))
        self._each_chunk = [unit for unit in units if done.isdisjoint(members([unit]))]
        read = {source for unit in self._each_chunk for source in unit.sources}
        self._encoded = done & {*read, *graph.outputs}

    def store(self, state: ModelState) -> Reader:
        store = Reader(self._graph, state)
        store.check_layers()
        check_metadata(state, self.program.written)
        return store

    def _evaluate(
        self,
        store: Reader,
        body: Plan,
        data: Data,
        known: Encoded,
        chunk: Chunk | None = None,
        observer: Observer | None = None,
    ) -> tuple[Results, Frame]:
        program, graph = self.program, self._graph
        dtype = program.compute_dtype(store, data)
        results: Results = dict.fromkeys(graph.inputs.values())
        for name, array in data.items():
            spec = replace(program.inputs.specs[name], shape=None)  # a chunk has its own length
            results[graph.inputs[name]] = spec.cast(array, dtype, program.precision is not None)
        results.update({graph.by_name[name]: value for name, value in known.items()})
        frame = Frame(
            store, run_plan, dtype, False, observer=observer, chunk=chunk, stacks_weights=False
        )
        with program.matmul_precision():
            run_plan(frame, body, results)
        return results, frame

    def encode(self, store: Reader, inputs: Data) -> Encoded:
        """Run the part that depends on the given inputs alone."""
        results, _ = self._evaluate(store, self._once if inputs else [], inputs, {})
        return {step.name: results[step] for step in self._encoded}

    def _outputs(self, results: Results) -> Any:
        graph = self._graph
        outputs = jax.tree.unflatten(graph.structure, [results[step] for step in graph.outputs])
        present = [name for name, step in graph.inputs.items() if results[step] is not None]
        return self.program.finished(outputs, present)

    def whole(self, state: ModelState, encoded: Encoded, x: Data) -> Any:
        """The outputs for whole sequences, without a cache."""
        return self._outputs(self._evaluate(self.store(state), self._each_chunk, x, encoded)[0])

    def plan(self, state: ModelState, encoded: Encoded, x: Mapping[str, Shaped]) -> StreamPlan:
        """How the model streams chunks like `x`. It raises `CannotStreamError` if it does not."""
        leaves, structure = jax.tree.flatten(state)
        kinds = [(name, a.shape[2:], a.dtype) for name, a in x.items()]
        key = (structure, jax.tree.structure(encoded), *map(jax.typeof, leaves), *kinds)
        if key not in self._plans:
            self._plans[key] = self._trace_plan(state, encoded, x)
        return self._plans[key]

    def _trace_plan(
        self, state: ModelState, encoded: Encoded, x: Mapping[str, Shaped]
    ) -> StreamPlan:
        batch = next(iter(x.values())).shape[0]
        for name, value in encoded.items():
            if any(a.shape[:1] not in [(batch,), (1,)] for a in jax.tree.leaves(value)):
                raise CannotStreamError(
                    f"layer {self._graph.by_name[name]} does not give the batch first."
                )
        length = trial_length(state, encoded, x)
        tracer = StreamTracer(length)

        def trace(state: ModelState, encoded: Encoded, x: Data) -> object:
            store, chunk = self.store(state), tracer.chunk(batch)
            results, _ = self._evaluate(store, self._each_chunk, x, encoded, chunk, tracer)
            outputs = self._outputs(results)
            for step in self._graph.outputs:
                tracer.check_output(step, results[step])
            return jax.tree.map(lambda y: y[:, :1], outputs)

        trial = {
            name: jax.ShapeDtypeStruct((batch, length, *a.shape[2:]), a.dtype)
            for name, a in x.items()
        }
        self.store(state)  # whose errors are not the stream's
        try:
            tracer.plan.outputs = jax.eval_shape(trace, state, encoded, trial)
        except CannotStreamError:
            raise
        except Exception as error:
            cause = f"it fails on a trial chunk of {length} positions. {error}"
            raise CannotStreamError(cause) from error
        return tracer.plan

    def begin(self, store: Reader, cache: Cache, inputs: Data) -> Cache:
        """An empty cache with what the given inputs decide. The first chunk fills in the layers'."""
        rows = len(cache.position)

        def for_each_row(array: Array) -> Array:
            is_shared = array.shape[:1] == (1,)
            return jnp.broadcast_to(array, (rows, *array.shape[1:])) if is_shared else array

        return replace(cache, encoded=jax.tree.map(for_each_row, self.encode(store, inputs)))

    def extend(
        self,
        store: Reader,
        cache: Cache,
        x: Data,
        lengths: AnyArray | None = None,
        is_dry_run: bool = False,
    ) -> tuple[Any, Cache]:
        """The outputs for a chunk, and the cache after it. A dry run only adds the initial caches."""
        stream_plan = self.plan(store.state, cache.encoded, x)
        stored = cache.layers | cache.constants
        if stored and stored.keys() != stream_plan.caches.keys():
            raise BadValueError(
                "The cache was made for a state with other formats of weights. It differs in "
                f"{listing(stored.keys() ^ stream_plan.caches.keys())}. Call init_cache again."
            )
        limit = min(filter(None, (cache.max_length, stream_plan.max_length)), default=None)
        times = jnp.arange(next(iter(x.values())).shape[1], dtype=jnp.int32)[None]
        chunk = Chunk(
            stream_plan,
            positions=cache.position[:, None] + times,
            mask=None if lengths is None else times < lengths[:, None],
            max_length=cache.max_length and limit,
            stored=stored,
            is_dry_run=is_dry_run,
            packs=self._packs,
            platform=self.platform,
        )
        body = self._each_chunk
        results, frame = self._evaluate(store, body, x, cache.encoded, chunk, call_on_chunk)
        caches = stored | {path: write.value for path, write in frame.writes.items()}
        constant = {path for path in caches if stream_plan.caches[path] is CacheKind.CONSTANT}
        count = 0 if is_dry_run else times.size if lengths is None else lengths
        carried = {path: caches[path] for path in caches.keys() - constant}
        return self._outputs(results), replace(
            cache,
            position=cache.position + count,
            layers=packed(carried) if self._packs else carried,
            constants={path: caches[path] for path in constant},
            limit=limit,
            rewinds=carried.keys() <= chunk.by_position,
        )
