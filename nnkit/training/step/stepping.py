"""The pure training step: gradients, over slices of a batch where asked, and the update."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from nnkit.compiler.caching import jit
from nnkit.compiler.frames import Observer
from nnkit.compiler.independence.rows import Rows
from nnkit.compiler.initialization import initialize
from nnkit.compiler.keys import as_key
from nnkit.compiler.passes import on_cpu
from nnkit.compiler.programs import Result
from nnkit.compiler.shapes import leaf_specs
from nnkit.compiler.state import Leaves, ModelState, all_leaves
from nnkit.errors import warn
from nnkit.training.objective.supervised import Batch, Objective, Sums
from nnkit.training.placement import Placement, is_key
from nnkit.training.run.steps import training_key
from nnkit.training.step.loss_scale import LossScale, all_finite
from nnkit.training.step.optimizers import LossFunction, Optimizer
from nnkit.training.step.slicing import slice_rows
from nnkit.training.step.train_state import TrainState

Tree = TypeVar("Tree")
Counts = Mapping[str, Array]


class Gradient(NamedTuple):
    """What a batch, or a part of one, yields. `grads` and `sums` add up over parts."""

    grads: Leaves
    buffers: Leaves
    sums: Sums

    def then(self, later: "Gradient") -> "Gradient":
        grads = jax.tree.map(jnp.add, self.grads, later.grads)
        return Gradient(grads, later.buffers, jax.tree.map(jnp.add, self.sums, later.sums))


class Slices(NamedTuple):
    """Equal parts of a step's batch, stacked, and the row of that batch at which each starts."""

    batches: Batch
    first_rows: ArrayLike


def _sliced(batch: Batch, size: int) -> list[Slices]:
    """The slices of `size` rows, and then the rest, if there is any."""
    count, rest = divmod(batch.rows, size)
    even = jax.tree.map(lambda a: a[: count * size].reshape(count, size, *a.shape[1:]), batch)
    stacks = [Slices(even, jnp.arange(count, dtype=jnp.int32) * size)]
    if rest:
        last = jax.tree.map(lambda a: a[None, -rest:], batch)
        if rest == 1 and last.real is None:
            last = last._replace(real=jnp.ones((1, 1), bool))
        stacks.append(Slices(last, jnp.full(1, count * size, jnp.int32)))
    return stacks


def _first(slices: Slices) -> Slices:
    return jax.tree.map(lambda a: a[0], slices)


def _strong(tree: Tree, like: Tree) -> Tree:
    """The leaves in the dtypes of `like` and not weakly typed, so that no step compiles twice."""

    def cast(new: Array, old: Array) -> Array:
        return new if is_key(old) else jnp.asarray(new, jnp.result_type(old))

    return jax.tree.map(cast, tree, like)


class Stepper:
    def __init__(
        self, objective: Objective, optimizer: optax.GradientTransformation, placement: Placement
    ) -> None:
        self.objective = objective
        self.optimizer = Optimizer(optimizer)
        self.placement = placement
        self._begin = jit(self._fresh)

    def placed(self, state: TrainState) -> TrainState:
        if self.placement.mesh is None:
            return state
        shapes = {path: leaf.shape for path, (_, leaf) in all_leaves(state.model_state).items()}
        return jax.lax.with_sharding_constraint(state, self.placement.of_tree(state, shapes))

    def _fresh(self, model_state: ModelState, key: Array) -> TrainState:
        state = TrainState(
            model_state=model_state,
            opt_state=self.optimizer.init(model_state.params),
            step=jnp.int32(0),
            key=training_key(key),
            lr_scale=jnp.float32(1),
            loss_scale=LossScale.start() if self.objective.program.precision == "float16" else None,
        )
        return self.placed(jax.tree.map(jnp.copy, _strong(state, state)))

    def init(self, key: object, x: object, start: ModelState | None) -> TrainState:
        """A state in buffers of its own, so that donating it harms nothing of the caller's."""
        program = self.objective.program
        specs = leaf_specs(program, x)
        self.placement.check_rules(list(specs))
        model_state = initialize(program, specs, key, start, self.placement.leaf)
        if not jax.tree.leaves(model_state.params):
            cause = "The model has no weights."
            if model_state.frozen:
                cause = 'All are frozen, as after merge_lora: start from state.unfreeze("*").'
            warn(f"There is no trainable parameter, so the optimizer changes nothing. {cause}")
        return self._begin(model_state, as_key(key))

    def loss(
        self,
        model_state: ModelState,
        batch: Batch,
        key: Array,
        counts: Counts | None = None,
        *,
        first_row: ArrayLike | None = None,
        observer: Observer | None = None,
    ) -> tuple[Array, Sums, Result]:
        """The loss of a batch, or with `counts` its share in that of a larger one."""
        if self.placement.mesh is not None:
            batch = jax.lax.with_sharding_constraint(batch, self.placement.rows())
        sums, result = self.objective.run(
            model_state, batch, True, key=key, first_row=first_row, observer=observer
        )
        return self.objective.loss(sums, counts), sums, result

    def gradient(
        self,
        state: TrainState,
        batch: Batch,
        key: Array,
        counts: Counts | None = None,
        first_row: ArrayLike | None = None,
    ) -> Gradient:
        def scaled(params: Leaves) -> tuple[Array, tuple[Sums, Leaves]]:
            model_state = state.model_state.replace(params=params)
            loss, sums, result = self.loss(model_state, batch, key, counts, first_row=first_row)
            if state.loss_scale is not None:
                loss *= state.loss_scale.factor.astype(loss.dtype)
            return loss, (sums, result.state.buffers)

        grads, (sums, buffers) = jax.grad(scaled, has_aux=True)(state.model_state.params)
        return Gradient(grads, buffers, sums)

    def sliced_gradient(self, state: TrainState, batch: Batch, key: Array, size: int) -> Gradient:
        """`gradient`, taken `size` rows at a time."""
        if size >= batch.rows:
            return self.gradient(state, batch, key)
        counts = self.objective.counts(state.model_state, batch)

        @jax.jit  # so that it is traced once, for its shapes and for the loop
        def part(buffers: Leaves, piece: Slices) -> Gradient:
            now = replace(state, model_state=state.model_state.replace(buffers=buffers))
            return self.gradient(now, piece.batches, key, counts, piece.first_rows)

        def add(total: Gradient, piece: Slices) -> tuple[Gradient, None]:
            return total.then(part(total.buffers, piece)), None

        even, *rest = _sliced(batch, size)
        buffers = state.model_state.buffers
        shapes = jax.eval_shape(part, buffers, _first(even))
        zeros = jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), shapes)
        total, _ = jax.lax.scan(add, zeros._replace(buffers=buffers), even)
        for last in rest:
            total, _ = add(total, _first(last))
        return total

    def sliced_loss(
        self, state: ModelState, stacks: Sequence[Slices], key: Array, counts: Counts
    ) -> Array:
        """The loss of one step's slices. Its gradient, too, holds only one of them in memory."""

        @partial(jax.checkpoint, prevent_cse=False)
        def share(piece: Slices) -> Array:
            return self.loss(state, piece.batches, key, counts, first_row=piece.first_rows)[0]

        return jnp.concatenate([jax.lax.map(share, stack) for stack in stacks]).sum()

    def update(self, state: TrainState, gradient: Gradient, loss: LossFunction) -> TrainState:
        """One step of the optimizer, which may take the `loss` at other parameters too."""
        model_state = state.model_state
        grads = gradient.grads
        if state.loss_scale is not None:
            factor = state.loss_scale.factor
            grads = jax.tree.map(lambda leaf: leaf / factor.astype(leaf.dtype), grads)
        value = self.objective.loss(gradient.sums)
        params, opt_state = self.optimizer.step(
            model_state.params, state.opt_state, grads, value, loss, state.lr_scale
        )
        old = (model_state.params, model_state.buffers, state.opt_state)
        new = _strong((params, gradient.buffers, opt_state), old)
        if state.loss_scale is not None:
            finite = all_finite(grads)
            new = jax.tree.map(partial(jnp.where, finite), new, old)
            state = replace(state, loss_scale=state.loss_scale.adjusted(finite))
        params, buffers, opt_state = new
        model_state = model_state.replace(params=params, buffers=buffers)
        return self.placed(
            replace(state, model_state=model_state, opt_state=opt_state, step=state.step + 1)
        )

    def step(
        self, state: TrainState, batch: Batch, key: Array, size: int | None = None
    ) -> tuple[TrainState, Sums]:
        """With a `size`, the model sees that many rows at a time."""
        asked = size = min(size or batch.rows, batch.rows)

        def loss(params: Leaves) -> Array:
            model_state = state.model_state.replace(params=params)
            if asked == batch.rows:
                return self.loss(model_state, batch, key)[0]
            counts = self.objective.counts(model_state, batch)
            return self.sliced_loss(model_state, _sliced(batch, asked), key, counts)

        if self.objective.program.optimize and self.placement.mesh is None and on_cpu():
            survey = self.objective.survey(state.model_state, batch.x, training=True)
            if survey.rows == Rows.APART:
                size = min(size, slice_rows(survey, state.model_state, batch.rows))
        gradient = self.sliced_gradient(state, batch, key, size)
        return self.update(state, gradient, loss), gradient.sums
