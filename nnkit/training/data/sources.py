"""`data` and `validation=` as sources of batches, which are either arrays or an iterable.

Both kinds are `prepare`d once, and then give each epoch as `stacks`.
"""

import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from nnkit import checks
from nnkit.compiler.keys import stable_hash
from nnkit.compiler.sharding import Placement
from nnkit.errors import BadTypeError, BadValueError
from nnkit.training.data.arrays import ArraySource
from nnkit.training.data.batches import Batching
from nnkit.training.data.buckets import BucketSource
from nnkit.training.data.formats import BatchFormat, check_lengths
from nnkit.training.data.per_host import PerHostSource
from nnkit.training.data.ragged import has_ragged
from nnkit.training.data.streams import StreamSource

Source = ArraySource | StreamSource | PerHostSource


def make_source(format: BatchFormat, data: object, batching: Batching) -> Source:
    return _across_hosts(batching, lambda own: [_own_source(format, data, own)])[0]


def _across_hosts(
    batching: Batching, make: Callable[[Batching], Sequence[ArraySource | StreamSource]]
) -> Sequence[Source]:
    """The sources that `make` gives, which under `per_host=True` are those of one process."""
    hosts, placement = jax.process_count(), batching.placement
    if not batching.per_host or hosts == 1:
        return make(batching._replace(per_host=False))
    own = batching._replace(placement=Placement(), batch_size=max(batching.batch_size // hosts, 1))
    sources = placement.together(lambda: make(own))
    if batching.batch_size % hosts and isinstance(sources[0], ArraySource):
        raise BadValueError(
            f"batch_size={batching.batch_size} is that of the whole batch, so it must divide among "
            f"the {hosts} processes."
        )
    return [PerHostSource(source, placement) for source in sources]


def _own_source(
    format: BatchFormat, data: object, batching: Batching
) -> ArraySource | StreamSource:
    if format.is_arrays(data):
        whole = format.on_host(data)
        check_lengths(whole.named_arrays(), " Batches that have no one length go in a list.")
        return (BucketSource if has_ragged(whole) else ArraySource)(format, whole, batching)
    is_iterable = isinstance(data, Iterable) or hasattr(data, "__getitem__")
    if hasattr(data, "shape") or isinstance(data, Mapping | str) or not is_iterable:
        raise BadTypeError(f"Data must be {format.expected}, got {type(data).__name__}.")
    if batching.epochs > 1 and isinstance(data, Iterator):
        raise BadValueError(
            f"The data is a one-shot {type(data).__name__}, which the first of {batching.epochs} "
            "epochs would use up. Pass a list of batches, or an object whose __iter__ starts again."
        )
    return StreamSource(format, data, batching)


class FitData(NamedTuple):
    training: Source
    validation: Source | None = None
    validation_fraction: float | None = None


def make_sources(
    formats: tuple[BatchFormat, BatchFormat],
    data: object,
    validation: object,
    batching: Batching,
    validates_again: bool,
) -> FitData:
    """The sources of `fit`, in the formats for training and for evaluation."""
    fraction = None
    if isinstance(validation, numbers.Real | np.generic):
        fraction = checks.number("validation, as a fraction,", validation, 0, 1)

    def make(batching: Batching) -> list[ArraySource | StreamSource]:
        training = _own_source(formats[0], data, batching)
        in_order = batching._replace(shuffle=False, accumulate=1)
        if fraction is not None:
            return [training, _split(training, fraction, formats[1], data, in_order)]
        if validation is None:
            return [training]
        if isinstance(validation, Iterator) and validates_again:
            raise BadValueError(
                f"The validation data is a one-shot {type(validation).__name__}, which the first "
                "validation would use up. Pass a list of batches."
            )
        source = _own_source(formats[1], validation, in_order)
        if isinstance(source, StreamSource):
            source.rewind()
        return [training, source]

    training, *held_out = _across_hosts(batching, make)
    return FitData(training, next(iter(held_out), None), fraction)


def _split(
    training: object, fraction: float, format: BatchFormat, data: object, batching: Batching
) -> ArraySource:
    """Take a fraction of the rows from `training`, and give the source of those."""
    if not isinstance(training, ArraySource):
        raise BadValueError(
            f"validation={fraction} needs arrays to split, and the data is an iterable of "
            "batches. Pass the batches to validate on as validation=."
        )
    source = _own_source(format, data, batching)
    assert isinstance(source, ArraySource)
    classes = source.format.class_ids(source.data)
    trained, held_out = split_rows(training.data.rows, fraction, batching.seed, classes)
    training.select(trained)
    source.select(held_out)
    return source


def split_rows(
    rows: int, fraction: float, seed: int, classes: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """The rows to train on and those to validate on, each in the data's order.

    Rows are shuffled, sorted by class and picked at even distances. So each has the same chance,
    and each class gives its share to within one row.
    """
    count = round(rows * fraction)
    if not 0 < count < rows:
        raise BadValueError(
            f"validation={fraction} of {rows} rows leaves none to "
            f"{'train' if count else 'validate'} on."
        )
    generator = np.random.RandomState([seed % 2**32, 0, int(stable_hash("validation"))])
    order = generator.permutation(rows)
    if classes is not None:
        order = order[np.argsort(classes[order], kind="stable")]
    picks = (np.arange(count) * rows + generator.randint(rows)) // count
    is_held = np.zeros(rows, bool)
    is_held[order[picks]] = True
    return np.flatnonzero(~is_held), np.flatnonzero(is_held)
