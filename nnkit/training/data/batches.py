"""From `(x, y, weights)` as users hold them to a checked `Batch`."""

from collections.abc import Mapping
from functools import partial

import jax
import numpy as np
from jax.typing import DTypeLike

from nnkit.compiler.host import AnyArray, as_array, check_row_order, narrowed
from nnkit.compiler.state import ModelState
from nnkit.errors import BadTypeError, BadValueError, NNKitError
from nnkit.training.data.arrays import Arrays
from nnkit.training.data.formats import Format, check_lengths
from nnkit.training.data.frames import Columns
from nnkit.training.data.sources import Source
from nnkit.training.objective.batches import Batch
from nnkit.training.objective.supervised import SupervisedObjective

_CHECKED_BYTES = 1 << 24  # how much of a large array is checked at a time

Shapes = dict[str, jax.ShapeDtypeStruct]


def _is_batch(item: object) -> bool:
    return (
        isinstance(item, tuple)
        and len(item) in (2, 3)
        and (isinstance(item[0], Mapping) or getattr(item[0], "ndim", 0) > 0)
    )


def is_tuple_of_batches(data: object) -> bool:
    return isinstance(data, tuple) and all(map(_is_batch, data))


def _narrowed(label: str, dtype: DTypeLike | None, tree: object) -> object:
    """Host arrays as JAX can hold them. Those of 64 bits become `dtype`, if that is given."""

    def narrow(leaf: jax.Array | np.ndarray) -> object:
        if not isinstance(leaf, np.ndarray):
            return leaf
        return narrowed(label, leaf, dtype if leaf.dtype.itemsize > 4 else None)

    return jax.tree.map(narrow, tree)


class Supervised(Format[Batch]):
    """The format of one run's data."""

    expected = (
        "(x, y), (x, y, weights) or an iterable of such batches, unless there is an objective="
    )

    def __init__(self, objective: SupervisedObjective) -> None:
        self._objective = objective
        self._inputs = objective.program.inputs
        self.columns = Columns()
        self._state_shapes = ModelState()  # known from `prepare` on

    def is_whole(self, data: object) -> bool:
        if not isinstance(data, tuple) or is_tuple_of_batches(data):
            return False
        if len(data) not in (2, 3):
            raise BadTypeError(
                f"Data must be (x, y) or (x, y, weights), got a tuple of {len(data)}."
            )
        return True

    def _arrays(self, label: str, place: str, given: object) -> object:
        """Targets or weights as arrays. `place` tells those of two outputs apart."""
        if isinstance(given, Mapping):
            return {
                key: self._arrays(f"{label}[{key!r}]", f"{place}[{key!r}]", part)
                for key, part in given.items()
            }
        if isinstance(given, tuple) and given and all(getattr(part, "ndim", 0) for part in given):
            return tuple(
                self._arrays(f"{label}[{index}]", f"{place}[{index}]", part)
                for index, part in enumerate(given)
            )
        return None if given is None else as_array(label, self.columns.matched(place, given))

    def _by_head(self, label: str, given: object) -> tuple[object, ...]:
        objective = self._objective
        arrays = []
        for head, part in zip(objective.heads, objective.by_head(label, given), strict=True):
            place = label if head.key is None else f"{label}[{head.key!r}]"
            if label == "y":
                part = self._arrays(label, place, part)
            elif part is not None:
                part = as_array(label, self.columns.matched(place, part))
            arrays.append(part)
        return tuple(arrays)

    def _input_arrays(self, x: object) -> dict[str, AnyArray]:
        named: dict[str, object] = {**self._inputs.named(x)}
        for name, value in named.items():
            if self._inputs.specs[name].columns is None:  # else it picks by name itself
                named[name] = self.columns.matched(f"input {name!r}", value)
        return self._inputs.arrays(named)

    def gather(self, item: object) -> Batch:
        if not isinstance(item, tuple | list) or len(item) not in (2, 3):
            raise BadTypeError(
                f"Each batch must be (x, y) or (x, y, weights), got {type(item).__name__}. "
                "Whole arrays go in a tuple, as (x, y), not in a list."
            )
        x, y, weights = item if len(item) == 3 else (*item, None)
        check_row_order(x, y, weights)
        targets = self._by_head("y", y)
        for head, part in zip(self._objective.heads, targets, strict=True):
            is_array = not (part is None or isinstance(part, dict | tuple))
            takes_array = all(one.is_ours and not one.compares_rows for one in head.measures)
            if head.measures and takes_array and not is_array:
                raise BadValueError(f"y must be one array of targets, got {type(part).__name__}.")
        batch = Batch(self._input_arrays(x), targets, self._by_head("weights", weights))
        check_lengths(batch.labelled())
        for name, array in batch.x.items():
            spec = self._inputs.specs[name]
            shape = array.shape
            if spec.shape and spec.shape[0] and len(spec.shape) == array.ndim:
                shape = (spec.shape[0], *shape[1:])  # a declared number of rows is a batch's
            spec.check_shape(shape)
        return batch

    def _check_piece(self, state: ModelState, batch: Batch, shapes: Shapes) -> None:
        def output_shape(index: int) -> jax.ShapeDtypeStruct:
            return self._objective.output_shapes(state, shapes)[index]

        self._inputs.check_ids(batch.x)
        for index, head in enumerate(self._objective.heads):
            weights = batch.weights[index]
            if isinstance(weights, np.ndarray) and not np.all(
                np.isfinite(weights) & (weights >= 0)
            ):
                raise BadValueError("weights must be finite, and not negative.")
            head.check(partial(output_shape, index), batch.targets[index], weights)

    def check(self, batch: Batch, rows: int) -> None:
        self.check_for(self._state_shapes, batch, rows)

    def check_for(self, state: ModelState, batch: Batch, rows: int) -> None:
        """Raise on a host id, label or weight out of range."""
        shapes = self._inputs.stand_ins(batch.x, rows)
        size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(batch))
        length = max(1, _CHECKED_BYTES * batch.rows // max(size, 1))
        if length >= batch.rows:
            self._check_piece(state, batch, shapes)
            return
        for start in range(0, batch.rows, length):
            piece = jax.tree.map(lambda leaf, at=start: leaf[at : at + length], batch)
            try:
                self._check_piece(state, piece, shapes)
            except NNKitError as error:
                raise type(error)(f"Counting from row {start}: {error}") from None

    def gaps(self, batch: Batch) -> set[str]:
        return self._objective.gaps(batch)

    def narrow(self, batch: Batch) -> Batch:
        pairs = zip(self._objective.heads, batch.targets, strict=True)
        targets = tuple(_narrowed("y", head.target_dtype, y) for head, y in pairs)
        weights = tuple(_narrowed("weights", np.float64, part) for part in batch.weights)
        return Batch(self._inputs.narrowed(batch.x), targets, weights, batch.real)

    def marked(self, batch: Batch, real: np.ndarray) -> Batch:
        return batch.marked(real)

    def input_shapes(self, data: Source[Batch]) -> Shapes:
        """Those of one batch, as it reaches the model."""
        return self._inputs.stand_ins(data.example.x)

    def prepare(self, data: Source[Batch], state: ModelState, training: bool) -> None:
        """Check the data, and have it padded where that changes no result."""
        self._state_shapes = jax.eval_shape(lambda: state)
        padded = False
        if isinstance(data, Arrays) and data.steps > 1:
            batch = self.narrow(data.example)
            is_uneven = data.rows % data.step_rows > 0
            padded = self._objective.pads(state, batch, training, is_uneven)
        data.prepare(padded)
