"""`train_step`: the compiled step of `fit`, for a loop of one's own."""

from typing import Protocol

import jax
import optax
from jax import Array
from jax.core import Tracer

from nnkit import checks
from nnkit.compiler.caching import jit_for
from nnkit.compiler.state import ModelState
from nnkit.errors import BadTypeError
from nnkit.graph.analysis import Graph
from nnkit.graph.nodes import Model
from nnkit.training.data.batches import Supervised
from nnkit.training.objective.supervised import Batch
from nnkit.training.placement import Placement, Sharding, to_host
from nnkit.training.step.engine import Scoring
from nnkit.training.step.engine import engine as find_engine
from nnkit.training.step.train_state import TrainState, key_of


class InitTraining(Protocol):
    def __call__(
        self, key: Array | int, x: object = None, *, start: ModelState | None = None
    ) -> TrainState: ...


class TrainStep(Protocol):
    def __call__(
        self, state: TrainState, x: object, y: object, weights: object = None
    ) -> tuple[TrainState, dict[str, Array]]: ...


def train_step(
    model: Model,
    *,
    loss: object,
    optimizer: optax.GradientTransformation,
    donate: bool = False,
    metrics: object = (),
    loss_weights: object = None,
    precision: str | None = None,
    sharding: Sharding = None,
    optimize: bool = True,
    debug: bool = False,
) -> tuple[InitTraining, TrainStep]:
    """A pair `(init, step)` for a training loop of your own. The options are those of `fit`.

    `init(key, x=None, start=None)` makes a `TrainState`. `step(state, x, y, weights=None)` returns
    the next one, and the batch's loss and metrics as device arrays. With `donate=True` it
    reuses the memory of the state it is given, which is then gone.

    >>> model = nk.input("x", (None, 1)) >> nk.dense(1, kernel_init="zeros")
    >>> init, step = nk.train_step(model, loss="mse", optimizer=optax.sgd(0.1))
    >>> state, logs = step(init(0), [[1.0]], [2.0])
    >>> float(logs["loss"]), int(state.step)
    (4.0, 1)
    """
    checks.flags(donate=donate, optimize=optimize, debug=debug)
    scoring = Scoring(loss, metrics, loss_weights, precision, optimize and not debug)
    placement = Placement.of(sharding)
    engine = find_engine(model, scoring, optimizer, placement)
    stepper = engine.stepper
    form = Supervised(engine.objective)

    def logged(state: TrainState, batch: Batch) -> tuple[TrainState, dict[str, Array]]:
        state, sums = stepper.step(state, batch, key_of(state))
        return state, engine.objective.logs(sums)

    compiled = jit_for(
        Graph(model), (optimizer, placement, scoring), logged, donate=(0,) if donate else ()
    )

    def init(key: Array | int, x: object = None, *, start: ModelState | None = None) -> TrainState:
        return stepper.init(key, x, start)

    def step(
        state: TrainState, x: object, y: object, weights: object = None
    ) -> tuple[TrainState, dict[str, Array]]:
        if not isinstance(state, TrainState):
            raise BadTypeError(
                f"step takes a TrainState, got {type(state).__name__}. Make one with init(key, start=state)."
            )
        batch = form.gather((x, y, weights))
        if debug and not any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(batch)):
            batch = jax.tree.map(to_host, batch)  # where ids and labels are checked
        if not all(isinstance(leaf, Array) for leaf in jax.tree.leaves(batch)):
            form.check_for(state.model_state, batch, batch.rows)
            batch = form.narrow(batch)
        if debug:
            engine.examine(state, [batch])
        if placement.mesh is not None:
            batch = placement.send(batch)
        return compiled(state, batch)

    return init, step
