"""Rows of unequal length: reading them, and choosing the few sizes to which they are padded."""

import itertools
from collections.abc import Sized
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from nnkit.compiler.host import as_array
from nnkit.errors import BadValueError

_CANDIDATES = 128  # sizes, of which the cheapest are merged
_NEGLIGIBLE = 0.01  # a size must save this share of all positions to be worth compiling


@dataclass(frozen=True, eq=False)
class Ragged:
    """Sequences that lie in one array of `values`. Its shape is that of the rows once padded."""

    values: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), int(self.lengths.max(initial=0)), *self.values.shape[1:]

    @property
    def ndim(self) -> int:
        return self.values.ndim + 1

    @property
    def dtype(self) -> np.dtype[np.generic]:
        return self.values.dtype

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, rows: slice | np.ndarray) -> "Ragged":
        return Ragged(self.values, self.starts[rows], self.lengths[rows])

    def padded(self, size: int) -> np.ndarray:
        """The rows, with zeros after their ends."""
        is_real = np.arange(size) < self.lengths[:, None]
        array = np.zeros((len(self), size, *self.values.shape[1:]), self.dtype)
        array[is_real] = self.values[(self.starts[:, None] + np.arange(size))[is_real]]
        return array


def has_ragged(tree: object) -> bool:
    return any(isinstance(leaf, Ragged) for leaf in jax.tree.leaves(tree))


def _is_sequence(row: object) -> bool:
    is_array = getattr(row, "ndim", 1) > 0
    return isinstance(row, Sized) and is_array and not isinstance(row, str | bytes | dict)


def as_rows(label: str, value: Any) -> Any:
    """`as_array`, but that sequences of unequal length become a `Ragged`."""
    if isinstance(value, Ragged):
        return value
    if type(value).__module__.startswith("datasets."):  # a column
        value = value[:]
    kind = getattr(getattr(value, "dtype", None), "kind", None)
    holds_objects = kind == "O" and value.ndim == 1
    if not (isinstance(value, list | tuple) or holds_objects):
        return as_array(label, value)
    if not (len(value) and all(map(_is_sequence, value))):
        return as_array(label, value)
    lengths = np.array([len(row) for row in value])
    if not np.ptp(lengths):
        return as_array(label, value)
    if not lengths.all():
        raise BadValueError(f"Row {lengths.argmin()} of {label} is empty. Drop it from the data.")
    if all(isinstance(row, list | tuple) for row in value):
        values = np.asarray(as_array(label, list(itertools.chain.from_iterable(value))))
    else:
        rows = [np.asarray(as_array(label, row)) for row in value]
        if len(shapes := {row.shape[1:] for row in rows}) > 1:
            raise BadValueError(
                f"The rows of {label} may differ only in their first axis, which is time. After "
                f"it, they have the shapes {sorted(shapes)[:4]}."
            )
        values = np.concatenate(rows)
    return Ragged(values, np.cumsum(lengths) - lengths, lengths)


def few_sizes(lengths: np.ndarray, most: int) -> np.ndarray:
    """Up to `most` sizes that hold these lengths with little padding. The last is the longest."""
    quantiles = np.quantile(lengths, np.linspace(0, 1, _CANDIDATES), method="higher")
    sizes = np.unique(np.minimum(-(-quantiles // 8) * 8, lengths.max()))
    counts = np.bincount(np.searchsorted(sizes, lengths), minlength=len(sizes))
    while len(sizes) > 1:
        costs = counts[:-1] * np.diff(sizes)  # of padding a size's rows to the next
        if len(sizes) <= most and costs.min() > _NEGLIGIBLE * lengths.sum():
            break
        cheapest = costs.argmin()
        counts[cheapest + 1] += counts[cheapest]
        sizes, counts = np.delete(sizes, cheapest), np.delete(counts, cheapest)
    return sizes


def next_size(length: int, first: int) -> int:
    """For lengths that are not known ahead: sizes half as large again each, with `first` among them."""
    size = float(first)
    while size / 1.5 >= max(length, 12):
        size /= 1.5
    while int(size) < length:
        size *= 1.5
    return int(size)
