"""`evaluate`: a model's loss and metrics over a data set."""

from nnkit import checks
from nnkit.callbacks.protocol import Logs
from nnkit.compiler.host import put
from nnkit.compiler.state import ModelState, all_leaves, check_state, from_leaves
from nnkit.graph.nodes import Model
from nnkit.training.data.batches import Supervised
from nnkit.training.data.sources import source
from nnkit.training.placement import Placement, Sharding
from nnkit.training.step.engine import Scoring, evaluator
from nnkit.training.step.scoring import score


def _placed(state: ModelState, placement: Placement) -> ModelState:
    if placement.mesh is None:
        return state
    leaves = all_leaves(state)
    placement.check_rules(list(leaves))
    placed = {
        path: (group, put(leaf, placement.leaf(path, leaf.shape)))
        for path, (group, leaf) in leaves.items()
    }
    return from_leaves(placed, state.frozen_buffers)


def evaluate(
    model: Model,
    state: ModelState,
    data: object,
    *,
    loss: object,
    metrics: object = (),
    batch_size: int = 32,
    loss_weights: object = None,
    precision: str | None = None,
    sharding: Sharding = None,
    optimize: bool = True,
) -> Logs:
    """The loss and metrics of a model in inference mode, in which every example counts once.

    The arguments are those of `fit`. The result is `{"loss": ..., "accuracy": ...}`.
    """
    engine = evaluator(model, Scoring(loss, metrics, loss_weights, precision, optimize))
    placement = Placement.of(sharding)
    state = _placed(check_state(state), placement)
    form = Supervised(engine.objective)
    batches = source(form, placement, data, 1, checks.integer("batch_size", batch_size))
    form.prepare(batches, state, training=False)
    return score(engine, state, batches)
