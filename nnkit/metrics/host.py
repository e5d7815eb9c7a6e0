"""A metric that is computed on the host, from all targets and predictions at once."""

import functools
from collections.abc import Callable

from nnkit.errors import BadTypeError
from nnkit.metrics.protocol import Metric

HostFunction = Callable[..., object]


class OnHost:
    """A function of a whole data set's targets and predictions. Make one with `on_host`."""

    def __init__(self, function: HostFunction) -> None:
        self.function = function
        named = function.func if isinstance(function, functools.partial) else function
        self.__name__ = str(getattr(named, "__name__", type(named).__name__)).strip("<>")

    def __call__(self, predictions: object, targets: object) -> object:
        return self.function(targets, predictions)

    def __repr__(self) -> str:
        return f"<metric {self.__name__} on the host>"


def on_host(function: HostFunction) -> OnHost:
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
