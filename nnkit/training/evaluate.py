"""`evaluate`, and the validation of `fit`: a model's loss and metrics over a whole data set."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from nnkit import checks
from nnkit.callbacks.protocol import Logs
from nnkit.compiler.caching import cached, jit, shared_jit
from nnkit.compiler.host import to_devices
from nnkit.compiler.keys import as_key
from nnkit.compiler.sharding import Placement, Sharding
from nnkit.compiler.state import ModelState, all_leaves, check_state, from_leaves
from nnkit.errors import BadValueError, NonFiniteError, listing
from nnkit.graph.nodes import Model
from nnkit.metrics.totals import merge_totals
from nnkit.training.arguments import with_hints
from nnkit.training.data.batches import Batch, Batching, BatchStack, Position, pick, row_count
from nnkit.training.data.sources import Source, make_source
from nnkit.training.metrics import (
    Predictions,
    counted_predictions,
    run_on_host,
    sample_weight_option,
)
from nnkit.training.nonfinite import causes
from nnkit.training.objective import make_objective
from nnkit.training.objective.base import Objective, ObjectiveOptions, StepInfo
from nnkit.training.objective.custom import ObjectiveFunction
from nnkit.training.spans import StepSpan, step_key
from nnkit.training.sums import LAYER_LOSSES, Sums, Totals

Result = tuple[Any, Mapping[int, object]]  # sums or totals, and the outputs for host metrics


@with_hints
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
    per_host: bool = False,
    optimize: bool = True,
) -> Logs:
    """The loss and metrics of a model in inference mode, in which every example counts once.

    The arguments are those of `fit`; `seed` gives an objective the keys of that run's validation.
    The result is `{"loss": ..., "accuracy": ...}`.
    """
    placement = Placement.of(sharding)
    options = ObjectiveOptions(loss, objective, metrics, loss_weights, None, precision, optimize)
    goal = make_objective(model, options._replace(platform=placement.platform(state)))
    if goal.step_logs:
        raise BadValueError(f"evaluate takes no step, so it has no {listing(goal.step_logs)}.")
    if scheduled := [name for name, weight in goal.loss_weights.items() if callable(weight)]:
        raise BadValueError(
            f"The weight of {listing(scheduled)} is a schedule, and evaluate does not know the "
            "step. Pass a number, such as schedule(run.train_state.step)."
        )
    seed = checks.integer("seed", seed, minimum=None)
    state = _sharded(check_state(state), placement)
    checks.flags(per_host=per_host)
    batch_size = checks.integer("batch_size", batch_size)
    batching = Batching(placement, batch_size, seed, per_host=per_host)
    source = make_source(goal.formats()[1], data, batching)
    source.prepare(state, training=False)
    evaluator = Evaluator(goal, source, seed, "data")
    if goal.layer_weights:
        goal.check_weight_names(evaluator.sum_shapes(state)[LAYER_LOSSES])
    return evaluator(state, np.int32(0))


def _sharded(state: ModelState, placement: Placement) -> ModelState:
    if placement.mesh is None:
        return state
    leaves = all_leaves(state)
    placement.check_rules(list(leaves))
    placed = {
        path: (group, to_devices(leaf, placement.of_leaf(path, leaf.shape)))
        for path, (group, leaf) in leaves.items()
    }
    return from_leaves(placed, state.frozen_buffers, state._metadata)


def _compile(objective: Objective) -> tuple[jit[Result], Callable[..., Result]]:
    """The programs for one batch, and for a packed `StepSpan` of stacked batches."""

    @jit
    def of_batch(state: ModelState, batch: Batch, key: Array, step: Array) -> Result:
        result = objective(state, batch, StepInfo(False, key, step))
        return result.sums, dict(result.outputs)

    def of_span(state: ModelState, stacked: Batch, span: Array, step: Array) -> Result:
        def run(index: Array) -> Result:
            return of_batch(state, pick(stacked, index), step_key(span, index), step)

        start, stop = span[:2].astype(jnp.int32)
        zeros = Totals.zeros(jax.eval_shape(run, start)[0])
        if row_count(stacked) == 1 or objective.host_metrics:  # then a span is one batch
            sums, outputs = run(start)
            return zeros.plus(sums), outputs
        return jax.lax.fori_loop(start, stop, lambda n, totals: totals.plus(run(n)[0]), zeros), {}

    return of_batch, shared_jit(objective.program.written, (objective.options,), of_span)


def _is_finite(tree: object) -> bool:
    return all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(tree))


class Evaluator:
    """Evaluates states on one source of data, which errors call `noun`."""

    def __init__(self, objective: Objective, data: Source, seed: int, noun: str) -> None:
        self._objective = objective
        self._data = data
        self._key_data = np.asarray(jax.random.key_data(as_key(seed)))
        self._noun = noun
        key = (Evaluator, objective.options)
        programs = cached(objective.program.written, key, lambda: _compile(objective))
        self._of_batch, self._of_span = programs

    def __call__(self, state: ModelState, step: ArrayLike) -> Logs:
        """The logs of all the data. `step` is the run's, as an int32."""
        host_metrics = self._objective.host_metrics
        predictions: dict[int, list[Predictions]] = defaultdict(list)  # by head
        totals = None
        with closing(self._data.stacks(Position())) as stacks:
            for stack, span in self._spans(stacks):
                sums, outputs = self._run(state, stack, span, step)
                totals = sums if totals is None else merge_totals(totals, sums)
                for head, output in outputs.items():
                    (batch,) = stack.host_batches(span.start)
                    predictions[head].append(counted_predictions(output, batch, head))
        assert totals is not None
        logs = self._objective.epoch_logs(totals)
        for name, (head, metric) in host_metrics.items():
            logs[name] = run_on_host(metric, predictions[head])
        return logs

    def _spans(self, stacks: Iterable[BatchStack]) -> Iterator[tuple[BatchStack, StepSpan]]:
        """Whole stacks. For host metrics, single batches: the device holds the outputs of one."""
        done = 0
        for stack in stacks:
            size = 1 if self._objective.host_metrics else stack.steps
            for start in range(0, stack.steps, size):
                yield stack, StepSpan(start, start + size, done + start, self._key_data)
            done += stack.steps

    def _run(self, state: ModelState, stack: BatchStack, span: StepSpan, step: ArrayLike) -> Result:
        """A span's host sums. Only those of a user's metric may be non-finite."""
        totals, outputs = self._of_span(state, stack.parts[0], span.packed(), step)
        sums = totals.on_host()
        if not _is_finite(sums):
            for number, index in enumerate(range(span.start, span.stop), span.done):
                if cause := causes(self._objective, state, stack.host_batches(index)):
                    raise NonFiniteError(
                        f"The loss or a metric is non-finite in batch {number} of the "
                        f"{self._noun}.{cause} Fill it in, or drop its row."
                    )
            if not _is_finite(self._objective.always_finite(sums)):
                raise NonFiniteError(
                    f"In inference mode the loss or a metric is non-finite, though the {self._noun} "
                    "is finite. The weights or statistics may be too large, or a value in the data."
                )
        return sums, outputs

    def sum_shapes(self, state: ModelState, batch: Batch | None = None) -> Sums:
        """Trace a batch, by default the first, and give the shapes of its sums."""
        batch = batch or self._data.first_batch()
        step = jax.ShapeDtypeStruct((), jnp.int32)
        return self._of_batch.eval_shape(state, batch, jax.random.key(0), step)[0]

    def dry_run(self, state: ModelState) -> Sums:
        """`sum_shapes`, and raise now what a call would. It runs only on data that is not finite."""
        shapes = self.sum_shapes(state)
        stacks = self._data.stacks(Position()) if self._data.is_repeatable else ()
        for stack, span in self._spans(stacks):
            if span.start == 0:
                self.sum_shapes(state, stack.host_batches(0)[0])
                for head, metric in self._objective.host_metrics.values():
                    sample_weight_option(metric, stack.on_host[0].data.weights[head])
                has_nonfinite = not _is_finite(stack.on_host)
            if has_nonfinite:
                self._run(state, stack, span, np.int32(0))
        return shapes
