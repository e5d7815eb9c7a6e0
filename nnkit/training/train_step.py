"""`train_step`: the compiled step of `fit`, for a loop of one's own."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from typing import Protocol, cast

import jax
import optax
from jax import Array
from jax.core import Tracer

from nnkit import checks
from nnkit.compiler.passes.remat import Remat
from nnkit.compiler.programs import named
from nnkit.compiler.sharding import Placement, Sharding, to_host
from nnkit.compiler.state import ModelState
from nnkit.errors import BadTypeError, BadValueError, listing
from nnkit.graph.nodes import Model
from nnkit.training.arguments import with_hints
from nnkit.training.data.batches import Batch
from nnkit.training.data.formats import check_lengths
from nnkit.training.data.ragged import has_ragged
from nnkit.training.objective import make_objective
from nnkit.training.objective.base import ObjectiveOptions, Transform
from nnkit.training.objective.custom import ObjectiveFunction
from nnkit.training.state import TrainState, as_model_state, half_precision
from nnkit.training.step import StepOptions, TrainingStep, make_step

Stepped = tuple[TrainState, dict[str, Array]]


class InitFunction(Protocol):
    def __call__(
        self, key: Array | int, x: object = None, *, start: ModelState | None = None
    ) -> TrainState: ...


class StepFunction(Protocol):
    def __call__(
        self, state: TrainState, x: object, y: object = None, weights: object = None
    ) -> Stepped: ...


@with_hints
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
    accumulate: int = 1,
    precision: str | None = None,
    remat: Remat = False,
    sharding: Sharding = None,
    optimize: bool = True,
    debug: bool = False,
) -> tuple[InitFunction, StepFunction]:
    """A pair `(init, step)` for a training loop of your own. The options are those of `fit`.

    `init(key, x=None, start=None)` makes a `TrainState`. `step(state, x, y, weights=None)` returns
    the next one, and the batch's loss and metrics as device arrays. With an objective it is
    `step(state, batch)`. With `donate=True` it reuses the memory of the state it is given, which
    is then gone. `accumulate=n` takes the rows of the batch in `n` parts, for one update. A batch
    may also be one dict with "labels", as in `step(state, batch)`.

    >>> model = nk.input("x", (None, 1)) >> nk.dense(1, kernel_init="zeros")
    >>> init, step = nk.train_step(model, loss="mse", optimizer=optax.sgd(0.1))
    >>> state, logs = step(init(0), [[1.0]], [2.0])
    >>> float(logs["loss"]), int(state.step)
    (4.0, 1)
    """
    checks.flags(donate=donate, optimize=optimize, debug=debug)
    placement = Placement.of(sharding)
    precision = named(precision)
    optimize = optimize and not debug
    asked = ObjectiveOptions(
        loss, objective, metrics, loss_weights, transform, optimize=optimize, remat=remat
    )
    accumulate = checks.integer("accumulate", accumulate)

    @cache
    def built(
        precision: str | None, platform: str, size: int | None
    ) -> tuple[TrainingStep, Callable[..., Stepped]]:
        """A state and a batch decide these, so the step is made when those come."""
        goal = make_objective(model, asked._replace(precision=precision, platform=platform))
        step = make_step(goal, StepOptions(optimizer, placement, ema, size))

        def with_logs(state: TrainState, batch: Batch) -> Stepped:
            state, sums = step(state, batch, jax.random.fold_in(state.key, state.step))
            return state, goal.logs(sums)

        return step, step.compile(with_logs, donate=(0,) if donate else ())

    goal = built(precision, placement.platform(None), None)[0].objective
    if goal.host_metrics:
        raise BadValueError(
            f"The metric {listing(goal.host_metrics)} runs on the host, so not in a step: use "
            "nk.evaluate."
        )
    format = goal.formats()[0]

    def init(key: Array | int, x: object = None, *, start: ModelState | None = None) -> TrainState:
        start = as_model_state(start)
        half = None if precision else half_precision(start)
        step, _ = built(precision or half, placement.platform(start), None)
        return replace(step.init(key, x, start), _precision=half)

    def step_on_batch(state: TrainState, batch: object, *more: object) -> Stepped:
        if more:
            raise BadTypeError("With an objective the step takes one batch: step(state, (x, y)).")
        if not isinstance(state, TrainState):
            raise BadTypeError(
                f"step takes a TrainState, got {type(state).__name__}. Make one with init(key, start=state)."
            )
        if (state._averages is None) != (ema is None):
            raise BadValueError(
                "The state and the step must both have ema=, or neither: use this init."
            )
        arrays, size = format.to_batch(batch), None
        if has_ragged(arrays):
            raise BadValueError("The batch has rows of different lengths: pad them, or use fit.")
        if accumulate > 1:
            check_lengths(arrays.named_arrays(), " accumulate= splits a batch by its rows.")
            arrays = Batch(arrays.data)
            size = math.ceil(arrays.rows / accumulate)
        # One leaf shows where the whole state is.
        step, compiled = built(precision or state._precision, placement.platform(state.step), size)
        if debug and not any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(arrays)):
            arrays = jax.tree.map(to_host, arrays)  # where ids and labels are checked
        if not all(isinstance(leaf, Array) for leaf in jax.tree.leaves(arrays.data)):
            format.check(state.model_state, arrays, arrays.rows)
            arrays = format.cast(arrays)
        if debug:
            step.debug(state, [arrays])
        return compiled(state, arrays if placement.mesh is None else placement.put_batch(arrays))

    def step_on_xy(
        state: TrainState, x: object, y: object = None, weights: object = None
    ) -> Stepped:
        if (
            y is None
            and isinstance(x, Mapping)
            and "labels" in x
            and "labels" not in goal.program.inputs.specs
        ):
            return step_on_batch(state, x)
        return step_on_batch(state, (x, y) if weights is None else (x, y, weights))

    return init, step_on_xy if objective is None else cast(StepFunction, step_on_batch)
