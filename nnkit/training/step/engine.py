"""The compiled programs of a model and its objective. Equal requests share them."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from nnkit.compiler.caching import cached, jit, jit_for
from nnkit.compiler.state import Leaves, ModelState
from nnkit.errors import BadValueError
from nnkit.graph.analysis import Graph
from nnkit.graph.nodes import Model
from nnkit.training.data.blocks import pick
from nnkit.training.objective.supervised import Batch, Objective, Sums
from nnkit.training.placement import Placement
from nnkit.training.run.steps import Outcome, Span, Steps, step_key
from nnkit.training.run.totals import Totals
from nnkit.training.step.examination import Examiner
from nnkit.training.step.stepping import Counts, Gradient, Slices, Stepper
from nnkit.training.step.train_state import TrainState


class Scoring(NamedTuple):
    """The arguments of `Objective` after the graph."""

    loss: object
    metrics: object
    loss_weights: object
    precision: object
    optimize: bool


class Evaluator:
    """The sums of a model over blocks, in inference mode."""

    def __init__(self, graph: Graph, scoring: Scoring) -> None:
        self.objective = objective = Objective(graph, *scoring)
        self._sums = jit(lambda state, batch, key: objective.run(state, batch, False, key=key)[0])
        self.run = jit_for(graph, (scoring,), self._run)

    def trace(self, state: ModelState, batch: Batch) -> None:
        """Raise what compiling `run` for such batches would."""
        self._sums.eval_shape(state, batch, jax.random.key(0))

    def _run(self, state: ModelState, part: Batch, steps: Array, done: Array) -> Totals:
        def sums(index: Array) -> Sums:
            key = jax.random.fold_in(jax.random.key(0), done + index)
            return self._sums(state, pick(part, index), key)

        first = jnp.int32(0)
        zeros = Totals.zeros(jax.eval_shape(sums, first))
        if part.rows == 1:
            return zeros.plus(sums(first))
        return jax.lax.fori_loop(
            first, steps, lambda index, totals: totals.plus(sums(index)), zeros
        )


class Engine(Evaluator):
    """Training steps over blocks. The state and totals passed in are donated."""

    def __init__(
        self,
        graph: Graph,
        scoring: Scoring,
        optimizer: optax.GradientTransformation,
        placement: Placement,
        slice_size: int | None,
    ) -> None:
        super().__init__(graph, scoring)
        self.stepper = Stepper(self.objective, optimizer, placement)
        self.examine = Examiner(self.stepper)
        self.log_shapes = jit(self.objective.logs).eval_shape
        settings = (scoring, optimizer, placement, slice_size)
        step = partial(self.stepper.step, size=slice_size)
        self.steps = Steps(step, self._is_sound, partial(jit_for, graph, settings))
        self.slice_size = slice_size
        self._counts = jit(lambda state, part: self.objective.counts(state, pick(part, 0)))
        self._gradient = jit_for(graph, settings, self._add_gradient, donate=(1,))
        self._finish = jit_for(graph, settings, self._apply, donate=(0, 1))
        self._evaluated = jit(self.stepper.optimizer.evaluated)

    def _is_sound(self, state: TrainState, sums: Sums) -> Array:
        finite = jnp.isfinite(self.objective.loss(sums))
        return finite if state.loss_scale is None else finite & ~state.loss_scale.exhausted

    def evaluated(self, state: TrainState) -> ModelState:
        """The state to validate and to return, which some optimizers derive from the trained one."""
        model_state = state.model_state
        if not self.stepper.optimizer.averages(state.opt_state):
            return model_state
        return model_state.replace(params=self._evaluated(model_state.params, state.opt_state))

    def _add_gradient(
        self,
        state: TrainState,
        before: Gradient | None,
        part: Slices,
        counts: Counts,
        span: Array,
    ) -> Gradient:
        if before is not None:
            state = state.replace(model_state=state.model_state.replace(buffers=before.buffers))
        batch, first_row = pick(part, 0)
        gradient = self.stepper.gradient(state, batch, step_key(span, 0), counts, first_row)
        return gradient if before is None else before.then(gradient)

    def _apply(
        self,
        state: TrainState,
        totals: Totals,
        gradient: Gradient,
        parts: list[Slices],
        counts: Counts,
        span: Array,
    ) -> Outcome[TrainState]:
        def loss(params: Leaves) -> Array:
            if not parts:
                raise BadValueError(
                    "The optimizer calls value_fn, which nnkit cannot give it for accumulated "
                    "batches of an iterable. Pass arrays, or larger batches and accumulate=1."
                )
            model_state = state.model_state.replace(params=params)
            return self.stepper.sliced_loss(model_state, parts, step_key(span, 0), counts)

        stepped = self.stepper.update(state, gradient, loss)
        sums = gradient.sums
        return Outcome(
            stepped, totals.plus(sums), sums, jnp.int32(1), self._is_sound(stepped, sums)
        )

    def accumulate(
        self, state: TrainState, totals: Totals, batches: list[Batch], span: Span
    ) -> Outcome[TrainState]:
        """One step on several batches, which may differ in shape: each has a call of its own."""
        shares = [self._counts(state.model_state, batch) for batch in batches]
        counts = jax.tree.map(lambda first, *rest: sum(rest, first), *shares)
        packed = span.packed()
        parts = []
        gradient = None
        first_row = 0
        for batch in batches:
            parts.append(Slices(batch, np.full(1, first_row, np.int32)))
            gradient = self._gradient(state, gradient, parts[-1], counts, packed)
            first_row += jax.tree.leaves(batch)[0].shape[1]
        # With the parts, the update would be compiled for each combination of their shapes.
        revisited = parts if self.stepper.optimizer.revisits(state.opt_state) else []
        return self._finish(state, totals, gradient, revisited, counts, packed)


def evaluator(model: Model, scoring: Scoring) -> Evaluator:
    graph = Graph(model)
    return cached(graph, (Evaluator, scoring), lambda: Evaluator(graph, scoring))


def engine(
    model: Model,
    scoring: Scoring,
    optimizer: optax.GradientTransformation,
    placement: Placement,
    slice_size: int | None = None,
) -> Engine:
    """With a `slice_size`, the model sees that many rows of a step's batch at a time."""
    graph = Graph(model)
    settings = (scoring, optimizer, placement, slice_size)
    return cached(graph, (Engine, *settings), lambda: Engine(graph, *settings))
