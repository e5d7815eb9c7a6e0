"""`objective=`: a loss that the user works out from the model and a batch."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnkit import initializers
from nnkit.compiler.keys import folded, tag
from nnkit.compiler.programs import Program
from nnkit.compiler.shapes import Specs
from nnkit.compiler.state import ModelState, all_leaves, check_state
from nnkit.errors import BadTypeError, BadValueError, listing
from nnkit.functional.arrays import describe, is_floating, wide
from nnkit.graph.analysis import Graph
from nnkit.training.objective.base import (
    ADDED,
    FIGURES,
    Counts,
    Moment,
    Objective,
    Scored,
    Scoring,
    Sums,
    weighed,
)
from nnkit.training.objective.batches import Given
from nnkit.training.objective.functions import checked_function, is_real, scalar_logs
from nnkit.training.objective.loss_weights import LossWeights
from nnkit.training.objective.net import Calls, Net, Parts
from nnkit.training.objective.outputs import STEP_LOGS, without_step_logs
from nnkit.weights.leaves import Spec


def _loss_and_logs(returned: Any) -> tuple[Array, dict[str, Array]]:
    is_pair = isinstance(returned, tuple) and len(returned) == 2
    loss, logs = returned if is_pair else (returned, {})
    if not (is_real(loss) and is_floating(jnp.result_type(loss)) and np.size(loss)):
        raise BadTypeError(
            "The objective must return a floating loss, or (loss, logs) with a dict of scalars; "
            f"got {describe(returned)}."
        )
    logs = scalar_logs("objective", logs)
    if "loss" in logs:
        raise BadValueError("The objective's logs hold 'loss', which is the name of the total.")
    return wide(loss).mean(), logs


class CustomObjective(Objective[Given]):
    def __init__(self, graph: Graph, scoring: Scoring) -> None:
        if scoring.loss is not None:
            raise BadValueError(
                "Give loss= or objective=, not both: an objective is the whole loss."
            )
        function: Any = scoring.objective
        if isinstance(function, jax.stages.Wrapped):  # `net` is no array, and the step is compiled
            function = function.__wrapped__  # type: ignore[attr-defined]
        self._function = checked_function("objective", function, "net", "batch", "key")
        self._transform: Callable[..., object] | None = None
        if scoring.transform is not None:
            self._transform = checked_function("transform", scoring.transform, "batch", "key")
        metrics, self.step_logs = without_step_logs(scoring.metrics, ())
        if metrics:
            raise BadValueError(
                f"Beside an objective, the only metrics are {listing(STEP_LOGS)}, since nnkit "
                "sees no predictions or targets. Return others from it, as (loss, {name: value})."
            )
        self.weights = LossWeights(scoring.loss_weights, ())
        self.program = Program(graph, scoring.precision, scoring.optimize)
        self._parts = Parts(self.program)
        self._losses = {"loss": 1.0}

    def leaf_specs(self, x: object, start: ModelState | None) -> Specs:
        """Where the declared inputs do not settle them, `start` must be whole."""
        try:
            return super().leaf_specs(x, start)
        except BadValueError as error:
            is_open = any(
                spec.shape is None or None in spec.shape[1:]
                for spec in self.program.inputs.specs.values()
            )
            if x is not None or not is_open:
                raise
            if start is None:
                raise BadValueError(
                    f"{error} An objective does not show what the model's input is, so declare "
                    "its shape in nk.input, or pass state=nk.build(model)[0](key, x)."
                ) from None
        graph = self.program.graph
        start = ModelState(dict(start)) if isinstance(start, Mapping) else start
        return {
            path: Spec(np.shape(leaf), initializers.zeros(), is_buffer=group == "buffers")
            for path, (group, leaf) in all_leaves(check_state(start)).items()
            if graph.owner_of(path.rpartition("/")[0]) not in graph.retired
        }

    def _added(self, calls: Calls) -> dict[str, Array]:
        """Each loss of the layers, as its mean over the calls that added it."""
        lost = sorted(calls.lost - calls.losses.keys())
        if dropped := [name for name in lost if self.weights.of_layers.get(name) != 0]:
            raise BadValueError(
                f"Layers add the loss {listing(dropped)}, which cannot leave jax.grad, jax.vmap or "
                "a loop in the objective. Call net outside of those too, or drop that loss with "
                f"loss_weights={{{dropped[0]!r}: 0}}."
            )
        added = {name: jnp.stack(values).mean() for name, values in calls.losses.items()}
        return added | dict.fromkeys(lost, jnp.float32(0))

    def _called(self, net: Net, batch: object, key: Array) -> object:
        try:
            return self._function(net, batch, key)
        except TypeError as error:
            if "forward-mode autodiff" in str(error):
                error.add_note("In the objective, take that derivative inside nk.forward_mode().")
            raise

    def run(self, state: ModelState, batch: Given, moment: Moment) -> Scored:
        first_row = 0 if moment.first_row is None else moment.first_row
        tree = batch.tree
        if moment.training and self._transform is not None:
            tree = batch.transformed(self._transform, moment.key, first_row)
        of_net = moment._replace(key=jax.random.fold_in(moment.key, first_row))
        key = folded(moment.key, tag("objective"), first_row)
        calls = Calls(self._parts, state, of_net, key, is_lone=batch.real is not None)
        loss, logs = _loss_and_logs(self._called(Net(calls), tree, key))
        if moment.training and not calls.count:
            raise BadValueError("The objective never calls net, so no weight would get a gradient.")
        rows = jnp.float32(batch.rows)
        figures = {name: weighed(value, rows) for name, value in logs.items()}
        sums: Sums = {"loss": weighed(loss, rows), FIGURES: figures}
        sums = self._completed(sums, self._added(calls), rows, moment)
        return Scored(sums, calls.state.buffers, calls.notes)

    def counts(self, state: ModelState, batch: Given) -> Counts:
        return dict.fromkeys(["loss", ADDED], jnp.float32(batch.rows))
