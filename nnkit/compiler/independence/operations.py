"""What the proof knows of JAX's operations. It fails on any other."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

Parameters = Mapping[str, Any]

# A sum over the axis stays one through these, if all their operands are such sums.
LINEAR = """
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
ACTS_ALONG: dict[str, Callable[[Parameters, int, int], Iterable[int]]] = {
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
