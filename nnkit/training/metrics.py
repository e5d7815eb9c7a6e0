"""The losses and metrics of a run, whether nnkit's, optax's or the user's.

A `Measure` is either of the two, with its options. This module makes one of what the user wrote,
decides whether it gets logits or probabilities, and runs the metrics that need the host.
"""

import copy
import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
import optax
from jax import Array

from nnkit import losses, metrics
from nnkit.compiler.passes.logits import BINARY, CATEGORICAL, Ending
from nnkit.compiler.sharding import to_host
from nnkit.errors import BadTypeError, BadValueError, suggestion
from nnkit.functional.arrays import describe
from nnkit.losses.custom import LossInputs, call_unreduced
from nnkit.losses.reduction import SUM_AND_COUNT, element_weights, reduce_loss
from nnkit.metrics.base import Metric, OnHost, mean
from nnkit.training.arguments import is_real
from nnkit.training.data.batches import Batch

PER_TOKEN_LOSSES = (losses.cross_entropy, losses.focal, losses.kl_divergence)
CATEGORICAL_LOSSES = (*PER_TOKEN_LOSSES, losses.ctc)
BINARY_LOSSES = (losses.binary_cross_entropy, losses.binary_focal)
MARGIN_LOSSES = (losses.hinge, losses.soft_margin, losses.margin_ranking)
COMPARING_LOSSES = (losses.info_nce, losses.triplet)
TUPLE_LOSSES = (losses.margin_ranking, *COMPARING_LOSSES)  # of several outputs at once
ID_LOSSES = (*CATEGORICAL_LOSSES, *COMPARING_LOSSES, losses.dice)  # whose integer targets are ids
BUILT_IN_LOSSES = tuple(getattr(losses, name) for name in losses.__all__)
THRESHOLD_METRICS = (  # which take a score above a threshold for a yes
    *(metrics.accuracy, metrics.confusion_matrix, metrics.precision, metrics.recall),
    *(metrics.f1, metrics.specificity, metrics.iou),
)
_OPTAX_OF_ONE_SHAPE = tuple(
    getattr(optax.losses, name)
    for name in """
        cosine_distance cosine_similarity hinge_loss huber_loss kl_divergence l2_loss log_cosh
        kl_divergence_with_log_targets perceptron_loss poly_loss_cross_entropy squared_error
        safe_softmax_cross_entropy sigmoid_binary_cross_entropy sigmoid_focal_loss
        softmax_cross_entropy sparsemax_loss
    """.split()
)


def _check_one_shape(name: str, predictions: Any, targets: Any) -> None:
    if hasattr(predictions, "shape") and hasattr(targets, "shape"):
        shorter, longer = sorted([predictions.shape, targets.shape], key=len)
        if longer not in (shorter, (*shorter, 1)):
            raise BadValueError(
                f"{name} takes predictions and targets of one shape, and would broadcast "
                f"{predictions.shape} against {targets.shape}. Give the model one output for each "
                "target, or repeat the targets."
            )


@dataclass(frozen=True)
class Measure:
    """A loss or a metric, with its options and whether it gets the logits behind the output."""

    function: Callable[..., object]
    options: Mapping[str, object]
    on_logits: bool = False
    is_metric: bool = False

    def sums(
        self, output: object, logits: object, targets: object, weights: Array | None
    ) -> object:
        """What adds up over batches: a total and a count, or a `Metric`'s own sums."""
        predictions = logits if self.on_logits else output
        if isinstance(self.function, Metric):
            return self.function.sums(predictions, targets, {**self.options, "weights": weights})
        if self.function in BUILT_IN_LOSSES:
            options = {**self.options, "weights": weights, "reduction": SUM_AND_COUNT}
            return self.function(predictions, targets, **options)
        if inspect.unwrap(self.function) in _OPTAX_OF_ONE_SHAPE:
            _check_one_shape(self.name, predictions, targets)
        values = call_unreduced(self.name, self.call, LossInputs(predictions, targets, weights))
        return reduce_loss(values, element_weights(values, None, weights), SUM_AND_COUNT)

    def call(self, arguments: LossInputs) -> object:
        """Call a user's function, on arguments whose shapes have been aligned."""
        predictions, targets, weights = arguments
        if isinstance(self.function, Metric):
            return self.function.batch_sums(predictions, targets, **self.options, weights=weights)
        return self.function(predictions, targets, **self.options)

    def result(self, sums: Any) -> Array:
        if isinstance(self.function, Metric):
            return self.function.finish(sums, self.options)
        return mean(sums)

    @property
    def name(self) -> str:
        return str(getattr(self.function, "__name__", type(self.function).__name__)).strip("<>")

    @property
    def is_built_in(self) -> bool:
        return str(getattr(self.function, "__module__", "")).startswith("nnkit.")

    @property
    def gives_sums(self) -> bool:
        """Whether it is a `Metric`, which gives sums, and not a value for each example."""
        return isinstance(self.function, Metric)

    @property
    def compares_rows(self) -> bool:
        """Whether it is a built-in loss that needs the whole batch, but leaves padding out."""
        return self.function in COMPARING_LOSSES

    @property
    def may_be_padded(self) -> bool:
        """False for a user's own sums: no proof shows that they leave out a weight of zero."""
        return self.is_built_in or not self.gives_sums

    @property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        try:
            return inspect.signature(self.function).parameters
        except ValueError:  # a function written in C
            return {}

    def setting(self, option: str) -> Any:
        """The value that an option has, given or by default, or None if there is no such option."""
        if option in self.options:
            return self.options[option]
        parameter = self.parameters.get(option)
        if parameter is None or parameter.default is parameter.empty:
            return None
        return parameter.default


def _with_checked_options(built_in: Measure) -> Measure:
    """A built-in measure whose options are all known, with copies of their lists and dicts."""
    options = dict(built_in.options)
    for option, value in built_in.options.items():
        if option not in built_in.parameters:
            raise BadTypeError(
                f"{built_in.name} has no option {option!r}. {suggestion(option, built_in.parameters)}"
            )
        other_reduction = option == "reduction" and value not in ("mean", "none")
        if option in ("mask", "weights") or other_reduction:
            raise BadValueError(
                f"In training, {built_in.name} cannot fix {option}=: nnkit takes the mean, and masks "
                "or weights come with the data, as (x, y, weights)."
            )
        if isinstance(value, list | dict):
            options[option] = copy.deepcopy(value)
    return Measure(built_in.function, options)


def make_measure(
    spec: object, noun: Literal["loss", "metric"], also: Sequence[str] = ()
) -> Measure:
    """A loss or metric from its name, its function, or a partial of that. Errors suggest `also`."""
    module = losses if noun == "loss" else metrics
    if isinstance(spec, str):
        names = [name for name in module.__all__ if name not in ("metric", "on_host")]
        if spec not in names:
            raise BadValueError(f"Unknown {noun} {spec!r}. {suggestion(spec, [*names, *also])}")
        spec = getattr(module, spec)
    if not callable(spec) or (noun == "loss" and isinstance(spec, Metric | OnHost)):
        public_name = module.__name__.replace("nnkit", "nk")
        raise BadTypeError(f"A {noun} is a name, one of {public_name} or a function; got {spec!r}.")
    if isinstance(spec, partial) and not spec.args:
        given = Measure(spec.func, dict(spec.keywords))
    else:
        given = Measure(spec, {})
    takes_any = any(str(one).startswith("**") for one in given.parameters.values())
    if given.gives_sums and not (takes_any or "weights" in given.parameters):
        raise BadTypeError(
            f"The metric {given.name} must take weights=None, by which it gets masks and weights."
        )
    return _with_checked_options(given) if given.is_built_in else given


# Logits or probabilities


def _activations_of(loss: Measure) -> tuple[str, ...]:
    """The activations, such as softmax, that a built-in loss applies to its logits, if any."""
    if loss.function in CATEGORICAL_LOSSES:
        return CATEGORICAL
    if loss.function is losses.dice:
        return BINARY if loss.setting("multilabel") else CATEGORICAL
    return BINARY if loss.function in BINARY_LOSSES else ()


def _ambiguous(loss: Measure, end: Ending) -> BadValueError:
    activations = _activations_of(loss)
    if loss.setting("from_logits") is None:
        fix = (
            "Give one of nk.losses, with options by functools.partial; or give your function a parameter "
            "from_logits=True to get the logits, or from_logits=False to get the probabilities."
        )
    elif activations and end.squash not in activations:
        fix = f"It suits a model that ends in {activations[0]}, or in no activation."
    else:
        fix = (
            f"End the model with {end.squash} over the last axis (axis=-1), drop that layer, or "
            "pass functools.partial(loss, from_logits=False)."
        )
    return BadValueError(
        f"The output comes from the {end.squash} of layer {end.step}, and the loss {loss.name} "
        f"might take it for logits. {fix}"
    )


def configure_loss(loss: Measure, end: Ending | None) -> Measure:
    """Decide whether a loss gets the output or the logits behind its activation, which is `end`."""
    if loss.function is losses.dice and end and end.squash in BINARY:  # as for its one channel
        loss = Measure(loss.function, {"multilabel": True, **loss.options})
    activations = _activations_of(loss)
    if end is None or (loss.is_built_in and not activations):
        return loss
    from_logits = loss.setting("from_logits")
    wants_these_logits = end.squash in activations if activations else from_logits is True
    if end.direct and wants_these_logits:
        return Measure(loss.function, {**loss.options, "from_logits": True}, on_logits=True)
    if end.squash == "log_softmax" and activations != BINARY and from_logits is not False:
        return loss  # log-probabilities are logits
    if from_logits is False and not (activations and end.squash.startswith("log_")):
        return loss
    raise _ambiguous(loss, end)


def _gets_logits(loss: Measure | None, end: Ending | None) -> bool:
    if end is not None:
        return end.direct or end.squash == "log_softmax"
    return loss is None or loss.setting("from_logits") is not False


def _is_multilabel(loss: Measure | None, end: Ending | None) -> bool:
    function = loss.function if loss else None
    is_binary_dice = loss and function is losses.dice and loss.setting("multilabel")
    if function in BINARY_LOSSES + MARGIN_LOSSES or is_binary_dice:
        return True
    return end is not None and end.squash in BINARY and function not in CATEGORICAL_LOSSES


def configure_metric(metric: Measure, loss: Measure | None, end: Ending | None) -> Measure:
    """Set the options that a metric has and the user left open, to suit the loss and the output."""
    if metric.function in BUILT_IN_LOSSES:
        metric = configure_loss(metric, end)
    defaults = {
        "from_logits": _gets_logits(loss, end),
        "multilabel": _is_multilabel(loss, end),
        "ignore_index": loss.setting("ignore_index") if loss else None,
    }
    options = {option: value for option, value in defaults.items() if option in metric.parameters}
    options.update(metric.options)
    on_logits = bool(end and end.direct and options.get("from_logits"))
    return Measure(metric.function, options, on_logits, is_metric=True)


# Metrics on the host, which get all outputs and targets at once

_TRIAL_ROWS = 13


class Predictions(NamedTuple):
    """One head's host arrays. Outputs and targets may be trees of them."""

    outputs: Any
    targets: Any
    weights: np.ndarray | None

    def only(self, keep: np.ndarray) -> "Predictions":
        """The values that `keep` marks on the leading axes, which become one axis."""
        for leaf in jax.tree.leaves(self):
            if leaf.shape[: keep.ndim] != keep.shape:
                raise BadValueError(
                    f"A metric on the host needs arrays that start with the shape {keep.shape}, "
                    f"of the rows or their weights, and got shape {leaf.shape}."
                )
        return jax.tree.map(lambda leaf: leaf[keep], self)


def counted_predictions(output: object, batch: Batch, head: int) -> Predictions:
    """A head's part of a host batch, without the padding and what has a weight of zero."""
    targets, weights = batch.data.targets[head], batch.data.weights[head]
    weights = weights[:, 0] if weights is not None and weights.shape[1:] == (1,) else weights
    rows = Predictions(jax.tree.map(to_host, output), targets, weights)
    rows = rows if batch.mask is None else rows.only(np.asarray(batch.mask))
    return rows if weights is None else rows.only(np.asarray(rows.weights != 0))


def sample_weight_option(metric: OnHost, weights: np.ndarray | None) -> dict[str, np.ndarray]:
    """The keyword by which a host metric gets weights that are more than a mask."""
    if weights is None or np.isin(weights, (0, 1)).all():
        return {}
    parameters = inspect.signature(metric.function).parameters
    if "sample_weight" not in parameters:
        raise BadValueError(
            f"The data has weights other than 0 and 1, which {metric.__name__} would ignore. "
            "Give that function a parameter sample_weight, as scikit-learn's have."
        )
    return {"sample_weight": weights}


class _BroadcastError(Exception):
    """Ends a trial of a metric at the first broadcast of rows against rows."""


class _TrialArray(np.ndarray):
    """An array that notices when a column of rows is broadcast against a flat array of them."""

    def __array_ufunc__(self, ufunc: np.ufunc, method: Any, *inputs: Any, **options: Any) -> Any:
        shapes = {array.shape for array in inputs if isinstance(array, _TrialArray)}
        is_elementwise = method == "__call__" and not ufunc.signature
        if is_elementwise and {(_TRIAL_ROWS, 1), (_TRIAL_ROWS,)} <= shapes:
            raise _BroadcastError
        plain = [np.asarray(a) if isinstance(a, _TrialArray) else a for a in inputs]
        result = getattr(ufunc, method)(*plain, **options)
        return result.view(_TrialArray) if isinstance(result, np.ndarray) else result


def _check_broadcasting(
    metric: OnHost, examples: Predictions, options: dict[str, np.ndarray]
) -> None:
    """Where only one of outputs and targets is a column, try the function on a few rows."""
    pair = examples.targets, examples.outputs
    if {getattr(array, "shape", (0, 0))[1:] for array in pair} != {(), (1,)}:
        return
    rows = np.arange(_TRIAL_ROWS) % len(examples.targets)
    targets, outputs = (array[rows].view(_TrialArray) for array in pair)
    weights = {name: value[rows] for name, value in options.items()}
    try:
        with warnings.catch_warnings(action="ignore"):
            metric.function(targets, outputs, **weights)
    except _BroadcastError:
        raise BadValueError(
            f"{metric.__name__} broadcasts the batch axis: it gets targets of shape {pair[0].shape} "
            f"and outputs of shape {pair[1].shape}, and meets each row with every other. Give both "
            "one shape in it, as with predictions.reshape(targets.shape)."
        ) from None
    except Exception:  # it may need more rows, or both classes
        return


def run_on_host(metric: OnHost, batches: Sequence[Predictions]) -> float | np.ndarray:
    """The metric's value on all the batches, from which what has no weight is gone."""
    try:
        examples = jax.tree.map(lambda *arrays: np.concatenate(arrays), *batches)
    except ValueError:
        raise BadValueError(
            "A metric on the host gets all batches as one array, but they differ in shape. Pad "
            "them to one length, or give each a mask as its weights."
        ) from None
    options = sample_weight_option(metric, examples.weights)
    value: Any = metric.function(examples.targets, examples.outputs, **options)
    if not is_real(np.asarray(value)):
        raise BadTypeError(
            f"{metric.__name__} must return a number or an array, got {describe(value)}."
        )
    if np.ndim(value):  # an array would show a broadcast
        return np.asarray(value)
    _check_broadcasting(metric, examples, options)
    return float(value)
