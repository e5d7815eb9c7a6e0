"""Calling a loss or metric that nnkit did not write, on arguments whose rows it pairs.

Predictions `(n, 1)` minus targets `(n,)` are `(n, n)`. But a function may be written for just those
shapes, or compare all pairs on purpose. So it is traced, and its arguments gain or lose a last axis
of size one only where it would fail, or broadcast the rows of one against the rows of another.
"""

import itertools
import numbers
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from nnkit.errors import BadTypeError, BadValueError
from nnkit.functional.arrays import describe, wide
from nnkit.losses.row_flow import RowFlow

Shape = tuple[int, ...]
_TRIAL_ROWS = 132  # few axes have this size, and rows can be taken in twos, threes or fours


class Arguments(NamedTuple):
    """Each is an array, a tree of arrays, or None."""

    predictions: object
    targets: object
    weights: object

    @property
    def rows(self) -> int:
        """The size of the batch. Some outputs of a model may have no such axis."""
        shapes = map(np.shape, jax.tree.leaves((self.targets, self)))
        return next((shape[0] for shape in shapes if shape), 0)

    def with_rows(self, rows: int) -> "Arguments":
        """Their shapes and dtypes at another batch size."""

        def resized(leaf: Array) -> jax.ShapeDtypeStruct:
            shape = (rows, *leaf.shape[1:]) if leaf.shape[:1] == (self.rows,) else leaf.shape
            dtype = jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)
            return jax.ShapeDtypeStruct(shape, dtype)

        return jax.tree.map(resized, self)


Scoring = Callable[[Arguments], Any]


def _trial(function: Scoring, arguments: Arguments, rows: int) -> RowFlow | None:
    """A trace of the function at this batch size, or None if it fails there."""
    try:  # JAX finds earlier traces by the function's identity, so it gets a new function
        program = jax.make_jaxpr(lambda given: function(given))(arguments.with_rows(rows))
    except Exception:  # an error that matters comes again from the real call
        return None
    return RowFlow(program, rows)


def _promotes_ranks(function: Scoring, arguments: Arguments, rows: int) -> bool:
    """Whether the function works only by lining up the last axes of arrays of unequal rank."""
    works = _trial(function, arguments, rows) is not None
    with jax.numpy_rank_promotion("raise"):
        return works and _trial(function, arguments, rows) is None


def _reshapings(arguments: Arguments, crossed: Collection[int]) -> list[dict[int, Shape]]:
    """New shapes for some leaves: those that are `crossed`, all, the targets or the predictions.

    A last axis of size one is rather added than dropped, since the function may reduce it.
    """
    shapes = [leaf.shape for leaf in jax.tree.leaves(arguments[:2])]
    batched = {at: shape for at, shape in enumerate(shapes) if shape[:1] == (arguments.rows,)}
    has_table = any(len(shape) > 1 for shape in batched.values())
    longer = {
        at: (*shape, 1)
        for at, shape in batched.items()
        if (*shape, 1) in shapes or (at in crossed and has_table and len(shape) == 1)
    }
    shorter = {at: shape[:-1] for at, shape in batched.items() if shape[1:][-1:] == (1,)}
    outputs = range(len(jax.tree.leaves(arguments.predictions)))
    options = [
        {at: shape for at, shape in changes.items() if at in chosen}
        for changes in (longer, shorter)
        for chosen in (crossed, batched, batched.keys() - outputs, outputs)
    ]
    return [new for at, new in enumerate(options) if new and new not in options[:at]]


def aligned(
    name: str, function: Scoring, arguments: Arguments, batch_first: bool
) -> tuple[Arguments, RowFlow | None]:
    """The arguments in shapes that let `function` pair their rows, and its trace on such shapes.

    `batch_first` says that the function returns one array, with an entry for each row.
    """
    arrays, structure = jax.tree.flatten(arguments)
    if not all(isinstance(array, jax.Array | np.ndarray) for array in arrays):
        return arguments, None
    taken = {0, 1, *(size for array in arrays for size in array.shape[1:])}
    unused = next(n for n in itertools.count(_TRIAL_ROWS, 12) if n not in {*taken, arguments.rows})
    given = None
    for rows in (n for n in (unused, arguments.rows) if n not in taken):  # it may need the real one
        given = _trial(function, arguments, rows)
        if given and not given.crossed:
            return arguments, given
        for shapes in _reshapings(arguments, given.crossed if given else ()):
            leaves = [a.reshape(shapes.get(at, a.shape)) for at, a in enumerate(arrays)]
            flow = _trial(function, jax.tree.unflatten(structure, leaves), rows)
            if not flow or flow.displaced or (given and flow.poolings > given.poolings):
                continue
            if not batch_first or [shape[:1] for shape in flow.shapes] == [(rows,)]:
                return jax.tree.unflatten(structure, leaves), flow
        if given:
            # `p[:, None] - t` of equal ranks, reduced to a value for each row, is meant.
            is_square = any(shape.count(rows) > 1 for shape in given.shapes)
            if not is_square and len({arrays[at].ndim for at in given.crossed}) == 1:
                return arguments, given
            break
    # A function that lines the batch up with another axis still works on one row.
    sizes = [given.rows] if given else [arguments.rows, 1]
    if any(_promotes_ranks(function, arguments, rows) for rows in sizes):
        raise BadValueError(
            f"{name} broadcasts the batch axis against another axis, which would mix examples. It "
            f"got predictions {describe(arguments.predictions)} and targets "
            f"{describe(arguments.targets)}. Give what it combines one rank, as with "
            "targets[:, None]; to compare all pairs, write p[:, None] - t[None]."
        )
    return arguments, given


def _keeps_the_batch(flow: RowFlow | None, result: object, arguments: Arguments) -> bool | None:
    """Whether the result changes shape with the batch size, or None if that is not known."""
    if flow is None or flow.rows == arguments.rows:
        return None
    return flow.shapes != [np.shape(leaf) for leaf in jax.tree.leaves(result)]


def unreduced(name: str, function: Scoring, arguments: Arguments) -> Array:
    """The values of a plain function, which has one or more for each example."""
    arguments, flow = aligned(name, function, arguments, batch_first=True)
    values = function(arguments)
    shape: Shape = getattr(values, "shape", ())
    is_repeated = flow and flow.is_pooled and not flow.has_pairs
    if not shape or is_repeated or _keeps_the_batch(flow, values, arguments) is False:
        raise BadValueError(
            f"{name} must return unreduced values, one or more for each example, and got "
            f"{describe(values)}. If it reduces over the batch axis, its figure depends on "
            'batch_size. nnkit takes the mean: from one of nk.losses, ask for reduction="none". '
            "A metric of the whole data is made with nk.metrics.metric or nk.metrics.on_host, and a "
            "loss of a whole batch goes in objective=."
        )
    is_first = flow.shapes[0][:1] == (flow.rows,) if flow else shape[:1] == (arguments.rows,)
    if arguments.weights is not None and not is_first:
        raise BadValueError(
            f"To be weighed, {name} must return unreduced values with the batch first, got "
            f"{describe(values)} for {arguments.rows} rows."
        )
    return wide(values)


def tallied(name: str, function: Scoring, arguments: Arguments) -> object:
    """The sums of a function that was given to `nk.metrics.metric`."""
    arguments, flow = aligned(name, function, arguments, batch_first=False)
    sums = function(arguments)
    numeric = jax.Array | np.ndarray | np.generic | numbers.Number
    if not all(isinstance(leaf, numeric) for leaf in jax.tree.leaves(sums)) or sums is None:
        raise BadTypeError(
            f"{name} must return arrays that add up over batches, got {describe(sums)}."
        )
    if _keeps_the_batch(flow, sums, arguments):
        raise BadValueError(
            f"{name} returns {describe(sums)}, which keep the batch axis, so the values of different "
            "examples would be added together. Sum over that axis, or use nk.metrics.on_host."
        )
    return sums
