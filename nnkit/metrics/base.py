"""The two kinds of metric: a `Metric` of sums over batches, and `OnHost` for the whole data at once."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, Generic, ParamSpec, SupportsIndex

from jax import Array

from nnkit.errors import BadTypeError
from nnkit.losses.custom import LossInputs, call_for_sums

P = ParamSpec("P")


class Metric(Generic[P]):
    """A measure that is exact over a data set at any batch size. Make one with `metric`."""

    def __init__(self, function: Callable[P, object], result: Callable[..., Array]) -> None:
        self.batch_sums = function  # from a batch to its sums
        self.result = result  # from the totals of all batches to the value
        self.__name__ = function.__name__
        functools.update_wrapper(self, function)
        self._is_built_in = str(self.__module__).startswith("nnkit.")
        self._result_options = list(inspect.signature(result).parameters)[1:]

    def sums(self, predictions: object, targets: object, options: Mapping[str, object]) -> object:
        """The sums of one batch. A built-in metric aligns and checks its arguments by itself."""
        function: Callable[..., object] = self.batch_sums
        if self._is_built_in:
            return function(predictions, targets, **options)

        def call(inputs: LossInputs) -> object:
            weights = {"weights": inputs.weights} if "weights" in options else {}
            return function(inputs.predictions, inputs.targets, **{**options, **weights})

        inputs = LossInputs(predictions, targets, options.get("weights"))
        return call_for_sums(self.__name__, call, inputs)

    def finish(self, totals: object, options: Mapping[str, object]) -> Array:
        """The value, from the totals of the batches' sums, and the options that those were made with."""
        wanted = {name: options[name] for name in self._result_options if name in options}
        return self.result(totals, **wanted)

    def __call__(self, *args: P.args, **options: P.kwargs) -> Any:
        if len(args) == 2:
            return self.finish(self.sums(args[0], args[1], options), options)
        return self.finish(self.batch_sums(*args, **options), options)

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        """Pickle a built-in metric by its name, as a function is."""
        return self.__name__ if self._is_built_in else super().__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return f"<metric {self.__name__}>"


def metric(result: Callable[..., Array]) -> Callable[[Callable[P, object]], Metric[P]]:
    """Make a metric that is not a plain mean, from sums and the `result` they give.

    The decorated function takes `(predictions, targets, *, weights=None)` and returns arrays
    that add up over batches. Padding arrives as a weight of zero. If it has the options
    `from_logits` or `ignore_index`, `fit` sets them. `result` gets the sums, and any options of
    the decorated function that it names too. A last axis of size one is added or dropped where
    the function would otherwise pair each prediction with every target.

    >>> @nk.metrics.metric(lambda sums: (sums[0] / sums[1]) ** 0.5)
    ... def root_mse(predictions, targets, *, weights=None):
    ...     weights = jnp.ones(len(targets)) if weights is None else weights
    ...     return jnp.sum(weights * (predictions - targets) ** 2), weights.sum()
    >>> float(root_mse(jnp.array([1.0, 7.0]), jnp.array([0.0, 0.0])))
    5.0
    """
    return lambda function: Metric(function, result)


def mean(sums: tuple[Array, Array]) -> Array:
    """The quotient of `(total, count)`, and 0 for a count of 0, for JAX and NumPy arrays alike."""
    total, count = sums
    return total / (count + (count == 0).astype(count.dtype))


class OnHost:
    """A function of a whole data set's targets and predictions. Make one with `on_host`."""

    def __init__(self, function: Callable[..., object]) -> None:
        self.function = function
        named = function.func if isinstance(function, functools.partial) else function
        self.__name__ = str(getattr(named, "__name__", type(named).__name__)).strip("<>")

    def __call__(self, predictions: object, targets: object) -> object:
        return self.function(targets, predictions)

    def __repr__(self) -> str:
        return f"<metric {self.__name__} on the host>"


def on_host(function: Callable[..., object]) -> OnHost:
    """Make a metric of any `function(targets, predictions)`, such as one of scikit-learn's.

    Note the order of its arguments, which is scikit-learn's. It is called once for a whole
    validation or evaluation, never in training, and gets the model's outputs unchanged, as NumPy
    arrays. Give it options with `functools.partial`. If only one of the two is a column, `(n, 1)`
    beside `(n,)`, a further call on a few rows shows that it does not broadcast them.

    >>> def worst_error(targets, predictions):
    ...     return abs(targets - predictions.reshape(targets.shape)).max()
    >>> nk.metrics.on_host(worst_error)
    <metric worst_error on the host>
    """
    if isinstance(function, Metric | OnHost):
        raise BadTypeError(f"{function.__name__} is a metric already: give it without on_host.")
    if not callable(function):
        raise BadTypeError(f"on_host takes a function(targets, predictions), got {function!r}.")
    return OnHost(function)
