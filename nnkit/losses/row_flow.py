"""What a traced loss or metric does with the batch axis of its arguments."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var

_BROADCASTING = """
    add and atan2 div eq ge gt le lt max min mul ne or pow rem select_n sub xor
""".split()


class _Value(NamedTuple):
    sources: frozenset[int] = frozenset()  # the arguments whose rows reach it
    transposed: bool = False  # if so, its batch axis is where the function's author wants it
    pooled: bool = False  # whether it depends on a reduction over the batch
    batch_axes: tuple[int, ...] = ()
    size: int = 0


class RowFlow:
    """Follows the rows of a batch through a program. Their number is the size of no other axis."""

    def __init__(self, program: ClosedJaxpr, rows: int) -> None:
        self.rows = rows
        self.shapes = [getattr(value, "shape", ()) for value in program.out_avals]
        self.crossed: set[int] = set()  # arguments whose rows are broadcast against other rows
        self.displaced = False  # two arguments meet, and the batch is not first in both
        self.has_pairs = False  # some array has the batch axis twice
        self.poolings = 0  # how often the batch axis is reduced away
        inputs = [_Value(frozenset([at])) for at in range(len(program.in_avals))]
        results = self._follow(program.jaxpr, inputs)
        self.uses_pooled = any(value.pooled for value in results)
        self.is_pooled = self.uses_pooled and not any(value.sources for value in results)

    def _shaped(self, variable: object, value: _Value) -> _Value:
        shape = getattr(getattr(variable, "aval", None), "shape", ())
        batch_axes = tuple(axis for axis, size in enumerate(shape) if size == self.rows)
        self.has_pairs |= len(batch_axes) > 1
        return value._replace(batch_axes=batch_axes, size=math.prod(shape))

    def _follow(self, program: Jaxpr, inputs: Sequence[_Value]) -> list[_Value]:
        # A branch or a loop takes the last operands of its equation.
        pairs = zip(reversed(program.invars), reversed(inputs), strict=False)
        values = {variable: self._shaped(variable, value) for variable, value in pairs}

        def read(variable: object) -> _Value:
            known = values.get(variable) if isinstance(variable, Var) else None
            return known or self._shaped(variable, _Value())

        for equation in program.eqns:
            results = self._results(equation, [read(variable) for variable in equation.invars])
            values.update(zip(equation.outvars, results, strict=True))
        return [read(variable) for variable in program.outvars]

    def _results(self, equation: JaxprEqn, operands: Sequence[_Value]) -> list[_Value]:
        name = equation.primitive.name
        parameters = [getattr(item, "jaxpr", item) for item in jax.tree.leaves(equation.params)]
        bodies = [self._follow(body, operands) for body in parameters if isinstance(body, Jaxpr)]
        sources = frozenset[int]().union(*(operand.sources for operand in operands))
        transposed = name == "transpose" or any(operand.transposed for operand in operands)
        joined = _Value(sources, transposed, any(operand.pooled for operand in operands))
        results = [self._shaped(variable, joined) for variable in equation.outvars]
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
