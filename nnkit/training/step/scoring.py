"""A model's loss and metrics over a whole source of data."""

from collections import defaultdict
from contextlib import closing
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from nnkit.callbacks.protocol import Logs
from nnkit.compiler.keys import as_key
from nnkit.compiler.state import ModelState
from nnkit.errors import NonFiniteError
from nnkit.metrics.summaries import combined
from nnkit.training.data.blocks import Block, Position
from nnkit.training.data.sources import Source
from nnkit.training.objective.base import Sums
from nnkit.training.objective.host_metrics import Examples, on_all, weight_options
from nnkit.training.placement import to_host
from nnkit.training.run.steps import Span
from nnkit.training.run.totals import Totals
from nnkit.training.step.evaluator import Evaluator
from nnkit.training.step.soundness import causes

Gathered = dict[int, list[Examples]]  # by head


def _is_finite(tree: object) -> bool:
    return all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(tree))


class Scorer:
    """Scores states on one source of data, which errors call `noun`."""

    def __init__(self, engine: Evaluator, data: Source[Any], seed: int, noun: str) -> None:
        self._engine = engine
        self._objective = engine.objective
        self._data = data
        self._key_data = np.asarray(jax.random.key_data(as_key(seed)))
        self._noun = noun

    def _sums(self, state: ModelState, block: Block[Any], done: int, step: ArrayLike) -> Sums:
        """The host sums of a block that follows `done` batches."""
        span = Span(0, block.steps, done, self._key_data)
        return self._engine.run(state, block.parts[0], span.packed(), step).on_host()

    def _sums_gathering(
        self, state: ModelState, block: Block[Any], done: int, step: ArrayLike, gathered: Gathered
    ) -> Sums:
        """The same a batch at a time, so that the device holds the outputs of no more."""
        totals = None
        for index in range(block.steps):
            span = Span(index, index + 1, done + index, self._key_data)
            results = self._engine.run_one(state, block.parts[0], span.packed(), step)
            sums, outputs = jax.tree.map(to_host, results)
            if totals is None:
                totals = Totals.zeros(sums).on_host()  # in float64
            totals = combined(totals, sums)
            (batch,) = block.batches(index)
            for head, output in outputs.items():
                examples = Examples(output, batch.targets[head], batch.weights[head])
                if batch.real is not None:
                    examples = examples.only(batch.real)
                gathered[head].append(examples.counted())
        assert totals is not None
        return totals

    def _check(self, state: ModelState, block: Block[Any], done: int, sums: Sums) -> None:
        """Raise if a block's sums are not finite, unless that is the answer of a user's metric."""
        if _is_finite(sums):
            return
        for step in range(block.steps):
            if cause := causes(self._objective, state, block.batches(step)[0]):
                raise NonFiniteError(
                    f"The loss or a metric is non-finite in batch {done + step} of the "
                    f"{self._noun}.{cause} Fill it in, or drop its row."
                )
        if not _is_finite(self._objective.always_finite(sums)):
            raise NonFiniteError(
                f"In inference mode the loss or a metric is non-finite, though the {self._noun} is "
                "finite. The weights or statistics may be too large, or a value in the data."
            )

    def score(self, state: ModelState, step: ArrayLike) -> Logs:
        """`step` is the run's, as an int32."""
        host_metrics = self._objective.host_metrics
        gathered: Gathered = defaultdict(list)
        totals = None
        done = 0
        with closing(self._data.blocks(Position())) as blocks:
            for block in blocks:
                if host_metrics:
                    sums = self._sums_gathering(state, block, done, step, gathered)
                else:
                    sums = self._sums(state, block, done, step)
                self._check(state, block, done, sums)
                totals = sums if totals is None else combined(totals, sums)
                done += block.steps
        assert totals is not None
        self._objective.check_counted(totals)
        logs = self._objective.host_logs(totals)
        for name, (head, metric) in host_metrics.items():
            logs[name] = on_all(metric, gathered[head])
        return logs

    def trace(self, state: ModelState) -> Sums:
        """The shapes of the sums."""
        return self._engine.trace(state, self._data.first_batch())

    def rehearse(self, state: ModelState) -> None:
        """Raise what `score` would. It traces, and runs only on blocks that are not finite."""
        if not self._data.is_repeatable:
            return
        done = 0
        for block in self._data.blocks(Position()):
            self._engine.trace(state, block.batches(0)[0])
            for head, metric in self._objective.host_metrics.values():
                weight_options(metric, block.host[0].weights[head])
            if not _is_finite(block.host):
                self._check(state, block, done, self._sums(state, block, done, np.int32(0)))
            done += block.steps
