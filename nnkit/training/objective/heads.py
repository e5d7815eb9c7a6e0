"""A head: one output of a model, with the loss and the metrics that read it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from nnkit import losses, metrics
from nnkit.compiler.passes.logits import ending
from nnkit.errors import BadValueError, listing, suggestion
from nnkit.functional.arrays import wide
from nnkit.graph.graph import Step
from nnkit.losses.custom import LossInputs
from nnkit.losses.embeddings import ONE_GROUP
from nnkit.losses.sequences import check_alignable
from nnkit.losses.targets import (
    check_binary,
    check_distributions,
    check_labels,
    check_single_label,
    host_mask,
)
from nnkit.metrics.base import OnHost
from nnkit.metrics.classification import is_binary, read_labels
from nnkit.training.metrics import (
    BINARY_LOSSES,
    CATEGORICAL_LOSSES,
    COMPARING_LOSSES,
    ID_LOSSES,
    MARGIN_LOSSES,
    PER_TOKEN_LOSSES,
    THRESHOLD_METRICS,
    TUPLE_LOSSES,
    Measure,
    configure_loss,
    configure_metric,
    make_measure,
)
from nnkit.training.objective import independence
from nnkit.training.objective.fused_head import chunk_size, chunked_sums
from nnkit.weights.plain import Deferred

OutputKey = str | int | None  # in the model's dict or tuple; None stands for the whole
Metrics = dict[str, Measure | OnHost]
# The shape of one example's output, or () for a tree. It is called only where needed, as it traces.
RowShape = Callable[[], tuple[int, ...]]
STEP_LOGS = ("learning_rate", "gradient_norm")  # asked for as metrics, and given by the step


class OutputHead:
    """`output` is that part of the graph's outputs which has this `key`."""

    def __init__(
        self, key: OutputKey, output: object, loss: Measure | None, metrics: Metrics, platform: str
    ) -> None:
        ends = filter(None, map(ending, jax.tree.leaves(output)))
        end = min(ends, key=lambda end: end.direct, default=None)  # a final softmax or sigmoid
        self.key = key
        self.loss = loss and configure_loss(loss, end)
        self._platform = platform
        # These are by the name of their log. The loss is the first of the measures.
        self.measures = {self.log_name("loss"): self.loss} if self.loss else {}
        self.host_metrics: dict[str, OnHost] = {}
        self._open_thresholds = []  # metrics whose threshold is 0 only by default
        for name, metric in metrics.items():
            name = self.log_name(name)
            if isinstance(metric, OnHost):
                self.host_metrics[name] = metric
                continue
            if name == "loss" or name in self.measures:
                raise BadValueError(f"Two logs would be named {name!r}.")
            self.measures[name] = configure_metric(metric, loss, end)
            has_default = end is None and "from_logits" not in metric.options
            has_threshold = metric.function in THRESHOLD_METRICS
            if has_threshold and has_default and self.measures[name].setting("from_logits"):
                self._open_thresholds.append(name)
        measures = self.measures.values()
        self.is_built_in = all(measure.is_built_in for measure in measures)
        # Whether the loss and metrics might all take the logits a few tokens at a time.
        self.may_fuse = (
            loss is not None
            and isinstance(output, Step)
            and (loss.function in PER_TOKEN_LOSSES or not loss.is_built_in)
            and all(one.may_be_padded and (end is None or one.on_logits) for one in measures)
        )
        # Trials of the user's functions run once, on the shapes of the first batch.
        self._untried = [one for one in measures if one.is_metric and not one.is_built_in]
        self._is_regression: bool | None = None

    def log_name(self, name: str) -> str:
        return name if self.key is None else f"{self.key}_{name}"

    def sums(self, output: Any, logits: Any, targets: Any, weights: Array | None) -> list[Any]:
        """The sums of each measure. `logits` may be a product that was put off, to be fused."""
        if isinstance(logits, Deferred):
            like = jax.ShapeDtypeStruct(output.shape, output.dtype)
            size = chunk_size(logits, targets, self._platform)
            if size and self._has_independent_tokens(like, targets):
                return chunked_sums(partial(self._chunk_sums, like), logits, targets, weights, size)
            output = logits = logits.logits().astype(output.dtype)
        sums = [one.sums(output, logits, targets, weights) for one in self.measures.values()]
        for metric in self._untried:
            predictions = logits if metric.on_logits else output
            independence.check_metric(metric, LossInputs(predictions, targets, weights))
        self._untried = []
        return sums

    def _has_independent_tokens(self, output: jax.ShapeDtypeStruct, ids: object) -> bool:
        measures = list(self.measures.values())
        for axis in range(output.ndim - 1):
            arguments = independence.resized(LossInputs(output, ids, ids), axis)
            if not independence.are_independent(measures, arguments, axis, training=True):
                return False
        return True

    def _chunk_sums(
        self, like: jax.ShapeDtypeStruct, logits: Array, ids: Array, weights: Array
    ) -> list[Any]:
        """A function of the user's gets the tokens in the rank and dtype of the whole output."""
        if not self.is_built_in:
            ones = range(1, like.ndim - 1)
            logits, ids, weights = (jnp.expand_dims(a, ones) for a in (logits, ids, weights))
            logits = logits.astype(like.dtype)
        return self.sums(logits, logits, ids, weights)

    def threshold_shifts(self, output: Any, targets: Any, weights: Array | None) -> dict[str, Any]:
        """Beside a regression, what a threshold of 0.5 would add to each yes-or-no metric's sums.

        The threshold belongs at 0.5 for targets of 0 and 1, and at 0 for -1 and 1. A batch of ones
        does not say which, so negative targets are counted too, and the whole data decides.
        """
        shifts = {}
        for name in self._open_thresholds:
            metric = self.measures[name]
            if self.loss is None or not is_binary(output, metric.setting("multilabel")):
                continue
            if self._is_regression is None:
                arguments = LossInputs(output, targets, None)
                self._is_regression = independence.is_regression(self.loss, arguments)
            if self._is_regression:
                at_a_half = replace(metric, options={**metric.options, "from_logits": False})
                ignored = metric.setting("ignore_index")
                *_, kept = read_labels(wide(output), targets, weights, ignored)
                negatives = (kept > 0) & (wide(targets).reshape(kept.shape) < 0)
                both = (one.sums(output, output, targets, weights) for one in (at_a_half, metric))
                shifts[name] = jax.tree.map(jnp.subtract, *both), negatives.sum(dtype=kept.dtype)
        return shifts

    @property
    def target_dtype(self) -> type[np.float64] | None:
        """float64 where integer targets are plain numbers, which must not be narrowed as ids are."""
        plain = self.loss and self.loss.is_built_in and self.loss.function not in ID_LOSSES
        has_labels = self.loss and self.loss.function in BINARY_LOSSES + MARGIN_LOSSES
        # A function on the host gets labels as the integers that they were.
        return np.float64 if plain and not (has_labels and self.host_metrics) else None

    def validate(self, row_shape: RowShape, targets: object, weights: Any) -> None:
        """Raise on a host weight, or a host target that the loss or a metric cannot read."""
        if isinstance(weights, np.ndarray) and not np.all(np.isfinite(weights) & (weights >= 0)):
            raise BadValueError("weights must be finite, and not negative.")
        if isinstance(targets, np.ndarray):
            for measure in self.measures.values():
                _validate_targets(measure, row_shape, targets, weights)

    def why_empty(self, targets: object, weights: np.ndarray | None) -> set[str]:
        """Why a host batch gives some measures nothing to measure. Good data has such batches."""
        named = self.measures | {name: Measure(one, {}) for name, one in self.host_metrics.items()}
        return {_why_empty(one, name, targets, weights) for name, one in named.items()} - {""}


def at_best_threshold(sums: Any, shift: tuple[Any, Array] | None) -> Any:
    """A metric's sums with its shift of `threshold_shifts`, unless a target was negative."""
    if shift is None:
        return sums
    change, negatives = shift
    return jax.tree.map(lambda a, b: a + b * (negatives == 0).astype(b.dtype), sums, change)


# Which output gets which loss and metrics


def output_keys(outputs: object) -> list[OutputKey]:
    """The keys of a dict of outputs, the places in a tuple of them, and none for a single one."""
    if isinstance(outputs, Mapping):
        return list(outputs)
    return list(range(len(outputs))) if isinstance(outputs, tuple | list) else []


def part_of(outputs: Any, key: OutputKey) -> Any:
    return outputs if key is None else outputs[key]


def by_output(option: str, given: Any, keys: Collection[OutputKey]) -> dict[OutputKey, object]:
    """A dict or a sequence with entries for some outputs, as a new dict."""
    entries = dict(given) if isinstance(given, Mapping) else dict(enumerate(given))
    for key in entries:
        if key not in keys:
            raise BadValueError(
                f"{option} names {key!r}, which is not an output. {suggestion(key, keys)}"
            )
    return entries


def losses_by_output(loss: object, keys: Sequence[OutputKey]) -> dict[OutputKey, Measure]:
    """One built-in loss serves each of several outputs. One of the user's gets them all at once."""
    if loss is None:
        return {}
    if isinstance(loss, Mapping | tuple | list):
        specs = by_output("loss", loss, keys)
        return {key: make_measure(spec, "loss") for key, spec in specs.items() if spec is not None}
    shared = make_measure(loss, "loss")
    if keys and shared.is_built_in and shared.function not in TUPLE_LOSSES:
        return dict.fromkeys(keys, shared)
    return {None: shared}


def split_step_logs(metrics: object, keys: Collection[OutputKey]) -> tuple[object, dict[str, str]]:
    """`metrics=` without the `STEP_LOGS`, and those by the name of their log."""
    step_logs: dict[str, str] = {}

    def is_step_log(spec: object) -> bool:
        return isinstance(spec, str) and spec in STEP_LOGS

    def rest(specs: object) -> object:
        if isinstance(specs, Mapping):
            named = {name: spec for name, spec in specs.items() if is_step_log(spec)}
            step_logs.update({spec if name in keys else name: spec for name, spec in named.items()})
            return {name: rest(spec) for name, spec in specs.items() if name not in named}
        if isinstance(specs, tuple | list):
            step_logs.update({spec: spec for spec in specs if is_step_log(spec)})
            return [spec for spec in specs if not is_step_log(spec)]
        return rest([specs]) if is_step_log(specs) else specs

    return rest(metrics), step_logs


def _metric(spec: object) -> Measure | OnHost:
    return spec if isinstance(spec, OnHost) else make_measure(spec, "metric", STEP_LOGS)


def _named_metrics(specs: object) -> Metrics:
    if isinstance(specs, Mapping):
        return {str(name): _metric(spec) for name, spec in specs.items()}
    listed = specs if isinstance(specs, tuple | list) else [specs]
    metrics = [_metric(spec) for spec in listed]
    names = [one.__name__ if isinstance(one, OnHost) else one.name for one in metrics]
    if len(set(names)) < len(names):
        raise BadValueError(
            f"Two metrics have one name: {listing(names)}. "
            "Name them in a dict, as metrics={name: metric}."
        )
    return dict(zip(names, metrics, strict=True))


def _can_read_all(spec: object) -> bool:
    """Whether it is a function of the user's, which may take a tree of outputs."""
    if not callable(spec):
        return False
    metric = _metric(spec)
    return isinstance(metric, OnHost) or not metric.is_built_in


def metrics_by_output(
    metrics: object, keys: Sequence[OutputKey], with_loss: Collection[OutputKey]
) -> dict[OutputKey, Metrics]:
    """A list serves each output that has a loss. In a dict, any other name is of a metric of all."""
    if not (keys and isinstance(metrics, Mapping)):
        return dict.fromkeys(with_loss or [None], _named_metrics(metrics or ()))
    of_all = {
        name: spec for name, spec in metrics.items() if name not in keys and _can_read_all(spec)
    }
    of_one = {name: spec for name, spec in metrics.items() if name not in of_all}
    specs = {None: of_all, **by_output("metrics", of_one, keys)}
    return {key: _named_metrics(spec) for key, spec in specs.items()}


# Checks of targets on the host

_OPTAX_CATEGORICAL = (
    optax.softmax_cross_entropy,
    optax.safe_softmax_cross_entropy,
    optax.softmax_cross_entropy_with_integer_labels,
)
_OPTAX_BINARY = (optax.sigmoid_binary_cross_entropy, optax.sigmoid_focal_loss)
_CLASS_METRICS = (
    *THRESHOLD_METRICS,
    *(metrics.top_k_accuracy, metrics.roc_auc, metrics.average_precision),
)


def nothing_counts(name: str) -> str:
    return (
        f"No example counts toward {name!r}: every weight is 0, or every label is ignored. Check "
        "the weights, and ignore_index."
    )


def _check_classes(
    loss: Measure, row_shape: tuple[int, ...], targets: np.ndarray, weights: np.ndarray | None
) -> None:
    """Targets of a shape that the loss cannot take are left for it to refuse."""
    if row_shape[-1:] < (2,):
        return
    if loss.function is losses.ctc:
        if len(row_shape) == 2 and targets.ndim == 2 and targets.dtype.kind in "iu":
            check_labels(targets, row_shape[-1], None)
            if not loss.setting("zero_infinity"):
                check_alignable(targets, row_shape[0], loss.setting("blank"), weights)
    elif targets.shape[1:] != row_shape:
        check_labels(targets, row_shape[-1], loss.setting("ignore_index"), weights)
    elif targets.dtype.kind not in "iu":
        check_distributions(targets, weights)


def _validate_targets(
    measure: Measure, shape: RowShape, targets: np.ndarray, weights: np.ndarray | None
) -> None:
    function = measure.function
    is_dice = function is losses.dice and not measure.setting("multilabel")
    if function in (*CATEGORICAL_LOSSES, *_OPTAX_CATEGORICAL, metrics.perplexity) or is_dice:
        if not measure.options.keys() & {"axis", "where"}:
            _check_classes(measure, shape(), targets, weights)
    elif function in BINARY_LOSSES + _OPTAX_BINARY:
        check_binary(targets, 0, weights)
    elif function in MARGIN_LOSSES:
        check_binary(targets, -1, weights)
    elif function in _CLASS_METRICS and not measure.setting("multilabel"):
        row_shape = shape()
        if row_shape[-1:] > (1,) and targets.shape[1:] == row_shape:
            check_single_label(targets, weights)


def _why_empty(measure: Measure, name: str, targets: object, weights: np.ndarray | None) -> str:
    """Why host targets give the measure nothing to measure, or ""."""
    nothing = nothing_counts(name)
    if weights is not None and not weights.any():
        return nothing
    if not isinstance(targets, np.ndarray):
        return ""
    are_ids = targets.dtype.kind in "iu"
    if are_ids and (ignored := measure.setting("ignore_index")) is not None:
        return "" if host_mask(targets.shape, weights, targets != ignored).any() else nothing
    if are_ids and measure.function in COMPARING_LOSSES and targets.size == len(targets):
        return "" if np.ptp(targets[host_mask(targets.shape, weights)]) else ONE_GROUP
    if not are_ids and measure.function in PER_TOKEN_LOSSES and not targets.any():
        return "These float targets are no distributions: all are 0. Give class ids as integers."
    return ""
