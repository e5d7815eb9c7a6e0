"""A metric is sums over batches, and a function of those sums."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, Generic, ParamSpec, SupportsIndex

from jax import Array

from nnkit.losses.alignment import Arguments, tallied

P = ParamSpec("P")
Finish = Callable[..., Array]
AVERAGES = ("auto", "binary", "macro", "micro", "weighted", None)


class Metric(Generic[P]):
    """A measure that is exact over a data set at any batch size. Make one with `metric`."""

    def __init__(self, tally: Callable[P, object], result: Finish) -> None:
        self.tally = tally
        self.result = result
        self.__name__ = tally.__name__
        functools.update_wrapper(self, tally)
        self._is_built_in = str(self.__module__).startswith("nnkit.")
        self._result_options = list(inspect.signature(result).parameters)[1:]

    def sums(self, predictions: object, targets: object, options: Mapping[str, object]) -> object:
        """What `tally` gives. A built-in one lines its arguments up, and checks them, by itself."""
        tally: Callable[..., object] = self.tally
        if self._is_built_in:
            return tally(predictions, targets, **options)

        def call(arguments: Arguments) -> object:
            weights = {"weights": arguments.weights} if "weights" in options else {}
            return tally(arguments.predictions, arguments.targets, **{**options, **weights})

        return tallied(self.__name__, call, Arguments(predictions, targets, options.get("weights")))

    def finish(self, totals: object, options: Mapping[str, object]) -> Array:
        """The value, from the sums of `tally` and the options that it was given."""
        wanted = {name: options[name] for name in self._result_options if name in options}
        return self.result(totals, **wanted)

    def __call__(self, *args: P.args, **options: P.kwargs) -> Any:
        if len(args) == 2:
            return self.finish(self.sums(args[0], args[1], options), options)
        return self.finish(self.tally(*args, **options), options)

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        return self.__name__ if self._is_built_in else super().__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return f"<metric {self.__name__}>"


def metric(result: Finish) -> Callable[[Callable[P, object]], Metric[P]]:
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
    return lambda tally: Metric(tally, result)


def mean(sums: tuple[Array, Array]) -> Array:
    """`sums[0] / sums[1]`, and 0 for an empty whole, for JAX and NumPy arrays alike."""
    part, whole = sums
    return part / (whole + (whole == 0).astype(whole.dtype))
