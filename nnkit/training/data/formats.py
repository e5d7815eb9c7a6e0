"""How data as a user holds it becomes a batch."""

from typing import Generic, TypeVar

import jax
import numpy as np

from nnkit.errors import BadValueError

BatchT = TypeVar("BatchT")


def row_count(batch: object) -> int:
    return int(jax.tree.leaves(batch)[0].shape[0])


class Format(Generic[BatchT]):
    expected: str  # the forms of data that it takes, for an error

    def is_whole(self, data: object) -> bool:
        """Whether it is the whole data, as opposed to its batches."""
        raise NotImplementedError

    def gather(self, item: object) -> BatchT:
        """One batch, as a pytree of arrays in their own dtypes. A memory map is not read."""
        raise NotImplementedError

    def gather_whole(self, data: object) -> BatchT:
        """The same for the whole data, whose arrays all have one length."""
        return self.gather(data)

    def length(self, batch: BatchT) -> int:
        return row_count(batch)

    def check(self, batch: BatchT, rows: int) -> None:
        """Raise on a host value that no step may get. `rows` is the size of one step's batch."""

    def gaps(self, batch: BatchT) -> set[str]:
        """Messages on what a host batch lacks. One that holds for all of the data is an error."""
        return set()

    def narrow(self, batch: BatchT) -> BatchT:
        """Host arrays in dtypes that reach the device unchanged."""
        raise NotImplementedError

    def marked(self, batch: BatchT, real: np.ndarray) -> BatchT:
        """The batch with a note of which rows are no padding."""
        raise NotImplementedError


def check_lengths(arrays: list[tuple[str, np.ndarray]], advice: str = "") -> None:
    """Raise unless the arrays, each with its label, have one length that is not 0."""
    lengths = [array.shape[0] if array.ndim else "no" for _, array in arrays]
    if len(set(lengths)) != 1 or "no" in lengths:
        pairs = zip(arrays, lengths, strict=True)
        counts = ", ".join(f"{label} has {rows} rows" for (label, _), rows in pairs)
        raise BadValueError(
            f"The data must have one length, but {counts or 'there are no arrays'}.{advice}"
        )
    if not lengths[0]:
        raise BadValueError("The data is empty: it has no rows.")
