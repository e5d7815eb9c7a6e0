"""Data of any form, for an objective, a transform or a step of the user's."""

import numbers
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.tree_util import DictKey, SequenceKey, keystr

from nnkit.compiler.host import as_array, check_row_order, narrowed, with_columns
from nnkit.compiler.inputs import Inputs
from nnkit.errors import BadValueError, listing
from nnkit.training.data.batches import is_tuple_of_batches
from nnkit.training.data.formats import Format, check_lengths
from nnkit.training.data.frames import Columns
from nnkit.training.objective.batches import Given

Path = tuple[object, ...]
_IN_A_LIST = " Batches that have no one length go in a list."


def _is_array(node: object) -> bool:
    """A list of plain numbers is one array. A list of arrays, as a loader gives, is not."""
    while isinstance(node, list) and node:
        node = node[0]
        if isinstance(node, numbers.Number | np.generic | str):
            return True
    return False


def _with_dicts(tree: object) -> object:
    """The tree with a dict for each mapping that JAX does not look into, such as a tokenizer's."""

    def opened(leaf: object) -> object:
        return _with_dicts(dict(leaf)) if isinstance(leaf, Mapping) else leaf

    return jax.tree.map(opened, tree, is_leaf=_is_array)


def is_whole(data: object) -> bool:
    return hasattr(data, "shape") or isinstance(data, tuple | Mapping)


class Trees(Format[Given]):
    """`inputs` are those of the model, if there is one."""

    expected = (
        "an array (such as np.arange(steps)), a tuple or dict of them, or an iterable of batches"
    )

    def __init__(self, columns: Columns, inputs: Inputs | None = None) -> None:
        self.columns = columns
        self._specs = inputs.specs if inputs else {}

    def is_whole(self, data: object) -> bool:
        return is_whole(data)

    def _ordered(self, path: Path, frame: Any) -> object:
        """A data frame with its columns in the order that the run knows them in."""
        place = f"batch{keystr(path)}"
        held = set(frame.columns)
        for spec in self._specs.values():
            if spec.columns and held == set(spec.columns):
                return with_columns(spec.label, frame, spec.columns)
        for spec in self._specs.values():
            if spec.columns and held > set(spec.columns):
                raise BadValueError(
                    f"{spec.label} picks the columns {listing(spec.columns)}, but {place} arrives "
                    "as a plain array, without names. Give those columns a frame of their own."
                )
        return self.columns.matched(place, frame)

    def gather(self, item: object) -> Given:
        def array(path: Path, leaf: object) -> object:
            ordered = self._ordered(path, leaf) if hasattr(leaf, "columns") else leaf
            return as_array(f"batch{keystr(path)}", ordered)

        item = _with_dicts(item)
        tree = jax.tree.map_with_path(array, item, is_leaf=_is_array)
        if not jax.tree.leaves(tree):
            raise BadValueError(f"A batch must hold an array, got {item!r}.")
        check_row_order(item)
        return Given(tree)

    def gather_whole(self, data: object) -> Given:
        given = self.gather(data)
        check_lengths(given.labelled(), _IN_A_LIST)
        return replace(given, has_rows=True)

    def length(self, batch: Given) -> int:
        return max(len(leaf) if leaf.ndim else 1 for leaf in jax.tree.leaves(batch.tree))

    def check(self, batch: Given, rows: int) -> None:
        for label, array in batch.labelled() if batch.has_rows else ():
            if array.size and array.dtype.kind in "iu" and array.dtype.itemsize > 4:
                narrowed(label, np.array([array.min(), array.max()]))

    def narrow(self, batch: Given) -> Given:
        def one(leaf: object) -> object:
            return narrowed("The data", leaf) if isinstance(leaf, np.ndarray) else leaf

        return jax.tree.map(one, batch)

    def marked(self, batch: Given, real: np.ndarray) -> Given:
        return batch.marked(real)


class Untransformed(Trees):
    """Data that a transform will make `(x, y)` of. Frames go as they do in its validation data."""

    def is_whole(self, data: object) -> bool:
        return super().is_whole(data) and not is_tuple_of_batches(data)

    def _ordered(self, path: Path, frame: Any) -> object:
        name = None
        if path == (SequenceKey(0),) and len(self._specs) == 1:
            (name,) = self._specs
        elif len(path) == 2 and path[0] == SequenceKey(0) and isinstance(path[1], DictKey):
            name = path[1].key
        if (spec := self._specs.get(str(name))) is not None:
            if spec.columns:
                return with_columns(spec.label, frame, spec.columns)
            return self.columns.matched(f"input {name!r}", frame)
        if path[:1] == (SequenceKey(1),):
            return self.columns.matched(f"y{keystr(path[1:])}", frame)
        return super()._ordered(path, frame)

    def gather(self, item: object) -> Given:
        is_pair = isinstance(item, list) and not _is_array(item)
        return super().gather(tuple(item) if is_pair else item)  # type: ignore[arg-type]
