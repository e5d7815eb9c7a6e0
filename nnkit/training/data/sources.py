"""`data` and `validation=` as sources of batches, which are either arrays or an iterable.

Both kinds are `prepare`d once, and then give each epoch as `stacks`.
"""

import numbers
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from nnkit import checks
from nnkit.compiler.keys import stable_hash
from nnkit.errors import BadTypeError, BadValueError
from nnkit.training.data.arrays import ArraySource
from nnkit.training.data.batches import Batching
from nnkit.training.data.formats import BatchFormat
from nnkit.training.data.streams import StreamSource

Source = ArraySource | StreamSource


def make_source(format: BatchFormat, data: object, batching: Batching) -> Source:
    if format.is_arrays(data):
        return ArraySource(format, data, batching)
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
    formats: tuple[BatchFormat, BatchFormat], data: object, validation: object, batching: Batching
) -> FitData:
    """The sources of `fit`, in the formats for training and for evaluation."""
    training = make_source(formats[0], data, batching)
    in_order = batching._replace(shuffle=False, accumulate=1)
    if validation is None:
        return FitData(training)
    if not isinstance(validation, numbers.Real | np.generic):
        source = make_source(formats[1], validation, in_order)
        if isinstance(source, StreamSource):
            source.rewind()
        return FitData(training, source)
    fraction = checks.number("validation, as a fraction,", validation, 0, 1)
    if not isinstance(training, ArraySource):
        raise BadValueError(
            f"validation={validation} needs arrays to split, and the data is an iterable of "
            "batches. Pass the batches to validate on as validation=."
        )
    source = make_source(formats[1], data, in_order)
    assert isinstance(source, ArraySource)
    classes = source.format.class_ids(source.data)
    trained, held_out = split_rows(training.data.rows, fraction, batching.seed, classes)
    training.select(trained)
    source.select(held_out)
    return FitData(training, source, fraction)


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
