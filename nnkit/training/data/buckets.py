"""Batches that are cut from rows of unequal length, so that each holds rows of like length."""

from collections.abc import Iterator

import jax
import numpy as np

from nnkit.compiler.state import ModelState
from nnkit.errors import BadValueError
from nnkit.training.data.arrays import ArraySource
from nnkit.training.data.batches import Batch, Batching, BatchStack, Position, Stacks, prefetched
from nnkit.training.data.formats import BatchFormat
from nnkit.training.data.ragged import Ragged, few_sizes
from nnkit.training.data.sketches import data_sketches

MOST_SIZES = 8
WINDOW = 100  # how many steps' rows are sorted together


class BucketSource(ArraySource):
    """Each batch is padded to the least of a few sizes that holds it."""

    is_ragged = True

    def __init__(self, format: BatchFormat, whole: Batch, batching: Batching) -> None:
        assert format.padder is not None
        self._padder = format.padder
        self._lengths = self._padder.lengths(whole)
        varying = sum(bool(np.ptp(lengths)) for lengths in self._lengths.values())
        most = MOST_SIZES if varying < 2 else int(MOST_SIZES ** (1 / varying))
        self._sizes = {mask: few_sizes(lengths, most) for mask, lengths in self._lengths.items()}
        self._keeps_order = False
        super().__init__(format, whole, batching)

    def _rows_at(self, rows: np.ndarray) -> Batch:
        sizes = {
            mask: int(sizes[np.searchsorted(sizes, self._lengths[mask][rows].max())])
            for mask, sizes in self._sizes.items()
        }
        return self._padder.pad(jax.tree.map(lambda leaf: leaf[rows], self.data), sizes)

    def prepare(self, state: ModelState, training: bool, pads: bool | None = None) -> None:
        if pads is None:
            self._padder.require(state, self.example, training)
        self._decide_on_last_batch(state, training)
        reasons = None
        for order in self._grouped(np.arange(self._rows), self._rows):
            batch = self._rows_at(self._selected[order])
            self.format.check(state, batch, self.example.rows)
            if reasons != set():
                found = self.format.why_empty(batch)
                reasons = found if reasons is None else reasons & found
        if reasons:
            raise BadValueError(min(reasons))
        self._keeps_order = training and not self.batching.shuffle

    def _grouped(self, order: np.ndarray, window: int) -> list[np.ndarray]:
        """The rows of each step, after a sort by length within each `window` rows."""
        if not self._keeps_order:
            rows = self._selected[order]
            buckets = [np.searchsorted(self._sizes[m], a[rows]) for m, a in self._lengths.items()]
            order = order[np.lexsort([*buckets, np.arange(len(order)) // window])]
        return np.split(order, range(self._step_rows, len(order), self._step_rows))

    def stacks(
        self, position: Position, with_cursors: bool = False, most: int | None = None
    ) -> Stacks:
        return prefetched(self._steps(position))

    def _steps(self, position: Position) -> Iterator[BatchStack]:
        generator = self._generator(position)
        if self.batching.shuffle:
            steps = self._grouped(generator.permutation(self._rows), WINDOW * self._step_rows)
            whole = self._rows // self._step_rows
            steps[:whole] = [steps[index] for index in generator.permutation(whole)]
        else:
            steps = self._grouped(np.arange(self._rows), self._rows)
        for order in steps[position.step :]:
            part = self._take(order, self._step_rows if self._padded else len(order))
            yield BatchStack([self.batching.placement.put_batch(part, 1)], 1, [part])

    def _stacked(self, rows: np.ndarray) -> Batch:
        return jax.tree.map(lambda leaf: leaf[None], self._rows_at(rows[0]))

    def sketches(self, name: str) -> dict[str, object]:
        flat = jax.tree.map(
            lambda a: (a.values, a.lengths) if isinstance(a, Ragged) else a, self.data
        )
        return data_sketches(name, [flat])
