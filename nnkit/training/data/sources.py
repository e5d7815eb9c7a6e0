"""Choosing the source of blocks for some data."""

from collections.abc import Iterable, Iterator, Mapping
from typing import cast

from nnkit.errors import BadTypeError, BadValueError
from nnkit.training.data.arrays import Arrays
from nnkit.training.data.formats import BatchT, Format
from nnkit.training.data.streams import Stream
from nnkit.training.placement import Placement

Source = Arrays[BatchT] | Stream[BatchT]


def source(
    form: Format[BatchT],
    placement: Placement,
    data: object,
    passes: int,
    size: int,
    group: int = 1,
    seed: int | None = None,
) -> Source[BatchT]:
    """The source for data that will be read `passes` times, shuffled by `seed` if it is arrays."""
    if form.is_whole(data):
        return Arrays(form, placement, data, size, group, seed)
    is_iterable = isinstance(data, Iterable) or hasattr(data, "__getitem__")
    if hasattr(data, "shape") or isinstance(data, Mapping | str) or not is_iterable:
        raise BadTypeError(f"Data must be {form.expected}, got {type(data).__name__}.")
    if passes > 1 and isinstance(data, Iterator):
        raise BadValueError(
            f"The data is a one-shot {type(data).__name__}, which the first of {passes} epochs would "
            "use up. Pass a list of batches, or an object whose __iter__ starts again."
        )
    return Stream(form, placement, cast(Iterable[object], data), group)
