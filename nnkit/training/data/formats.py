"""How data as a user holds it becomes a batch. This base takes any pytree of arrays."""

from typing import Generic, TypeVar, cast

import jax
import numpy as np

from nnkit.compiler.host import as_array, narrowed

BatchT = TypeVar("BatchT")


def row_count(batch: object) -> int:
    return int(jax.tree.leaves(batch)[0].shape[0])


class Format(Generic[BatchT]):
    def gather(self, item: object) -> BatchT:
        """A pytree of arrays in their own dtypes. A memory map is not read."""
        return cast(BatchT, jax.tree.map(lambda leaf: as_array("The data", leaf), item))

    def check(self, batch: BatchT, rows: int) -> None:
        """Raise on a host value that no step may get. `rows` is the size of one step's batch."""

    def narrow(self, batch: BatchT) -> BatchT:
        """Host arrays in dtypes that reach the device unchanged."""
        return jax.tree.map(lambda leaf: narrowed("The data", leaf), batch)

    def marked(self, batch: BatchT, real: np.ndarray) -> BatchT:
        """The batch with a note of which rows are no padding, for a step that reads one."""
        return batch
