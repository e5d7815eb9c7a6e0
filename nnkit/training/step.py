"""A model's training step: take the gradient of an objective, and have the optimizer update."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from nnkit import checks
from nnkit.callbacks.protocol import Logs
from nnkit.compiler.caching import cached, jit, shared_jit
from nnkit.compiler.initialization import initialize
from nnkit.compiler.jaxprs import refresh_constants
from nnkit.compiler.keys import as_key
from nnkit.compiler.run_once import run_once
from nnkit.compiler.sharding import Placement, to_host
from nnkit.compiler.state import Leaves, ModelState, all_leaves, flat
from nnkit.errors import BadValueError
from nnkit.functional.arrays import wide
from nnkit.metrics.totals import merge_totals
from nnkit.training import ema, nonfinite, optimizers, sparse
from nnkit.training.data.batches import Batch, BatchStack, pick
from nnkit.training.microbatch import Microbatches, split_batch, transform_microbatches
from nnkit.training.objective.base import Objective, ObjectiveResult, StepInfo
from nnkit.training.optimizers import LossFunction, Optimizer, OptState
from nnkit.training.spans import LoopStep, SpanResult, StepSpan, step_key, training_key
from nnkit.training.sparse import SparseGradients
from nnkit.training.state import LossScale, TrainState, cast_like, with_master_weights
from nnkit.training.sums import EXTRA_LOGS, Counts, Sums, Totals, zero_sums


class StepOptions(NamedTuple):
    """The arguments of `fit` that say what is done with an objective."""

    optimizer: optax.GradientTransformation
    placement: Placement
    ema: float | None = None
    microbatch_size: int | None = None  # of `accumulate=` on arrays
    debug: bool = False


class Gradient(NamedTuple):
    """What a batch or a microbatch yields."""

    grads: Leaves
    buffers: Leaves  # with the new running statistics
    sums: Sums
    tables: SparseGradients  # which `grads` lacks

    def plus(self, later: "Gradient") -> "Gradient":
        """The sum, but for the `tables`: those grow with each part, so the caller lists them."""
        grads = jax.tree.map(jnp.add, self.grads, later.grads)
        return Gradient(grads, later.buffers, merge_totals(self.sums, later.sums), {})


def make_step(objective: Objective, options: StepOptions) -> "TrainingStep":
    """Equal objectives and options share one step, and so its compiled programs."""
    if options.ema is not None:
        options = options._replace(ema=checks.rate(options.ema, "ema"))
    key = (TrainingStep, objective.options, options)
    return cached(objective.program.written, key, lambda: TrainingStep(objective, options))


class TrainingStep(LoopStep):
    """The step of `fit` and `train_step`. `__call__` is one step, and `init` the first state."""

    def __init__(self, objective: Objective, options: StepOptions) -> None:
        refresh_constants()  # a schedule may read an array that has changed
        self.objective = objective
        self.options = options
        self.optimizer = Optimizer(options.optimizer)
        settings = (objective.options, options._replace(debug=False))
        self.compile = partial(shared_jit, objective.program.written, settings)
        super().__init__(options.placement, self.compile)
        self.log_shapes = jit(objective.logs).eval_shape
        self._first_state = run_once(self._make_first_state)
        self._debugger = nonfinite.debugger(self._loss, objective.program.graph, self.placement)
        if options.debug:
            self.max_span = 1
        self._counts = jit(lambda state, part: objective.counts(state, pick(part, 0)))
        self._compiled_preprocess = self.compile(self._preprocess_part)
        self._compiled_gradient = self.compile(self._add_part_gradient, donate=(1,))
        self._compiled_update = self.compile(self._update_from_parts, donate=(0, 1))

    # The pure step

    def __call__(self, state: TrainState, batch: Batch, key: Array) -> tuple[TrainState, Sums]:
        objective = self.objective
        info = StepInfo(True, key, state.step)
        size = self.options.microbatch_size
        if objective.preprocess is not None:
            batch, size = transform_microbatches(objective.preprocess, batch, key, size)
        size = min(size or batch.rows, batch.rows)

        def loss_at(params: Leaves) -> Array:
            """For optimizers that take the loss at other parameters too, as line searches do."""
            model_state = state.model_state.replace(params=params)
            if size == batch.rows:
                return self._loss(model_state, batch, info)[0]
            counts = objective.counts(model_state, batch)
            return self._accumulated_loss(model_state, split_batch(batch, size), info, counts)

        rows = size
        is_one_cpu = objective.options.platform == "cpu" and self.placement.mesh is None
        is_tuned = is_one_cpu and objective.options.optimize
        if is_tuned:  # smaller microbatches may be quicker
            rows = min(size, objective.microbatch_size(state.model_state, batch))
        if rows == batch.rows:
            large_tables = is_tuned and state.loss_scale is None
            gradient = self._gradient(state, batch, info, large_tables=large_tables)
        else:
            gradient = self._accumulated_gradient(state, batch, info, rows)
        return self._update(state, gradient, loss_at)

    def _loss(
        self, model_state: ModelState, batch: Batch, info: StepInfo, counts: Counts | None = None
    ) -> tuple[Array, ObjectiveResult]:
        """The loss of a batch or, given the whole batch's `counts`, a microbatch's share in it."""
        result = self.objective(model_state, self.placement.constrain_batch(batch), info)
        before, after = flat(model_state.buffers), flat(result.buffers)
        if not jax.tree.leaves(model_state.params) and all(after[p] is before[p] for p in after):
            raise _nothing_to_train(model_state)
        return self.objective.loss(result.sums, counts), result

    def _gradient(
        self,
        state: TrainState,
        batch: Batch,
        info: StepInfo,
        counts: Counts | None = None,
        large_tables: bool = False,
    ) -> Gradient:
        def scaled_loss(params: Leaves) -> tuple[Array, tuple[Leaves, Sums]]:
            loss, result = self._loss(state.model_state.replace(params=params), batch, info, counts)
            if state.loss_scale is not None:
                loss *= state.loss_scale.factor.astype(loss.dtype)
            return loss, (result.buffers, result.sums)

        params, graph = state.model_state.params, self.objective.program.written
        grads, tables, (buffers, sums) = sparse.grad(scaled_loss, params, graph, large_tables)
        return Gradient(grads, buffers, sums, tables)

    def _update(
        self, state: TrainState, gradient: Gradient, loss_at: LossFunction
    ) -> tuple[TrainState, Sums]:
        """The optimizer's update, with the loss scale and the average of the weights."""
        grads, buffers, sums, tables = gradient
        value = self.objective.loss(sums)

        def update(params: Leaves, old: OptState, grads: Leaves) -> sparse.Trained:
            updates, new = self.optimizer.updates(params, old, grads, value, loss_at)
            stepped = optimizers.apply_updates(params, updates, old, new, state.lr_scale)
            return cast_like(stepped, (params, old))

        rows = sparse.RowsRead(update, (state.model_state.params, state.opt_state), grads, tables)
        grads = rows.grads
        if state.loss_scale is not None:
            factor = state.loss_scale.factor
            grads = jax.tree.map(lambda leaf: leaf / factor.astype(leaf.dtype), grads)
        trained = update(*rows.trained, grads)
        for name, log in self.objective.step_logs.items():
            pair = _step_log(log, state, grads, trained[1])
            sums = sums | {EXTRA_LOGS: sums.get(EXTRA_LOGS, {}) | {name: pair}}
        buffers = cast_like(buffers, state.model_state.buffers)
        if state.loss_scale is not None:  # a step that overflows is skipped
            finite = nonfinite.all_finite(grads)
            old = rows.trained, state.model_state.buffers
            trained, buffers = jax.tree.map(partial(jnp.where, finite), (trained, buffers), old)
            state = replace(state, loss_scale=state.loss_scale.adjusted(finite))
        params, opt_state = rows.scatter(trained)
        model_state = state.model_state.replace(params=params, buffers=buffers)
        state = replace(state, model_state=model_state, opt_state=opt_state, step=state.step + 1)
        if (decay := self.options.ema) is not None and state._averages is not None:
            averages = ema.update(state._averages, decay, model_state, opt_state, state.step)
            state = replace(state, _averages=averages)
        return self._sharded(state), sums

    def _sharded(self, state: TrainState) -> TrainState:
        weights = {path: leaf for path, (_, leaf) in all_leaves(state.model_state).items()}
        return self.placement.constrain_state(state, weights)

    # Microbatches of one size, within the step

    def _accumulated_gradient(
        self, state: TrainState, batch: Batch, info: StepInfo, size: int
    ) -> Gradient:
        counts = self.objective.counts(state.model_state, batch)

        @jax.jit  # so that it is traced once, for its shapes and for the loop
        def gradient(buffers: Leaves, part: Microbatches) -> Gradient:
            at = info._replace(first_row=part.first_row)
            return self._gradient(_with_buffers(state, buffers), part.batch, at, counts)

        def add(total: Gradient, part: Microbatches) -> tuple[Gradient, SparseGradients]:
            new = gradient(total.buffers, part)
            return total.plus(new), new.tables

        even, *rest = split_batch(batch, size)
        buffers = state.model_state.buffers
        shapes = jax.eval_shape(gradient, buffers, even.first())._replace(tables={})
        total, tables = jax.lax.scan(add, zero_sums(shapes)._replace(buffers=buffers), even)
        for last in rest:
            total, more = add(total, last.first())
            tables = sparse.joined([tables, more])
        return total._replace(tables=tables)

    def _accumulated_loss(
        self, state: ModelState, stacks: Sequence[Microbatches], info: StepInfo, counts: Counts
    ) -> Array:
        """The loss of all microbatches. Its gradient, too, holds only one of them in memory."""

        @partial(jax.checkpoint, prevent_cse=False)
        def share(part: Microbatches) -> Array:
            return self._loss(state, part.batch, info._replace(first_row=part.first_row), counts)[0]

        return jnp.concatenate([jax.lax.map(share, stack) for stack in stacks]).sum()

    # A span, as the loop runs it

    def run_span(self, state: Any, totals: Totals, stack: BatchStack, span: StepSpan) -> SpanResult:
        if self.options.debug:
            self.debug(state, stack.host_batches(span.start))
        if len(stack.parts) == 1:
            return super().run_span(state, totals, stack, span)
        # One step on several batches of an iterable. They may differ in shape, so each has a call.
        packed = span.packed()
        batches = stack.parts
        if self.objective.preprocess is not None:
            numbered = enumerate(batches)
            batches = [self._compiled_preprocess(part, packed, np.int32(n)) for n, part in numbered]
        shares = [self._counts(state.model_state, batch) for batch in batches]
        counts = jax.tree.map(lambda first, *rest: sum(rest, first), *shares)
        parts, tables = [], []
        gradient = None
        first_row = 0
        for batch in batches:
            parts.append(Microbatches(batch, np.full(1, first_row, np.int32)))
            gradient, more = self._compiled_gradient(state, gradient, parts[-1], counts, packed)
            tables.append(more)
            first_row += parts[-1].rows_each
        # With the parts, the update would be compiled for each combination of their shapes.
        parts = parts if optimizers.calls_loss(state.opt_state) else []
        tables = sparse.padded_alike(tables)
        return self._compiled_update(state, totals, gradient, tables, parts, counts, packed)

    def _preprocess_part(self, part: Batch, span: Array, number: Array) -> Batch:
        assert self.objective.preprocess is not None
        batch = self.objective.preprocess(pick(part, 0), step_key(span, 0), number)
        return jax.tree.map(lambda a: a[None], batch)

    def _add_part_gradient(
        self,
        state: TrainState,
        total: Gradient | None,
        part: Microbatches,
        counts: Counts,
        span: Array,
    ) -> tuple[Gradient, SparseGradients]:
        state = state if total is None else _with_buffers(state, total.buffers)
        batch, first_row = pick(part, 0)
        info = StepInfo(True, step_key(span, 0), state.step, first_row)
        new = self._gradient(state, batch, info, counts)
        if total is None:  # an accumulator takes the size of a total, which later calls can reuse
            sums = merge_totals(zero_sums(new.sums), new.sums)
            return new._replace(sums=sums, tables={}), new.tables
        return total.plus(new), new.tables

    def _update_from_parts(
        self,
        state: TrainState,
        totals: Totals,
        gradient: Gradient,
        tables: list[SparseGradients],
        parts: list[Microbatches],
        counts: Counts,
        span: Array,
    ) -> SpanResult:
        def loss_at(params: Leaves) -> Array:
            if not parts:
                raise BadValueError(
                    "The optimizer calls value_fn, which nnkit cannot give it for accumulated "
                    "batches of an iterable. Pass arrays, or larger batches and accumulate=1."
                )
            model_state = state.model_state.replace(params=params)
            info = StepInfo(True, step_key(span, 0), state.step)
            return self._accumulated_loss(model_state, parts, info, counts)

        new, sums = self._update(state, gradient._replace(tables=sparse.joined(tables)), loss_at)
        return SpanResult(new, totals.plus(sums), sums, jnp.int32(1), self.is_finite(new, sums))

    # The first state

    def init(self, key: object, x: object, start: ModelState | None) -> TrainState:
        """A state in buffers of its own, so that donating it harms nothing of the caller's."""
        specs = self.objective.leaf_specs(x, start)
        self.placement.check_rules(list(specs))
        model_state = initialize(self.objective.program, specs, key, start, self.placement.of_leaf)
        statistics = flat(model_state.buffers).keys() - model_state.frozen_buffers
        if not (jax.tree.leaves(model_state.params) or statistics):
            raise _nothing_to_train(model_state)
        return self._first_state(model_state, as_key(key))

    def _make_first_state(self, model_state: ModelState, key: Array) -> TrainState:
        model_state = with_master_weights(model_state)
        state = TrainState(
            model_state=model_state,
            opt_state=self.optimizer.init(model_state.params),
            step=jnp.int32(0),
            key=training_key(key),
            lr_scale=jnp.float32(1),
            loss_scale=LossScale.start() if self.objective.program.precision == "float16" else None,
            _averages=None if self.options.ema is None else ema.averaged_leaves(model_state),
        )
        return self._sharded(jax.tree.map(jnp.copy, cast_like(state, state)))

    # Logs, and steps that are not finite

    def logs(self, sums: Sums) -> Logs:
        return self.objective.host_logs(sums)

    def is_finite(self, state: TrainState, sums: Sums) -> Array:
        finite = jnp.isfinite(self.objective.loss(sums))
        return finite if state.loss_scale is None else finite & ~state.loss_scale.exhausted

    def explain(self, state: TrainState, sums: Sums, batches: list[Batch], when: str) -> str:
        def causes(batches: list[Batch]) -> str:
            return nonfinite.causes(self.objective, state.model_state, batches)

        if self.objective.preprocess is None:
            cause = causes(batches)
        elif not (cause := nonfinite.nonfinite_arrays(batches)):
            transformed, _ = self._preprocessed(batches, state, state.step - 1)
            if cause := causes(jax.tree.map(to_host, transformed)):
                cause += " That is after the transform: look for a label out of range."
        loss = float(self.objective.loss(sums))
        return nonfinite.loss_message(loss, when, cause, state.model_state, self.options.debug)

    def debug(self, state: TrainState, batches: list[Batch]) -> None:
        """Raise if a step on these batches would not be finite, and name the layer."""
        self._debugger(state, *self._preprocessed(batches, state, state.step))

    def _preprocessed(
        self, batches: list[Batch], state: TrainState, step: Array
    ) -> tuple[list[Batch], int | None]:
        """The batches of that step as the objective gets them, and the size of a microbatch."""
        preprocess, size = self.objective.preprocess, self.options.microbatch_size
        if preprocess is None:
            return batches, size
        key = jax.random.fold_in(state.key, step)
        batches = jax.tree.map(jnp.asarray, batches)
        if len(batches) > 1:
            return [preprocess(batch, key, number) for number, batch in enumerate(batches)], None
        batch, size = transform_microbatches(preprocess, batches[0], key, size)
        return [batch], size


def _with_buffers(state: TrainState, buffers: Leaves) -> TrainState:
    return replace(state, model_state=state.model_state.replace(buffers=buffers))


def _step_log(log: str, before: TrainState, grads: Leaves, opt_state: OptState) -> object:
    """The "learning_rate" that a step used, or its "gradient_norm" before any clipping."""
    if log == "learning_rate":
        rate = optimizers.learning_rate(opt_state)
        return rate.astype(jnp.float32) * before.lr_scale, jnp.float32(1)
    squares = [jnp.square(wide(leaf)).sum().astype(jnp.float32) for leaf in jax.tree.leaves(grads)]
    norm: Array = jnp.sqrt(sum(squares, jnp.float32(0)))
    counts = jnp.isfinite(norm) | (before.loss_scale is None)  # a float16 overflow does not
    return jnp.where(counts, norm, 0), counts.astype(jnp.float32)


def _nothing_to_train(state: ModelState) -> BadValueError:
    cause = "The model has no weights: use nk.evaluate."
    if state.frozen:
        cause = 'All weights are frozen, as after merge_lora: start from state.unfreeze("*").'
    return BadValueError(
        f"There is no trainable parameter and no statistic to update, so training would change "
        f"nothing. {cause}"
    )
