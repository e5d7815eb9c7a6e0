"""Batches as an iterable gives them, as a source of blocks."""

import itertools
import math
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sized
from typing import Any, Generic, cast

import jax
import numpy as np

from nnkit.errors import BadValueError, NNKitError
from nnkit.training.data import cursors
from nnkit.training.data.blocks import Block, Position, prefetched
from nnkit.training.data.cursors import Cursor
from nnkit.training.data.formats import BatchT, Format
from nnkit.training.data.sketches import agree, full_sketch, glimpse, sketch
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
        self._has_state = hasattr(data, "state_dict") and hasattr(data, "load_state_dict")
        # The first batch gives the shapes, and is then not lost: its iterator is the first epoch's.
        before = cursors.generator_states(data)
        iterator = iter(data)
        self._first = list(itertools.islice(iterator, 1))
        if not self._first:
            raise BadValueError("The data is empty: it gave no batch.")
        self._opened: Iterator[object] | None = iterator
        self._is_one_shot = iterator is data
        self._generators = cursors.drawn_from(data, before)  # as they were when this pass began
        self.example = self._gather(self._first[0])
        self._origin = self._generators, glimpse(self.example)
        self._resumed: Cursor | None = None
        self._anyway = False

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

    def sketches(self, name: str) -> dict[str, object]:
        """What tells a list of batches from another. Other data is known by its first batch."""
        if not isinstance(self._data, list | tuple):
            return {}
        batches = list(map(self._gather, self._data))
        some = batches[:: math.ceil(len(batches) / 16)]
        return {name: sketch(some), f"{name} | all": full_sketch(jax.tree.leaves(batches))}

    def rewind(self) -> None:
        """Undo what the look at the first batch drew, so that every pass draws alike."""
        if self._generators and not self._is_one_shot:
            cursors.set_generators(self._data, self._generators)
            self._opened = None

    def _state(self) -> object:
        return cursors.to_plain(cast(Any, self._data).state_dict()) if self._has_state else None

    def _generators_now(self) -> cursors.Generators:
        now = cursors.generator_states(self._data) if self._generators else {}
        return {name: now[name] for name in self._generators}

    def cursor(self) -> Cursor:
        """Where the data stands between two passes."""
        return Cursor(source=self._state(), generators=self._generators_now(), first=self._origin)

    def _replayed(self, generators: cursors.Generators) -> list[float]:
        cursors.set_generators(self._data, generators)
        self._opened = None
        return glimpse([self._gather(item) for item in itertools.islice(self._data, 1)])

    def resume(self, cursor: Cursor | None, anyway: bool) -> bool:
        """Have the next pass start at a checkpoint's cursor. False if this is surely other data."""
        self._resumed, self._anyway = cursor, anyway
        if cursor is None or cursor.first is None or anyway or self._is_one_shot:
            return True
        generators, first = cursor.first
        if agree(first, self._origin[1]):
            return True
        # Where two tries from one random state differ, the data has no one first batch.
        replayed = self._replayed(generators)
        return agree(first, replayed) or not agree(replayed, self._replayed(generators))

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
        gaps = None if done == 0 else set[str]()  # those of every batch, in a whole pass
        while group := list(itertools.islice(parts, self._group)):
            for part in group if gaps != set() else ():
                found = self._form.gaps(jax.tree.map(lambda leaf: leaf[0, ...], part))
                gaps = found if gaps is None else gaps & found
            cursor = self._cursor_after(iterator, group[-1]) if resumable else None
            yield Block([self._placement.send(part, 1) for part in group], 1, group, cursor)
            is_empty = False
        if is_empty:
            raise BadValueError("The data gave no batch on a later pass: it can be read only once.")
        if gaps:
            raise BadValueError(f"In every batch of the data: {min(gaps)}")

    def _cursor_after(self, iterator: object, part: BatchT) -> Cursor:
        if self._has_state:
            return Cursor(source=self._state(), first=self._origin)
        if hasattr(iterator, "get_state"):
            return Cursor(iterator=iterator.get_state(), first=self._origin)
        return Cursor(generators=self._generators, last=part, first=self._origin)

    def _open(self) -> tuple[Iterator[object], Iterator[object]]:
        """A pass's iterator, and all of its batches."""
        iterator, self._opened = self._opened, None
        if iterator is not None:
            return iterator, itertools.chain(self._first, iterator)
        self._generators = self._generators_now()
        iterator = iter(self._data)
        return iterator, iterator

    def _skip(self, items: Iterator[object], done: int, last: Any) -> None:
        """Pass over the batches that a checkpoint has behind it, and see that they are those."""
        skipped = deque(itertools.islice(items, done), maxlen=1)
        if last is None or self._anyway:
            return
        # Random augmentation may change the inputs of a batch that has the same examples.
        now = glimpse([self._part(item, done - 1) for item in skipped])
        pairs = [pair for pair in zip(last, now, strict=False) if any(pair)]
        if not skipped or (pairs and not any(agree(*pair) for pair in pairs)):
            raise BadValueError(
                f"Batch {done - 1} of the data is not the one that the checkpoint's run took, so the "
                "rest of this epoch would repeat some examples and miss others. Give the data "
                'state_dict and load_state_dict, or pass resume="anyway" to accept that.'
            )

    def _reopen(self, cursor: Cursor, done: int) -> tuple[Iterator[object], Iterator[object]]:
        """The same for the pass in which a checkpoint stands, without the batches behind it."""
        loads = self._has_state and cursor.source is not None
        if loads or (cursor.generators and not self._is_one_shot):
            self._opened = None
            cursors.set_generators(self._data, cursor.generators or {})
        if loads:
            cast(Any, self._data).load_state_dict(cursors.from_plain(cursor.source))
        iterator, items = self._open()
        if loads and not done:
            # The state at the end of a pass may stand for that end, and not for the next pass.
            first = list(itertools.islice(items, 1))
            return (iterator, itertools.chain(first, items)) if first else self._open()
        if cursor.iterator is not None and hasattr(iterator, "set_state"):
            iterator.set_state(cursor.iterator)
            return iterator, iterator
        if not loads:
            self._skip(items, done, cursor.last)
        return iterator, items

    def blocks(
        self, position: Position, resumable: bool = False
    ) -> Generator[Block[BatchT], None, None]:
        """The rest of an epoch. If `resumable`, each block has a cursor."""
        done = position.step * self._group
        cursor, self._resumed = self._resumed, None
        iterator, items = self._reopen(cursor or Cursor(), done)
        return prefetched(self._blocks(iterator, items, done, resumable))

    def first_batch(self) -> BatchT:
        """The first batch, on the host. It does not advance the data."""
        return jax.tree.map(lambda leaf: leaf[0, ...], self._part(self._first[0], 0))

    def short_batch(self) -> BatchT | None:
        """Nothing is known of later batches."""
        return None
