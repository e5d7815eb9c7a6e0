"""A loss or a metric of any origin, with its options."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import optax
from jax import Array

from nnkit import losses, metrics
from nnkit.errors import BadTypeError, BadValueError, suggestion
from nnkit.losses.alignment import Arguments, unreduced
from nnkit.losses.reduction import SUM_AND_COUNT, reduced
from nnkit.losses.targets import element_weights
from nnkit.metrics.host import OnHost
from nnkit.metrics.protocol import Metric, mean

PER_TOKEN_LOSSES = (losses.cross_entropy, losses.focal, losses.kl_divergence)
CATEGORICAL_LOSSES = (*PER_TOKEN_LOSSES, losses.ctc)
BINARY_LOSSES = (losses.binary_cross_entropy, losses.binary_focal)
MARGIN_LOSSES = (losses.hinge, losses.soft_margin, losses.margin_ranking)
COMPARING_LOSSES = (losses.info_nce, losses.triplet)
TUPLE_LOSSES = (losses.margin_ranking, *COMPARING_LOSSES)  # of several outputs at once
ID_LOSSES = (*CATEGORICAL_LOSSES, *COMPARING_LOSSES, losses.dice)  # whose integer targets are ids
BUILT_IN_LOSSES = tuple(getattr(losses, name) for name in losses.__all__)
CUTTING_METRICS = (  # which take a score above some cut for a yes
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

Function = Callable[..., object]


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

    function: Function
    options: Mapping[str, object]
    on_logits: bool = False
    is_metric: bool = False

    def sums(
        self, output: object, logits: object, targets: object, weights: Array | None
    ) -> object:
        """What adds up over batches: a total and a count, or whatever a `Metric` tallies."""
        predictions = logits if self.on_logits else output
        if isinstance(self.function, Metric):
            return self.function.sums(predictions, targets, {**self.options, "weights": weights})
        if self.function in BUILT_IN_LOSSES:
            options = {**self.options, "weights": weights, "reduction": SUM_AND_COUNT}
            return self.function(predictions, targets, **options)
        if inspect.unwrap(self.function) in _OPTAX_OF_ONE_SHAPE:
            _check_one_shape(self.name, predictions, targets)
        values = unreduced(self.name, self.call, Arguments(predictions, targets, weights))
        return reduced(values, element_weights(values, None, weights), SUM_AND_COUNT)

    def call(self, arguments: Arguments) -> object:
        """What a function of the user's gives for arguments that are lined up."""
        predictions, targets, weights = arguments
        if isinstance(self.function, Metric):
            return self.function.tally(predictions, targets, **self.options, weights=weights)
        return self.function(predictions, targets, **self.options)

    def result(self, sums: Any) -> Array:
        if isinstance(self.function, Metric):
            return self.function.finish(sums, self.options)
        return mean(sums)

    @property
    def name(self) -> str:
        return str(getattr(self.function, "__name__", type(self.function).__name__)).strip("<>")

    @property
    def is_ours(self) -> bool:
        return str(getattr(self.function, "__module__", "")).startswith("nnkit.")

    @property
    def is_tally(self) -> bool:
        """Whether it gives sums, and not a value for each example."""
        return isinstance(self.function, Metric)

    @property
    def compares_rows(self) -> bool:
        """Whether it is a built-in loss that needs the whole batch, but leaves padding out."""
        return self.function in COMPARING_LOSSES

    @property
    def may_be_padded(self) -> bool:
        """No proof shows that the user's sums leave out what has a weight of zero."""
        return self.is_ours or not self.is_tally

    @property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        try:
            return inspect.signature(self.function).parameters
        except ValueError:  # a function written in C
            return {}

    def takes(self, option: str) -> bool:
        kinds = [parameter.kind for parameter in self.parameters.values()]
        return option in self.parameters or inspect.Parameter.VAR_KEYWORD in kinds

    def setting(self, option: str) -> Any:
        """The value that an option has, given or by default, or None if there is no such option."""
        if option in self.options:
            return self.options[option]
        parameter = self.parameters.get(option)
        if parameter is None or parameter.default is parameter.empty:
            return None
        return parameter.default


def _checked(built_in: Measure) -> Measure:
    """The measure with a copy of each list and dict among its options, which must all be known."""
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


def measure(spec: object, noun: Literal["loss", "metric"], also: Sequence[str] = ()) -> Measure:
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
    if isinstance(given.function, Metric) and not given.takes("weights"):
        raise BadTypeError(
            f"The metric {given.name} must take weights=None, by which it gets masks and weights."
        )
    return _checked(given) if given.is_ours else given
