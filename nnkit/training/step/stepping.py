"""The pure training step: gradients, over slices of a batch where asked, and the update."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax
from jax import Array

from nnkit.compiler.caching import jit
from nnkit.compiler.independence.rows import Survey
from nnkit.compiler.initialization import initialize
from nnkit.compiler.keys import as_key
from nnkit.compiler.passes import on_cpu
from nnkit.compiler.state import Leaves, ModelState, all_leaves, compute_dtype, flat, nested
from nnkit.errors import BadValueError
from nnkit.functional.arrays import is_half, wide
from nnkit.metrics.summaries import combined
from nnkit.training.objective.base import FIGURES, Counts, Moment, Objective, Scored, Sums
from nnkit.training.objective.batches import AnyBatch
from nnkit.training.objective.tallies import empty
from nnkit.training.placement import Placement, is_key
from nnkit.training.run.steps import training_key
from nnkit.training.step import averaging
from nnkit.training.step.loss_scale import LossScale, all_finite
from nnkit.training.step.optimizers import LossFunction, Optimizer
from nnkit.training.step.slices import Slices, sliced
from nnkit.training.step.slicing import slice_rows
from nnkit.training.step.step_logs import step_figures
from nnkit.training.step.train_state import TrainState

Tree = TypeVar("Tree")


class Gradient(NamedTuple):
    """What a batch, or a part of one, yields. `grads` and `sums` add up over parts."""

    grads: Leaves
    buffers: Leaves
    sums: Sums

    def then(self, later: "Gradient") -> "Gradient":
        grads = jax.tree.map(jnp.add, self.grads, later.grads)
        return Gradient(grads, later.buffers, combined(self.sums, later.sums))


def _strong(tree: Tree, like: Tree) -> Tree:
    """The leaves in the dtypes of `like` and not weakly typed, so that no step compiles twice."""

    def cast(new: Array, old: Array) -> Array:
        return new if is_key(old) else jnp.asarray(new, jnp.result_type(old))

    return jax.tree.map(cast, tree, like)


def half_precision(start: object) -> str | None:
    """The name of the dtype in which a state to start from computes, if that is a half one."""
    start = ModelState(dict(start)) if isinstance(start, Mapping) else start
    dtype = compute_dtype(start) if isinstance(start, ModelState) else None
    return dtype.name if dtype is not None and is_half(dtype) else None


def _master_weights(state: ModelState) -> ModelState:
    """All that training changes in at least float32: half precision rounds small updates away."""
    params = jax.tree.map(lambda leaf: wide(leaf) if is_half(leaf.dtype) else leaf, state.params)
    buffers = [
        (path, wide(leaf) if is_half(leaf.dtype) and path not in state.frozen_buffers else leaf)
        for path, leaf in flat(state.buffers).items()
    ]
    return state.replace(params=params, buffers=nested(buffers))


def _nothing_to_train(state: ModelState) -> BadValueError:
    cause = "The model has no weights: use nk.evaluate."
    if state.frozen:
        cause = 'All weights are frozen, as after merge_lora: start from state.unfreeze("*").'
    return BadValueError(
        f"There is no trainable parameter and no statistic to update, so training would change "
        f"nothing. {cause}"
    )


class Stepper:
    def __init__(
        self,
        objective: Objective[Any],
        optimizer: optax.GradientTransformation,
        placement: Placement,
        ema: float | None,
    ) -> None:
        self.objective = objective
        self.optimizer = Optimizer(optimizer)
        self.placement = placement
        self.ema = ema
        self._begin = jit(self._fresh)

    def placed(self, state: TrainState) -> TrainState:
        if self.placement.mesh is None:
            return state
        shapes = {path: leaf.shape for path, (_, leaf) in all_leaves(state.model_state).items()}
        return jax.lax.with_sharding_constraint(state, self.placement.of_tree(state, shapes))

    def _fresh(self, model_state: ModelState, key: Array) -> TrainState:
        model_state = _master_weights(model_state)
        state = TrainState(
            model_state=model_state,
            opt_state=self.optimizer.init(model_state.params),
            step=jnp.int32(0),
            key=training_key(key),
            lr_scale=jnp.float32(1),
            loss_scale=LossScale.start() if self.objective.program.precision == "float16" else None,
            _averages=None if self.ema is None else averaging.averages_of(model_state),
        )
        return self.placed(jax.tree.map(jnp.copy, _strong(state, state)))

    def init(self, key: object, x: object, start: ModelState | None) -> TrainState:
        """A state in buffers of its own, so that donating it harms nothing of the caller's."""
        specs = self.objective.leaf_specs(x, start)
        self.placement.check_rules(list(specs))
        model_state = initialize(self.objective.program, specs, key, start, self.placement.leaf)
        statistics = flat(model_state.buffers).keys() - model_state.frozen_buffers
        if not (jax.tree.leaves(model_state.params) or statistics):
            raise _nothing_to_train(model_state)
        return self._begin(model_state, as_key(key))

    def loss(
        self, model_state: ModelState, batch: AnyBatch, moment: Moment, counts: Counts | None = None
    ) -> tuple[Array, Scored]:
        """The loss of a batch, or with `counts` its share in that of a larger one."""
        scored = self.objective.run(model_state, self.placement.split(batch), moment)
        before, after = flat(model_state.buffers), flat(scored.buffers)
        if not jax.tree.leaves(model_state.params) and all(after[p] is before[p] for p in after):
            raise _nothing_to_train(model_state)
        return self.objective.loss(scored.sums, counts), scored

    def gradient(
        self, state: TrainState, batch: AnyBatch, moment: Moment, counts: Counts | None = None
    ) -> Gradient:
        def scaled(params: Leaves) -> tuple[Array, tuple[Sums, Leaves]]:
            model_state = state.model_state.replace(params=params)
            loss, scored = self.loss(model_state, batch, moment, counts)
            if state.loss_scale is not None:
                loss *= state.loss_scale.factor.astype(loss.dtype)
            return loss, (scored.sums, scored.buffers)

        grads, (sums, buffers) = jax.grad(scaled, has_aux=True)(state.model_state.params)
        return Gradient(grads, buffers, sums)

    def sliced_gradient(
        self, state: TrainState, batch: AnyBatch, moment: Moment, size: int
    ) -> Gradient:
        """`gradient`, taken `size` rows at a time."""
        if size >= batch.rows:
            return self.gradient(state, batch, moment)
        counts = self.objective.counts(state.model_state, batch)

        @jax.jit  # so that it is traced once, for its shapes and for the loop
        def part(buffers: Leaves, piece: Slices) -> Gradient:
            now = replace(state, model_state=state.model_state.replace(buffers=buffers))
            at = moment._replace(first_row=piece.first_rows)
            return self.gradient(now, piece.batches, at, counts)

        def add(total: Gradient, piece: Slices) -> tuple[Gradient, None]:
            return total.then(part(total.buffers, piece)), None

        even, *rest = sliced(batch, size)
        buffers = state.model_state.buffers
        shapes = jax.eval_shape(part, buffers, even.first())
        total, _ = jax.lax.scan(add, empty(shapes)._replace(buffers=buffers), even)
        for last in rest:
            total, _ = add(total, last.first())
        return total

    def sliced_loss(
        self, state: ModelState, stacks: Sequence[Slices], moment: Moment, counts: Counts
    ) -> Array:
        """The loss of one step's slices. Its gradient, too, holds only one of them in memory."""

        @partial(jax.checkpoint, prevent_cse=False)
        def share(piece: Slices) -> Array:
            at = moment._replace(first_row=piece.first_rows)
            return self.loss(state, piece.batches, at, counts)[0]

        return jnp.concatenate([jax.lax.map(share, stack) for stack in stacks]).sum()

    def _averaged(self, state: TrainState) -> TrainState:
        if self.ema is None or state._averages is None:
            return state
        params = self.optimizer.evaluated(state.model_state.params, state.opt_state)
        latest = state.model_state.replace(params=params)
        updates, is_due = self.optimizer.updates_made(state.opt_state, params, state.step)
        averages = averaging.updated(state._averages, latest, self.ema, updates)
        if is_due is not None:
            averages = jax.tree.map(partial(jnp.where, is_due), averages, state._averages)
        return replace(state, _averages=averages)

    def update(
        self, state: TrainState, gradient: Gradient, loss: LossFunction
    ) -> tuple[TrainState, Sums]:
        """One step of the optimizer, which may take the `loss` at other parameters too."""
        model_state = state.model_state
        grads = gradient.grads
        sums = gradient.sums
        if state.loss_scale is not None:
            factor = state.loss_scale.factor
            grads = jax.tree.map(lambda leaf: leaf / factor.astype(leaf.dtype), grads)
        value = self.objective.loss(sums)
        params, opt_state = self.optimizer.step(
            model_state.params, state.opt_state, grads, value, loss, state.lr_scale
        )
        if figures := step_figures(self.objective.step_logs, state, grads, opt_state):
            sums = sums | {FIGURES: sums.get(FIGURES, {}) | figures}
        old = (model_state.params, model_state.buffers, state.opt_state)
        new = _strong((params, gradient.buffers, opt_state), old)
        if state.loss_scale is not None:
            finite = all_finite(grads)
            new = jax.tree.map(partial(jnp.where, finite), new, old)
            state = replace(state, loss_scale=state.loss_scale.adjusted(finite))
        params, buffers, opt_state = new
        model_state = model_state.replace(params=params, buffers=buffers)
        state = replace(state, model_state=model_state, opt_state=opt_state, step=state.step + 1)
        return self.placed(self._averaged(state)), sums

    def step(
        self, state: TrainState, batch: AnyBatch, key: Array, size: int | None = None
    ) -> tuple[TrainState, Sums]:
        """With a `size`, the model sees that many rows at a time."""
        asked = size = min(size or batch.rows, batch.rows)
        moment = Moment(True, key, state.step)

        def loss(params: Leaves) -> Array:
            model_state = state.model_state.replace(params=params)
            if asked == batch.rows:
                return self.loss(model_state, batch, moment)[0]
            counts = self.objective.counts(model_state, batch)
            return self.sliced_loss(model_state, sliced(batch, asked), moment, counts)

        def fitting(survey: Survey) -> int:
            return slice_rows(survey, state.model_state, batch.rows)

        if self.objective.program.optimize and self.placement.mesh is None and on_cpu():
            size = min(size, self.objective.slice_size(state.model_state, batch, fitting))
        return self.update(state, self.sliced_gradient(state, batch, moment, size), loss)
