"""Operations on each element alone."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nnkit.export.onnx.rules.nodes import in_jax, node, nodes
from nnkit.export.onnx.tensors import Tensor, broadcast, cast, computable
from nnkit.export.onnx.translator import Operation, Rule, Translator
from nnkit.functional.arrays import wide

_SAME_NAMES = """
    abs acos acosh add asin asinh atan atanh ceil cos cosh erf exp floor log mul neg pow sign sin
    sinh sqrt sub tan tanh
""".split()
_COMPARISONS = {
    "eq": "Equal",
    "ge": "GreaterOrEqual",
    "gt": "Greater",
    "le": "LessOrEqual",
    "lt": "Less",
}
_UNCHANGED = """
    copy device_put name optimization_barrier reshard sharding_constraint stage stop_gradient
""".split()
_ERFC_TERMS = 5  # for six digits from 2 on


def _arithmetic(name: str) -> Rule:
    def rule(translator: Translator, operation: Operation) -> Tensor:
        builder = translator.builder
        dtype = computable(operation.dtype)
        operands = [cast(builder, operand, dtype) for operand in operation.operands]
        return broadcast(builder, name, operands, operation.shape, dtype)

    return rule


def _comparison(name: str) -> Rule:
    def rule(translator: Translator, operation: Operation) -> Tensor:
        builder = translator.builder
        operands = [cast(builder, each, computable(each.dtype)) for each in operation.operands]
        return broadcast(builder, name, operands, operation.shape, operation.dtype)

    return rule


def _logical(name: str) -> Rule:
    def rule(translator: Translator, operation: Operation) -> Tensor:
        full = name if operation.dtype == bool else f"Bitwise{name}"
        builder = translator.builder
        return broadcast(builder, full, operation.operands, operation.shape, operation.dtype)

    return rule


def _limit(name: str) -> Rule:
    """Max or Min. With a constant it is Relu or Clip, which runtimes join to a convolution."""

    def rule(translator: Translator, operation: Operation) -> Tensor | Sequence[Tensor]:
        x, limit = sorted(operation.operands, key=lambda operand: not operand.axes)
        is_constant = not limit.axes and limit.number is not None and not math.isnan(limit.number)
        if operation.dtype.kind != "f" or not is_constant:
            return _arithmetic(name)(translator, operation)
        builder = translator.builder
        if name == "Max" and limit.number == 0:
            return broadcast(builder, "Relu", [x], operation.shape, x.dtype)
        other = translator.constant(math.inf if name == "Max" else -math.inf, x.dtype)
        limits = [limit, other] if name == "Max" else [other, limit]
        return broadcast(builder, "Clip", [x, *limits], operation.shape, x.dtype)

    return rule


def _select(translator: Translator, operation: Operation) -> Tensor | Sequence[Tensor]:
    which, *cases = operation.operands
    if which.dtype != bool or len(cases) != 2:
        return translator.call(_select_by_number, operation.operands)
    builder = translator.builder
    dtype = computable(operation.dtype)
    if_false, if_true = (cast(builder, case, dtype) for case in cases)
    return broadcast(builder, "Where", [which, if_true, if_false], operation.shape, dtype)


def _select_by_number(which: Array, chosen: Array, *others: Array) -> Array:
    for number, case in enumerate(others, start=1):
        chosen = jnp.where(which >= number, case, chosen)
    return chosen


def _divide(translator: Translator, operation: Operation) -> Tensor | Sequence[Tensor]:
    if operation.dtype.kind == "f":
        return broadcast(
            translator.builder, "Div", operation.operands, operation.shape, operation.dtype
        )
    return translator.call(_whole_quotient, operation.operands)


def _whole_quotient(x: Array, y: Array) -> Array:
    """As in XLA, a divisor of zero sets every bit. In a runtime it would end the run."""
    x, y = jnp.broadcast_arrays(x, y)
    return jnp.where(y == 0, ~jnp.zeros((), x.dtype), node("Div", x, jnp.where(y == 0, 1, y)))


def _remainder(x: Array, y: Array) -> Array:
    x, y = jnp.broadcast_arrays(x, y)
    return node("Mod", x, y, fmod=1) if x.dtype.kind == "f" else x - y * lax.div(x, y)


def _round(x: Array, *, rounding_method: lax.RoundingMethod) -> Array:
    nearest = node("Round", x)
    if rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN:
        return nearest
    return jnp.where(jnp.abs(x - nearest) == 0.5, x + 0.5 * jnp.sign(x), nearest)


def _integer_power(x: Array, *, y: int) -> Array:
    if x.dtype.kind == "f" and abs(y) > 3:
        return lax.pow(x, jnp.asarray(y, x.dtype))
    product = reduce(lax.mul, [x] * abs(y)) if y else jnp.ones_like(x)
    return 1 / product if y < 0 else product


def _log1p(x: Array) -> Array:
    """The last factor makes up for what the sum rounds away."""
    total = 1 + x
    is_plain = (total == 1) | (total == jnp.inf)
    return jnp.where(is_plain, x, jnp.log(total) * (x / (total - 1)))


def _erfc(x: Array) -> Array:
    """`1 - erf` has no digits left in the tail, where a continued fraction takes over."""
    twice_squared = 2 * jnp.square(x)
    fraction = twice_squared + (4 * _ERFC_TERMS + 1)
    for n in range(_ERFC_TERMS, 0, -1):
        fraction = twice_squared + (4 * n - 3) - (2 * n - 1) * 2 * n / fraction
    tail = jnp.exp(-jnp.square(x)) * (2 / math.sqrt(math.pi)) * jnp.minimum(x, 100) / fraction
    return jnp.where(x > 2, tail, 1 - lax.erf(x))


def _convert(translator: Translator, operation: Operation) -> Sequence[Tensor]:
    if operation.operands[0].dtype.kind != "f" or operation.dtype.kind not in "iu":
        return operation.operands
    return translator.call(partial(_saturated, dtype=operation.dtype), operation.operands)


def _saturated(x: Array, dtype: np.dtype) -> Array:
    """As in XLA, a float stops at the limits of an integer dtype, and NaN gives 0."""
    x = wide(x)
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    within = jnp.where(jnp.isnan(x), 0, jnp.maximum(x, float(low)))
    (whole,) = nodes("Identity", [within], [jax.ShapeDtypeStruct(x.shape, dtype)])
    return jnp.where(x >= float(high), dtype.type(high), whole)


def _atan2(y: Array, x: Array) -> Array:
    slope = jnp.where(jnp.abs(y) == jnp.abs(x), jnp.sign(y), y / jnp.abs(x))  # 0 / 0, inf / inf
    angle = jnp.arctan(slope)
    is_below = (y < 0) | (1 / y < 0)
    return jnp.where(x < 0, jnp.where(is_below, -math.pi, math.pi) - angle, angle)


def _shifted_right(x: Array, bits: Array) -> Array:
    """Rounding down in two steps keeps each divisor within the dtype."""
    bits = jnp.minimum(bits, np.iinfo(x.dtype).bits)
    half = bits // 2
    return x // _two_to(half) // _two_to(bits - half)


def _two_to(bits: Array) -> Array:
    """Zero once the bit has left the dtype."""
    powers = [1 << bit for bit in range(np.iinfo(bits.dtype).bits)]
    table = np.array([*powers, 0], np.uint64).astype(bits.dtype)
    return jnp.take(table, bits, mode="clip")


def _shifted_right_with_zeros(x: Array, bits: Array) -> Array:
    kept = _two_to(np.iinfo(x.dtype).bits - jnp.minimum(bits, np.iinfo(x.dtype).bits)) - 1
    return _shifted_right(x, bits) & kept


_FORMULAS: dict[str, Callable[..., Array]] = {
    "atan2": _atan2,
    "cbrt": lambda x: jnp.sign(x) * jnp.abs(x) ** (1 / 3),
    "clamp": lambda low, x, high: jnp.minimum(jnp.maximum(x, low), high),
    "cospi": lambda x: jnp.cos(math.pi * x),
    "erfc": _erfc,
    "exp2": lambda x: 2.0**x,
    "expm1": lambda x: jnp.tanh(x / 2) * (jnp.exp(x) + 1),  # which is exact near zero
    "fma": lambda x, y, z: x * y + z,
    "fmuladd": lambda x, y, z: x * y + z,
    "is_finite": lambda x: jnp.abs(x) < jnp.inf,
    "log1p": _log1p,
    "log2": lambda x: jnp.log(x) / math.log(2),
    # ONNX Runtime's Sigmoid is right to 1e-7 only, so small probabilities would be 0.
    "logistic": lambda x: 1 / (1 + jnp.exp(-x)),
    "ne": lambda x, y: ~(x == y),
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "polynomial": lambda x, *factors: reduce(
        lambda y, factor: y * x + factor, factors[::-1], jnp.zeros_like(x)
    ),
    "rem": _remainder,
    "rsqrt": lambda x: 1 / jnp.sqrt(x),
    "shift_left": lambda x, bits: x * _two_to(bits),
    "shift_right_arithmetic": _shifted_right,
    "shift_right_logical": _shifted_right_with_zeros,
    "sinpi": lambda x: jnp.sin(math.pi * x),
    "square": lambda x: x * x,
}


def _formula(function: Callable[..., Array]) -> Rule:
    return lambda translator, operation: translator.call(function, operation.operands)


RULES: dict[str, Rule] = {
    **{name: _arithmetic(name.title()) for name in _SAME_NAMES},
    **{name: _comparison(theirs) for name, theirs in _COMPARISONS.items()},
    **{name: _logical(name.title()) for name in ("and", "not", "or", "xor")},
    **{name: _formula(function) for name, function in _FORMULAS.items()},
    **dict.fromkeys(_UNCHANGED, lambda _, operation: operation.operands),
    "add_any": _arithmetic("Add"),
    "convert_element_type": _convert,
    "div": _divide,
    "integer_pow": in_jax(_integer_power),
    "max": _limit("Max"),
    "min": _limit("Min"),
    "round": in_jax(_round),
    "select_n": _select,
}
