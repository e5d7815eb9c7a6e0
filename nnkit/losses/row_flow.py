"""What a traced loss or metric does with the batch axis of its arguments."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var

_REDUCTIONS = ("reduce_sum", "reduce_prod", "reduce_max", "reduce_min")


class _Value(NamedTuple):
    shape: tuple[int, ...]
    batch_axes: tuple[int, ...]
    sources: frozenset[str]  # the arguments that it depends on
    transposed: bool  # if so, its batch axis is where the function's author wants it


@dataclass
class RowFlow:
    """What happens to the rows of a batch, whose size `rows` is that of no other axis."""

    rows: int
    crossed: bool = False  # each row of one argument is broadcast against each row of another
    displaced: bool = False  # two arguments meet, and the batch is not first in both
    poolings: int = 0  # how often something is reduced over its first batch axis

    @staticmethod
    def of(program: ClosedJaxpr, sources: Sequence[str], rows: int) -> "RowFlow":
        """`sources` names the argument that each of the program's inputs is a leaf of."""
        flow = RowFlow(rows)
        inputs = [
            flow._value(variable, frozenset([source]))
            for variable, source in zip(program.jaxpr.invars, sources, strict=True)
        ]
        flow._follow(program.jaxpr, inputs)
        return flow

    def _value(self, variable: object, sources: frozenset[str], transposed: bool = False) -> _Value:
        shape = getattr(getattr(variable, "aval", None), "shape", ())
        batch_axes = tuple(axis for axis, size in enumerate(shape) if size == self.rows)
        return _Value(shape, batch_axes, sources, transposed)

    def _follow(self, program: Jaxpr, inputs: Sequence[_Value]) -> None:
        values: dict[Var, _Value] = {}
        # A branch or a loop takes the last operands of its equation.
        for variable, given in zip(reversed(program.invars), reversed(inputs), strict=False):
            values[variable] = self._value(variable, given.sources, given.transposed)

        def read(variable: object) -> _Value:
            if isinstance(variable, Var) and variable in values:
                return values[variable]
            return self._value(variable, frozenset())

        for equation in program.eqns:
            operands = [read(variable) for variable in equation.invars]
            results = self._results(equation, operands)
            values.update(zip(equation.outvars, results, strict=True))
            bodies = list(_bodies(equation))
            for body in bodies:
                self._follow(body, operands)
            if results and not bodies:
                self._note(equation, operands, results[0])

    def _results(self, equation: JaxprEqn, operands: Sequence[_Value]) -> list[_Value]:
        name = equation.primitive.name
        sources = frozenset[str]().union(*(operand.sources for operand in operands))
        transposed = name == "transpose" or any(operand.transposed for operand in operands)
        results = [self._value(variable, sources, transposed) for variable in equation.outvars]
        if name == "broadcast_in_dim" and len(operands[0].batch_axes) == 1:
            # `jnp.where` spreads its operands before they meet. Along a new axis they only repeat.
            axis = equation.params["broadcast_dimensions"][operands[0].batch_axes[0]]
            return [results[0]._replace(batch_axes=(axis,))]
        return results

    def _note(self, equation: JaxprEqn, operands: Sequence[_Value], result: _Value) -> None:
        if equation.primitive.name in _REDUCTIONS:
            [operand] = operands
            if operand.sources and operand.batch_axes:
                self.poolings += operand.batch_axes[0] in equation.params["axes"]
        batched = [operand for operand in operands if len(operand.batch_axes) == 1]
        meeting = [operand for operand in batched if not operand.transposed]
        if len({operand.sources for operand in meeting}) > 1 and _broadcasts(operands, result):
            axes = {operand.batch_axes[0] for operand in meeting}
            self.crossed |= len(axes) > 1
            self.displaced |= axes != {0}


def _bodies(equation: JaxprEqn) -> Iterator[Jaxpr]:
    for parameter in equation.params.values():
        for item in parameter if isinstance(parameter, tuple) else [parameter]:
            body = getattr(item, "jaxpr", item)
            if isinstance(body, Jaxpr):
                yield body


def _broadcasts(operands: Sequence[_Value], result: _Value) -> bool:
    """Whether the result has the shape that an elementwise operation would give."""
    try:
        return np.broadcast_shapes(*(operand.shape for operand in operands)) == result.shape
    except ValueError:
        return False
