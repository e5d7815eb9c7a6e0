"""The pure training step: gradients, over slices of a batch where asked, and the update."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from nnkit.compiler.caching import jit
from nnkit.compiler.initialization import initialize, leaf_specs
from nnkit.compiler.keys import as_key, tag
from nnkit.compiler.passes import on_cpu
from nnkit.compiler.programs import Result
from nnkit.compiler.rows import Rows
from nnkit.compiler.state import Leaves, ModelState, all_leaves
from nnkit.errors import BadTypeError
from nnkit.functional.arrays import lenient
from nnkit.training.objective.supervised import Batch, Objective, Sums
from nnkit.training.placement import Placement
from nnkit.training.step.loss_scale import LossScale, all_finite
from nnkit.training.step.slicing import slice_rows
from nnkit.training.step.train_state import TrainState


class Gradient(NamedTuple):
    """What a batch, or a part of one, yields. `grads` and `sums` add up over parts."""

    grads: Leaves
    buffers: Leaves
    sums: Sums

    def then(self, later: "Gradient") -> "Gradient":
        grads, sums = jax.tree.map(jnp.add, (self.grads, self.sums), (later.grads, later.sums))
        return Gradient(grads, later.buffers, sums)


def _strong(tree: Any, like: Any) -> Any:
    """The leaves in the dtypes of `like` and not weakly typed, so that no step compiles twice."""
    return jax.tree.map(lambda new, old: jnp.asarray(new, jnp.result_type(old)), tree, like)


class Stepper:
    def __init__(self, objective: Objective, optimizer: Any, placement: Placement) -> None:
        if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
            raise BadTypeError(
                f"optimizer must be one of optax's, such as optax.adam(1e-3); got {optimizer!r}."
            )
        self.objective, self.placement = objective, placement
        self.optimizer = optax.with_extra_args_support(optimizer)
        self._begin = jit(self._fresh)

    def _placed(self, state: TrainState) -> TrainState:
        if self.placement.mesh is None:
            return state
        shapes = {path: leaf.shape for path, (_, leaf) in all_leaves(state.model_state).items()}
        return jax.lax.with_sharding_constraint(state, self.placement.of_tree(state, shapes))

    def _fresh(self, model_state: ModelState, key: Array) -> TrainState:
        with lenient():
            opt_state = self.optimizer.init(model_state.params)
        scale = LossScale.start() if self.objective.program.precision == "float16" else None
        own = TrainState(
            model_state,
            opt_state,
            jnp.int32(0),
            jax.random.fold_in(key, tag("train")),
            jnp.float32(1),
            scale,
        )
        return self._placed(jax.tree.map(jnp.copy, _strong(own, own)))

    def init(self, key: object, x: Any, start: ModelState | None) -> TrainState:
        """A state in buffers of its own, so that donating it harms nothing of the caller's."""
        program = self.objective.program
        specs = leaf_specs(program, x)
        self.placement.check_rules(list(specs))
        model_state = initialize(program, specs, key, start, self.placement.leaf)
        state: TrainState = self._begin(model_state, as_key(key))
        return state

    def gradient(
        self,
        state: TrainState,
        batch: Batch,
        counts: Mapping[str, Array] | None = None,
        first_row: ArrayLike | None = None,
    ) -> Gradient:
        """The gradient of a batch, or with `counts` its share in that of a larger one."""

        def scaled(params: Leaves) -> tuple[Array, Any]:
            loss, sums, result = self.loss(state, params, batch, counts, first_row=first_row)
            if state.loss_scale is not None:
                loss *= state.loss_scale.factor.astype(loss.dtype)
            return loss, (sums, result.state.buffers)

        grads, (sums, buffers) = jax.grad(scaled, has_aux=True)(state.model_state.params)
        return Gradient(grads, buffers, sums)

    def loss(
        self, state: TrainState, params: Leaves, batch: Batch, counts: Any = None, **settings: Any
    ) -> tuple[Array, Sums, Result]:
        if self.placement.mesh is not None:
            batch = jax.lax.with_sharding_constraint(batch, self.placement.rows())
        key = jax.random.fold_in(state.key, state.step)
        sums, result = self.objective.run(
            state.model_state.replace(params=params), batch, True, key=key, **settings
        )
        return self.objective.loss(sums, counts), sums, result

    def sliced_gradient(self, state: TrainState, batch: Batch, size: int) -> Gradient:
        """`gradient`, taken `size` rows at a time."""
        if size >= batch.rows:
            return self.gradient(state, batch)
        counts = self.objective.counts(state.model_state, batch)
        slices, rest = divmod(batch.rows, size)

        @jax.jit  # so that it is traced once, for its shapes and for the loop
        def part(buffers: Leaves, rows: Batch, first_row: Array) -> Gradient:
            now = replace(state, model_state=state.model_state.replace(buffers=buffers))
            return self.gradient(now, rows, counts, first_row)

        def add(total: Gradient, item: tuple[Batch, Array]) -> tuple[Gradient, None]:
            return total.then(part(total.buffers, *item)), None

        stacked = jax.tree.map(
            lambda a: a[: slices * size].reshape(slices, size, *a.shape[1:]), batch
        )
        items = (stacked, jnp.arange(slices, dtype=jnp.int32) * size)
        buffers = state.model_state.buffers
        shapes = jax.eval_shape(part, buffers, *jax.tree.map(lambda a: a[0], items))
        zeros = jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), shapes)._replace(
            buffers=buffers
        )
        total, _ = jax.lax.scan(add, zeros, items)
        if rest:
            last = jax.tree.map(lambda a: a[-rest:], batch)
            if rest == 1 and last.real is None:
                last = last._replace(real=jnp.ones(1, bool))
            total, _ = add(total, (last, jnp.int32(slices * size)))
        return total

    def update(
        self, state: TrainState, gradient: Gradient, batch: Batch | None = None
    ) -> TrainState:
        """One step of the optimizer. With the `batch`, it can search along a line as well."""
        params, grads, scale = state.model_state.params, gradient.grads, state.loss_scale
        if scale is not None:
            grads = jax.tree.map(lambda g: g / scale.factor.astype(g.dtype), grads)  # type: ignore[union-attr]
        extras = {"value": self.objective.loss(gradient.sums), "grad": grads}
        if batch is not None:
            extras["value_fn"] = lambda params: self.loss(state, params, batch)[0]
        with lenient():
            updates, opt_state = self.optimizer.update(grads, state.opt_state, params, **extras)
            stepped = optax.apply_updates(
                params, jax.tree.map(lambda u: u * state.lr_scale, updates)
            )
        old = (params, state.model_state.buffers, state.opt_state)
        new = _strong((stepped, gradient.buffers, opt_state), old)
        if scale is not None:
            finite = all_finite(grads)
            new, scale = (
                jax.tree.map(lambda a, b: jnp.where(finite, a, b), new, old),
                scale.adjusted(finite),
            )
        model_state = state.model_state.replace(params=new[0], buffers=new[1])
        return self._placed(
            TrainState(model_state, new[2], state.step + 1, state.key, state.lr_scale, scale)
        )

    def step(
        self, state: TrainState, batch: Batch, size: int | None = None
    ) -> tuple[TrainState, Sums]:
        size = size or batch.rows
        if self.objective.program.optimize and self.placement.mesh is None and on_cpu():
            survey = self.objective.survey(state.model_state, batch.x, training=True)
            if (
                survey.rows == Rows.APART
                and (rows := slice_rows(survey, state.model_state, batch.rows)) < size
            ):
                size = rows
        gradient = self.sliced_gradient(state, batch, size)
        return self.update(state, gradient, batch), gradient.sums
