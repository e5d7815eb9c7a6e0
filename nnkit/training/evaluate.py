"""`evaluate`: a model's loss and metrics over a data set."""

from typing import Any

import jax
import numpy as np

from nnkit import checks
from nnkit.compiler.host import put
from nnkit.compiler.rows import Rows
from nnkit.compiler.state import ModelState, all_leaves, check_state, from_leaves
from nnkit.graph.nodes import Model
from nnkit.training.data.sources import Position, Source, source
from nnkit.training.objective.supervised import Batch, Objective
from nnkit.training.placement import Placement, Sharding
from nnkit.training.step.engine import Evaluator, evaluator


def explain(objective: Objective, state: ModelState, batch: Batch) -> str:
    """What in a host batch could make a loss non-finite. A label out of range raises."""
    shapes = objective.output_shapes(state, batch.x)
    jax.eval_shape(lambda outputs: objective.head_sums(outputs, outputs, batch), shapes)
    arrays = [(f"the input {name!r}", a) for name, a in batch.x.items()]
    arrays += [("y", a) for a in jax.tree.leaves(batch.targets)]
    return "".join(
        f" In this batch, {label} holds a NaN or an infinity."
        for label, a in arrays
        if not np.isfinite(a).all()
    )


def prepare(engine: Evaluator, data: Source, state: ModelState, training: bool) -> None:
    data.prepare(state, lambda x: engine.objective.survey(state, x, training).rows >= Rows.MASKED)


def score(engine: Evaluator, state: ModelState, data: Source) -> dict[str, Any]:
    sums, done = None, 0
    for block in data.blocks(Position()):
        own = engine.run(state, block.parts[0], np.int32(block.steps), np.int32(done)).on_host()
        if any(np.isnan(leaf).any() for leaf in jax.tree.leaves(own)):
            for step in range(block.steps):
                explain(engine.objective, state, block.batches(step)[0])
        sums, done = own if sums is None else jax.tree.map(np.add, sums, own), done + block.steps
    assert sums is not None
    return engine.objective.host_logs(sums)


def evaluate(
    model: Model,
    state: ModelState,
    data: Any,
    *,
    loss: Any,
    metrics: Any = (),
    batch_size: int = 32,
    loss_weights: Any = None,
    precision: str | None = None,
    sharding: Sharding = None,
    optimize: bool = True,
) -> dict[str, Any]:
    """The loss and metrics of a model in inference mode, in which every example counts once.

    The arguments are those of `fit`. The result is `{"loss": ..., "accuracy": ...}`.
    """
    engine, placement = (
        evaluator(model, loss, metrics, loss_weights, precision, optimize),
        Placement.of(sharding),
    )
    check_state(state)
    if placement.mesh is not None:
        leaves = all_leaves(state)
        placement.check_rules(list(leaves))
        placed = {
            path: (group, put(a, placement.leaf(path, a.shape)))
            for path, (group, a) in leaves.items()
        }
        state = from_leaves(placed, state.frozen_buffers)
    batches = source(engine.objective, placement, data, 1, checks.integer("batch_size", batch_size))
    prepare(engine, batches, state, training=False)
    return score(engine, state, batches)
