"""Batches as an iterable gives them, as a source of blocks."""

import itertools
import math
from collections.abc import Generator, Iterable, Iterator, Sized
from typing import Generic

import jax
import numpy as np

from nnkit.errors import BadValueError, NNKitError
from nnkit.training.data.blocks import Block, Position, prefetched
from nnkit.training.data.formats import BatchT, Format
from nnkit.training.placement import Placement, to_host


def _length(data: object) -> int | None:
    try:
        return len(data) if isinstance(data, Sized) else None
    except TypeError:  # a PyTorch DataLoader over an IterableDataset
        return None


def _checksum(batch: object) -> int:
    leaves = [np.ascontiguousarray(leaf).view(np.uint8) for leaf in jax.tree.leaves(batch)]
    return sum(int(leaf.sum()) for leaf in leaves) % 2**31


class Stream(Generic[BatchT]):
    """A step takes `group` batches."""

    def __init__(
        self, form: Format[BatchT], placement: Placement, data: Iterable[object], group: int = 1
    ) -> None:
        self._form = form
        self._placement = placement
        self._data = data
        self._group = group
        length = _length(data)
        self.steps = length and math.ceil(length / group)
        self.identity = {"batches": length}
        self.is_repeatable = isinstance(data, list | tuple)  # reading it changes nothing
        # The first batch gives the shapes, and is then not lost: its iterator is the first epoch's.
        iterator = iter(data)
        self._first = list(itertools.islice(iterator, 1))
        if not self._first:
            raise BadValueError("The data is empty: it gave no batch.")
        self._opened: Iterator[object] | None = iterator
        self.example = self._gather(self._first[0])

    def _gather(self, item: object) -> BatchT:
        return jax.tree.map(to_host, self._form.gather(item))

    def prepare(self, padded: bool = False) -> None:
        """Check that all processes get the same batches. None of them is ever padded."""
        checksum = _checksum(self.example)
        highest, negated_lowest = self._placement.anyone(checksum, -checksum)
        if highest != -negated_lowest:
            raise BadValueError(
                "Every process must get the same whole batches; nnkit gives each its share."
            )

    def sample(self) -> object:
        """Arrays that tell this data from other data, or None if each pass may differ."""
        if not isinstance(self._data, list | tuple):
            return None
        return [self._gather(item) for item in self._data[:: math.ceil(len(self._data) / 16)]]

    def _part(self, item: object, number: int) -> BatchT:
        try:
            batch = self._gather(item)
            self._form.check(batch, self._form.length(batch))
            batch = self._form.narrow(batch)
        except NNKitError as error:
            raise type(error)(f"In batch {number} of the data: {error}") from None
        if self._form.length(batch) == 1 < self._form.length(self.example):
            batch = self._form.marked(batch, np.ones(1, bool))  # which batch norm can get through
        # A copy, since a loader may fill the same memory with its next batch.
        return jax.tree.map(lambda leaf: np.array(leaf[None]), batch)

    def _blocks(
        self, iterator: object, items: Iterator[object], done: int, resumable: bool
    ) -> Iterator[Block[BatchT]]:
        parts = map(self._part, items, itertools.count(done))
        is_empty = done == 0
        while group := list(itertools.islice(parts, self._group)):
            cursor = iterator.get_state() if resumable and hasattr(iterator, "get_state") else None
            yield Block([self._placement.send(part, 1) for part in group], 1, group, cursor)
            is_empty = False
        if is_empty:
            raise BadValueError("The data gave no batch on a later pass: it can be read only once.")

    def blocks(
        self, position: Position, resumable: bool = False
    ) -> Generator[Block[BatchT], None, None]:
        """The rest of an epoch. If `resumable`, each block notes the iterator's own state."""
        if self._opened is None:
            iterator = items = iter(self._data)
        else:
            iterator = self._opened
            items = itertools.chain(self._first, iterator)
            self._opened = None
        done = position.step * self._group
        if position.cursor is not None and hasattr(iterator, "set_state"):
            iterator.set_state(position.cursor)
            items = iterator
        else:
            items = itertools.islice(items, done, None)
        return prefetched(self._blocks(iterator, items, done, resumable))

    def first_batch(self) -> BatchT:
        """The first batch, on the host. It does not advance the data."""
        return jax.tree.map(lambda leaf: leaf[0, ...], self._part(self._first[0], 0))

    def short_batch(self) -> BatchT | None:
        """Nothing is known of later batches."""
        return None
