"""From the tokens so far to the logits of the next: with the layers' caches, or else without."""

from collections.abc import Hashable
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnkit.compiler.caching import jit
from nnkit.compiler.calls import blamed
from nnkit.compiler.context import LayerContext
from nnkit.compiler.evaluation import run_graph, run_plan
from nnkit.compiler.frames import Arguments, Call, Frame, Notes, Observer
from nnkit.compiler.independence.layers import SIZE, dependents
from nnkit.compiler.independence.positions import Obstacle, ObstacleError, PositionSurveyor
from nnkit.compiler.passes.logits import ending
from nnkit.compiler.programs import Program
from nnkit.compiler.state import ModelState
from nnkit.compiler.stores import Reader
from nnkit.errors import BadValueError, listing, warn
from nnkit.functional.arrays import describe, wide
from nnkit.graph.analysis import Graph, Step
from nnkit.graph.traits import Cursor


class Continuation(Protocol):
    def __call__(self, tokens: np.ndarray) -> Array:
        """The logits after one more token in each row. The first are the prompts' last tokens."""


def _bucket(length: int, limit: int | None) -> int:
    """Few sizes, so that few programs compile."""
    return min(max(32, 1 << (length - 1).bit_length()), limit or 1 << 62)


class Decoder:
    """Decoding is the evaluator's ordinary trace, in which layers with a cache take their step."""

    def __init__(self, graph: Graph) -> None:
        self.program = Program(graph)
        required = self.program.inputs.required
        if len(required) != 1 or len(graph.outputs) != 1:
            raise BadValueError(
                "generate needs a model from ids to logits, whose other inputs are optional; this one "
                f"has the inputs {listing(required)} and {len(graph.outputs)} outputs."
            )
        self._input = self.program.inputs.specs[required[0]]
        self._timed = dependents(graph, set(required))
        limits = [step.traits.max_length for step in graph.steps if step in self._timed]
        self.context = min(filter(None, limits), default=None)
        self._obstacles: dict[Hashable, Obstacle | None] = {}
        self._start = jit(self._caches, static=(3,))
        self._step = jit(self._next, static=(4,), donate=(1,))
        self._whole = jit(
            lambda state, ids: self._last(self.program.apply(state, ids, False).outputs, ids)
        )

    def _trace(self, state: ModelState, ids: Array, observer: Observer) -> tuple[object, Notes]:
        """The output and the caches. The length that the input declares does not apply."""
        graph = self.program.graph
        store = Reader(graph, state)
        store.check_layers()
        frame = Frame(store, run_plan, store.dtype or np.float32, training=False, observer=observer)
        inputs = {self._input.step.name: ids.astype(self._input.dtype or frame.dtype)}
        output = run_graph(frame, graph, self.program.plan, inputs)
        store.check_all_read()
        return output, frame.notes

    def _last(self, output: object, ids: Array) -> Array:
        """The logits at the last position."""
        (array,) = jax.tree.leaves(output) or [None]
        if jnp.shape(array)[:-1] != ids.shape:
            raise BadValueError(
                "generate needs a model that gives logits as (batch, time, vocabulary); for ids of "
                f"shape {ids.shape}, this one gives {describe(output)}."
            )
        end = ending(self.program.graph.outputs[0])
        last = wide(array[:, -1])
        return jnp.log(last) if end and end.squash == "softmax" else last

    def _obstacle(self, state: ModelState, rows: int) -> Obstacle | None:
        """The first layer that needs the whole sequence. No weight's value decides this."""
        key = (rows, jax.tree.structure(state), *map(jax.typeof, jax.tree.leaves(state)))
        if key not in self._obstacles:

            def trace(state: ModelState, ids: Array) -> None:
                self._trace(state, ids, PositionSurveyor(self._timed))

            try:
                jax.eval_shape(trace, state, jax.ShapeDtypeStruct((rows, SIZE), np.int32))
                self._obstacles[key] = None
            except ObstacleError as error:
                self._obstacles[key] = error.obstacle
        return self._obstacles[key]

    def _caches(self, state: ModelState, ids: Array, position: Array, capacity: int) -> Notes:
        """Those of prompts padded at their end. XLA drops the logits, which nothing reads."""

        def start(frame: Frame, step: Step, arguments: Arguments, call: Call) -> object:
            if step in self._timed and (decoding := step.traits.decoding):
                (x,) = jax.tree.leaves(arguments)
                cursor = Cursor(position, capacity)
                frame.notes[step.name] = decoding.start(LayerContext(frame, step), x, cursor)
            return call(frame, arguments)

        return self._trace(state, ids, start)[1]

    def _next(
        self, state: ModelState, caches: Notes, tokens: Array, position: Array, capacity: int
    ) -> tuple[Array, Notes]:
        def advance(frame: Frame, step: Step, arguments: Arguments, call: Call) -> object:
            if step not in self._timed or not (decoding := step.traits.decoding):
                return call(frame, arguments)
            (x,) = jax.tree.leaves(arguments)
            ctx = LayerContext(frame, step)
            with blamed(step, [x]):
                y, cache = decoding.step(ctx, x, caches[step.name], Cursor(position, capacity))
            frame.notes[step.name] = cache
            return y

        output, new = self._trace(state, tokens[:, None], advance)
        return self._last(output, tokens[:, None]), new

    def _cached(
        self, state: ModelState, table: np.ndarray, lengths: np.ndarray, count: int
    ) -> Continuation:
        capacity = _bucket(int(lengths.max()) + count, self.context)
        position = lengths - 1
        caches = self._start(state, table, position, capacity)

        def advance(tokens: np.ndarray) -> Array:
            nonlocal caches, position
            logits, caches = self._step(state, caches, tokens, position, capacity)
            position = position + 1
            return logits

        return advance

    def _uncached(self, state: ModelState, prompts: list[np.ndarray]) -> Continuation:
        """Rows of each length run together, since any padding might change a result."""
        rows = [list(prompt[:-1]) for prompt in prompts]

        def advance(tokens: np.ndarray) -> Array:
            logits: dict[int, np.ndarray] = {}
            for row, token in zip(rows, tokens, strict=True):
                row.append(token)
            for length in set(map(len, rows)):
                places = [place for place, row in enumerate(rows) if len(row) == length]
                ids = np.array([rows[place] for place in places], np.int32)
                logits.update(zip(places, np.asarray(self._whole(state, ids)), strict=True))
            return jnp.asarray(np.stack([logits[place] for place in range(len(rows))]))

        return advance

    def continuation(
        self, state: ModelState, prompts: list[np.ndarray], count: int
    ) -> Continuation:
        """What gives the logits of `count` new tokens for each prompt."""
        lengths = np.array([len(prompt) for prompt in prompts], np.int32)
        if self.context and (total := lengths.max() + count) > self.context:
            raise BadValueError(
                f"A prompt of {lengths.max()} tokens and {count} new ones make {total}, "
                f"but the model's context holds {self.context}."
            )
        width = _bucket(int(lengths.max()), self.context)
        table = np.stack([np.pad(prompt, (0, width - len(prompt)), "edge") for prompt in prompts])
        self.program.inputs.prepare(table)  # which checks the ids
        if obstacle := self._obstacle(state, len(prompts)):
            # A model that cannot run at all gets its error, and not this warning.
            self._whole.eval_shape(state, table[:1, : lengths[0]].astype(np.int32))
            warn(
                f"generate has no cache for this model, since layer {obstacle.step} "
                f"{obstacle.reason}. It runs and compiles the whole model for each token. If a "
                "layer of yours treats each position alike and alone, say so with "
                "@nk.layer(positionwise=True)."
            )
            return self._uncached(state, prompts)
        return self._cached(state, table.astype(np.int32), lengths, count)
