"""A few numbers for some arrays, which another value or order changes, and rounding hardly does."""

import functools
import math

import jax
import numpy as np

from nnkit.training.placement import plain, to_host

_SMALL = 1 << 20  # elements
_PIECES = 32
_PIECE = 1 << 12  # elements
_MOST_NUMBERS = 256  # for one large array


@functools.cache
def _waves() -> np.ndarray:
    return np.cos(np.arange(_SMALL))


def _number(values: np.ndarray) -> float:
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
    return [_number(_sampled(to_host(plain(leaf)))) for leaf in jax.tree.leaves(tree)]


def glimpse(batch: object) -> list[float]:
    """A quick sketch, in which an array of one value throughout is 0: it tells no batch from another."""
    arrays = [np.asarray(leaf) for leaf in jax.tree.leaves(batch)]
    some = [array.flat[:: array.size // 1021 + 1] for array in arrays]
    return sketch([values if (values != values[:1]).any() else values[:0] for values in some])


def full_sketch(arrays: list[np.ndarray]) -> list[float]:
    """Numbers to which every value of every array contributes. It reads a few megabytes at a time."""
    numbers = []
    for array in map(np.atleast_1d, arrays):
        rows = max(1, _SMALL * len(array) // max(array.size, 1))
        for start in range(0, len(array), rows):
            flat = array[start : start + rows].ravel()
            numbers += [_number(flat[at : at + _SMALL]) for at in range(0, flat.size, _SMALL)]
    groups = np.array_split(np.array(numbers), min(max(len(numbers), 1), _MOST_NUMBERS))
    return [
        float(group @ np.cos(np.arange(group.size))) / math.sqrt(group.size or 1)
        for group in groups
    ]


def agree(saved: object, given: object) -> bool:
    """Whether two sketches, or any two JSON values, are equal but for rounding."""
    if isinstance(saved, list) and isinstance(given, list) and len(saved) == len(given):
        return all(map(agree, saved, given))
    if isinstance(saved, float) and isinstance(given, float):
        return math.isclose(saved, given, rel_tol=0, abs_tol=1e-6)
    return saved == given
