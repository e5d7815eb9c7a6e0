"""Proving from a traced function that it treats each index of one axis alike and alone.

The function is traced with a symbol for the size of that axis. So every array shows where the
axis is, and any use of the size or of an index shows as an operation. The proof then fails for
whatever comes from an operation that acts along the axis, or that it does not know.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum
from typing import Any, cast

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from nnkit.compiler.jaxprs import body_of, opened

Parameters = Mapping[str, Any]
Shape = tuple[int, ...]


class _Mark(Enum):
    CONSTANT = "depends neither on the axis's values nor on its size"
    UNIFORM = "has the axis, and is the same at each index"
    MIXED = "nothing is known"


# An array that follows the axis has a number: a reshape may merge the axis with those around it,
# and this is the size of those before it.
Mark = _Mark | int

_ALONG_NO_AXIS = """
    abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi
    bessel_i0e bessel_i1e bitcast_convert_type broadcast_in_dim cbrt ceil clamp clz complex
    concatenate conj convert_element_type copy cos cosh cospi digamma div dynamic_slice
    dynamic_update_slice eq eq_to erf erf_inv erfc exp exp2 exp2m1 expm1 floor fma fmuladd ge gt
    igamma igammac imag integer_pow is_finite le le_to lgamma log log1p log2 log2p1 logistic lt
    lt_to max min mul name ne neg nextafter not one_minus_square or platform_index polygamma
    polynomial population_count pow real reduce_precision rem round rsqrt select_n shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh sinpi slice split sqrt square squeeze
    stack stage stop_gradient sub tan tanh tanpi tile transpose unstack xor
""".split()
_REDUCTIONS = """
    argmax argmin reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum reduce_xor
""".split()
_SCATTERS = "scatter scatter-add scatter-max scatter-min scatter-mul scatter-sub".split()


def _windowed(parameters: Parameters, _: int, rank: int) -> Iterable[int]:
    sizes = zip(parameters["window_dimensions"], parameters["padding"], strict=True)
    return [axis for axis, (size, pads) in enumerate(sizes) if size > 1 or any(pads)]


def _gathered(parameters: Parameters, operand: int, rank: int) -> Iterable[int]:
    numbers = parameters["dimension_numbers"]
    return [rank - 1] if operand else [*numbers.start_index_map, *numbers.collapsed_slice_dims]


def _scattered(parameters: Parameters, operand: int, rank: int) -> Iterable[int]:
    numbers = parameters["dimension_numbers"]
    indexed = [*numbers.scatter_dims_to_operand_dims, *numbers.inserted_window_dims]
    return [indexed, range(rank), set(range(rank)) - set(numbers.update_window_dims)][operand]


def _convolved(parameters: Parameters, operand: int, rank: int) -> Iterable[int]:
    apart = operand == 0 and parameters["batch_group_count"] == 1
    return parameters["dimension_numbers"].lhs_spec[1:] if apart else range(rank)


# The axes along which an operation acts, from its parameters and an operand's number and rank.
# One that changes an axis's size, such as a slice, needs no more: its result has lost the axis.
_ACTS_ALONG: dict[str, Callable[[Parameters, int, int], Iterable[int]]] = {
    **dict.fromkeys(_ALONG_NO_AXIS, lambda *_: ()),
    **dict.fromkeys(_REDUCTIONS, lambda parameters, *_: parameters["axes"]),
    **dict.fromkeys(
        ["cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum", "top_k"],
        lambda parameters, _, rank: [parameters.get("axis", -1) % rank],
    ),
    **dict.fromkeys(["reduce_window_max", "reduce_window_min", "reduce_window_sum"], _windowed),
    **dict.fromkeys(_SCATTERS, _scattered),
    "conv_general_dilated": _convolved,
    "dot_general": lambda parameters, operand, _: parameters["dimension_numbers"][0][operand],
    "fft": lambda parameters, _, rank: range(rank - len(parameters["fft_lengths"]), rank),
    "gather": _gathered,
    "pad": lambda parameters, *_: [i for i, a in enumerate(parameters["padding_config"]) if any(a)],
    "rev": lambda parameters, *_: parameters["dimensions"],
    "sort": lambda parameters, *_: [parameters["dimension"]],
}


def _shape(atom: Var | Literal) -> Shape:
    return tuple(getattr(atom.aval, "shape", ()))


def _free_axes(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if jax.export.is_symbolic_dim(size)]


def _joined(marks: Iterable[Mark]) -> Mark:
    """The mark of what is made of arrays with these marks, index by index."""
    kinds = set(marks) - {_Mark.CONSTANT}
    following = kinds - {_Mark.UNIFORM} or kinds
    return _Mark.MIXED if len(following) > 1 else next(iter(following), _Mark.CONSTANT)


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
        mark = _joined(marks)
        if mark is _Mark.CONSTANT:
            if not any(map(jax.export.is_symbolic_dim, jax.tree.leaves([results, parameters]))):
                return mark
            axes = _free_axes(results[0])
            spreads = name == "broadcast_in_dim" or name == "iota"
            uniform = spreads and len(axes) == 1 and parameters.get("dimension") not in axes
            return _Mark.UNIFORM if uniform else _Mark.MIXED
        if name == "reshape" and parameters["dimensions"] is None:
            return self._reshaped(shapes[0], results[0], mark)
        if mark is _Mark.MIXED or name not in _ACTS_ALONG:
            return _Mark.MIXED
        for operand, shape in enumerate(shapes):
            if set(_free_axes(shape)) & set(_ACTS_ALONG[name](parameters, operand, len(shape))):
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
    (size,) = jax.export.symbolic_shape("size")
    free = [a.update(shape=(*a.shape[:axis], size, *a.shape[axis + 1 :])) for a in arrays]
    try:
        traced = jax.make_jaxpr(function)(*free)
    except Exception:  # it works on real sizes, so it needs to know this one
        return False
    if traced.effects:  # a callback would see the padding
        return False
    marks = _Proof(cast(int, size), differentiated).marks(traced.jaxpr, [1] * len(arrays))
    for atom, mark in zip(traced.jaxpr.outvars, marks, strict=True):
        in_place = _shape(atom)[axis : axis + 1] == (size,) and mark in (1, _Mark.UNIFORM)
        if not (in_place or mark is _Mark.CONSTANT):
            return False
    return True
