"""Choosing the source of blocks for supervised data."""

from collections.abc import Iterable, Iterator, Mapping
from typing import cast

from nnkit.errors import BadTypeError, BadValueError
from nnkit.training.data.arrays import Arrays
from nnkit.training.data.formats import BatchT, Format
from nnkit.training.data.streams import Stream
from nnkit.training.placement import Placement

Source = Arrays[BatchT] | Stream[BatchT]


def _is_batch(item: object) -> bool:
    return (
        isinstance(item, tuple)
        and len(item) in (2, 3)
        and (isinstance(item[0], Mapping) or getattr(item[0], "ndim", 0) > 0)
    )


def is_arrays(data: object) -> bool:
    """Whether it is the whole data, as opposed to its batches."""
    return isinstance(data, tuple) and not all(map(_is_batch, data))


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
    if isinstance(data, tuple) and is_arrays(data):
        if len(data) not in (2, 3):
            raise BadTypeError(
                f"Data must be (x, y) or (x, y, weights), got a tuple of {len(data)}."
            )
        return Arrays(form, placement, data, size, group, seed)
    is_iterable = isinstance(data, Iterable) or hasattr(data, "__getitem__")
    if hasattr(data, "shape") or isinstance(data, Mapping | str) or not is_iterable:
        raise BadTypeError(
            "Data must be (x, y), (x, y, weights) or an iterable of such batches, "
            f"got {type(data).__name__}."
        )
    if passes > 1 and isinstance(data, Iterator):
        raise BadValueError(
            f"The data is a one-shot {type(data).__name__}, which the first of {passes} epochs would "
            "use up. Pass a list of batches, or an object whose __iter__ starts again."
        )
    return Stream(form, placement, cast(Iterable[object], data), group)
