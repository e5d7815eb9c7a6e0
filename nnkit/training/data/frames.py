"""Data frames, whose rows and columns have names that arrays lose."""

import itertools
from collections.abc import Hashable, Sequence
from typing import Protocol, runtime_checkable

import jax

from nnkit.errors import BadValueError, listing, warn


@runtime_checkable
class _Frame(Protocol):
    """One of pandas or Polars."""

    columns: Sequence[Hashable]
    dtypes: object

    def __getitem__(self, names: list[Hashable]) -> object: ...


class Columns:
    """Holds each frame of a run to the columns of the first frame that had its place."""

    def __init__(self) -> None:
        self.names: dict[str, list[Hashable]] = {}

    def by_place(self) -> dict[str, list[str]]:
        """The names so far, by what a checkpoint calls them."""
        return {f"columns of {place}": list(map(str, names)) for place, names in self.names.items()}

    def matched(self, place: str, value: object) -> object:
        """A frame with its columns in the first one's order. Any other value stays as it is."""
        if not (hasattr(value, "columns") and isinstance(value, _Frame)):
            return value
        names = list(value.columns)
        first = self.names.setdefault(place, names)
        if names == first:
            return value
        if set(names) == set(first) and len(names) == len(first) == len(set(first)):
            return value[first]
        warn(
            f"The columns of {place} were {listing(first)} at first, and are now {listing(names)}. "
            "They are taken by position. Give the frames the same names, or pass to_numpy()."
        )
        return value


def check_row_order(*data: object) -> None:
    """pandas pairs rows by index and nnkit by position: raise where the two would disagree."""
    parts = jax.tree.leaves(data, is_leaf=lambda part: isinstance(part, list))
    indexes = [part.index for part in parts if hasattr(part, "iloc")]
    for one, other in itertools.combinations(indexes, 2):
        if not one.equals(other) and one.isin(other).all():
            raise BadValueError(
                "The pandas objects in the data have the same index in different orders. Align "
                "them, as with y.loc[x.index], or pass y.to_numpy() to pair rows by position."
            )
