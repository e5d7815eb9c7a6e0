"""A model with its losses and metrics: from a batch to sums, and from sums to logs."""

import itertools
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnkit.compiler.independence.rows import Rows, Survey, survey
from nnkit.compiler.passes.logits import Wanted, ending, with_logits
from nnkit.compiler.programs import Program, named
from nnkit.compiler.state import ModelState
from nnkit.errors import BadValueError, listing
from nnkit.functional.arrays import trailing, wide
from nnkit.graph.analysis import Graph
from nnkit.losses.alignment import Arguments
from nnkit.training.objective.base import (
    ADDED,
    RECUTS,
    Counts,
    Moment,
    Objective,
    Scored,
    Scoring,
    Sums,
)
from nnkit.training.objective.batches import Batch
from nnkit.training.objective.cuts import at_best_cut
from nnkit.training.objective.heads import Head
from nnkit.training.objective.loss_weights import LossWeights
from nnkit.training.objective.outputs import (
    by_output,
    losses_by_output,
    metrics_by_output,
    output_keys,
    part_of,
    without_step_logs,
)
from nnkit.training.objective.proofs import are_apart, resized
from nnkit.training.objective.target_checks import NOTHING_COUNTS

Shaped = Array | np.ndarray | jax.ShapeDtypeStruct


def _without_padding(weights: Array | None, real: Array | np.ndarray | None) -> Array | None:
    if real is None:
        return None if weights is None else wide(weights)
    if weights is None:
        return wide(real)
    return jnp.where(trailing(jnp.asarray(real), weights.ndim), wide(weights), 0)


def _real_rows(batch: Batch) -> Array:
    if batch.real is None:
        return jnp.float32(batch.rows)
    return jnp.sum(batch.real, dtype=jnp.float32)


class SupervisedObjective(Objective[Batch]):
    """What `loss=`, `metrics=` and `loss_weights=` ask of a model."""

    def __init__(self, graph: Graph, scoring: Scoring) -> None:
        steps = jax.tree.unflatten(graph.structure, graph.outputs)
        precision = named(scoring.precision)
        self.keys = output_keys(steps)
        chosen = losses_by_output(scoring.loss, self.keys)
        self.weights = LossWeights(scoring.loss_weights, [key for key in chosen if key is not None])
        metrics, self.step_logs = without_step_logs(scoring.metrics, self.keys)
        measured = metrics_by_output(metrics, self.keys, chosen)

        self.heads: list[Head] = []
        wanted = []
        for key in [key for key in [None, *self.keys] if key in chosen or measured.get(key)]:
            part = part_of(steps, key)
            ends = filter(None, map(ending, jax.tree.leaves(part)))
            end = min(ends, key=lambda end: end.direct, default=None)
            head = Head.resolved(key, chosen.get(key), measured.get(key, {}), end)
            self.heads.append(head)
            # A float16 gradient needs the loss scale, which is not known that early.
            fused = scoring.optimize and precision != "float16" and head.fusible(end, part)
            wanted.append(Wanted(part, fused))
        with_wanted = with_logits(graph, wanted)
        self.program = Program(with_wanted, precision, scoring.optimize, written=graph)
        self._losses = {
            head.log_name("loss"): self.weights.of_outputs.get(head.key, 1.0)
            for head in self.heads
            if head.loss
        }
        self.host_metrics = {
            head.log_name(name): (place, metric)
            for place, head in enumerate(self.heads)
            for name, metric in head.host_metrics.items()
        }
        others = {"loss", *(name for head in self.heads for name in head.log_names)}
        if taken := self.host_metrics.keys() & others:
            raise BadValueError(f"Two logs would be named {listing(taken)}.")
        self._surveys: dict[Hashable, Survey] = {}
        self._shapes: dict[Hashable, tuple[Any, ...]] = {}

    def survey(self, state: ModelState, x: Mapping[str, Shaped], training: bool) -> Survey:
        """How independent the rows are in the model."""
        shapes = [(name, a.shape[1:], a.dtype) for name, a in x.items()]
        key = (training, jax.tree.structure(state), *shapes)
        if key not in self._surveys:
            self._surveys[key] = survey(self.program, state, x, training)
        return self._surveys[key]

    def _are_apart(self, surveyed: Survey, batch: Batch, training: bool, padding: bool) -> bool:
        """Whether the losses and metrics let a batch be padded or, if not `padding`, sliced."""
        outputs = self._by_head_key(surveyed.outputs[0])
        for head, output, *rest in zip(
            self.heads, outputs, batch.targets, batch.weights, strict=True
        ):
            measures = [one for one in head.measures if not (padding and one.is_ours)]
            if padding and not all(measure.may_be_padded for measure in measures):
                return False
            if not are_apart(measures, Arguments(output, *resized(rest, 0)), 0, training):
                return False
        return True

    def pads(self, state: ModelState, batch: Batch, training: bool, is_uneven: bool) -> bool:
        """Whether batches like this one should be padded, which must change no result."""
        is_ours = all(measure.is_ours for head in self.heads for measure in head.measures)
        if not (is_uneven or is_ours):
            return False
        surveyed = self.survey(state, batch.x, training)
        # Where only the loss reads the marks they are free, and one program serves any length.
        is_free = surveyed.rows == Rows.APART or (surveyed.rows == Rows.MASKED and is_uneven)
        return is_free and self._are_apart(surveyed, batch, training, padding=True)

    def slice_size(self, state: ModelState, batch: Batch, choose: Callable[[Survey], int]) -> int:
        surveyed = self.survey(state, batch.x, training=True)
        size = choose(surveyed) if surveyed.rows == Rows.APART else batch.rows
        is_sliced = size < batch.rows and self._are_apart(surveyed, batch, True, padding=False)
        return size if is_sliced else batch.rows

    def by_head(self, label: str, given: object) -> tuple[object, ...]:
        """Targets or weights as users give them, with an entry for each head."""
        keys = [head.key for head in self.heads]
        named_keys = [key for key in keys if key is not None]
        indexed = isinstance(given, tuple) and self.keys[:1] == [0] and len(given) == len(self.keys)
        if named_keys and (isinstance(given, Mapping) or indexed):
            parts = by_output(label, given, self.keys)
            missing = [key for key in named_keys if key not in parts]
            if label == "y" and missing:
                raise BadValueError(f"y has no targets for the output {listing(missing)}.")
            whole = given if label == "y" else None  # one output's weights are not those of all
            return tuple(whole if key is None else parts.get(key) for key in keys)
        if label == "y" and len(named_keys) > 1:
            raise BadValueError(
                f"y must be a dict with the targets of the outputs {listing(named_keys)}."
            )
        return (given,) * len(keys)

    def _by_head_key(self, outputs: object) -> tuple[object, ...]:
        return tuple(part_of(outputs, head.key) for head in self.heads)

    def output_shapes(self, state: ModelState, x: Mapping[str, Shaped]) -> tuple[Any, ...]:
        """The shape and dtype of each head's output."""

        def outputs(state: ModelState, x: Mapping[str, Array]) -> tuple[object, ...]:
            result = self.program.apply(state, x, False, key=jax.random.key(0))
            return self._by_head_key(result.outputs[0])

        shapes = {
            name: jax.ShapeDtypeStruct(a.shape, jax.dtypes.canonicalize_dtype(a.dtype))
            for name, a in x.items()
        }
        key = (*shapes.items(), *(leaf.shape for leaf in jax.tree.leaves(state)))
        if key not in self._shapes:
            self._shapes[key] = jax.eval_shape(outputs, state, shapes)
        return self._shapes[key]

    def head_sums(
        self, outputs: tuple[object, ...], logits: tuple[object, ...], batch: Batch
    ) -> Sums:
        """The sums of each loss and metric, from each head's output and the logits behind it."""
        sums: Sums = {}
        for index, head in enumerate(self.heads):
            weights = _without_padding(batch.weights[index], batch.real)
            scored = head.sums(outputs[index], logits[index], batch.targets[index], weights)
            for name, measure, measured in zip(head.log_names, head.measures, scored, strict=True):
                if name in sums or (name == "loss" and measure is not head.loss):
                    raise BadValueError(f"Two logs would be named {name!r}.")
                sums[name] = measured
        return sums

    def run(self, state: ModelState, batch: Batch, moment: Moment) -> Scored:
        result = self.program.apply(
            state,
            batch.x,
            moment.training,
            key=moment.key,
            example_mask=None if batch.real is None else jnp.asarray(batch.real),
            first_row=moment.first_row,
            observer=moment.observer(0) if moment.observer else None,
        )
        if not (result.losses or self._losses) and (moment.training or not self.heads):
            raise BadValueError(
                "There is no loss: give loss= or objective=, or add one in a layer with ctx.add_loss."
            )
        outputs = self._by_head_key(result.outputs[0])
        sums = self.head_sums(outputs, result.outputs[1], batch)
        for head, output, y, weights in zip(self.heads, outputs, *batch[1:3], strict=True):
            if recuts := head.recuts(output, y, _without_padding(weights, batch.real)):
                sums[RECUTS] = sums.get(RECUTS, {}) | recuts
        sums = self._completed(sums, result.losses, _real_rows(batch), moment)
        for_host = {at: outputs[at] for at, head in enumerate(self.heads) if head.host_metrics}
        return Scored(sums, result.state.buffers, [result.notes], for_host)

    def counts(self, state: ModelState, batch: Batch) -> Counts:
        """This follows from the targets, so XLA drops the rest."""
        shapes = self.output_shapes(state, batch.x)
        blank = jax.tree.map(lambda y: jnp.zeros(y.shape, y.dtype), shapes)
        sums = self.head_sums(blank, blank, batch)
        return {ADDED: _real_rows(batch)} | {name: sums[name][1] for name in self._losses}

    def _measured(self, sums: Sums) -> dict[str, Array]:
        logs = {}
        recuts = sums.get(RECUTS, {})
        for head in self.heads:
            for name, measure in zip(head.log_names, head.measures, strict=True):
                if name != "loss":  # that of a single output is part of the total
                    logs[name] = measure.result(at_best_cut(sums[name], recuts.get(name)))
        return logs

    def always_finite(self, sums: Sums) -> list[object]:
        named = [zip(head.log_names, head.measures, strict=True) for head in self.heads]
        built_in = [sums[name] for name, measure in itertools.chain(*named) if measure.is_ours]
        return super().always_finite(sums) + built_in

    def check_labels(self, state: ModelState, batch: Batch) -> None:
        if any(measure.compares_rows for head in self.heads for measure in head.measures):
            return  # which would refuse a batch of one group
        shapes = self.output_shapes(state, batch.x)
        jax.eval_shape(lambda outputs: self.head_sums(outputs, outputs, batch), shapes)

    def gaps(self, batch: Batch) -> set[str]:
        """Why a host batch gives some losses or metrics nothing to measure."""
        return set().union(*map(Head.gaps, self.heads, batch.targets, batch.weights))

    def check_counted(self, sums: Sums) -> None:
        for name in self._losses:
            if sums[name][1] == 0:
                raise BadValueError(f"No example counts toward {name!r}: {NOTHING_COUNTS}")
