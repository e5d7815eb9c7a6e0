"""Data frames, whose rows and columns have names that arrays lose."""

from collections.abc import Hashable, Sequence
from typing import Protocol, runtime_checkable

from nnkit.errors import BadValueError, listing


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
        raise BadValueError(
            f"The columns of {place} were {listing(first)} at first, and are now {listing(names)}. "
            "Give the frames the same names, or pass to_numpy() to take columns by position."
        )
