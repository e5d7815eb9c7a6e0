"""Sketches: a few numbers by which a resume recognizes arrays.

Unlike a checksum, a sketch hardly changes with rounding. Another value or order does change it.
"""

import functools
import math
from collections.abc import Sequence

import jax
import numpy as np

from nnkit.compiler.sharding import to_host, unwrap_key

_SMALL = 1 << 20  # elements
_PIECES = 32
_PIECE = 1 << 12  # elements
_MOST_NUMBERS = 256  # in the sketch of every value


@functools.cache
def _waves() -> np.ndarray:
    return np.cos(np.arange(_SMALL))


def _project(values: np.ndarray) -> float:
    """The product of up to `_SMALL` values with a fixed vector."""
    with np.errstate(all="ignore"):
        values = values.real.astype(np.float32)
    if not np.isfinite(values).all():
        values = np.nan_to_num(values.astype(np.float64), nan=0.5)
    # The logarithm keeps a column of large values from hiding the others.
    values = np.arcsinh(values, dtype=np.float64)
    return float(np.sum(values * _waves()[: values.size])) / math.sqrt(max(values.size, 1))


def _sampled(array: np.ndarray) -> np.ndarray:
    if array.size <= _SMALL:
        return array.ravel()
    starts = np.linspace(0, array.size - _PIECE, _PIECES).astype(np.int64)
    return np.concatenate([array.flat[start : start + _PIECE] for start in starts])


def sketch(tree: object) -> list[float]:
    """A number for each array: of all of a small one, and of a few stretches of a large one."""
    return [_project(_sampled(to_host(unwrap_key(leaf)))) for leaf in jax.tree.leaves(tree)]


def quick_sketch(batch: object) -> list[float]:
    """A sketch of few values. A constant array gives 0, as it tells no batch from another."""
    arrays = [np.asarray(leaf) for leaf in jax.tree.leaves(batch)]
    some = [array.flat[:: array.size // 1021 + 1] for array in arrays]
    return sketch([values if (values != values[:1]).any() else values[:0] for values in some])


def _project_all(array: np.ndarray) -> list[float]:
    """A number for each few megabytes of an array, which is read that much at a time."""
    array = np.atleast_1d(array)
    rows = max(1, _SMALL * len(array) // max(array.size, 1))
    parts = (array[start : start + rows].ravel() for start in range(0, len(array), rows))
    return [_project(a[at : at + _SMALL]) for a in parts for at in range(0, a.size, _SMALL)]


def data_sketches(name: str, batches: Sequence[object]) -> dict[str, object]:
    """What identifies data on the host: the `sketch` of a few batches, and one of every value."""
    some: list[float] = []
    every: list[float] = []
    for index, batch in enumerate(batches):
        for array in jax.tree.leaves(batch):
            numbers = _project_all(array)
            every += numbers
            if index % math.ceil(len(batches) / 16) == 0:
                some += numbers if len(numbers) == 1 else sketch(array)
    groups = np.array_split(np.array(every), min(max(len(every), 1), _MOST_NUMBERS))
    every = [float(a @ np.cos(np.arange(a.size))) / math.sqrt(a.size or 1) for a in groups]
    return {name: some, f"{name} | all": every}


def agree(saved: object, given: object) -> bool:
    """Whether two sketches, or any two JSON values, are equal but for rounding."""
    if isinstance(saved, list) and isinstance(given, list) and len(saved) == len(given):
        return all(map(agree, saved, given))
    if isinstance(saved, float) and isinstance(given, float):
        return math.isclose(saved, given, rel_tol=0, abs_tol=1e-6)
    return saved == given
