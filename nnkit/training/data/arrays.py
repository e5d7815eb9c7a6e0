"""Batches that are cut from arrays, in memory or mapped."""

import math
from collections.abc import Mapping
from functools import cached_property
from types import MappingProxyType

import jax
import numpy as np

from nnkit.compiler.state import ModelState
from nnkit.errors import BadValueError
from nnkit.storage.container import aligned
from nnkit.training.data.batches import Batch, Batching, BatchStack, Position, Stacks, prefetched
from nnkit.training.data.formats import BatchFormat
from nnkit.training.data.sketches import data_sketches

# A stack has room for one of these sizes, so that more rows seldom need another program.
_STACK_BYTES = (1 << 18, 1 << 20, 1 << 22, 1 << 24)


def _with_room(steps: np.ndarray, capacity: int) -> np.ndarray:
    """A longer array that starts with `steps`. The rest is never read, so it is not written."""
    if len(steps) == capacity:
        return steps
    longer = aligned((capacity, *steps.shape[1:]), steps.dtype)
    longer[: len(steps)] = steps
    return longer


class ArraySource:
    """A step takes `batch_size * accumulate` rows."""

    is_repeatable = True  # reading it changes nothing
    is_one_shot = is_ragged = may_vary = False  # see `StreamSource`
    first_lengths: Mapping[str, int] = MappingProxyType({})

    def __init__(self, format: BatchFormat, whole: Batch, batching: Batching) -> None:
        self.format = format
        self.batching = batching
        # How many rows of a step's batch the model sees at a time, if not all.
        self.microbatch_size = batching.batch_size if batching.accumulate > 1 else None
        self.data = Batch(whole.data)
        self._padded = False
        self.select(np.arange(self.data.rows))

    def select(self, rows: np.ndarray) -> None:
        """Use only these rows, without copying them. It must come before `prepare`."""
        self._selected = rows
        self._rows = count = len(rows)
        size = self.batching.batch_size
        self._step_rows = min(size * self.batching.accumulate, count)
        self.steps = math.ceil(count / self._step_rows)  # in an epoch
        first = self._stacked(np.arange(min(size, count))[None])
        self.example: Batch = jax.tree.map(lambda leaf: leaf[0], first)

    def _stacked(self, rows: np.ndarray) -> Batch:
        """The data's rows with these numbers, `(steps, size)`."""
        return jax.tree.map(lambda leaf: leaf[rows], self.data)

    def _decide_on_last_batch(self, state: ModelState, training: bool) -> None:
        """Whether it is filled up with rows that do not count, and so needs no program of its own."""
        uneven = self._rows % self._step_rows > 0
        if self.steps > 1 and not self.batching.per_host:
            self._padded = self.format.should_pad(state, self.example, training, uneven)

    def prepare(self, state: ModelState, training: bool, pads: bool | None = None) -> None:
        """Check all the data. `pads` is given where it is known if sequences may be padded."""
        self._decide_on_last_batch(state, training)
        self.format.check(state, self.data, self.example.rows)
        if reasons := self.format.why_empty(self.data):
            raise BadValueError(min(reasons))
        self.format.check_example(state, self.example)

    def stacks(
        self, position: Position, with_cursors: bool = False, most: int | None = None
    ) -> Stacks:
        """The rest of an epoch, of which no more than `most` steps will be taken."""
        stacks = self._stacks(position)
        return stacks if self.steps <= self._capacity else prefetched(stacks)

    def _generator(self, position: Position) -> np.random.RandomState:
        """The one generator whose stream NumPy promises never to change."""
        return np.random.RandomState([self.batching.seed % 2**32, position.passes])

    def _stacks(self, position: Position) -> Stacks:
        placement = self.batching.placement
        order = np.arange(self._rows)
        if self.batching.shuffle:
            order = self._generator(position).permutation(self._rows)
        size, capacity, short = self._step_rows, self._capacity, self._short_rows
        even = order[: self._rows - short]
        for start in range(position.step * size, len(even), capacity * size):
            part = self._take(even[start : start + capacity * size], size)
            roomy = jax.tree.map(lambda leaf: _with_room(leaf, capacity), part)
            yield BatchStack([placement.put_batch(roomy, 1)], part.rows, [part])
        if short and position.step < self.steps:
            part = self._take(order[-short:], short)
            # To one device, the compiled call sends it sooner than `put_batch` would.
            sent = part if placement.mesh is None else placement.put_batch(part, 1)
            yield BatchStack([sent], 1, [part])

    @property
    def _short_rows(self) -> int:
        """Those of the last batch, if it is shorter than the others."""
        return 0 if self._padded else self._rows % self._step_rows

    @cached_property
    def _capacity(self) -> int:
        """For how many steps a stack has room."""
        if self.steps == 1:
            return 1
        row_bytes = sum(leaf[:1].nbytes for leaf in jax.tree.leaves(self.data))
        step_bytes = max(row_bytes, 1) * self._step_rows
        roomy = [size for size in _STACK_BYTES if size >= step_bytes * self.steps]
        return max(1, min(roomy, default=_STACK_BYTES[-1]) // step_bytes)

    def _take(self, order: np.ndarray, size: int) -> Batch:
        """The rows of `order`, as stacked batches of `size`."""
        starts = np.arange(0, len(order), size)[:, None]
        counts = np.minimum(len(order) - starts, size)
        # Padding repeats rows of its own batch, so it is as finite as they are.
        part = self._stacked(self._selected[order[starts + np.arange(size) % counts]])
        if self._padded or size == 1 < self._step_rows:
            part = part.with_mask(np.arange(size) < counts)
        return self.format.cast(part)

    def _batch_of(self, rows: int) -> Batch:
        return jax.tree.map(lambda leaf: leaf[0], self._take(np.arange(rows), rows))

    def first_batch(self) -> Batch:
        """A host batch with the shapes of an epoch's first."""
        return self._batch_of(self._step_rows)

    def short_batch(self) -> Batch | None:
        """One with the shapes of an epoch's last, if those differ."""
        return self._batch_of(self._short_rows) if self._short_rows else None

    # For checkpoints

    def settings(self) -> dict[str, object]:
        size, shuffle = self.batching.batch_size, self.batching.shuffle
        return {"rows": self._rows, "batch_size": size, "shuffle": shuffle}

    def sketches(self, name: str) -> dict[str, object]:
        return data_sketches(name, [self.data])

    def cursor(self) -> None:
        """The epoch and the step say all about a place in arrays."""

    def resume(self, cursor: object, anyway: bool) -> bool:
        return True
