"""Proving from a traced function that it treats each index of one axis alike and alone.

The function is traced with a symbol for the size of that axis. So every array shows where the
axis is, and any use of the size or of an index shows as an operation. The proof then fails for
whatever comes from an operation that acts along the axis, or that it does not know.
It fails too where Python code tests the size, which no operation shows.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from enum import Enum
from typing import cast

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from nnkit.compiler.independence.operations import ACTS_ALONG, LINEAR
from nnkit.compiler.independence.size_tests import size_tests
from nnkit.compiler.jaxprs import body_of, opened
from nnkit.functional.arrays import is_floating

Shape = tuple[int, ...]


class _Mark(Enum):
    CONSTANT = "depends neither on the axis's values nor on its size"
    UNIFORM = "has the axis, and is the same at each index"
    SUMMED = "a sum over the axis, of what treats each index alike and alone"
    MIXED = "nothing is known"


# An array that follows the axis has a number: a reshape may merge the axis with those around it,
# and this is the size of those before it.
Mark = _Mark | int


def _shape(atom: Var | Literal) -> Shape:
    return tuple(getattr(atom.aval, "shape", ()))


def _free_axes(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if jax.export.is_symbolic_dim(size)]


def _joined(marks: Iterable[Mark]) -> Mark:
    """The mark of what is made of arrays with these marks, index by index."""
    kinds = set(marks) - {_Mark.CONSTANT}
    if _Mark.SUMMED in kinds:
        return _Mark.MIXED
    following = kinds - {_Mark.UNIFORM} or kinds
    return _Mark.MIXED if len(following) > 1 else next(iter(following), _Mark.CONSTANT)


def _stays_summed(equation: JaxprEqn, marks: list[Mark]) -> bool:
    """Whether an operation on sums gives a sum."""
    name = equation.primitive.name
    if _free_axes(_shape(equation.outvars[0])):
        return False
    if name == "convert_element_type":
        return is_floating(equation.params["new_dtype"])
    if name in ("mul", "div") and marks == [_Mark.SUMMED, _Mark.CONSTANT]:
        return name == "mul" or is_floating(equation.outvars[0].aval.dtype)  # type: ignore[attr-defined]
    if name == "mul":
        return marks == [_Mark.CONSTANT, _Mark.SUMMED]
    return name in LINEAR and set(marks) == {_Mark.SUMMED}


def _sums(equation: JaxprEqn) -> bool:
    """Whether it adds up over the axis. A product must pair the same index of both operands."""
    free = [_free_axes(_shape(atom)) for atom in equation.invars]
    if equation.primitive.name == "dot_general":
        pairs = zip(*equation.params["dimension_numbers"][0], strict=True)
        return any(free == [[left], [right]] for left, right in pairs)
    is_sum = equation.primitive.name == "reduce_sum"
    return is_sum and len(free[0]) == 1 and free[0][0] in equation.params["axes"]


class _Proof:
    def __init__(self, size: int, differentiated: bool) -> None:
        self._size = size
        self._differentiated = differentiated

    def _reshaped(self, before: Shape, after: Shape, mark: Mark) -> Mark:
        if not isinstance(mark, int):
            return mark
        if len(axes := _free_axes(after)) != 1:
            return _Mark.MIXED
        ahead = math.prod(before[: _free_axes(before)[0]]) * mark
        outer, rest = divmod(ahead, max(math.prod(after[: axes[0]]), 1))
        merged = after[axes[0]] // self._size
        return outer if outer and not rest and merged % outer == 0 else _Mark.MIXED

    def _operation(self, equation: JaxprEqn, marks: list[Mark]) -> Mark:
        name, parameters = equation.primitive.name, equation.params
        shapes = [_shape(atom) for atom in equation.invars]
        results = [_shape(var) for var in equation.outvars]
        if _Mark.SUMMED in marks:
            return _Mark.SUMMED if _stays_summed(equation, marks) else _Mark.MIXED
        mark = _joined(marks)
        if mark not in (_Mark.CONSTANT, _Mark.MIXED) and _sums(equation):
            return _Mark.SUMMED
        if mark is _Mark.CONSTANT:
            if not any(map(jax.export.is_symbolic_dim, jax.tree.leaves([results, parameters]))):
                return mark
            axes = _free_axes(results[0])
            spreads = name == "broadcast_in_dim" or name == "iota"
            uniform = spreads and len(axes) == 1 and parameters.get("dimension") not in axes
            return _Mark.UNIFORM if uniform else _Mark.MIXED
        if name == "reshape" and parameters["dimensions"] is None:
            return self._reshaped(shapes[0], results[0], mark)
        if mark is _Mark.MIXED or name not in ACTS_ALONG:
            return _Mark.MIXED
        for operand, shape in enumerate(shapes):
            if set(_free_axes(shape)) & set(ACTS_ALONG[name](parameters, operand, len(shape))):
                return _Mark.MIXED
        sizes = {tuple(shape[axis] for axis in _free_axes(shape)) for shape in shapes} - {()}
        sizes |= {tuple(shape[axis] for axis in _free_axes(shape)) for shape in results}
        return mark if [len(free) for free in sizes] == [1] else _Mark.MIXED

    def _scan(self, equation: JaxprEqn, marks: list[Mark]) -> list[Mark]:
        """A loop over another axis, in which no array has this one merged with any."""
        body = opened(equation.params["jaxpr"])
        outside = [bool(_free_axes(_shape(atom))) for atom in equation.invars]
        inside = [bool(_free_axes(_shape(var))) for var in body.invars]
        plain = (_Mark.CONSTANT, _Mark.UNIFORM, 1)
        if outside == inside and all(mark in plain for mark in marks):
            results = self.marks(body, [1 if free else _Mark.CONSTANT for free in inside])
            fixed = not jax.export.is_symbolic_dim(equation.params["length"])
            if fixed and all(mark in plain for mark in results):
                return [mark if mark is _Mark.CONSTANT else 1 for mark in results]
        return [_Mark.MIXED] * len(equation.outvars)

    def _equation(self, equation: JaxprEqn, marks: list[Mark]) -> list[Mark]:
        name = equation.primitive.name
        if self._differentiated and name in ("custom_vjp_call", "custom_lin"):
            return [_Mark.MIXED] * len(equation.outvars)  # the rule is not in the trace
        if (body := body_of(equation)) is not None:
            return self.marks(body, marks)
        if name == "cond" and marks[0] is _Mark.CONSTANT:
            branches = [self.marks(opened(body), marks[1:]) for body in equation.params["branches"]]
            return [_joined(choices) for choices in zip(*branches, strict=True)]
        if name == "optimization_barrier":
            return marks
        if name == "scan":
            return self._scan(equation, marks)
        return [self._operation(equation, marks)] * len(equation.outvars)

    def marks(self, jaxpr: Jaxpr, given: Sequence[Mark]) -> list[Mark]:
        """The marks of a program's results, from those of its arguments."""
        known = dict(zip(jaxpr.invars, given, strict=True))

        def mark(atom: Var | Literal) -> Mark:
            return _Mark.CONSTANT if isinstance(atom, Literal) else known.get(atom, _Mark.CONSTANT)

        for equation in jaxpr.eqns:
            results = self._equation(equation, [mark(atom) for atom in equation.invars])
            known.update(zip(equation.outvars, results, strict=True))
        return [mark(atom) for atom in jaxpr.outvars]


def _results(
    function: Callable[..., object],
    arrays: Sequence[jax.ShapeDtypeStruct],
    axis: int,
    differentiated: bool,
) -> list[tuple[Mark, bool]]:
    """The mark of each result, and whether that has the axis in its place."""
    (size,) = jax.export.symbolic_shape("size")
    free = [a.update(shape=(*a.shape[:axis], size, *a.shape[axis + 1 :])) for a in arrays]
    try:
        with size_tests() as tests:
            traced = jax.make_jaxpr(function)(*free)
    except Exception:  # it works on real sizes, so it needs to know this one
        return [(_Mark.MIXED, False)]
    if tests.exact or tests.zeros or traced.effects:  # a callback would see the padding
        return [(_Mark.MIXED, False)]
    marks = _Proof(cast(int, size), differentiated).marks(traced.jaxpr, [1] * len(arrays))
    in_place = [_shape(atom)[axis : axis + 1] == (size,) for atom in traced.jaxpr.outvars]
    return list(zip(marks, in_place, strict=True))


def treats_apart(
    function: Callable[..., object],
    arrays: Sequence[jax.ShapeDtypeStruct],
    axis: int,
    differentiated: bool = False,
) -> bool:
    """Whether it is proved that each result of `function(*arrays)` keeps the indices of `axis` apart.

    Every array has that axis. A result has it in the same place, or does not depend on it at all.
    If the function is to be `differentiated`, it may hold no reverse-mode rule.
    """
    return all(
        mark is _Mark.CONSTANT or (in_place and mark in (1, _Mark.UNIFORM))
        for mark, in_place in _results(function, arrays, axis, differentiated)
    )


def adds_up(
    function: Callable[..., object], arrays: Sequence[jax.ShapeDtypeStruct], axis: int
) -> bool:
    """Whether it is proved that each result is the sum of those for any parts of `axis`."""
    return all(mark is _Mark.SUMMED for mark, _ in _results(function, arrays, axis, False))
