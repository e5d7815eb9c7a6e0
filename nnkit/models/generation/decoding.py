"""From the tokens so far to the logits of the next: with the layers' caches, or else without."""

from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnkit.compiler.caching import jit
from nnkit.compiler.evaluation import run_plan
from nnkit.compiler.frames import Frame, Notes, Observer, Results
from nnkit.compiler.host import AnyArray
from nnkit.compiler.independence.layers import SIZE, dependents
from nnkit.compiler.independence.positions import Obstacle, ObstacleError, PositionSurveyor
from nnkit.compiler.passes import on_cpu
from nnkit.compiler.passes.logits import ending
from nnkit.compiler.passes.loops import roll_repeats
from nnkit.compiler.planning import plan
from nnkit.compiler.programs import Program
from nnkit.compiler.state import ModelState
from nnkit.compiler.stores import Reader
from nnkit.errors import BadValueError, listing, warn
from nnkit.functional.arrays import describe, wide
from nnkit.graph.analysis import Graph
from nnkit.graph.decoding import Cursor
from nnkit.models.generation import rolling
from nnkit.models.generation.caches import Advance, Start
from nnkit.models.generation.choosing import Progress, Rules, extended

Carry = tuple[Notes, Progress]


class Continuation(Protocol):
    def __call__(self, progress: Progress, until: int) -> Progress:
        """The progress after at least one more token, and at most until there are that many."""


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
        # On an accelerator, each choice of a matrix in a loop would wait for the host.
        self._graph = graph = roll_repeats(graph, rolling.FEWEST_ITERATIONS) if on_cpu() else graph
        self._plan = plan(graph)
        self._timed = dependents(graph, set(required))
        limits = [step.traits.max_length for step in graph.steps if step in self._timed]
        self.context = min(filter(None, limits), default=None)
        self._obstacles: dict[Hashable, Obstacle | None] = {}
        self._is_warm = False
        self._start = jit(self._caches, static=(3,))
        self._loop = jit(self._until, static=(5,), donate=(1,))
        self._whole = jit(
            lambda state, ids: self._last(self.program.apply(state, ids, False).outputs, ids)
        )

    def _trace(self, state: ModelState, ids: Array, observer: Observer) -> tuple[object, Notes]:
        """The output and the caches. The length that the input declares does not apply."""
        graph = self._graph
        store = Reader(graph, state)
        store.check_layers()
        frame = Frame(store, run_plan, store.dtype or np.float32, training=False, observer=observer)
        inputs = {self._input.step.name: ids.astype(self._input.dtype or frame.dtype)}
        results: Results = {step: inputs.get(name) for name, step in graph.inputs.items()}
        rolling.run_rolled(frame, store, self._plan, results)
        store.check_all_read()
        return results[graph.outputs[0]], frame.notes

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
        return self._trace(state, ids, Start(self._timed, Cursor(position, capacity)))[1]

    def _until(
        self,
        state: ModelState,
        carry: Carry,
        until: Array,
        first: Array,
        rules: Rules,
        capacity: int,
    ) -> Carry:
        """Decode until there are that many new tokens. `first` has the position of each row's start."""

        def step(carry: Carry) -> Carry:
            caches, progress = carry
            cursor = Cursor(first + progress.made, capacity)
            ids = jnp.asarray(progress.tokens)[:, None]
            output, caches = self._trace(state, ids, Advance(self._timed, cursor, caches))
            return caches, extended(progress, self._last(output, ids), rules)

        def goes_on(carry: Carry) -> AnyArray:
            return carry[1].goes_on() & (carry[1].made < until)

        return jax.lax.while_loop(goes_on, step, carry)

    def _cached(
        self, state: ModelState, table: np.ndarray, lengths: np.ndarray, count: int, rules: Rules
    ) -> Continuation:
        capacity = _bucket(int(lengths.max()) + count, self.context)
        first = lengths - 1
        starting = state, table, first, capacity
        if not self._is_warm and not jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            # XLA compiles one program while this thread traces and compiles the other.
            with ThreadPoolExecutor(1) as pool:
                pool.submit(self._start.lower(*starting).compile)
                carry = self._start.eval_shape(*starting), Progress.at_start(list(table), count)
                self._loop.lower(state, carry, np.int32(0), first, rules, capacity).compile()
            self._is_warm = True
        caches = self._start(*starting)

        def advance(progress: Progress, until: int) -> Progress:
            nonlocal caches
            carry = caches, progress
            caches, progress = self._loop(state, carry, np.int32(until), first, rules, capacity)
            return progress

        return advance

    def _uncached(self, state: ModelState, prompts: list[np.ndarray], rules: Rules) -> Continuation:
        """Rows of each length run together, since any padding might change a result."""
        rows = [list(prompt[:-1]) for prompt in prompts]

        def advance(progress: Progress, until: int) -> Progress:
            logits: dict[int, np.ndarray] = {}
            for row, token in zip(rows, progress.tokens, strict=True):
                row.append(token)
            for length in set(map(len, rows)):
                places = [place for place, row in enumerate(rows) if len(row) == length]
                ids = np.array([rows[place] for place in places], np.int32)
                logits.update(zip(places, np.asarray(self._whole(state, ids)), strict=True))
            return extended(progress, np.stack([logits[at] for at in range(len(rows))]), rules)

        return advance

    def continuation(
        self, state: ModelState, prompts: list[np.ndarray], count: int, rules: Rules
    ) -> Continuation:
        """What gives `count` new tokens for each prompt."""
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
            return self._uncached(state, prompts, rules)
        return self._cached(state, table.astype(np.int32), lengths, count, rules)
