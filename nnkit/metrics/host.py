"""A metric that is computed on the host, from all targets and predictions at once."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from nnkit.errors import BadTypeError, BadValueError
from nnkit.metrics.protocol import Metric

HostFunction = Callable[..., object]


class _Watched(np.ndarray):
    """An array that refuses to be broadcast, in NumPy's operations, against the other side's rows."""

    def __array_ufunc__(self, ufunc: np.ufunc, method: Any, *inputs: Any, **options: Any) -> Any:
        watched = {type(array): array.shape for array in inputs if isinstance(array, _Watched)}
        if method == "__call__" and ufunc.signature is None and len(watched) == 2:
            shorter, longer = sorted(watched.values(), key=len)
            if shorter and longer == (*shorter, 1) and shorter[0] > 1:
                raise BadValueError(
                    f"A metric on the host broadcasts the batch axis against another axis, in "
                    f"{ufunc.__name__} of shapes {longer} and {shorter}, which would mix examples. "
                    "Give both one shape, as with predictions[..., 0]."
                )

        def plain(array: object) -> object:
            return np.asarray(array) if isinstance(array, _Watched) else array

        result = getattr(ufunc, method)(*map(plain, inputs), **jax.tree.map(plain, options))
        return result.view(type(self)) if type(result) is np.ndarray else result


class _Outputs(_Watched):
    pass


class _Targets(_Watched):
    pass


class OnHost:
    """A function of a whole data set's targets and predictions. Make one with `on_host`."""

    def __init__(self, function: HostFunction) -> None:
        self.function = function
        named = function.func if isinstance(function, functools.partial) else function
        self.__name__ = str(getattr(named, "__name__", type(named).__name__)).strip("<>")

    def __call__(self, predictions: Any, targets: Any, **options: object) -> object:
        if type(predictions) is type(targets) is np.ndarray and (
            predictions.shape == (*targets.shape, 1) or targets.shape == (*predictions.shape, 1)
        ):
            predictions, targets = predictions.view(_Outputs), targets.view(_Targets)
        value = self.function(targets, predictions, **options)
        return np.asarray(value) if isinstance(value, _Watched) else value

    def __repr__(self) -> str:
        return f"<metric {self.__name__} on the host>"


def on_host(function: HostFunction) -> OnHost:
    """Make a metric of any `function(targets, predictions)`, such as one of scikit-learn's.

    Note the order of its arguments, which is scikit-learn's. It is called once for a whole
    validation or evaluation, never in training, and gets the model's outputs unchanged, as NumPy
    arrays. Give it options with `functools.partial`.

    >>> def worst_error(targets, predictions):
    ...     return abs(targets - predictions).max()
    >>> nk.metrics.on_host(worst_error)
    <metric worst_error on the host>
    """
    if isinstance(function, Metric | OnHost):
        raise BadTypeError(f"{function.__name__} is a metric already: give it without on_host.")
    if not callable(function):
        raise BadTypeError(f"on_host takes a function(targets, predictions), got {function!r}.")
    return OnHost(function)
