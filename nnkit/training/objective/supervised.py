"""A model with its losses and metrics: from a batch to sums, and from sums to logs."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnkit import checks
from nnkit.compiler.frames import Settings
from nnkit.compiler.independence.rows import Rows, Survey, survey
from nnkit.compiler.passes.logits import Wanted, ending, with_logits
from nnkit.compiler.programs import Program, Result, named
from nnkit.compiler.state import ModelState
from nnkit.errors import BadValueError, listing, warn
from nnkit.functional.arrays import trailing, wide
from nnkit.graph.analysis import Graph
from nnkit.metrics.protocol import mean
from nnkit.training.objective.heads import Head
from nnkit.training.objective.outputs import (
    by_output,
    losses_by_output,
    metrics_by_output,
    output_keys,
    part_of,
)

Sums = dict[str, Any]  # by log name; the losses of layers are under ADDED
ADDED = ""
Shaped = Array | np.ndarray | jax.ShapeDtypeStruct


class Batch(NamedTuple):
    """`targets` and `weights` have an entry for each head. `real` is None if no row is padding."""

    x: dict[str, Any]
    targets: tuple[Any, ...]
    weights: tuple[Any, ...]
    real: Array | np.ndarray | None = None

    @property
    def rows(self) -> int:
        return int(jax.tree.leaves(self)[0].shape[0])


def _without_padding(weights: Array | None, real: Array | np.ndarray | None) -> Array | None:
    if real is None:
        return None if weights is None else wide(weights)
    if weights is None:
        return wide(real)
    return jnp.where(trailing(jnp.asarray(real), weights.ndim), wide(weights), 0)


class Objective:
    """What `loss=`, `metrics=` and `loss_weights=` ask of a model. It keeps none of their lists."""

    def __init__(
        self,
        graph: Graph,
        loss: object,
        metrics: object,
        loss_weights: object,
        precision: object,
        optimize: bool,
    ) -> None:
        steps = jax.tree.unflatten(graph.structure, graph.outputs)
        precision = named(precision)
        self.keys = output_keys(steps)
        chosen = losses_by_output(loss, self.keys)
        weighable = [key for key in chosen if key is not None]
        weights = by_output("loss_weights", loss_weights or {}, weighable)
        measured = metrics_by_output(metrics, self.keys, chosen)

        self.heads: list[Head] = []
        wanted = []
        for key in [key for key in [None, *self.keys] if key in chosen or measured.get(key)]:
            part = part_of(steps, key)
            ends = filter(None, map(ending, jax.tree.leaves(part)))
            end = min(ends, key=lambda end: end.direct, default=None)
            weight = checks.number("A loss weight", weights.get(key, 1.0))
            head = Head.resolved(key, chosen.get(key), weight, measured.get(key, {}), end)
            self.heads.append(head)
            # A float16 gradient needs the loss scale, which is not known that early.
            fused = optimize and precision != "float16" and head.fusible(end, part)
            wanted.append(Wanted(part, fused))
        self.program = Program(with_logits(graph, wanted), precision, optimize, written=graph)
        self._surveys: dict[Hashable, Survey] = {}
        self._shapes: dict[Hashable, tuple[Any, ...]] = {}

    def survey(self, state: ModelState, x: Mapping[str, Shaped], training: bool) -> Survey:
        """How independent the rows are. A user's loss or metric might compare one with another."""
        if not all(measure.is_ours for head in self.heads for measure in head.measures):
            return Survey(Rows.MIXED)
        shapes = [(name, a.shape[1:], a.dtype) for name, a in x.items()]
        key = (training, jax.tree.structure(state), *shapes)
        if key not in self._surveys:
            self._surveys[key] = survey(self.program, state, x, training)
        return self._surveys[key]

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
            return tuple(given if key is None else parts.get(key) for key in keys)
        if label == "y" and len(keys) > 1:
            raise BadValueError(
                f"y must be a dict with the targets of the outputs {listing(keys)}."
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

    def run(
        self, state: ModelState, batch: Batch, training: bool, **settings: Unpack[Settings]
    ) -> tuple[Sums, Result]:
        """The sums of a batch, and the model's result, whose state has the new statistics."""
        settings["example_mask"] = None if batch.real is None else jnp.asarray(batch.real)
        result = self.program.apply(state, batch.x, training, **settings)
        outputs, logits = result.outputs
        sums = self.head_sums(self._by_head_key(outputs), logits, batch)
        if taken := result.losses.keys() & {"loss", *sums}:
            raise BadValueError(f"A layer's loss and another log are both named {listing(taken)}.")
        has_loss = result.losses or any(head.loss for head in self.heads)
        if not has_loss and (training or not sums):
            raise BadValueError(
                "There is no loss: give loss=, or add one in a layer with ctx.add_loss."
            )
        sums[ADDED] = {}
        for name, value in result.losses.items():
            rows = self.real_rows(batch).astype(value.dtype)
            sums[ADDED][name] = (value * rows, rows)
        return sums, result

    @staticmethod
    def real_rows(batch: Batch) -> Array:
        if batch.real is None:
            return jnp.float32(batch.rows)
        return jnp.sum(batch.real, dtype=jnp.float32)

    @property
    def _loss_weights(self) -> dict[str, float]:
        """The weight of each head's loss, by its log name."""
        return {head.log_name("loss"): head.weight for head in self.heads if head.loss}

    def counts(self, state: ModelState, batch: Batch) -> dict[str, Array]:
        """What each mean of a batch divides by. This follows from the targets, so XLA drops the rest."""
        shapes = self.output_shapes(state, batch.x)
        blank = jax.tree.map(lambda y: jnp.zeros(y.shape, y.dtype), shapes)
        sums = self.head_sums(blank, blank, batch)
        return {ADDED: self.real_rows(batch)} | {name: sums[name][1] for name in self._loss_weights}

    def loss(self, sums: Sums, counts: Mapping[str, Array] | None = None) -> Any:
        """The total loss; with `counts`, this part's share in that of a larger batch."""

        def share(name: str, total: Array, count: Array) -> Array:
            return mean((total, count if counts is None else counts[name].astype(total.dtype)))

        of_heads = [
            weight * share(name, *sums[name]) for name, weight in self._loss_weights.items()
        ]
        of_layers = [share(ADDED, *pair) for pair in sums[ADDED].values()]
        return sum(of_heads + of_layers)

    def logs(self, sums: Sums) -> dict[str, Array]:
        logs = {"loss": self.loss(sums)}
        for head in self.heads:
            for name, measure in zip(head.log_names, head.measures, strict=True):
                if name != "loss":  # that of a single output is part of the total
                    logs[name] = measure.result(sums[name])
        return logs | {name: mean(pair) for name, pair in sums[ADDED].items()}

    def host_logs(self, sums: Sums) -> dict[str, Any]:
        """`logs` as Python floats, and NumPy arrays where a metric gives more than one number."""
        return {
            name: np.asarray(value) if np.ndim(value) else float(value)
            for name, value in self.logs(sums).items()
        }

    def check_counted(self, sums: Sums) -> None:
        """Warn where the host sums of a whole data set hold a loss in which nothing counted."""
        for name in self._loss_weights:
            if sums[name][1] == 0:
                warn(
                    f"No example counts toward {name!r}: every weight is 0, or every label is "
                    "ignored, so the 0 that is reported measures nothing. Check the weights, and "
                    "ignore_index."
                )
