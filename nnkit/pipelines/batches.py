"""Sorting texts by length into batches of a few shapes, so that few programs compile."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from nnkit import checks
from nnkit.compiler.passes import on_cpu

T = TypeVar("T")

SHORTEST = 16
_MANY_BATCHES = 8


class Batch(NamedTuple):
    places: list[int]  # of its texts in the list
    rows: int
    length: int


def power_of_two(size: int) -> int:
    """The least that is at least `size`."""
    return 1 << max(size - 1, 0).bit_length()


def most_rows(batch_size: int | None, cpu: int, accelerator: int) -> int:
    if batch_size is not None:
        return checks.integer("batch_size", batch_size)
    return cpu if on_cpu() else accelerator


def filled(items: Sequence[T], rows: int) -> list[T]:
    """The items, with the last repeated to make up the rows."""
    return [*items, *[items[-1]] * (rows - len(items))]


def chunks(items: Sequence[T], size: int) -> list[list[T]]:
    return [list(items[start : start + size]) for start in range(0, len(items), size)]


def _between(lengths: np.ndarray, low: int, high: int, step: int, worth: int) -> list[int]:
    """Sizes that halve the range again and again, while each saves `worth` tokens of padding."""
    middle = (low + high) // 2
    shorter = np.count_nonzero((low < lengths) & (lengths <= middle))
    if high - middle < step or shorter * (high - middle) < worth:
        below = []
    else:
        below = [*_between(lengths, low, middle, step, worth), middle]
    return below + (_between(lengths, middle, high, step, worth) if high - middle > step else [])


def _sizes(lengths: np.ndarray, worth: int) -> list[int]:
    """The powers of two, and up to three sizes between two of them."""
    sizes = [*_between(lengths, 0, SHORTEST, 4, worth), SHORTEST]
    while sizes[-1] < lengths.max(initial=0):
        low = sizes[-1]
        sizes += [*_between(lengths, low, 2 * low, low // 4, worth), 2 * low]
    return sizes


def planned(
    lengths: Sequence[int], context: int | None, tokens: int, batch_size: int | None
) -> list[Batch]:
    """Batches of about `tokens` each, the longest texts first. Shorter ones fill a batch up.

    Each size has one number of rows, but for the last batch of a short list.
    """
    limit = most_rows(batch_size, tokens, tokens)
    sizes = _sizes(np.array(lengths, int), worth=tokens // 2)
    order = np.argsort(np.negative(lengths), kind="stable").tolist()
    batches: list[Batch] = []
    start = 0
    while start < len(order):
        length = sizes[bisect_left(sizes, lengths[order[start]])]
        length = min(length, context or length)
        rows = min(max(tokens // length, 1), limit)
        places = order[start : start + rows]
        # In a long list, spare rows cost less than another program.
        if 2 * len(places) <= rows and len(batches) < _MANY_BATCHES:
            rows = power_of_two(len(places))
        batches.append(Batch(places, rows, length))
        start += len(places)
    return batches
