"""Compiled calls that take many steps."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnkit.compiler.caching import cached, jit
from nnkit.compiler.state import ModelState
from nnkit.graph.analysis import Graph
from nnkit.graph.nodes import Model
from nnkit.training.objective.supervised import Batch, Objective, Sums
from nnkit.training.placement import Placement, Sharding
from nnkit.training.step.examination import Examiner
from nnkit.training.step.stepping import Gradient, Stepper
from nnkit.training.step.totals import Totals
from nnkit.training.step.train_state import TrainState


class Outcome(NamedTuple):
    state: TrainState
    totals: Totals
    last: Sums  # of the last step
    reached: Array  # the index after that of the last step
    sound: Array  # whether the last step's loss was finite


def _pick(block: Batch, index: Any) -> Batch:
    return jax.tree.map(lambda a: jax.lax.dynamic_index_in_dim(a, index, keepdims=False), block)


class Evaluator:
    """The sums of a model over blocks, in inference mode."""

    def __init__(self, objective: Objective) -> None:
        self.objective = objective
        self._sums = jit(lambda state, batch, key: objective.run(state, batch, False, key=key)[0])
        self.run = jit(self._run)

    def _run(self, state: ModelState, block: Batch, steps: Array, done: Array) -> Totals:
        def sums(index: Any) -> Sums:
            return self._sums(
                state, _pick(block, index), jax.random.fold_in(jax.random.key(0), done + index)
            )

        zeros = Totals.zeros(jax.eval_shape(sums, jnp.int32(0)))
        if block.rows == 1:
            return zeros.plus(sums(jnp.int32(0)))
        return jax.lax.fori_loop(
            jnp.int32(0), steps, lambda index, totals: totals.plus(sums(index)), zeros
        )


class Engine(Evaluator):
    """Training steps over blocks. The state and totals passed in are donated."""

    def __init__(self, objective: Objective, optimizer: Any, placement: Placement) -> None:
        super().__init__(objective)
        self.stepper = stepper = Stepper(objective, optimizer, placement)
        self.examine = Examiner(stepper)
        self.step = jit(stepper.step, static=(2,))
        self.advance = jit(self._advance, static=(5,), donate=(0, 1))
        self._counts = jit(lambda state, part: objective.counts(state.model_state, _pick(part, 0)))
        self._gradient = jit(self._add_gradient, donate=(1,))
        self._finish = jit(self._apply, donate=(0, 1))

    def sum_shapes(self, state: TrainState, block: Batch, size: int | None) -> Sums:
        batch = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[1:], a.dtype), block)
        return self.step.eval_shape(state, batch, size)[1]

    def _sound(self, state: TrainState, sums: Sums) -> Array:
        finite = jnp.isfinite(self.objective.loss(sums))
        return finite if state.loss_scale is None else finite & ~state.loss_scale.exhausted

    def _advance(
        self,
        state: TrainState,
        totals: Totals,
        block: Batch,
        start: Array,
        stop: Array,
        size: int | None,
    ) -> Outcome:
        """Steps `start` to `stop` of a block, or up to one whose loss is not finite.

        The bounds are values, not sizes: however the steps are shared out, the same code runs.
        """

        def one(now: Outcome) -> Outcome:
            state, sums = self.step(now.state, _pick(block, now.reached), size)
            sums = jax.tree.map(lambda new, old: new.astype(old.dtype), sums, now.last)
            return Outcome(
                state, now.totals.plus(sums), sums, now.reached + 1, self._sound(state, sums)
            )

        first = Outcome(
            state, totals, jax.tree.map(jnp.zeros_like, totals.high), start, jnp.asarray(True)
        )
        if block.rows == 1:
            return one(first)
        return jax.lax.while_loop(lambda now: (now.reached < stop) & now.sound, one, first)

    def _add_gradient(
        self, state: TrainState, before: Gradient | None, part: Batch, counts: Any, first_row: Array
    ) -> Gradient:
        if before is not None:
            state = state.replace(model_state=state.model_state.replace(buffers=before.buffers))
        own = self.stepper.gradient(state, _pick(part, 0), counts, first_row)
        return own if before is None else before.then(own)

    def _apply(self, state: TrainState, totals: Totals, gradient: Gradient) -> Outcome:
        state = self.stepper.update(state, gradient)
        return Outcome(
            state,
            totals.plus(gradient.sums),
            gradient.sums,
            jnp.int32(1),
            self._sound(state, gradient.sums),
        )

    def accumulate(self, state: TrainState, totals: Totals, parts: list[Batch]) -> Outcome:
        """One step on several batches, which may differ in shape."""
        counts = jax.tree.map(
            lambda *each: sum(each[1:], each[0]), *(self._counts(state, part) for part in parts)
        )
        gradient, first_row = None, 0
        for part in parts:
            gradient = self._gradient(state, gradient, part, counts, np.int32(first_row))
            first_row += jax.tree.leaves(part)[0].shape[1]
        return self._finish(state, totals, gradient)


def evaluator(model: Model, *scoring: Any) -> Evaluator:
    """`scoring` is the arguments of `Objective` after the graph."""
    graph = Graph(model)
    return cached(graph, (Evaluator, scoring), lambda: Evaluator(Objective(graph, *scoring)))


def engine(model: Model, optimizer: Any, sharding: Sharding, *scoring: Any) -> Engine:
    graph, placement = Graph(model), Placement.of(sharding)
    settings = (Engine, scoring, optimizer, placement)
    return cached(graph, settings, lambda: Engine(Objective(graph, *scoring), optimizer, placement))
