"""One output of a model, with its loss and its metrics."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnkit.compiler.passes.logits import Ending
from nnkit.graph.analysis import Step
from nnkit.losses.alignment import Arguments
from nnkit.metrics.host import OnHost
from nnkit.metrics.verdicts import is_yes_or_no
from nnkit.training.objective.cuts import Recut, recut
from nnkit.training.objective.fused_head import chunked_sums, is_worth_chunks
from nnkit.training.objective.measures import (
    BINARY_LOSSES,
    CUTTING_METRICS,
    ID_LOSSES,
    MARGIN_LOSSES,
    PER_TOKEN_LOSSES,
    Measure,
)
from nnkit.training.objective.outputs import Metrics, OutputKey
from nnkit.training.objective.probes import Probes
from nnkit.training.objective.proofs import are_apart, resized
from nnkit.training.objective.suiting import suited_loss, suited_metric
from nnkit.training.objective.target_checks import OutputShape, check_targets, emptiness
from nnkit.weights.weight import Deferred


@dataclass(frozen=True)
class Head:
    key: OutputKey
    loss: Measure | None
    metrics: Mapping[str, Measure]
    host_metrics: Mapping[str, OnHost]
    open_cuts: tuple[str, ...]  # metrics that cut at 0 for no better reason than the default
    _probes: Probes = field(default_factory=Probes)

    @staticmethod
    def resolved(
        key: OutputKey, loss: Measure | None, metrics: Metrics, end: Ending | None
    ) -> "Head":
        """A head whose loss and metrics each get the form of the output that suits them."""
        suited = {}
        on_host = {}
        open_cuts = []
        for name, metric in metrics.items():
            if isinstance(metric, OnHost):
                on_host[name] = metric
            else:
                suited[name] = suited_metric(metric, loss, end)
                is_default = (
                    suited[name].setting("from_logits") and "from_logits" not in metric.options
                )
                if end is None and metric.function in CUTTING_METRICS and is_default:
                    open_cuts.append(name)
        return Head(key, loss and suited_loss(loss, end), suited, on_host, tuple(open_cuts))

    @property
    def measures(self) -> list[Measure]:
        """The loss, if there is one, and then the metrics."""
        metrics = list(self.metrics.values())
        return [self.loss, *metrics] if self.loss else metrics

    def log_name(self, name: str) -> str:
        return name if self.key is None else f"{self.key}_{name}"

    @property
    def log_names(self) -> list[str]:
        """One for each of `measures`."""
        names = ["loss", *self.metrics] if self.loss else list(self.metrics)
        return [self.log_name(name) for name in names]

    def fusible(self, end: Ending | None, output: object) -> bool:
        """Whether the loss and metrics might all take the logits a few tokens at a time."""
        if self.loss is None or not isinstance(output, Step):
            return False
        if self.loss.is_ours and self.loss.function not in PER_TOKEN_LOSSES:
            return False
        return all(one.may_be_padded and (end is None or one.on_logits) for one in self.measures)

    def _takes_tokens_apart(self, output: jax.ShapeDtypeStruct, ids: object) -> bool:
        arguments = Arguments(output, ids, ids)
        return all(
            are_apart(self.measures, Arguments(*resized(arguments, axis)), axis, training=True)
            for axis in range(output.ndim - 1)
        )

    def _chunk_sums(
        self, like: jax.ShapeDtypeStruct, logits: Array, ids: Array, weights: Array
    ) -> list[Any]:
        """A function of the user's gets the tokens in the rank and dtype of the whole output."""
        if not all(measure.is_ours for measure in self.measures):
            ones = range(1, like.ndim - 1)
            logits, ids, weights = (jnp.expand_dims(a, ones) for a in (logits, ids, weights))
            logits = logits.astype(like.dtype)
        return self.sums(logits, logits, ids, weights)

    def sums(
        self, output: Any, logits: object, targets: object, weights: Array | None
    ) -> list[Any]:
        """The sums of each measure."""
        if isinstance(logits, Deferred):
            like = jax.ShapeDtypeStruct(output.shape, output.dtype)
            if is_worth_chunks(logits, targets) and self._takes_tokens_apart(like, targets):
                return chunked_sums(partial(self._chunk_sums, like), logits, targets, weights)
            output = logits = logits.logits().astype(output.dtype)
        sums = [measure.sums(output, logits, targets, weights) for measure in self.measures]
        self._probes.check_metrics(list(self.metrics.values()), output, logits, targets, weights)
        return sums

    def recuts(self, output: Any, targets: Any, weights: Array | None) -> dict[str, Recut]:
        """By log name, what it takes to cut at 0.5 instead, beside a regression."""
        return {
            self.log_name(name): recut(self.metrics[name], output, targets, weights)
            for name in self.open_cuts
            if self.loss is not None
            and is_yes_or_no(output, self.metrics[name].setting("multilabel"))
            and self._probes.is_regression(self.loss, output, targets)
        }

    @property
    def target_dtype(self) -> type[np.float64] | None:
        """float64 where integer targets are plain numbers, which must not be narrowed as ids are."""
        plain = self.loss and self.loss.is_ours and self.loss.function not in ID_LOSSES
        has_labels = self.loss and self.loss.function in BINARY_LOSSES + MARGIN_LOSSES
        # A function on the host gets labels as the integers that they were.
        return np.float64 if plain and not (has_labels and self.host_metrics) else None

    def check(self, shape: OutputShape, targets: object, weights: np.ndarray | None) -> None:
        """Raise where host targets do not suit a measure. `shape()` gives the output's."""
        if isinstance(targets, np.ndarray):
            for measure in self.measures:
                check_targets(measure, shape, targets, weights)

    def gaps(self, targets: object, weights: np.ndarray | None) -> set[str]:
        """Why a host batch gives some measures nothing to measure."""
        named = dict(zip(self.log_names, self.measures, strict=True))
        named |= {self.log_name(name): Measure(one, {}) for name, one in self.host_metrics.items()}
        return {emptiness(one, name, targets, weights) for name, one in named.items()} - {""}
