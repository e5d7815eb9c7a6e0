"""Turning what a user calls a batch, with its data frames, lists and tensors, into a `Batch`."""

import numbers
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import numpy as np
from jax.tree_util import keystr

from nnkit.compiler.host import as_array, cast_exactly, check_row_order, select_columns
from nnkit.compiler.inputs import Inputs
from nnkit.compiler.sharding import to_host
from nnkit.compiler.state import ModelState
from nnkit.errors import BadValueError, listing
from nnkit.training.data.batches import Batch, NamedArrays
from nnkit.training.data.padding import Padder
from nnkit.training.data.ragged import Ragged

KeyPath = tuple[object, ...]
Columns = dict[str, list[Hashable]]  # those of the first data frame that stood in each place


def is_list_of_numbers(node: object) -> bool:
    """Such a list, nested or not, is one array. A list of arrays, as a loader gives, is not."""
    while isinstance(node, list) and node:
        node = node[0]
        if isinstance(node, numbers.Number | np.generic | str):
            return True
    return False


def _with_dicts(tree: object) -> object:
    """The tree with a dict for each mapping that JAX does not look into, such as a tokenizer's."""

    def opened(leaf: object) -> object:
        return _with_dicts(dict(leaf)) if isinstance(leaf, Mapping) else leaf

    return jax.tree.map(opened, tree, is_leaf=is_list_of_numbers)


def check_lengths(arrays: NamedArrays, advice: str = "") -> None:
    """Raise unless the arrays have one length that is not 0."""
    lengths = [array.shape[0] if array.ndim else "no" for _, array in arrays]
    if len(set(lengths)) != 1 or "no" in lengths:
        pairs = zip(arrays, lengths, strict=True)
        counts = ", ".join(f"{label} has {rows} rows" for (label, _), rows in pairs)
        raise BadValueError(
            f"The data must have one length, but {counts or 'there are no arrays'}.{advice}"
        )
    if not lengths[0]:
        raise BadValueError("The data is empty: it has no rows.")


class BatchFormat:
    """Takes any pytree of arrays, as `objective=` and `nk.loop` do. `loss=` has stricter formats.

    `inputs` are the model's, if there is one. The formats of one run share their `columns`.
    """

    expected = (  # for an error
        "an array (such as np.arange(steps)), a tuple or dict of them, or an iterable of batches"
    )
    padder: Padder | None = None  # where rows may differ in length

    def __init__(self, inputs: Inputs | None = None, columns: Columns | None = None) -> None:
        self._specs = inputs.specs if inputs else {}
        self.columns = {} if columns is None else columns

    def is_arrays(self, data: object) -> bool:
        """Whether `data` is arrays to cut into batches, as opposed to an iterable of batches."""
        return hasattr(data, "shape") or isinstance(data, tuple | Mapping)

    def _match_columns(self, place: str, value: Any) -> object:
        """A pandas or Polars frame, with its columns in the order of the first in this place."""
        if not (hasattr(value, "columns") and hasattr(value, "dtypes")):
            return value
        names = list(value.columns)
        first = self.columns.setdefault(place, names)
        if names == first:
            return value
        if set(names) == set(first) and len(names) == len(first) == len(set(first)):
            return value[first]
        raise BadValueError(
            f"The columns of {place} were {listing(first)} at first, and are now {listing(names)}. "
            "Give the frames the same names, or pass to_numpy() to take columns by position."
        )

    def _order_columns(self, path: KeyPath, frame: Any) -> object:
        """A data frame in the order of the input that names its columns, if one does."""
        place = f"batch{keystr(path)}"
        held = set(frame.columns)
        for spec in self._specs.values():
            if spec.columns and held == set(spec.columns):
                return select_columns(spec.label, frame, spec.columns)
        for spec in self._specs.values():
            if spec.columns and held > set(spec.columns):
                raise BadValueError(
                    f"{spec.label} picks the columns {listing(spec.columns)}, but {place} arrives "
                    "as a plain array, without names. Give those columns a frame of their own."
                )
        return self._match_columns(place, frame)

    def to_batch(self, item: object) -> Batch:
        """A batch of arrays in their own dtypes. A memory map is not read."""

        def array(path: KeyPath, leaf: object) -> object:
            ordered = self._order_columns(path, leaf) if hasattr(leaf, "columns") else leaf
            return as_array(f"batch{keystr(path)}", ordered)

        item = _with_dicts(item)
        tree = jax.tree.map_with_path(array, item, is_leaf=is_list_of_numbers)
        if not jax.tree.leaves(tree):
            raise BadValueError(f"A batch must hold an array, got {item!r}.")
        check_row_order(item)
        return Batch(tree, has_rows=False)

    def on_host(self, item: object) -> Batch:
        """`to_batch`, with no array left on a device."""
        return jax.tree.map(
            lambda a: a if isinstance(a, Ragged) else to_host(a), self.to_batch(item)
        )

    def cast(self, batch: Batch) -> Batch:
        """The batch with its host arrays in dtypes that reach the device unchanged."""
        return jax.tree.map(
            lambda a: cast_exactly("The data", a) if isinstance(a, np.ndarray) else a, batch
        )

    def check(self, state: ModelState, batch: Batch, rows: int) -> None:
        """Raise on a host value that no step may get. Steps take `rows` of the batch at a time."""
        for label, array in batch.named_arrays() if batch.has_rows else ():
            if array.size and array.dtype.kind in "iu" and array.dtype.itemsize > 4:
                cast_exactly(label, np.array([array.min(), array.max()]))

    def check_example(self, state: ModelState, example: Batch) -> None:
        """Raise on what is checked of a first batch only."""

    def why_empty(self, batch: Batch) -> set[str]:
        """Why a host batch has nothing to measure. A reason that holds of all data is an error."""
        return set()

    def input_shapes(self, example: Batch) -> object:
        """What the model gets of such a batch, or None where only the user's objective knows."""
        return None

    def class_ids(self, batch: Batch) -> np.ndarray | None:
        """The class of each row, if that is known."""
        return None

    def should_pad(self, state: ModelState, example: Batch, training: bool, uneven: bool) -> bool:
        """Whether to pad a short last batch, and give each a mask. It must change no result."""
        return False
