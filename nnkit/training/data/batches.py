"""From `(x, y, weights)` as users hold them to a checked `Batch`."""

import itertools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from nnkit.compiler.host import as_array, narrowed
from nnkit.compiler.state import ModelState
from nnkit.errors import BadValueError, NNKitError
from nnkit.training.objective.supervised import Batch, Objective

_CHECKED_BYTES = 1 << 24  # how much of a large array is checked at a time


def _arrays(label: str, given: Any) -> Any:
    if isinstance(given, Mapping):
        return {key: _arrays(f"{label}[{key!r}]", part) for key, part in given.items()}
    if isinstance(given, tuple) and given and all(getattr(part, "ndim", 0) for part in given):
        return tuple(_arrays(f"{label}[{i}]", part) for i, part in enumerate(given))
    return None if given is None else as_array(label, given)


def _check_row_order(*data: Any) -> None:
    """pandas pairs rows by index and nnkit by position: raise where the two would disagree."""
    parts = jax.tree.leaves(data, is_leaf=lambda part: isinstance(part, list))
    indexes = [part.index for part in parts if hasattr(part, "iloc")]
    for one, other in itertools.combinations(indexes, 2):
        if not one.equals(other) and one.isin(other).all():
            raise BadValueError(
                "The pandas objects in the data have the same index in different orders. Align "
                "them, as with y.loc[x.index], or pass y.to_numpy() to pair rows by position."
            )


def gather(objective: Objective, x: Any, y: Any, weights: Any = None) -> Batch:
    """Arrays of one length, in their own dtypes. A memory map is not read."""
    targets = tuple(_arrays("y", part) for part in objective.by_head("y", y))
    for head, part in zip(objective.heads, targets, strict=True):
        if (part is None or isinstance(part, dict | tuple)) and all(
            own.is_ours for own in head.measures
        ):
            raise BadValueError(f"y must be one array of targets, got {type(part).__name__}.")
    factors = tuple(
        None if part is None else as_array("weights", part)
        for part in objective.by_head("weights", weights)
    )
    batch = Batch(objective.program.inputs.arrays(x), targets, factors)
    lengths = {f"input {name!r}": [a] for name, a in batch.x.items()}
    lengths |= {"y": jax.tree.leaves(targets), "weights": jax.tree.leaves(factors)}
    found = [
        (label, a.shape[0] if a.ndim else "no") for label, arrays in lengths.items() for a in arrays
    ]
    if len({rows for _, rows in found}) != 1 or found[0][1] == "no":
        counts = ", ".join(f"{label} has {rows} rows" for label, rows in found)
        raise BadValueError(
            f"The data must have one length, but {counts or 'there are no arrays'}."
        )
    if not batch.rows:
        raise BadValueError("The data is empty: it has no rows.")
    _check_row_order(x, y, weights)
    for name, array in batch.x.items():
        if (shape := objective.program.inputs.specs[name].shape) and len(shape) == array.ndim:
            array = jax.ShapeDtypeStruct((shape[0] or batch.rows, *array.shape[1:]), array.dtype)
        objective.program.inputs.specs[name].check_shape(array.shape)
    return batch


def _check_piece(
    objective: Objective, state: ModelState, batch: Batch, shapes: Mapping[str, Any]
) -> None:
    objective.program.inputs.check_ids(batch.x)
    for i, (head, targets, weights) in enumerate(zip(objective.heads, *batch[1:3], strict=True)):
        if isinstance(weights, np.ndarray) and not (np.isfinite(weights) & (weights >= 0)).all():
            raise BadValueError("weights must be finite, and not negative.")
        head.check(lambda i=i: objective.output_shapes(state, shapes)[i], targets, weights)  # type: ignore[misc]


def check(objective: Objective, state: ModelState, batch: Batch, rows: int) -> None:
    """Raise on a host id, label or weight out of range. `rows` is the size of one step's batch."""
    shapes = objective.program.inputs.stand_ins(batch.x, rows)
    size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(batch))
    length = max(1, _CHECKED_BYTES * batch.rows // max(size, 1))
    if length >= batch.rows:
        return _check_piece(objective, state, batch, shapes)
    for start in range(0, batch.rows, length):
        try:
            _check_piece(
                objective,
                state,
                jax.tree.map(lambda a, at=start: a[at : at + length], batch),
                shapes,
            )
        except NNKitError as error:
            raise type(error)(f"Counting from row {start}: {error}") from None
    return None


def narrow(objective: Objective, batch: Batch) -> Batch:
    """Host arrays in dtypes that reach the device unchanged."""

    def each(label: str, tree: Any, dtype: Any) -> Any:
        def one(a: Any) -> Any:
            wanted = dtype if a.dtype.itemsize > 4 else None
            return narrowed(label, a, wanted) if isinstance(a, np.ndarray) else a

        return jax.tree.map(one, tree)

    targets = tuple(
        each("y", y, head.target_dtype)
        for head, y in zip(objective.heads, batch.targets, strict=True)
    )
    return Batch(
        objective.program.inputs.narrowed(batch.x),
        targets,
        each("weights", batch.weights, np.float64),
        batch.real,
    )
