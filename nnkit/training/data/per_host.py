"""`per_host=True`: joining the parts of each batch, of which every process reads its own.

The joined batch has the rows of the first process, then those of the second, and no padding among
them. So a step is the same as in one process, whatever its layers and its loss do with the rows.
"""

import zlib
from collections.abc import Sequence
from contextlib import closing
from functools import partial

import jax
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from nnkit.compiler.sharding import Placement, mark_shared
from nnkit.compiler.state import ModelState
from nnkit.errors import BadValueError
from nnkit.training.data.arrays import ArraySource
from nnkit.training.data.batches import (
    Batch,
    BatchStack,
    Position,
    Stacks,
    StreamCursor,
    row_count,
)
from nnkit.training.data.formats import check_lengths
from nnkit.training.data.streams import StreamSource


@partial(jax.jit, static_argnums=2)
def _stacked_rows(data: object, rows: Array | None, sharding: NamedSharding) -> object:
    picked = jax.tree.map(lambda a: (a if rows is None else a[rows])[None], data)
    return jax.lax.with_sharding_constraint(picked, sharding)


class PerHostSource:
    """All its methods are collective, and so run in the main thread. `own` reads ahead."""

    is_repeatable = False

    def __init__(self, own: ArraySource | StreamSource, placement: Placement) -> None:
        self.own = own
        self._placement = placement
        self.format, self.example = own.format, own.example
        self.batching = own.batching._replace(
            batch_size=own.batching.batch_size * jax.process_count()
        )
        self.microbatch_size = own.microbatch_size and self.batching.batch_size
        is_one_shot, lacks_length, steps = placement.all_max(
            own.is_one_shot, own.steps is None, min(own.steps or 0, 2**31 - 1)
        )
        self.is_one_shot, self.steps = bool(is_one_shot), None if lacks_length else steps
        self._pads = False

    def prepare(self, state: ModelState, training: bool) -> None:
        padder, together = self.format.padder, self._placement.together
        lengths = sum(self.own.first_lengths.values())
        votes = self.own.is_ragged, self.own.may_vary, lengths, -lengths
        must, may, most, negated_least = self._placement.all_max(*votes)
        if padder is not None and (must or may or most != -negated_least):
            check = padder.require if must else padder.refusal
            refused = together(lambda: check(state, self.example, training))
            self._pads = not self._placement.all_max(bool(refused))[0]
        together(lambda: self.own.prepare(state, training, pads=self._pads))

    def stacks(
        self, position: Position, with_cursors: bool = False, most: int | None = None
    ) -> Stacks:
        """The rest of an epoch, which lasts as long as any process has data."""

        def own_steps() -> Stacks:
            with closing(self.own.stacks(position, with_cursors, most)) as stacks:
                for stack in stacks:
                    for index in range(stack.steps):
                        yield stack._replace(on_host=stack.host_batches(index))

        def read() -> BatchStack | None:
            step = next(steps, None)
            for part in step.on_host if step else ():
                check_lengths(part.named_arrays(), " Under per_host=True, rows are joined.")
            return step

        cursor = position.cursor
        with closing(own_steps()) as steps:
            while True:
                step = self._placement.together(read)
                parts = step.on_host if step else []
                cursor = step.cursor if step else cursor
                if not (count := self._placement.all_max(len(parts))[0]):
                    return
                joined = [self._join(parts[n] if n < len(parts) else None) for n in range(count)]
                yield BatchStack(joined, 1, joined, cursor)

    def _alike(self, part: Batch) -> Batch:
        """The part with the sizes and masks of the other processes' parts."""
        if self._pads and (padder := self.format.padder) is not None:
            own = padder.longest(part)
            sizes = self._placement.all_max(*(own[mask] for mask in sorted(own)))
            part = self.format.cast(padder.pad(part, dict(zip(sorted(own), sizes, strict=True))))
        layout = [(name, a.shape[1:], a.dtype.name) for name, a in part.named_arrays()]
        checksum = zlib.crc32(repr(layout).encode()) >> 1
        if sum(self._placement.all_max(checksum, -checksum)):
            raise mark_shared(
                BadValueError(
                    "The parts of a batch may differ in their rows, but not in their other sizes "
                    f"or dtypes. Those of this process are {layout}, and another's are not."
                )
            )
        return part

    def _join(self, part: Batch | None) -> Batch:
        """The batch of all processes' parts, stacked alone. One that has ended gives None."""
        rows = 0 if part is None else row_count(part.data)
        part = self._alike(part or self.own.first_batch())
        is_own = np.arange(jax.process_count()) == jax.process_index()
        counts = self._placement.all_max(*(rows * is_own).tolist())
        mesh = self._placement.mesh
        assert mesh is not None
        owners = np.array([device.process_index for device in mesh.devices.flat])
        each = -(-max(counts) // min(np.bincount(owners)))  # the rows that a device is given
        places = np.arange(len(owners) * each)
        by_process = [places[owners[places // each] == n][:count] for n, count in enumerate(counts)]
        own_row = np.zeros(len(places), int)
        own_row[by_process[jax.process_index()]] = np.arange(rows)
        across = NamedSharding(mesh, PartitionSpec(mesh.axis_names))

        def spread(leaf: np.ndarray) -> Array:
            def shard(index: Sequence[slice] | None) -> np.ndarray:
                return leaf[own_row[index[0] if index else slice(None)]]

            return jax.make_array_from_callback((len(places), *leaf.shape[1:]), across, shard)

        order = np.concatenate(by_process).astype(np.int32)
        sharding = self._placement.by_rows_if_even(order, 0)
        assert sharding is not None
        data = _stacked_rows(
            jax.tree.map(spread, part.data),
            None if np.array_equal(order, places) else order,
            NamedSharding(mesh, PartitionSpec(None, *sharding.spec)),
        )
        mask = self._placement.put_batch(np.ones((1, 1), bool), 1) if len(order) == 1 else None
        return Batch(data, mask, part.has_rows)

    def first_batch(self) -> Batch:
        """This process's part of one."""
        return self.own.first_batch()

    def short_batch(self) -> None:
        """Nothing is known of later batches."""

    # For checkpoints, in which each process has an identity and a cursor of its own

    def settings(self) -> dict[str, object]:
        return self.own.settings()

    def sketches(self, name: str) -> dict[str, object]:
        return self.own.sketches(name)

    def cursor(self) -> StreamCursor | None:
        return self.own.cursor()

    def resume(self, cursor: StreamCursor | None, anyway: bool) -> bool:
        return not self._placement.all_max(not self.own.resume(cursor, anyway))[0]
