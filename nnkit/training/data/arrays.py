"""Data that is all there, in memory or mapped, as a source of blocks."""

import math
from collections.abc import Generator
from functools import cached_property
from typing import Generic

import jax
import numpy as np

from nnkit.errors import BadValueError
from nnkit.storage.tensor_files import aligned
from nnkit.training.data.blocks import Block, Position, prefetched
from nnkit.training.data.formats import BatchT, Format, row_count
from nnkit.training.data.sketches import full_sketch, sketch
from nnkit.training.placement import Placement, to_host

# A block has room for one of these sizes, so that more rows seldom need another program.
_BLOCK_BYTES = (1 << 18, 1 << 20, 1 << 22, 1 << 24)


def _with_room(steps: np.ndarray, capacity: int) -> np.ndarray:
    """A longer array that starts with `steps`. The rest is never read, so it is not written."""
    if len(steps) == capacity:
        return steps
    block = aligned((capacity, *steps.shape[1:]), steps.dtype)
    block[: len(steps)] = steps
    return block


class Arrays(Generic[BatchT]):
    """A step takes `size * group` rows. With a `seed`, each epoch has its own order."""

    is_repeatable = True  # reading it changes nothing

    def __init__(
        self,
        form: Format[BatchT],
        placement: Placement,
        data: object,
        size: int,
        group: int = 1,
        seed: int | None = None,
    ) -> None:
        self._form = form
        self._placement = placement
        self._seed = seed
        self._padded = False
        self._size = size
        self._group = group
        self.data: BatchT = jax.tree.map(to_host, form.gather_whole(data))
        self._chosen: np.ndarray | None = None
        self._count(row_count(self.data))

    def _count(self, rows: int) -> None:
        self.rows = rows
        self.step_rows = min(self._size * self._group, rows)
        self.steps = math.ceil(rows / self.step_rows)
        self.identity = {"rows": rows, "batch_size": self._size, "shuffle": self._seed is not None}
        self.example: BatchT = jax.tree.map(lambda leaf: leaf[: min(self._size, rows)], self.data)

    def keep(self, rows: np.ndarray) -> None:
        """Use only these rows, without copying them. It must come before `prepare`."""
        self._chosen = rows
        self._count(len(rows))

    def prepare(self, padded: bool = False) -> None:
        """Check all the data. If `padded`, a short last batch is filled up, and all are marked."""
        self._form.check(self.data, row_count(self.example))
        if gaps := self._form.gaps(self.data):
            raise BadValueError(min(gaps))
        self._padded = padded

    def sketches(self, name: str) -> dict[str, object]:
        """What tells this data from other data."""
        return {name: sketch(self.data), f"{name} | all": full_sketch(jax.tree.leaves(self.data))}

    def cursor(self) -> None:
        """The epoch and the step say all about a place in arrays."""

    def resume(self, cursor: object, anyway: bool) -> bool:
        return True

    @cached_property
    def _capacity(self) -> int:
        """For how many steps a block has room."""
        if self.steps == 1:
            return 1
        row_bytes = sum(leaf[:1].nbytes for leaf in jax.tree.leaves(self.data))
        step_bytes = max(row_bytes, 1) * self.step_rows
        roomy = [size for size in _BLOCK_BYTES if size >= step_bytes * self.steps]
        return max(1, min(roomy, default=_BLOCK_BYTES[-1]) // step_bytes)

    def _stacked(self, order: np.ndarray, size: int) -> BatchT:
        """The rows of `order`, `size` to a step."""
        starts = np.arange(0, len(order), size)[:, None]
        counts = np.minimum(len(order) - starts, size)
        # Padding repeats rows of its own batch, so it is as sound as they are.
        rows = order[starts + np.arange(size) % counts]
        if self._chosen is not None:
            rows = self._chosen[rows]
        part = jax.tree.map(lambda leaf: leaf[rows], self.data)
        if self._padded or size == 1 < self.step_rows:
            part = self._form.marked(part, np.arange(size) < counts)
        return self._form.narrow(part)

    def _block(self, order: np.ndarray, size: int, capacity: int) -> Block[BatchT]:
        part = self._stacked(order, size)
        roomy = jax.tree.map(lambda leaf: _with_room(leaf, capacity), part)
        return Block([self._placement.send(roomy, 1)], row_count(part), [part])

    def _last_block(self, order: np.ndarray) -> Block[BatchT]:
        """A short batch. Its one call sends it to one device sooner than `send` would."""
        if self._placement.mesh is not None:
            return self._block(order, len(order), 1)
        part = self._stacked(order, len(order))
        return Block([part], 1, [part])

    def _blocks(self, position: Position) -> Generator[Block[BatchT], None, None]:
        order = np.arange(self.rows)
        if self._seed is not None:
            # The one generator whose stream NumPy promises never to change.
            generator = np.random.RandomState([self._seed % 2**32, position.epoch])
            order = generator.permutation(self.rows)
        size = self.step_rows
        left_over = 0 if self._padded else self.rows % size
        even = order[: self.rows - left_over]
        capacity = self._capacity
        for start in range(position.step * size, len(even), capacity * size):
            yield self._block(even[start : start + capacity * size], size, capacity)
        if left_over and position.step < self.steps:
            yield self._last_block(order[-left_over:])

    def blocks(
        self, position: Position, resumable: bool = False
    ) -> Generator[Block[BatchT], None, None]:
        """The rest of an epoch."""
        blocks = self._blocks(position)
        return blocks if self.steps <= self._capacity else prefetched(blocks)

    def _batch(self, rows: int) -> BatchT:
        return jax.tree.map(lambda leaf: leaf[0], self._stacked(np.arange(rows), rows))

    def first_batch(self) -> BatchT:
        """A host batch with the shapes of an epoch's first."""
        return self._batch(self.step_rows)

    def short_batch(self) -> BatchT | None:
        """One with the shapes of an epoch's last, if those differ."""
        left_over = 0 if self._padded else self.rows % self.step_rows
        return self._batch(left_over) if left_over else None
