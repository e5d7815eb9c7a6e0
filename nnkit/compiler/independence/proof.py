"""Proving from a function's jaxpr that it treats each index of one axis alike and independently.

The function is traced with a symbol for the size of that axis. So every array shows where the axis
is, and any use of the size or of an index shows as an operation. Each array then gets a
`Dependence` from those of its operands. An operation that acts along the axis, or that is not in
the tables here, makes that `_MIXED`. So does Python code that tests the size, which no operation shows.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum
from typing import Any, cast

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from nnkit.compiler.independence.size_tests import size_tests
from nnkit.compiler.jaxprs import as_jaxpr, body_of
from nnkit.functional.arrays import is_floating

Shape = tuple[int, ...]
Parameters = Mapping[str, Any]

# These give a sum over the axis if all their operands are such sums.
_LINEAR = """
    add add_any broadcast_in_dim concatenate copy neg reduce_sum reshape slice squeeze stack sub
    transpose
""".split()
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


def _window_axes(parameters: Parameters, _: int, rank: int) -> Iterable[int]:
    sizes = zip(parameters["window_dimensions"], parameters["padding"], strict=True)
    return [axis for axis, (size, pads) in enumerate(sizes) if size > 1 or any(pads)]


def _gather_axes(parameters: Parameters, operand: int, rank: int) -> Iterable[int]:
    numbers = parameters["dimension_numbers"]
    return [rank - 1] if operand else [*numbers.start_index_map, *numbers.collapsed_slice_dims]


def _scatter_axes(parameters: Parameters, operand: int, rank: int) -> Iterable[int]:
    numbers = parameters["dimension_numbers"]
    indexed = [*numbers.scatter_dims_to_operand_dims, *numbers.inserted_window_dims]
    return [indexed, range(rank), set(range(rank)) - set(numbers.update_window_dims)][operand]


def _conv_axes(parameters: Parameters, operand: int, rank: int) -> Iterable[int]:
    keeps_batch = operand == 0 and parameters["batch_group_count"] == 1
    return parameters["dimension_numbers"].lhs_spec[1:] if keeps_batch else range(rank)


# The axes along which an operation acts, from its parameters and an operand's number and rank.
# One that changes an axis's size, such as a slice, needs no more: its result has lost the axis.
_ACTS_ALONG: dict[str, Callable[[Parameters, int, int], Iterable[int]]] = {
    **dict.fromkeys(_ALONG_NO_AXIS, lambda *_: ()),
    **dict.fromkeys(_REDUCTIONS, lambda parameters, *_: parameters["axes"]),
    **dict.fromkeys(
        ["cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum", "top_k"],
        lambda parameters, _, rank: [parameters.get("axis", -1) % rank],
    ),
    **dict.fromkeys(["reduce_window_max", "reduce_window_min", "reduce_window_sum"], _window_axes),
    **dict.fromkeys(_SCATTERS, _scatter_axes),
    "conv_general_dilated": _conv_axes,
    "dot_general": lambda parameters, operand, _: parameters["dimension_numbers"][0][operand],
    "fft": lambda parameters, _, rank: range(rank - len(parameters["fft_lengths"]), rank),
    "gather": _gather_axes,
    "pad": lambda parameters, *_: [i for i, a in enumerate(parameters["padding_config"]) if any(a)],
    "rev": lambda parameters, *_: parameters["dimensions"],
    "sort": lambda parameters, *_: [parameters["dimension"]],
}


class _Case(Enum):
    CONSTANT = "depends neither on the axis's values nor on its size"
    UNIFORM = "has the axis, and is the same at each index"
    SUMMED = "a sum over the axis, of terms that are independent"
    MIXED = "nothing is known"


# How an array depends on the axis: one of these cases, or an integer if each index has a part of its
# own. That is 1, unless a reshape has merged the axis with axes before it: then it is their size.
Dependence = _Case | int
_CONSTANT, _UNIFORM, _SUMMED, _MIXED = _Case
_INDEPENDENT = 1


def _shape(atom: Var | Literal) -> Shape:
    return tuple(getattr(atom.aval, "shape", ()))


def _symbolic_axes(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if jax.export.is_symbolic_dim(size)]


def _joined(deps: Iterable[Dependence]) -> Dependence:
    """The dependence of an elementwise function of arrays that have these."""
    varying = set(deps) - {_CONSTANT}
    if _SUMMED in varying:
        return _MIXED
    distinct = varying - {_UNIFORM} or varying
    return _MIXED if len(distinct) > 1 else next(iter(distinct), _CONSTANT)


def _stays_summed(equation: JaxprEqn, deps: list[Dependence]) -> bool:
    """Whether an operation on sums gives a sum."""
    name = equation.primitive.name
    if _symbolic_axes(_shape(equation.outvars[0])):
        return False
    if name == "convert_element_type":
        return is_floating(equation.params["new_dtype"])
    if name in ("mul", "div") and deps == [_SUMMED, _CONSTANT]:
        return name == "mul" or is_floating(equation.outvars[0].aval.dtype)  # type: ignore[attr-defined]
    if name == "mul":
        return deps == [_CONSTANT, _SUMMED]
    return name in _LINEAR and set(deps) == {_SUMMED}


def _sums(equation: JaxprEqn) -> bool:
    """Whether an operation sums over the axis. A product must pair the same index of both operands."""
    free = [_symbolic_axes(_shape(atom)) for atom in equation.invars]
    if equation.primitive.name == "dot_general":
        pairs = zip(*equation.params["dimension_numbers"][0], strict=True)
        return any(free == [[left], [right]] for left, right in pairs)
    is_sum = equation.primitive.name == "reduce_sum"
    return is_sum and len(free[0]) == 1 and free[0][0] in equation.params["axes"]


class _Proof:
    """Follows the axis, whose size is the symbol `size`, through a jaxpr."""

    def __init__(self, size: int, differentiated: bool) -> None:
        self._size = size
        self._differentiated = differentiated

    def _reshaped(self, before: Shape, after: Shape, dep: Dependence) -> Dependence:
        """A reshape passes if the axis ends up within one axis, alone or merged with others."""
        if not isinstance(dep, int):
            return dep
        if len(axes := _symbolic_axes(after)) != 1:
            return _MIXED
        ahead = math.prod(before[: _symbolic_axes(before)[0]]) * dep
        outer, rest = divmod(ahead, max(math.prod(after[: axes[0]]), 1))
        merged = after[axes[0]] // self._size
        return outer if outer and not rest and merged % outer == 0 else _MIXED

    def _operation(self, equation: JaxprEqn, deps: list[Dependence]) -> Dependence:
        """The dependence of the results of an operation that calls no other jaxpr."""
        name, parameters = equation.primitive.name, equation.params
        shapes = [_shape(atom) for atom in equation.invars]
        results = [_shape(var) for var in equation.outvars]
        if _SUMMED in deps:
            return _SUMMED if _stays_summed(equation, deps) else _MIXED
        dep = _joined(deps)
        if dep not in (_CONSTANT, _MIXED) and _sums(equation):
            return _SUMMED
        if dep is _CONSTANT:
            if not any(map(jax.export.is_symbolic_dim, jax.tree.leaves([results, parameters]))):
                return dep
            axes = _symbolic_axes(results[0])
            spreads = name in ("broadcast_in_dim", "iota")
            uniform = spreads and len(axes) == 1 and parameters.get("dimension") not in axes
            return _UNIFORM if uniform else _MIXED
        if name == "reshape" and parameters["dimensions"] is None:
            return self._reshaped(shapes[0], results[0], dep)
        if dep is _MIXED or name not in _ACTS_ALONG:
            return _MIXED
        for operand, shape in enumerate(shapes):
            if set(_symbolic_axes(shape)) & set(_ACTS_ALONG[name](parameters, operand, len(shape))):
                return _MIXED
        # Each result must have the axis, once, with the size that it has in the operands.
        sizes = {tuple(shape[axis] for axis in _symbolic_axes(shape)) for shape in shapes} - {()}
        sizes |= {tuple(shape[axis] for axis in _symbolic_axes(shape)) for shape in results}
        return dep if [len(free) for free in sizes] == [1] else _MIXED

    def _scan(self, equation: JaxprEqn, deps: list[Dependence]) -> list[Dependence]:
        """A scan passes if it runs along another axis, and no array has the two merged."""
        body = as_jaxpr(equation.params["jaxpr"])
        outside = [bool(_symbolic_axes(_shape(atom))) for atom in equation.invars]
        inside = [bool(_symbolic_axes(_shape(var))) for var in body.invars]
        plain = (_CONSTANT, _UNIFORM, _INDEPENDENT)
        if outside == inside and all(dep in plain for dep in deps):
            results = self.follow(body, [_INDEPENDENT if free else _CONSTANT for free in inside])
            fixed = not jax.export.is_symbolic_dim(equation.params["length"])
            if fixed and all(dep in plain for dep in results):
                return [dep if dep is _CONSTANT else _INDEPENDENT for dep in results]
        return [_MIXED] * len(equation.outvars)

    def _equation(self, equation: JaxprEqn, deps: list[Dependence]) -> list[Dependence]:
        name = equation.primitive.name
        if self._differentiated and name in ("custom_vjp_call", "custom_lin"):
            return [_MIXED] * len(equation.outvars)  # the rule is not in the trace
        if (body := body_of(equation)) is not None:
            return self.follow(body, deps)
        if name == "cond" and deps[0] is _CONSTANT:
            branches = [
                self.follow(as_jaxpr(body), deps[1:]) for body in equation.params["branches"]
            ]
            return [_joined(choices) for choices in zip(*branches, strict=True)]
        if name == "optimization_barrier":
            return deps
        if name == "scan":
            return self._scan(equation, deps)
        return [self._operation(equation, deps)] * len(equation.outvars)

    def follow(self, jaxpr: Jaxpr, given: Sequence[Dependence]) -> list[Dependence]:
        """The dependence of each of a jaxpr's results, from those of its arguments."""
        known = dict(zip(jaxpr.invars, given, strict=True))

        def of(atom: Var | Literal) -> Dependence:
            return _CONSTANT if isinstance(atom, Literal) else known.get(atom, _CONSTANT)

        for equation in jaxpr.eqns:
            results = self._equation(equation, [of(atom) for atom in equation.invars])
            known.update(zip(equation.outvars, results, strict=True))
        return [of(atom) for atom in jaxpr.outvars]


def _results(
    function: Callable[..., object],
    arrays: Sequence[jax.ShapeDtypeStruct],
    axis: int,
    differentiated: bool,
) -> list[tuple[Dependence, bool]]:
    """The dependence of each result, and whether that result has the axis at position `axis`."""
    (size,) = jax.export.symbolic_shape("size")
    free = [a.update(shape=(*a.shape[:axis], size, *a.shape[axis + 1 :])) for a in arrays]
    try:
        with size_tests() as tests:
            traced = jax.make_jaxpr(function)(*free)
    except Exception:  # it works on real sizes, so it needs to know this one
        return [(_MIXED, False)]
    if tests.exact or tests.zeros or traced.effects:  # a callback would see the padding
        return [(_MIXED, False)]
    deps = _Proof(cast(int, size), differentiated).follow(
        traced.jaxpr, [_INDEPENDENT] * len(arrays)
    )
    in_place = [_shape(atom)[axis : axis + 1] == (size,) for atom in traced.jaxpr.outvars]
    return list(zip(deps, in_place, strict=True))


def is_independent(
    function: Callable[..., object],
    arrays: Sequence[jax.ShapeDtypeStruct],
    axis: int,
    differentiated: bool = False,
) -> bool:
    """Whether it is proved that `function(*arrays)` treats the indices of `axis` independently.

    Every array has that axis. A result has it in the same place, or does not depend on it at all.
    If the function is to be `differentiated`, it may hold no reverse-mode rule.
    """
    return all(
        dep is _CONSTANT or (in_place and dep in (_INDEPENDENT, _UNIFORM))
        for dep, in_place in _results(function, arrays, axis, differentiated)
    )


def is_additive(
    function: Callable[..., object], arrays: Sequence[jax.ShapeDtypeStruct], axis: int
) -> bool:
    """Whether it is proved that each result is the sum of those for any parts of `axis`."""
    return all(dep is _SUMMED for dep, _ in _results(function, arrays, axis, False))
