"""`train_step`: the compiled step of `fit`, for a loop of one's own."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any, Protocol, cast

import jax
import optax
from jax import Array
from jax.core import Tracer

from nnkit import checks
from nnkit.compiler.programs import named
from nnkit.compiler.state import ModelState
from nnkit.errors import BadTypeError, BadValueError, listing
from nnkit.graph.nodes import Model
from nnkit.training.data.batches import Supervised
from nnkit.training.feeding import plain_format, training_format
from nnkit.training.hints import spelled
from nnkit.training.objective.base import Scoring
from nnkit.training.objective.batches import AnyBatch, Transform
from nnkit.training.objective.net import ObjectiveFunction
from nnkit.training.placement import Placement, Sharding, to_host
from nnkit.training.step.engine import Engine, Stepping
from nnkit.training.step.engine import engine as find_engine
from nnkit.training.step.stepping import half_precision
from nnkit.training.step.train_state import TrainState, key_of

Stepped = tuple[TrainState, dict[str, Array]]


class InitTraining(Protocol):
    def __call__(
        self, key: Array | int, x: object = None, *, start: ModelState | None = None
    ) -> TrainState: ...


class TrainStep(Protocol):
    def __call__(
        self, state: TrainState, x: object, y: object = None, weights: object = None
    ) -> Stepped: ...


@spelled
def train_step(
    model: Model,
    *,
    loss: object = None,
    objective: ObjectiveFunction | None = None,
    optimizer: optax.GradientTransformation,
    donate: bool = False,
    metrics: object = (),
    loss_weights: object = None,
    transform: Transform | None = None,
    ema: float | None = None,
    precision: str | None = None,
    sharding: Sharding = None,
    optimize: bool = True,
    debug: bool = False,
) -> tuple[InitTraining, TrainStep]:
    """A pair `(init, step)` for a training loop of your own. The options are those of `fit`.

    `init(key, x=None, start=None)` makes a `TrainState`. `step(state, x, y, weights=None)` returns
    the next one, and the batch's loss and metrics as device arrays. With an objective it is
    `step(state, batch)`. With `donate=True` it reuses the memory of the state it is given, which
    is then gone.

    >>> model = nk.input("x", (None, 1)) >> nk.dense(1, kernel_init="zeros")
    >>> init, step = nk.train_step(model, loss="mse", optimizer=optax.sgd(0.1))
    >>> state, logs = step(init(0), [[1.0]], [2.0])
    >>> float(logs["loss"]), int(state.step)
    (4.0, 1)
    """
    checks.flags(donate=donate, optimize=optimize, debug=debug)
    optimize = optimize and not debug
    placement = Placement.of(sharding)

    @cache
    def built(precision: str | None) -> tuple[Engine, Callable[[TrainState, AnyBatch], Stepped]]:
        """A state that started in half precision has its own, unless `precision` is given."""
        scoring = Scoring(loss, metrics, loss_weights, precision, optimize, objective, transform)
        engine = find_engine(model, scoring, Stepping(optimizer, placement, ema))

        def logged(state: TrainState, batch: AnyBatch) -> Stepped:
            state, sums = engine.step(state, batch, key_of(state))
            return state, engine.objective.logs(sums)

        return engine, engine.compile(logged, donate=(0,) if donate else ())

    precision = named(precision)
    engine = built(precision)[0]
    if on_host := engine.objective.host_metrics:
        raise BadValueError(
            f"The metric {listing(on_host)} runs on the host, so not in a step: use nk.evaluate."
        )
    form = training_format(engine, plain_format(engine.objective))

    def init(key: Array | int, x: object = None, *, start: ModelState | None = None) -> TrainState:
        half = None if precision else half_precision(start)
        return replace(built(precision or half)[0].stepper.init(key, x, start), _precision=half)

    def take(state: TrainState, item: object) -> Stepped:
        if not isinstance(state, TrainState):
            raise BadTypeError(
                f"step takes a TrainState, got {type(state).__name__}. Make one with init(key, start=state)."
            )
        if (state._averages is None) != (ema is None):
            raise BadValueError(
                "The state and the step must both have ema=, or neither: use this init."
            )
        engine, compiled = built(precision or state._precision)
        batch: Any = form.gather(item)
        if debug and not any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(batch)):
            batch = jax.tree.map(to_host, batch)  # where ids and labels are checked
        if not all(isinstance(leaf, Array) for leaf in jax.tree.leaves(batch)):
            if isinstance(form, Supervised):
                form.check_for(state.model_state, batch, batch.rows)
            batch = form.narrow(batch)
        if debug:
            engine.examine(state, [batch])
        if placement.mesh is not None:
            batch = placement.send(batch)
        return compiled(state, batch)

    def step(state: TrainState, x: object, y: object = None, weights: object = None) -> Stepped:
        return take(state, (x, y) if weights is None else (x, y, weights))

    def objective_step(state: TrainState, batch: object, *more: object) -> Stepped:
        if more:
            raise BadTypeError("With an objective the step takes one batch: step(state, (x, y)).")
        return take(state, batch)

    return init, step if objective is None else cast(TrainStep, objective_step)
