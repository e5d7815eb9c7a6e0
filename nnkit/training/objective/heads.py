"""One output's loss and metrics, and which form of the output each of them gets."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from nnkit import losses, metrics
from nnkit.errors import BadTypeError, BadValueError, suggestion
from nnkit.functional.arrays import describe, wide
from nnkit.graph.analysis import Step
from nnkit.losses.reduction import SUM_AND_COUNT, reduced
from nnkit.losses.targets import check_binary, check_labels, element_weights
from nnkit.metrics.protocol import Metric, mean
from nnkit.training.objective.fused_head import Deferred, chunked_sums
from nnkit.training.objective.logits import BINARY, CATEGORICAL, Ending

_PER_TOKEN = (losses.cross_entropy, losses.focal, losses.kl_divergence)
_CATEGORICAL_LOSSES = (*_PER_TOKEN, losses.ctc)
_BINARY_LOSSES = (losses.binary_cross_entropy, losses.binary_focal)
_MARGIN_LOSSES = (losses.hinge, losses.soft_margin, losses.margin_ranking)
_OUR_LOSSES = [getattr(losses, name) for name in losses.__all__]


@dataclass(frozen=True)
class Measure:
    """A loss or a metric, with its options and whether it gets the logits behind the output."""

    function: Callable[..., Any]
    options: Mapping[str, Any]
    on_logits: bool = False

    def sums(self, output: Any, logits: Any, targets: Any, weights: Array | None) -> Any:
        """What adds up over batches."""
        predictions = logits if self.on_logits else output
        if isinstance(self.function, Metric):
            return self.function.tally(predictions, targets, weights=weights, **self.options)
        if self.function in _OUR_LOSSES:
            options = {**self.options, "weights": weights, "reduction": SUM_AND_COUNT}
            return self.function(predictions, targets, **options)
        values = self.function(predictions, targets, **self.options)
        if (
            not hasattr(values, "shape")
            or not values.shape
            or (weights is not None and len(values) != len(weights))
        ):
            raise BadValueError(
                f"{self.name} must return unreduced values with the batch first, got {describe(values)}. "
                'nnkit takes their mean; from one of nk.losses, ask for reduction="none".'
            )
        values = wide(values)
        return reduced(values, element_weights(values, None, weights), SUM_AND_COUNT)

    def result(self, sums: Any) -> Any:
        if isinstance(self.function, Metric):
            return self.function.finish(sums, dict(self.options))
        return mean(sums)

    @property
    def name(self) -> str:
        return str(getattr(self.function, "__name__", type(self.function).__name__)).strip("<>")

    @property
    def is_ours(self) -> bool:
        return self.function in _OUR_LOSSES or getattr(self.function, "__module__", "").startswith(
            "nnkit."
        )

    def setting(self, option: str) -> Any:
        """The value that an option has, given or by default, or None if there is no such option."""
        parameter = _parameters(self.function).get(option)
        default = (
            None if parameter is None or parameter.default is parameter.empty else parameter.default
        )
        return self.options.get(option, default)


def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except ValueError:  # a function written in C
        return {}


def measure(spec: Any, noun: str) -> Measure:
    """A loss or metric from its name, its function, or a partial of that."""
    module = losses if noun == "loss" else metrics
    if isinstance(spec, str):
        names = [name for name in module.__all__ if name != "metric"]
        if spec not in names:
            raise BadValueError(f"Unknown {noun} {spec!r}. {suggestion(spec, names)}")
        spec = getattr(module, spec)
    if not callable(spec) or (noun == "loss" and isinstance(spec, Metric)):
        raise BadTypeError(
            f"A {noun} is a name, one of nk.{module.__name__[6:]} or a function; got {spec!r}."
        )
    found = (
        Measure(spec.func, spec.keywords)
        if isinstance(spec, partial) and not spec.args
        else Measure(spec, {})
    )
    if found.is_ours:
        known = _parameters(found.function)
        for option, value in found.options.items():
            if option not in known:
                raise BadTypeError(
                    f"{found.name} has no option {option!r}. {suggestion(option, known)}"
                )
            if option in ("mask", "weights") or (
                option == "reduction" and value not in ("mean", "none")
            ):
                raise BadValueError(
                    f"In training, {found.name} cannot fix {option}=: nnkit takes the mean, and masks "
                    "or weights come with the data, as (x, y, weights)."
                )
    return found


def _resolve_loss(loss: Measure, end: Ending | None) -> Measure:
    """Decide whether a loss gets the output or the logits, or raise if nothing says."""
    family = (
        CATEGORICAL
        if loss.function in _CATEGORICAL_LOSSES
        else BINARY
        if loss.function in _BINARY_LOSSES
        else None
    )
    if end is None or (loss.is_ours and family is None):
        return loss
    says = loss.setting("from_logits")
    if end.direct and (end.squash in family if family else says is True):
        return Measure(loss.function, {**loss.options, "from_logits": True}, on_logits=True)
    if end.squash == "log_softmax" and family != BINARY and says is not False:
        return loss  # log-probabilities are logits
    if says is False and not (family and end.squash.startswith("log_")):
        return loss
    if says is None:
        fix = (
            "Give one of nk.losses, with options by functools.partial; or give your function a parameter "
            "from_logits=True to get the logits, or from_logits=False to get the probabilities."
        )
    elif family and end.squash not in family:
        fix = f"It suits a model that ends in {family[0]}, or in no activation."
    else:
        fix = (
            f"End the model with {end.squash} over the last axis (axis=-1), drop that layer, or "
            "pass functools.partial(loss, from_logits=False)."
        )
    raise BadValueError(
        f"The output comes from the {end.squash} of layer {end.step}, and the loss {loss.name} "
        f"might take it for logits. {fix}"
    )


def _resolve_metric(metric: Measure, loss: Measure | None, end: Ending | None) -> Measure:
    """Set the options that a metric has and the user left open, to suit the loss and the output."""
    metric = _resolve_loss(metric, end) if metric.function in _OUR_LOSSES else metric
    known, options = _parameters(metric.function), dict(metric.options)
    function = loss and loss.function
    suited = {
        "from_logits": (end.direct or end.squash == "log_softmax")
        if end
        else not (loss and loss.setting("from_logits") is False),
        "multilabel": function in _BINARY_LOSSES + _MARGIN_LOSSES
        or bool(end and end.squash in BINARY and function not in _CATEGORICAL_LOSSES),
        "ignore_index": loss and loss.setting("ignore_index"),
    }
    options = {option: value for option, value in suited.items() if option in known} | options
    return Measure(
        metric.function, options, bool(end and end.direct and options.get("from_logits"))
    )


@dataclass(frozen=True)
class Head:
    key: Any  # of the output in the model's dict or tuple; None for the whole
    loss: Measure | None
    weight: float
    metrics: Mapping[str, Measure]

    @staticmethod
    def resolved(
        key: Any,
        loss: Measure | None,
        weight: float,
        own: Mapping[str, Measure],
        end: Ending | None,
    ) -> "Head":
        suited = {name: _resolve_metric(metric, loss, end) for name, metric in own.items()}
        return Head(key, loss and _resolve_loss(loss, end), weight, suited)

    @property
    def measures(self) -> list[Measure]:
        return [*([self.loss] if self.loss else []), *self.metrics.values()]

    def fusible(self, end: Ending | None, output: Any) -> bool:
        """Whether the loss and metrics can all take the logits a few tokens at a time."""
        if (
            self.loss is None
            or self.loss.function not in _PER_TOKEN
            or not isinstance(output, Step)
        ):
            return False
        return all(own.is_ours and (end is None or own.on_logits) for own in self.measures)

    def sums(self, output: Any, logits: Any, targets: Any, weights: Array | None) -> list[Any]:
        """The sums of each measure."""
        if isinstance(logits, Deferred):
            chunked = chunked_sums(
                lambda y, *rest: self.sums(y, y, *rest), logits, targets, weights
            )
            if chunked is not None:
                return chunked
            output = logits = logits.logits()
        return [own.sums(output, logits, targets, weights) for own in self.measures]

    def log_name(self, name: str) -> str:
        return name if self.key is None else f"{self.key}_{name}"

    @property
    def target_dtype(self) -> Any:
        """float64 where integer targets are plain numbers, which must not be narrowed as ids are."""
        plain = self.loss and self.loss.is_ours and self.loss.function not in _CATEGORICAL_LOSSES
        return np.float64 if plain else None

    def check(self, shape: Callable[[], Any], targets: Any, weights: Any) -> None:
        """Raise on a host target that is out of range. `shape()` gives the output's."""
        if not isinstance(targets, np.ndarray) or self.loss is None:
            return
        if self.loss.function in _CATEGORICAL_LOSSES and not jnp.issubdtype(
            targets.dtype, jnp.floating
        ):
            output = shape()
            if output.shape != targets.shape and output.shape[1:][-1:] > (1,):
                factors = () if self.loss.function is losses.ctc else (weights,)
                check_labels(targets, output.shape[-1], self.loss.setting("ignore_index"), *factors)
        elif self.loss.function in _BINARY_LOSSES + _MARGIN_LOSSES:
            check_binary(targets, 0 if self.loss.function in _BINARY_LOSSES else -1, weights)
