"""A model with its losses and metrics: from a batch to sums, and from sums to logs."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnkit import checks, losses
from nnkit.compiler.programs import Program, Result, named
from nnkit.compiler.rows import Rows, Survey, survey
from nnkit.compiler.state import ModelState
from nnkit.errors import BadValueError, listing, suggestion
from nnkit.functional.arrays import trailing, wide
from nnkit.graph.analysis import Graph
from nnkit.graph.copying import pinned_nodes
from nnkit.graph.nodes import Model
from nnkit.metrics.protocol import mean
from nnkit.training.objective.fused_head import deferred
from nnkit.training.objective.heads import Head, Measure, measure
from nnkit.training.objective.logits import ending, logits_node

Sums = dict[str, Any]  # by log name; the losses of layers are under ADDED
ADDED = ""


class Batch(NamedTuple):
    """`targets` and `weights` have an entry for each head. `real` is None if no row is padding."""

    x: dict[str, Any]
    targets: tuple[Any, ...]
    weights: tuple[Any, ...]
    real: Any = None

    @property
    def rows(self) -> int:
        return int(jax.tree.leaves(self)[0].shape[0])


def _by_output(option: str, given: Any, keys: list[Any]) -> dict[Any, Any]:
    given = dict(given) if isinstance(given, Mapping) else dict(enumerate(given))
    for key in given:
        if key not in keys:
            raise BadValueError(
                f"{option} names {key!r}, which is not an output. {suggestion(key, keys)}"
            )
    return given


def _losses(loss: Any, keys: list[Any]) -> dict[Any, Measure]:
    if loss is None:
        return {}
    if isinstance(loss, Mapping | tuple | list):
        return {
            key: measure(own, "loss")
            for key, own in _by_output("loss", loss, keys).items()
            if own is not None
        }
    one = measure(loss, "loss")
    each = keys and one.is_ours and one.function is not losses.margin_ranking
    return dict.fromkeys(keys if each else [None], one)


def _named_metrics(specs: Any) -> dict[str, Measure]:
    if isinstance(specs, Mapping):
        return {str(name): measure(spec, "metric") for name, spec in specs.items()}
    found = [
        measure(spec, "metric") for spec in (specs if isinstance(specs, tuple | list) else [specs])
    ]
    if len({metric.name for metric in found}) < len(found):
        names = listing(metric.name for metric in found)
        raise BadValueError(
            f"Two metrics have one name: {names}. Name them in a dict, as metrics={{name: metric}}."
        )
    return {metric.name: metric for metric in found}


def _part(tree: Any, key: Any) -> Any:
    return tree if key is None else tree[key]


class Objective:
    def __init__(
        self,
        graph: Graph,
        loss: Any,
        metrics: Any,
        loss_weights: Any,
        precision: Any,
        optimize: bool,
    ) -> None:
        steps, precision = jax.tree.unflatten(graph.structure, graph.outputs), named(precision)
        self.keys = (
            [*steps]
            if isinstance(steps, Mapping)
            else [*range(len(steps))]
            if isinstance(steps, tuple | list)
            else []
        )
        chosen = _losses(loss, self.keys)
        weights = _by_output(
            "loss_weights", loss_weights or {}, [key for key in chosen if key is not None]
        )
        if self.keys and isinstance(metrics, Mapping):
            measured = {
                key: _named_metrics(own)
                for key, own in _by_output("metrics", metrics, self.keys).items()
            }
        else:
            measured = dict.fromkeys(chosen or [None], _named_metrics(metrics or ()))

        copies = pinned_nodes(graph)
        self.heads: list[Head] = []
        logits = []
        for key in [key for key in [None, *self.keys] if key in chosen or measured.get(key)]:
            part = _part(steps, key)
            ends = {step: ending(step) for step in jax.tree.leaves(part)}
            end = min(filter(None, ends.values()), key=lambda end: end.direct, default=None)
            weight = checks.number("A loss weight", weights.get(key, 1.0))
            self.heads.append(
                Head.resolved(key, chosen.get(key), weight, measured.get(key, {}), end)
            )
            behind = {
                step: logits_node(copies[e.step]) if e and e.direct else copies[step]
                for step, e in ends.items()
            }
            logits.append(jax.tree.map(behind.__getitem__, part))
            # A float16 gradient needs the loss scale, which is not known that early.
            if optimize and precision != "float16" and self.heads[-1].fusible(end, part):
                logits[-1] = deferred(logits[-1]) or logits[-1]
        outputs: Model = jax.tree.map(copies.__getitem__, steps)
        self.program = Program(Graph((outputs, logits)), precision, optimize)
        self._surveys: dict[Any, Survey] = {}
        self._shapes: dict[Any, Any] = {}

    def survey(self, state: ModelState, x: Mapping[str, Any], training: bool) -> Survey:
        """How independent the rows are. A user's loss or metric might compare one with another."""
        if not all(own.is_ours for head in self.heads for own in head.measures):
            return Survey(Rows.MIXED, {}, set())
        shapes = [(name, a.shape[1:], a.dtype) for name, a in x.items()]
        key = (training, jax.tree.structure(state), *shapes)
        if key not in self._surveys:
            self._surveys[key] = survey(self.program, state, x, training)
        return self._surveys[key]

    def by_head(self, label: str, given: Any) -> tuple[Any, ...]:
        """Targets or weights as users give them, with an entry for each head."""
        keys = [head.key for head in self.heads]
        indexed = isinstance(given, tuple) and self.keys[:1] == [0] and len(given) == len(self.keys)
        if keys and keys != [None] and (isinstance(given, Mapping) or indexed):
            parts = _by_output(label, given, self.keys)
            if label == "y" and (
                missing := [key for key in keys if key is not None and key not in parts]
            ):
                raise BadValueError(f"y has no targets for the output {listing(missing)}.")
            return tuple(given if key is None else parts.get(key) for key in keys)
        if label == "y" and len(keys) > 1:
            raise BadValueError(
                f"y must be a dict with the targets of the outputs {listing(keys)}."
            )
        return (given,) * len(keys)

    def output_shapes(self, state: ModelState, x: Mapping[str, Any]) -> tuple[Any, ...]:
        """The shape and dtype of each head's output."""
        shapes = {
            name: jax.ShapeDtypeStruct(a.shape, jax.dtypes.canonicalize_dtype(a.dtype))
            for name, a in x.items()
        }
        key = (*shapes.items(), *(leaf.shape for leaf in jax.tree.leaves(state)))
        if key not in self._shapes:
            outputs = jax.eval_shape(
                lambda s, x: self.program.apply(s, x, False, key=jax.random.key(0)).outputs[0],
                state,
                shapes,
            )
            self._shapes[key] = tuple(_part(outputs, head.key) for head in self.heads)
        return tuple(self._shapes[key])

    def head_sums(self, outputs: tuple[Any, ...], logits: Any, batch: Batch) -> Sums:
        sums: Sums = {}
        for head, output, behind, targets, weights in zip(
            self.heads, outputs, logits, *batch[1:3], strict=True
        ):
            if weights is not None:
                weights = wide(weights)
            if batch.real is not None:
                weights = (
                    wide(batch.real)
                    if weights is None
                    else jnp.where(trailing(batch.real, weights.ndim), weights, 0)
                )
            names = [*(["loss"] if head.loss else []), *head.metrics]
            scored = head.sums(output, behind, targets, weights)
            for name, own, own_sums in zip(names, head.measures, scored, strict=True):
                if head.log_name(name) in sums or (
                    own is not head.loss and head.log_name(name) == "loss"
                ):
                    raise BadValueError(f"Two logs would be named {head.log_name(name)!r}.")
                sums[head.log_name(name)] = own_sums
        return sums

    def run(
        self, state: ModelState, batch: Batch, training: bool, **settings: Any
    ) -> tuple[Sums, Result]:
        """The sums of a batch, and the model's result, whose state has the new statistics."""
        result = self.program.apply(state, batch.x, training, example_mask=batch.real, **settings)
        (outputs, logits), added = result.outputs, result.losses
        sums = self.head_sums(tuple(_part(outputs, head.key) for head in self.heads), logits, batch)
        if taken := added.keys() & {"loss", *sums}:
            raise BadValueError(f"A layer's loss and another log are both named {listing(taken)}.")
        if not added and not any(head.loss for head in self.heads) and (training or not sums):
            raise BadValueError(
                "There is no loss: give loss=, or add one in a layer with ctx.add_loss."
            )
        rows = self.real_rows(batch)
        sums[ADDED] = {
            name: (value * rows.astype(value.dtype), rows.astype(value.dtype))
            for name, value in added.items()
        }
        return sums, result

    @staticmethod
    def real_rows(batch: Batch) -> Array:
        return (
            jnp.float32(batch.rows)
            if batch.real is None
            else jnp.sum(batch.real, dtype=jnp.float32)
        )

    def counts(self, state: ModelState, batch: Batch) -> dict[str, Array]:
        """What each mean of a batch divides by. This follows from the targets, so XLA drops the rest."""
        blank = jax.tree.map(
            lambda y: jnp.zeros(y.shape, y.dtype), self.output_shapes(state, batch.x)
        )
        sums = self.head_sums(blank, blank, batch)
        names = [head.log_name("loss") for head in self.heads if head.loss]
        return {ADDED: self.real_rows(batch)} | {name: sums[name][1] for name in names}

    def loss(self, sums: Sums, counts: Mapping[str, Any] | None = None) -> Any:
        """The total loss; with `counts`, this part's share in that of a larger batch."""
        terms = [
            (head.weight, head.log_name("loss"), sums[head.log_name("loss")])
            for head in self.heads
            if head.loss
        ]
        terms += [(1.0, ADDED, pair) for pair in sums[ADDED].values()]
        return sum(
            weight * mean((total, count if counts is None else counts[name].astype(total.dtype)))
            for weight, name, (total, count) in terms
        )

    def logs(self, sums: Sums) -> dict[str, Any]:
        logs = {"loss": self.loss(sums)}
        for head in self.heads:
            if head.loss and head.key is not None:
                logs[head.log_name("loss")] = mean(sums[head.log_name("loss")])
            logs |= {
                head.log_name(name): own.result(sums[head.log_name(name)])
                for name, own in head.metrics.items()
            }
        return logs | {name: mean(pair) for name, pair in sums[ADDED].items()}

    def host_logs(self, sums: Sums) -> dict[str, Any]:
        """`logs` as Python floats, and NumPy arrays where a metric gives more than one number."""
        return {
            name: np.asarray(value) if np.ndim(value) else float(value)
            for name, value in self.logs(sums).items()
        }
