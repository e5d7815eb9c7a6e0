"""`evaluate`: a model's loss and metrics over a data set."""

from typing import Any

import numpy as np

from nnkit import checks
from nnkit.callbacks.protocol import Logs
from nnkit.compiler.host import put
from nnkit.compiler.state import ModelState, all_leaves, check_state, from_leaves
from nnkit.errors import BadValueError, listing
from nnkit.graph.nodes import Model
from nnkit.training.data.sources import Source, source
from nnkit.training.feeding import plain_format, prepare
from nnkit.training.hints import spelled
from nnkit.training.objective.base import ADDED, Objective, Scoring
from nnkit.training.objective.net import ObjectiveFunction
from nnkit.training.placement import Placement, Sharding
from nnkit.training.step.evaluator import evaluator
from nnkit.training.step.scoring import Scorer


def _placed(state: ModelState, placement: Placement) -> ModelState:
    if placement.mesh is None:
        return state
    leaves = all_leaves(state)
    placement.check_rules(list(leaves))
    placed = {
        path: (group, put(leaf, placement.leaf(path, leaf.shape)))
        for path, (group, leaf) in leaves.items()
    }
    return from_leaves(placed, state.frozen_buffers, state._metadata)


def _refuse_steps(objective: Objective[Any]) -> None:
    if objective.step_logs:
        raise BadValueError(f"evaluate takes no step, so it has no {listing(objective.step_logs)}.")
    if scheduled := objective.weights.scheduled:
        raise BadValueError(
            f"The weight of {listing(scheduled)} is a schedule, and evaluate does not know the "
            "step. Pass a number, such as schedule(run.train_state.step)."
        )


@spelled
def evaluate(
    model: Model,
    state: ModelState,
    data: object,
    *,
    loss: object = None,
    objective: ObjectiveFunction | None = None,
    metrics: object = (),
    batch_size: int = 32,
    seed: int = 0,
    loss_weights: object = None,
    precision: str | None = None,
    sharding: Sharding = None,
    optimize: bool = True,
) -> Logs:
    """The loss and metrics of a model in inference mode, in which every example counts once.

    The arguments are those of `fit`; `seed` gives an objective the keys of that run's validation.
    The result is `{"loss": ..., "accuracy": ...}`.
    """
    engine = evaluator(model, Scoring(loss, metrics, loss_weights, precision, optimize, objective))
    _refuse_steps(engine.objective)
    seed = checks.integer("seed", seed, minimum=None)
    placement = Placement.of(sharding)
    state = _placed(check_state(state), placement)
    form = plain_format(engine.objective)
    batches: Source[Any] = source(
        form, placement, data, 1, checks.integer("batch_size", batch_size)
    )
    prepare(form, batches, state, training=False)
    scorer = Scorer(engine, batches, seed, "data")
    if engine.objective.weights.of_layers:
        engine.objective.weights.check_names(scorer.trace(state)[ADDED])
    return scorer.score(state, np.int32(0))
