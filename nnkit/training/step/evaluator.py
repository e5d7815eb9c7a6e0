"""The compiled programs that score a model in inference mode. Equal requests share them."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from nnkit.compiler.caching import cached, jit, shared_jit
from nnkit.compiler.state import ModelState
from nnkit.graph.analysis import Graph
from nnkit.graph.nodes import Model
from nnkit.training.data.blocks import pick
from nnkit.training.data.formats import row_count
from nnkit.training.objective.base import Moment, Objective, Scoring, Sums
from nnkit.training.objective.batches import AnyBatch
from nnkit.training.objective.custom import CustomObjective
from nnkit.training.objective.supervised import SupervisedObjective
from nnkit.training.run.steps import step_key
from nnkit.training.run.totals import Totals

WithOutputs = tuple[Sums, Mapping[int, object]]


class Evaluator:
    """The sums of a model over blocks. Each program takes a packed `Span`, and the run's step."""

    def __init__(self, graph: Graph, scoring: Scoring) -> None:
        kind = SupervisedObjective if scoring.objective is None else CustomObjective
        self.objective: Objective[Any] = kind(graph, scoring)
        self._compiled = jit(self._scored)
        self.run = shared_jit(graph, (scoring,), self._run)
        self.run_one = shared_jit(graph, (scoring,), self._run_one)

    def _scored(self, state: ModelState, batch: AnyBatch, key: Array, step: Array) -> WithOutputs:
        scored = self.objective.run(state, batch, Moment(False, key, step))
        return scored.sums, dict(scored.outputs)

    def trace(self, state: ModelState, batch: AnyBatch) -> Sums:
        """The shapes of a batch's sums. It raises what compiling `run` for such batches would."""
        step = jax.ShapeDtypeStruct((), jnp.int32)
        return self._compiled.eval_shape(state, batch, jax.random.key(0), step)[0]

    def _run_one(self, state: ModelState, part: AnyBatch, span: Array, step: Array) -> WithOutputs:
        """The first batch of the span, with the outputs that metrics on the host need."""
        return self._compiled(state, pick(part, span[0]), step_key(span, span[0]), step)

    def _run(self, state: ModelState, part: AnyBatch, span: Array, step: Array) -> Totals:
        def sums(index: Array) -> Sums:
            return self._compiled(state, pick(part, index), step_key(span, index), step)[0]

        start, stop = span[:2].astype(jnp.int32)
        zeros = Totals.zeros(jax.eval_shape(sums, start))
        if row_count(part) == 1:
            return zeros.plus(sums(start))
        return jax.lax.fori_loop(start, stop, lambda index, totals: totals.plus(sums(index)), zeros)


def evaluator(model: Model, scoring: Scoring) -> Evaluator:
    graph = Graph(model)
    return cached(graph, (Evaluator, scoring), lambda: Evaluator(graph, scoring))
