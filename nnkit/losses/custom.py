"""Calling a custom loss or metric so that it pairs each prediction with its own target.

Predictions `(n, 1)` minus targets `(n,)` are `(n, n)`. But a function may be written for just those
shapes, or compare all pairs on purpose. So it is traced, and its arguments gain or lose a last axis
of size one only where it would fail, or broadcast the rows of one against the rows of another.
"""

import itertools
import math
import numbers
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var

from nnkit.errors import BadTypeError, BadValueError
from nnkit.functional.arrays import describe, wide

Shape = tuple[int, ...]
_TRIAL_ROWS = 132  # few axes have this size, and rows can be taken in twos, threes or fours
_BROADCASTING = (
    "add and atan2 div eq ge gt le lt max min mul ne or pow rem select_n sub xor".split()
)


class LossInputs(NamedTuple):
    """What a loss or metric is called on. Each is an array, a tree of arrays, or None."""

    predictions: object
    targets: object
    weights: object

    @property
    def rows(self) -> int:
        """The size of the batch. The targets are asked first, as an output may have no such axis."""
        shapes = map(np.shape, jax.tree.leaves((self.targets, self)))
        return next((shape[0] for shape in shapes if shape), 0)

    def with_rows(self, rows: int) -> "LossInputs":
        """Their shapes and dtypes at another batch size."""

        def resized(leaf: Array) -> jax.ShapeDtypeStruct:
            shape = (rows, *leaf.shape[1:]) if leaf.shape[:1] == (self.rows,) else leaf.shape
            dtype = jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)
            return jax.ShapeDtypeStruct(shape, dtype)

        return jax.tree.map(resized, self)


CustomFunction = Callable[[LossInputs], Any]


class _Traced(NamedTuple):
    """What a `BatchTrace` knows of one variable."""

    sources: frozenset[int] = frozenset()  # the numbers of the inputs whose rows reach it
    transposed: bool = False  # if so, its batch axis is where the function's author wants it
    pooled: bool = False  # whether it depends on a reduction over the batch
    batch_axes: tuple[int, ...] = ()
    size: int = 0


class BatchTrace:
    """What a jaxpr does with the batch axis, which is found by its size: no other axis has `rows`."""

    def __init__(self, program: ClosedJaxpr, rows: int) -> None:
        self.rows = rows
        self.shapes = [getattr(value, "shape", ()) for value in program.out_avals]
        self.crossed: set[int] = set()  # the inputs whose rows are broadcast against other rows
        self.displaced = False  # two inputs meet, and the batch is not first in both
        self.has_pairs = False  # some array has the batch axis twice
        self.poolings = 0  # how often the batch axis is reduced away
        inputs = [_Traced(frozenset([index])) for index in range(len(program.in_avals))]
        results = self._follow(program.jaxpr, inputs)
        self.uses_pooled = any(value.pooled for value in results)  # a statistic of the batch
        self.only_pooled = self.uses_pooled and not any(value.sources for value in results)

    def _with_shape(self, variable: object, value: _Traced) -> _Traced:
        shape = getattr(getattr(variable, "aval", None), "shape", ())
        batch_axes = tuple(axis for axis, size in enumerate(shape) if size == self.rows)
        self.has_pairs |= len(batch_axes) > 1
        return value._replace(batch_axes=batch_axes, size=math.prod(shape))

    def _follow(self, program: Jaxpr, inputs: Sequence[_Traced]) -> list[_Traced]:
        # The body of a branch or a loop takes the last operands of its equation.
        pairs = zip(reversed(program.invars), reversed(inputs), strict=False)
        values = {variable: self._with_shape(variable, value) for variable, value in pairs}

        def read(variable: object) -> _Traced:
            known = values.get(variable) if isinstance(variable, Var) else None
            return known or self._with_shape(variable, _Traced())

        for equation in program.eqns:
            results = self._results(equation, [read(variable) for variable in equation.invars])
            values.update(zip(equation.outvars, results, strict=True))
        return [read(variable) for variable in program.outvars]

    def _results(self, equation: JaxprEqn, operands: Sequence[_Traced]) -> list[_Traced]:
        name = equation.primitive.name
        parameters = [getattr(item, "jaxpr", item) for item in jax.tree.leaves(equation.params)]
        bodies = [self._follow(body, operands) for body in parameters if isinstance(body, Jaxpr)]
        sources = frozenset[int]().union(*(operand.sources for operand in operands))
        transposed = name == "transpose" or any(operand.transposed for operand in operands)
        joined = _Traced(sources, transposed, any(operand.pooled for operand in operands))
        results = [self._with_shape(variable, joined) for variable in equation.outvars]
        if name == "jit":
            inner = zip(results, bodies[0], strict=True)
            return [a._replace(sources=b.sources, pooled=b.pooled) for a, b in inner]
        batched = [operand for operand in operands if len(operand.batch_axes) == 1]
        if name == "broadcast_in_dim" and batched:
            # `jnp.where` spreads its operands before they meet. Along a new axis they only repeat.
            axis = equation.params["broadcast_dimensions"][batched[0].batch_axes[0]]
            return [results[0]._replace(batch_axes=(axis,))]
        rows = [a for a in operands if a.sources and a.batch_axes and not bodies]
        loses_rows = rows and results and not any(result.batch_axes for result in results)
        if loses_rows and (name == "dot_general" or results[0].size * self.rows <= rows[0].size):
            self.poolings += 1
            return [result._replace(sources=frozenset(), pooled=True) for result in results]
        meeting = [operand for operand in batched if not operand.transposed]
        if name in _BROADCASTING and len({operand.sources for operand in meeting}) > 1:
            axes = {operand.batch_axes[0] for operand in meeting}
            self.crossed |= sources if len(axes) > 1 else set()
            self.displaced |= axes != {0}
        return results


def _try_trace(function: CustomFunction, inputs: LossInputs, rows: int) -> BatchTrace | None:
    """A trace of the function at this batch size, or None if it fails there."""
    try:  # JAX finds earlier traces by the function's identity, so it gets a new function
        program = jax.make_jaxpr(lambda given: function(given))(inputs.with_rows(rows))
    except Exception:  # an error that matters comes again from the real call
        return None
    return BatchTrace(program, rows)


def _needs_rank_promotion(function: CustomFunction, inputs: LossInputs, rows: int) -> bool:
    """Whether the function works only by lining up the last axes of arrays of unequal rank."""
    works = _try_trace(function, inputs, rows) is not None
    with jax.numpy_rank_promotion("raise"):
        return works and _try_trace(function, inputs, rows) is None


def _reshapings(inputs: LossInputs, crossed: Collection[int]) -> list[dict[int, Shape]]:
    """The ways to add or drop a last axis of size one, each as new shapes by the leaves' numbers.

    A way changes the leaves that are `crossed`, or all, or the targets, or the predictions. Adding
    is tried before dropping, since the function may reduce that axis.
    """
    shapes = [leaf.shape for leaf in jax.tree.leaves(inputs[:2])]
    batched = {at: shape for at, shape in enumerate(shapes) if shape[:1] == (inputs.rows,)}
    has_matrix = any(len(shape) > 1 for shape in batched.values())
    longer = {
        at: (*shape, 1)
        for at, shape in batched.items()
        if (*shape, 1) in shapes or (at in crossed and has_matrix and len(shape) == 1)
    }
    shorter = {at: shape[:-1] for at, shape in batched.items() if shape[1:][-1:] == (1,)}
    predictions = range(len(jax.tree.leaves(inputs.predictions)))
    ways = [
        {at: shape for at, shape in changes.items() if at in chosen}
        for changes in (longer, shorter)
        for chosen in (crossed, batched, batched.keys() - predictions, predictions)
    ]
    return [way for at, way in enumerate(ways) if way and way not in ways[:at]]


def align_shapes(
    name: str, function: CustomFunction, inputs: LossInputs, batch_first: bool
) -> tuple[LossInputs, BatchTrace | None]:
    """The inputs in shapes that let `function` pair their rows, and its trace on such shapes.

    `batch_first` says that the function returns one array, with an entry for each row.
    """
    arrays, structure = jax.tree.flatten(inputs)
    if not all(isinstance(array, jax.Array | np.ndarray) for array in arrays):
        return inputs, None
    taken = {0, 1, *(size for array in arrays for size in array.shape[1:])}
    unused = next(n for n in itertools.count(_TRIAL_ROWS, 12) if n not in {*taken, inputs.rows})
    given = None
    for rows in (n for n in (unused, inputs.rows) if n not in taken):  # it may need the real size
        given = _try_trace(function, inputs, rows)
        if given and not given.crossed:
            return inputs, given
        for shapes in _reshapings(inputs, given.crossed if given else ()):
            leaves = [array.reshape(shapes.get(at, array.shape)) for at, array in enumerate(arrays)]
            reshaped = jax.tree.unflatten(structure, leaves)
            trace = _try_trace(function, reshaped, rows)
            if not trace or trace.displaced or (given and trace.poolings > given.poolings):
                continue
            if not batch_first or [shape[:1] for shape in trace.shapes] == [(rows,)]:
                return reshaped, trace
        if given:
            # `p[:, None] - t` of equal ranks, reduced to a value for each row, is on purpose.
            is_square = any(shape.count(rows) > 1 for shape in given.shapes)
            if not is_square and len({arrays[at].ndim for at in given.crossed}) == 1:
                return inputs, given
            break
    # A function that lines the batch up with another axis still works on one row.
    sizes = [given.rows] if given else [inputs.rows, 1]
    if any(_needs_rank_promotion(function, inputs, rows) for rows in sizes):
        raise BadValueError(
            f"{name} broadcasts the batch axis against another axis, which would mix examples. It "
            f"got predictions {describe(inputs.predictions)} and targets "
            f"{describe(inputs.targets)}. Give what it combines one rank, as with "
            "targets[:, None]; to compare all pairs, write p[:, None] - t[None]."
        )
    return inputs, given


def _keeps_batch_axis(trace: BatchTrace | None, result: object, inputs: LossInputs) -> bool | None:
    """Whether the result changes shape with the batch size, or None if that is not known."""
    if trace is None or trace.rows == inputs.rows:
        return None
    return trace.shapes != [np.shape(leaf) for leaf in jax.tree.leaves(result)]


def call_unreduced(name: str, function: CustomFunction, inputs: LossInputs) -> Array:
    """Call a plain function, which must give one or more values for each example."""
    inputs, trace = align_shapes(name, function, inputs, batch_first=True)
    values = function(inputs)
    shape: Shape = getattr(values, "shape", ())
    repeats_one_figure = trace and trace.only_pooled and not trace.has_pairs
    if not shape or repeats_one_figure or _keeps_batch_axis(trace, values, inputs) is False:
        raise BadValueError(
            f"{name} must return unreduced values, one or more for each example, and got "
            f"{describe(values)}. If it reduces over the batch axis, its figure depends on "
            'batch_size. nnkit takes the mean: from one of nk.losses, ask for reduction="none". '
            "A metric of the whole data is made with nk.metrics.metric or nk.metrics.on_host, and a "
            "loss of a whole batch goes in objective=."
        )
    batch_first = trace.shapes[0][:1] == (trace.rows,) if trace else shape[:1] == (inputs.rows,)
    if inputs.weights is not None and not batch_first:
        raise BadValueError(
            f"To be weighed, {name} must return unreduced values with the batch first, got "
            f"{describe(values)} for {inputs.rows} rows."
        )
    return wide(values)


def call_for_sums(name: str, function: CustomFunction, inputs: LossInputs) -> object:
    """Call a function under `nk.metrics.metric`, which must give arrays that add up over batches."""
    inputs, trace = align_shapes(name, function, inputs, batch_first=False)
    sums = function(inputs)
    numeric = jax.Array | np.ndarray | np.generic | numbers.Number
    if not all(isinstance(leaf, numeric) for leaf in jax.tree.leaves(sums)) or sums is None:
        raise BadTypeError(
            f"{name} must return arrays that add up over batches, got {describe(sums)}."
        )
    if _keeps_batch_axis(trace, sums, inputs):
        raise BadValueError(
            f"{name} returns {describe(sums)}, which keep the batch axis, so the values of different "
            "examples would be added together. Sum over that axis, or use nk.metrics.on_host."
        )
    return sums
