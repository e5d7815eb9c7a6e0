"""From the tokens so far to the logits of the next: with the layers' caches, or else without."""

from collections.abc import Collection, Hashable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnkit.compiler.caching import jit
from nnkit.compiler.frames import Notes, Observer
from nnkit.compiler.host import AnyArray
from nnkit.compiler.independence.layers import SIZE
from nnkit.compiler.independence.positions import Obstacle, ObstacleError, PositionSurveyor
from nnkit.compiler.initialization import device_memory
from nnkit.compiler.passes import on_cpu
from nnkit.compiler.passes.logits import ending
from nnkit.compiler.passes.loops import roll_repeats
from nnkit.compiler.programs import Program
from nnkit.compiler.state import ModelState
from nnkit.compiler.stores import Reader
from nnkit.errors import BadValueError, NNKitError, OutOfMemoryError, listing, warn
from nnkit.functional.arrays import describe, wide
from nnkit.generation import rolling
from nnkit.generation.beams import Beams
from nnkit.generation.caches import Advance, Start, reads_a_source, reordered
from nnkit.generation.choosing import Progress, Search, Text
from nnkit.generation.editing import traced
from nnkit.generation.rules import Rules
from nnkit.generation.stages import Held, Stages
from nnkit.graph.analysis import Graph
from nnkit.graph.decoding import Cursor

Carry = tuple[Notes, Search]
Others = Mapping[str, AnyArray]  # the model's inputs beside the tokens


class Continuation(Protocol):
    def __call__(self, search: Search, until: int) -> Search:
        """The search after at least one more token, and at most until there are that many."""


class _Fixed(NamedTuple):
    """What no token changes. It has a row for each prompt."""

    held: Held
    caches: Notes


def _bucket(length: int, limit: int | None) -> int:
    """Few sizes, so that few programs compile."""
    return min(max(32, 1 << (length - 1).bit_length()), limit or 1 << 62)


def _rows_of(held: Held, prompts: int, places: np.ndarray) -> Held:
    return jax.tree.map(lambda a: a[places] if a.shape[:1] == (prompts,) else a, held)


def _check_memory(state: ModelState, arrays: object, rows: int, capacity: int) -> None:
    """Raise on arrays that the state's devices could not hold: XLA would abort the process."""
    size = sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(arrays))
    devices = {device for leaf in jax.tree.leaves(state) for device in leaf.devices()}
    if size > (memory := sum(map(device_memory, devices or jax.devices()[:1]))):
        raise OutOfMemoryError(
            f"Generating {rows:,} rows of up to {capacity:,} tokens needs {size / 1e9:,.1f} GB, and "
            f"the device has {memory / 1e9:,.1f} GB. Give fewer prompts at once, fewer beams, or a "
            "lower max_new_tokens."
        )


@jax.jit
def _extended(search: Search, logits: AnyArray, rules: Rules) -> Search:
    return search.extended(jnp.asarray(logits), rules)[0]


class Decoder:
    """Decoding is the evaluator's ordinary trace, in which layers with a cache take their step."""

    def __init__(self, graph: Graph, tokens: str, others: Collection[str]) -> None:
        self.program = Program(graph)
        self._tokens = tokens
        # On an accelerator, each choice of a matrix in a loop would wait for the host.
        graph = roll_repeats(graph, rolling.FEWEST_ITERATIONS) if on_cpu() else graph
        self._stages = Stages(graph, tokens, others)
        self._timed = self._stages.timed
        self._unchanging = {step.name for step in self._timed if reads_a_source(step)}
        limits = [step.traits.max_length for step in self._timed if not reads_a_source(step)]
        self.context = min(filter(None, limits), default=None)
        self._surveys: dict[Hashable, Obstacle | jax.ShapeDtypeStruct] = {}
        self._sizes_that_fit: set[Hashable] = set()
        self._is_warm = False
        self._start = jit(self._caches, static=(3, 4))
        self._loop = jit(self._until, static=(5,), donate=(1,))
        self._once = jit(lambda state, others: self._stages.once(Reader(graph, state), others))
        self._whole = jit(lambda state, ids, held: self._step(state, ids, held, None)[0])

    def _last(self, output: object, ids: Array) -> Array:
        """The logits at the last position."""
        if output is None:
            raise BadValueError("The logits need an optional input that is not in inputs=.")
        array, *more = jax.tree.leaves(output, is_leaf=lambda part: part is None)
        if more or array.shape[:-1] != ids.shape:
            raise BadValueError(
                "generate needs a model that gives logits as (batch, time, vocabulary); for ids of "
                f"shape {ids.shape}, this one gives {describe(output)}."
            )
        end = ending(self.program.graph.outputs[0])
        last = wide(array[:, -1])
        return jnp.log(last) if end and end.squash == "softmax" else last

    def _step(
        self, state: ModelState, ids: Array, held: Held, observer: Observer | None
    ) -> tuple[Array, Notes]:
        output, notes = self._stages.run(Reader(self._stages.graph, state), ids, held, observer)
        return self._last(output, ids), notes

    def _survey(
        self, state: ModelState, rows: int, others: Others
    ) -> Obstacle | jax.ShapeDtypeStruct:
        """The first layer that needs the whole sequence, or else the shape of a step's logits."""
        leaves, structure = jax.tree.flatten((state, others))
        key = (rows, structure, *map(jax.typeof, leaves))

        def trace(state: ModelState, ids: Array, others: Mapping[str, Array]) -> Array:
            store = Reader(self._stages.graph, state)
            store.check_layers()
            held = self._stages.once(store, others)
            output, _ = self._stages.run(store, ids, held, PositionSurveyor(self._timed))
            store.check_all_read()
            return self._last(output, ids)

        if key not in self._surveys:
            ids = jax.ShapeDtypeStruct((rows, SIZE), np.int32)
            try:
                self._surveys[key] = jax.eval_shape(trace, state, ids, others)
            except ObstacleError as error:
                self._surveys[key] = error.obstacle
        return self._surveys[key]

    def _caches(
        self,
        state: ModelState,
        prompts: Text,
        others: Mapping[str, Array],
        capacity: int,
        beams: int,
    ) -> tuple[Notes, _Fixed]:
        """Those of prompts padded at their end. XLA drops the logits, which nothing reads."""
        held = self._stages.once(Reader(self._stages.graph, state), others)
        start = Start(self._timed, Cursor(jnp.asarray(prompts.lengths) - 1, capacity))
        _, caches = self._step(state, jnp.asarray(prompts.ids), held, start)
        unchanging = {name: caches.pop(name) for name in self._unchanging & caches.keys()}
        if beams > 1:
            caches = reordered(caches, jnp.arange(len(prompts.ids)).repeat(beams))
        return caches, _Fixed(held, unchanging)

    def _until(
        self,
        state: ModelState,
        carry: Carry,
        until: Array,
        fixed: _Fixed,
        rules: Rules,
        capacity: int,
    ) -> Carry:
        """Decode until there are that many new tokens."""
        held = fixed.held
        if rules.beams > 1:
            prompts = len(carry[1].text.ids) // rules.beams
            held = _rows_of(held, prompts, np.arange(prompts).repeat(rules.beams))

        def step(carry: Carry) -> Carry:
            caches, search = carry
            cursor = Cursor(jnp.asarray(search.text.lengths) - 1, capacity)
            ids = jnp.asarray(search.text.last())[:, None]
            advance = Advance(self._timed, cursor, caches | fixed.caches)
            logits, caches = self._step(state, ids, held, advance)
            search, parents = search.extended(logits, rules)
            return caches if parents is None else reordered(caches, parents), search

        def goes_on(carry: Carry) -> AnyArray:
            return carry[1].goes_on() & (carry[1].made < until)

        return jax.lax.while_loop(goes_on, step, carry)

    def _cached(
        self, state: ModelState, prompts: Text, others: Others, search: Search, rules: Rules
    ) -> Continuation:
        capacity = search.text.ids.shape[1]
        starting = state, prompts, others, capacity, rules.beams
        if not self._is_warm and not jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            # XLA compiles one program while this thread traces and compiles the other.
            with ThreadPoolExecutor(1) as pool:
                pool.submit(self._start.lower(*starting).compile)
                caches, fixed = self._start.eval_shape(*starting)
                self._loop.lower(
                    state, (caches, search), np.int32(0), fixed, rules, capacity
                ).compile()
            self._is_warm = True
        caches, fixed = self._start(*starting)

        def advance(search: Search, until: int) -> Search:
            nonlocal caches
            carry = caches, search
            caches, search = self._loop(state, carry, np.int32(until), fixed, rules, capacity)
            return search

        return advance

    def _uncached(self, state: ModelState, others: Others, rules: Rules) -> Continuation:
        """Rows of each length run together, since any padding might change a result."""
        held = self._once(state, others) if others else {}

        def advance(search: Search, until: int) -> Search:
            ids, lengths = search.text
            logits: dict[int, np.ndarray] = {}
            for length in np.unique(lengths):
                (places,) = np.nonzero(lengths == length)
                part = _rows_of(held, len(ids) // rules.beams, places // rules.beams)
                last = np.asarray(self._whole(state, ids[places, :length], part))
                logits.update(zip(places, last, strict=True))
            return _extended(search, np.stack([logits[row] for row in range(len(ids))]), rules)

        return advance

    def _without_cache(
        self, state: ModelState, prompt: np.ndarray, others: Others, obstacle: Obstacle
    ) -> jax.ShapeDtypeStruct:
        """Warn, and give the shape of a step's logits. A model that cannot run gets its error."""

        def whole(state: ModelState, x: Mapping[str, Array]) -> Array:
            return self._last(self.program.apply(state, x, False).outputs, x[self._tokens])

        def logits_after(length: int) -> jax.ShapeDtypeStruct:
            x = {name: array[:1] for name, array in others.items()}
            ids = jax.ShapeDtypeStruct((1, length), np.int32)
            return jax.eval_shape(whole, state, {**x, self._tokens: ids})

        logits = logits_after(len(prompt))
        try:
            logits = logits_after(len(prompt) + 1) if others else logits
        except NNKitError as error:
            raise BadValueError(
                f"The inputs {listing(others)} stay as they are while the ids grow, so none can "
                "have a value for each id. In place of a mask, give a list of prompts without "
                f"padding. With one more id: {error}"
            ) from None
        warn(
            f"generate has no cache for this model, since layer {obstacle.step} "
            f"{obstacle.reason}. It runs and compiles the whole model for each token. If a "
            "layer of yours treats each position alike and alone, say so with "
            "@nk.layer(positionwise=True)."
        )
        return logits

    def started(
        self, state: ModelState, prompts: list[np.ndarray], others: Others, count: int, rules: Rules
    ) -> tuple[Search, Continuation]:
        """The search for `count` new tokens for each prompt, and what carries it on."""
        longest = max(map(len, prompts))
        if self.context and longest + count > self.context:
            raise BadValueError(
                f"A prompt of {longest} tokens and {count} new ones make {longest + count}, "
                f"but the model's context holds {self.context}."
            )
        width = _bucket(longest, self.context)
        table = np.stack([np.pad(prompt, (0, width - len(prompt)), "edge") for prompt in prompts])
        self.program.inputs.prepare({**others, self._tokens: table})  # which checks the ids
        surveyed = self._survey(state, len(prompts), others)
        if isinstance(surveyed, Obstacle):
            logits = self._without_cache(state, prompts[0], others, surveyed)
        else:
            logits = surveyed

        capacity = _bucket(longest + count, self.context)
        padded = Text(table.astype(np.int32), np.array(list(map(len, prompts)), np.int32))
        rows = len(prompts) * rules.beams
        step_logits = jax.ShapeDtypeStruct((rows, logits.shape[1]), logits.dtype)
        sizes = (rows, rules.beams, capacity, *(array.shape for array in others.values()))
        if sizes not in self._sizes_that_fit:
            arrays: list[object] = [step_logits, jax.ShapeDtypeStruct((rows, capacity), np.int32)]
            if not isinstance(surveyed, Obstacle):
                arrays.append(self._start.eval_shape(state, padded, others, capacity, rules.beams))
            _check_memory(state, arrays, rows, capacity)
            self._sizes_that_fit.add(sizes)

        text = Text.of(prompts, capacity)
        search: Search = Progress.at_start(text, count)
        if rules.beams > 1:
            search = Beams.at_start(text, count, rules.beams, logits.dtype)
        if rules.process is not None:
            rules = replace(rules, process=traced(rules.process, step_logits, capacity))
        if isinstance(surveyed, Obstacle):
            return search, self._uncached(state, others, rules)
        return search, self._cached(state, padded, others, search, rules)
