"""The compiled programs that train a model. Equal requests share them."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from nnkit import checks
from nnkit.compiler.caching import cached, jit, shared_jit
from nnkit.compiler.state import Leaves, ModelState
from nnkit.errors import BadValueError
from nnkit.graph.analysis import Graph
from nnkit.graph.nodes import Model
from nnkit.metrics.summaries import combined
from nnkit.training.data.batches import Supervised
from nnkit.training.data.blocks import pick
from nnkit.training.objective.base import Counts, Moment, Scoring, Sums
from nnkit.training.objective.batches import AnyBatch, Given
from nnkit.training.objective.supervised import SupervisedObjective
from nnkit.training.objective.tallies import empty
from nnkit.training.placement import Placement
from nnkit.training.run.steps import Outcome, Span, Steps, step_key
from nnkit.training.run.totals import Totals
from nnkit.training.step.evaluator import Evaluator
from nnkit.training.step.examination import Examiner
from nnkit.training.step.slices import Slices, Transformer
from nnkit.training.step.stepping import Gradient, Stepper
from nnkit.training.step.train_state import TrainState, key_of


class Stepping(NamedTuple):
    """The options that say what is done with a gradient."""

    optimizer: optax.GradientTransformation
    placement: Placement
    ema: float | None = None
    slice_size: int | None = None  # how many rows of a step's batch make one of the user's batches


class Engine(Evaluator):
    """Training steps over blocks. The state and totals passed in are donated."""

    def __init__(self, graph: Graph, scoring: Scoring, stepping: Stepping) -> None:
        super().__init__(graph, scoring)
        objective = self.objective
        self.stepper = Stepper(objective, stepping.optimizer, stepping.placement, stepping.ema)
        self.slice_size = stepping.slice_size
        self.transformer = None  # an objective transforms each batch that it gets
        if scoring.transform is not None and isinstance(objective, SupervisedObjective):
            self.transformer = Transformer(scoring.transform, Supervised(objective).gather)
        self.log_shapes = jit(objective.logs).eval_shape
        self.compile = partial(shared_jit, graph, (scoring, stepping))
        self.steps = Steps(self.step, self._is_sound, self.compile)
        self._examine = Examiner(self.stepper)
        self._counts = jit(lambda state, part: objective.counts(state, pick(part, 0)))
        self._transformed = self.compile(self._transform_part)
        self._gradient = self.compile(self._add_gradient, donate=(1,))
        self._finish = self.compile(self._apply, donate=(0, 1))
        self._evaluated = jit(self.stepper.optimizer.evaluated)

    def step(self, state: TrainState, batch: Any, key: Array) -> tuple[TrainState, Sums]:
        size = self.slice_size
        if self.transformer is not None:
            batch, size = self.transformer(batch, key, size)
        return self.stepper.step(state, batch, key, size)

    def _is_sound(self, state: TrainState, sums: Sums) -> Array:
        finite = jnp.isfinite(self.objective.loss(sums))
        return finite if state.loss_scale is None else finite & ~state.loss_scale.exhausted

    def evaluated(self, state: TrainState) -> ModelState:
        """The state to validate and to return, which may be derived from the trained one."""
        if (averaged := state.averaged) is not None:
            return averaged
        model_state = state.model_state
        if not self.stepper.optimizer.averages(state.opt_state):
            return model_state
        return model_state.replace(params=self._evaluated(model_state.params, state.opt_state))

    def as_seen(self, batches: Sequence[Any], key: Array) -> tuple[list[AnyBatch], int | None]:
        """One step's batches after the transform, and how many rows of them are seen at a time."""
        if self.transformer is None:
            return list(batches), self.slice_size
        if len(batches) == 1:
            batch, size = self.transformer(
                jax.tree.map(jnp.asarray, batches[0]), key, self.slice_size
            )
            return [batch], size
        numbered = enumerate(jax.tree.map(jnp.asarray, batches))
        return [self.transformer.one(batch, key, number) for number, batch in numbered], None

    def examine(self, state: TrainState, batches: Sequence[AnyBatch]) -> None:
        """Raise if a step on these batches would not be finite."""
        self._examine(state, *self.as_seen(batches, key_of(state)))

    def _transform_part(self, part: Given, span: Array, number: Array) -> AnyBatch:
        assert self.transformer is not None
        batch = self.transformer.one(pick(part, 0), step_key(span, 0), number)
        return jax.tree.map(lambda a: a[None], batch)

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
        moment = Moment(True, step_key(span, 0), state.step, first_row)
        gradient = self.stepper.gradient(state, batch, moment, counts)
        if before is None:  # a summary takes the size of a total, which later calls can reuse
            return gradient._replace(sums=combined(empty(gradient.sums), gradient.sums))
        return before.then(gradient)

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
            moment = Moment(True, step_key(span, 0), state.step)
            return self.stepper.sliced_loss(model_state, parts, moment, counts)

        stepped, sums = self.stepper.update(state, gradient, loss)
        return Outcome(
            stepped, totals.plus(sums), sums, jnp.int32(1), self._is_sound(stepped, sums)
        )

    def accumulate(
        self, state: TrainState, totals: Totals, batches: list[AnyBatch], span: Span
    ) -> Outcome[TrainState]:
        """One step on several batches, which may differ in shape: each has a call of its own."""
        packed = span.packed()
        if self.transformer is not None:
            batches = [self._transformed(a, packed, np.int32(at)) for at, a in enumerate(batches)]
        shares = [self._counts(state.model_state, batch) for batch in batches]
        counts = jax.tree.map(lambda first, *rest: sum(rest, first), *shares)
        parts = []
        gradient = None
        first_row = 0
        for batch in batches:
            parts.append(Slices(batch, np.full(1, first_row, np.int32)))
            gradient = self._gradient(state, gradient, parts[-1], counts, packed)
            first_row += parts[-1].rows
        # With the parts, the update would be compiled for each combination of their shapes.
        revisited = parts if self.stepper.optimizer.revisits(state.opt_state) else []
        return self._finish(state, totals, gradient, revisited, counts, packed)


def engine(model: Model, scoring: Scoring, stepping: Stepping) -> Engine:
    if stepping.ema is not None:
        stepping = stepping._replace(ema=checks.rate(stepping.ema, "ema"))
    graph = Graph(model)
    return cached(graph, (Engine, scoring, stepping), lambda: Engine(graph, scoring, stepping))
