"""The history: for each log, one value an epoch."""

import math
from collections.abc import Mapping

import numpy as np

from nnkit.callbacks.protocol import History
from nnkit.functional.arrays import is_floating

Figure = float | np.ndarray


def figures(logs: Mapping[str, object]) -> dict[str, Figure]:
    """Those of the logs that are numbers or arrays of them, as floats and NumPy arrays."""
    kept: dict[str, Figure] = {}
    for name, value in logs.items():
        if isinstance(value, int | float):
            kept[str(name)] = float(value)
        elif hasattr(value, "__array__"):
            array = np.array(np.asarray(value.detach() if hasattr(value, "detach") else value))
            if array.dtype.kind in "biu" or is_floating(array.dtype):
                kept[str(name)] = array if array.ndim else float(array)
    return kept


def _gap(like: object) -> Figure:
    """What stands for an epoch in which a log had no value."""
    return np.full(like.shape, np.nan) if isinstance(like, np.ndarray) else math.nan


def record(history: History, epoch: int, logs: Mapping[str, object]) -> None:
    """Set an epoch's values. Epochs count from 1."""
    for name, figure in figures(logs).items():
        column = history.setdefault(name, [])
        column.extend([_gap(figure)] * (epoch - 1 - len(column)))
        column[epoch - 1 : epoch] = [figure]


def fill_gaps(history: History, epoch: int) -> None:
    for column in history.values():
        if column:
            column.extend([_gap(column[-1])] * (epoch - len(column)))


def stacked(column: list[object]) -> np.ndarray | list[object]:
    """A column as one array, if its values are alike: a file takes that much sooner than many."""
    kinds = set(map(type, column))
    if kinds == {float}:
        return np.array(column)
    if kinds == {np.ndarray} and len(set(map(np.shape, column))) == 1:  # type: ignore[arg-type]
        return np.array(column)
    return column


def unstacked(column: np.ndarray | list[object]) -> list[object]:
    """The inverse of `stacked`. Gaps are all one object, so that equal histories compare equal."""
    if isinstance(column, np.ndarray) and column.ndim == 1:
        return [math.nan if math.isnan(value) else value for value in column.tolist()]
    return list(column)
