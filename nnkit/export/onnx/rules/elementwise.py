"""Rules for elementwise operations, and formulas for those that ONNX lacks."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nnkit.export.onnx.builder import LazyTensor, NoRuleError, compute_dtype
from nnkit.export.onnx.translator import (
    Operation,
    Results,
    Rule,
    Translator,
    jax_rule,
    onnx_node,
    onnx_nodes,
)
from nnkit.functional.arrays import wide

_SAME_NAME_IN_ONNX = """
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
_IDENTITIES = """
    copy device_put name optimization_barrier reshard sharding_constraint stage stop_gradient
""".split()
_ERFC_TERMS = 5  # for six digits from 2 on


def _arithmetic(op_type: str, g: Translator, op: Operation) -> LazyTensor:
    dtype = compute_dtype(op.dtype)
    return g.elementwise(op_type, [g.convert(x, dtype) for x in op.operands], op.shape, dtype)


def _comparison(op_type: str, g: Translator, op: Operation) -> LazyTensor:
    return g.elementwise(op_type, list(map(g.convert, op.operands)), op.shape, op.dtype)


def _logical(op_type: str, g: Translator, op: Operation) -> LazyTensor:
    prefix = "" if op.dtype == bool else "Bitwise"
    return g.elementwise(prefix + op_type, op.operands, op.shape, op.dtype)


def _min_or_max(op_type: str, g: Translator, op: Operation) -> LazyTensor:
    """Max or Min. With a constant it is Relu or Clip, which runtimes fuse with a convolution."""
    x, limit = sorted(op.operands, key=lambda operand: not operand.axes)
    is_constant = not limit.axes and limit.scalar is not None and not math.isnan(limit.scalar)
    if op.dtype.kind != "f" or not is_constant:
        return _arithmetic(op_type, g, op)
    if op_type == "Max" and limit.scalar == 0:
        return g.elementwise("Relu", [x], op.shape, x.dtype)
    other = g.constant(math.inf if op_type == "Max" else -math.inf, x.dtype)
    limits = [limit, other] if op_type == "Max" else [other, limit]
    return g.elementwise("Clip", [x, *limits], op.shape, x.dtype)


def _select(g: Translator, op: Operation) -> Results:
    which, *cases = op.operands
    if which.dtype != bool or len(cases) != 2:
        return g.call(_select_by_index, op.operands)
    dtype = compute_dtype(op.dtype)
    if_false, if_true = (g.convert(case, dtype) for case in cases)
    return g.elementwise("Where", [which, if_true, if_false], op.shape, dtype)


def _select_by_index(which: Array, chosen: Array, *others: Array) -> Array:
    for number, case in enumerate(others, start=1):
        chosen = jnp.where(which >= number, case, chosen)
    return chosen


def _divide(g: Translator, op: Operation) -> Results:
    if op.dtype.kind == "f":
        return _arithmetic("Div", g, op)
    return g.call(_integer_divide, op.operands)


def _integer_divide(x: Array, y: Array) -> Array:
    """As in XLA, a divisor of zero sets every bit. In a runtime it would end the run."""
    x, y = jnp.broadcast_arrays(x, y)
    return jnp.where(y == 0, ~jnp.zeros((), x.dtype), onnx_node("Div", x, jnp.where(y == 0, 1, y)))


def _remainder(x: Array, y: Array) -> Array:
    x, y = jnp.broadcast_arrays(x, y)
    return onnx_node("Mod", x, y, fmod=1) if x.dtype.kind == "f" else x - y * lax.div(x, y)


def _round(x: Array, *, rounding_method: lax.RoundingMethod) -> Array:
    nearest = onnx_node("Round", x)
    if rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN:
        return nearest
    return jnp.where(jnp.abs(x - nearest) == 0.5, x + 0.5 * jnp.sign(x), nearest)


def _integer_power(x: Array, *, y: int) -> Array:
    if x.dtype.kind == "f" and abs(y) > 3:
        return lax.pow(x, jnp.asarray(y, x.dtype))
    product = reduce(lax.mul, [x] * abs(y)) if y else jnp.ones_like(x)
    return 1 / product if y < 0 else product


def _log1p(x: Array) -> Array:
    """`log(1 + x)`, times a factor that makes up for what the sum rounds away."""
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


def _convert(g: Translator, op: Operation) -> Sequence[LazyTensor]:
    if op.operands[0].dtype.kind != "f" or op.dtype.kind not in "iu":
        return op.operands
    return g.call(partial(_saturating_cast, dtype=op.dtype), op.operands)


def _saturating_cast(x: Array, dtype: np.dtype) -> Array:
    """As in XLA, a float stops at the limits of an integer dtype, and NaN gives 0."""
    x = wide(x)
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    within = jnp.where(jnp.isnan(x), 0, jnp.maximum(x, float(low)))
    (integers,) = onnx_nodes("Identity", [within], [jax.ShapeDtypeStruct(x.shape, dtype)])
    return jnp.where(x >= float(high), dtype.type(high), integers)


def _atan2(y: Array, x: Array) -> Array:
    slope = jnp.where(jnp.abs(y) == jnp.abs(x), jnp.sign(y), y / jnp.abs(x))  # 0 / 0, inf / inf
    angle = jnp.arctan(slope)
    is_below = (y < 0) | (1 / y < 0)
    return jnp.where(x < 0, jnp.where(is_below, -math.pi, math.pi) - angle, angle)


def _shift_right(x: Array, bits: Array) -> Array:
    """An arithmetic shift as two floor divisions, so that each divisor fits the dtype."""
    bits = jnp.minimum(bits, np.iinfo(x.dtype).bits)
    half = bits // 2
    return x // _power_of_two(half) // _power_of_two(bits - half)


def _power_of_two(bits: Array) -> Array:
    """`1 << bits`, which is zero once the bit has left the dtype."""
    powers = [1 << bit for bit in range(np.iinfo(bits.dtype).bits)]
    table = np.array([*powers, 0], np.uint64).astype(bits.dtype)
    return jnp.take(table, bits, mode="clip")


def _shift_right_logical(x: Array, bits: Array) -> Array:
    kept = _power_of_two(np.iinfo(x.dtype).bits - jnp.minimum(bits, np.iinfo(x.dtype).bits)) - 1
    return _shift_right(x, bits) & kept


# Bit casts of 32 bits, in arithmetic: the opset has none, and JAX's special functions use them.
_UNIT = 2**23  # the lowest bit of the exponent
_INFINITY = 255 * _UNIT
_NAN = _INFINITY + _UNIT // 2
_SIGN = np.int32(-(2**31))
# The power of two that each exponent stands for. Subnormal numbers have that of exponent 1.
_POWERS = np.array([2.0**-126, *2.0 ** np.arange(-126, 128), np.inf], np.float32)


def _power(exponent: Array) -> Array:
    return jnp.take(_POWERS, exponent, mode="clip")


def _to_bits(x: Array) -> Array:
    size = jnp.abs(x)
    guess = jnp.clip(jnp.log2(size) + 127, 1, 254).astype(np.int32)
    exponent = jnp.maximum(guess + (size >= _power(guess + 1)) - (size < _power(guess)), 1)
    bits = (exponent - 1) * _UNIT + (size / _power(exponent) * _UNIT).astype(np.int32)
    bits = jnp.where(jnp.isnan(x), _NAN, jnp.where(size == np.inf, _INFINITY, bits))
    return jnp.where((x < 0) | (1 / x < 0), bits | _SIGN, bits)


def _from_bits(bits: Array) -> Array:
    rest = bits & ~_SIGN
    exponent = rest // _UNIT
    mantissa = rest - jnp.maximum(exponent - 1, 0) * _UNIT
    size = jnp.where(
        rest > _INFINITY, np.nan, mantissa.astype(np.float32) / _UNIT * _power(exponent)
    )
    return size * jnp.where(bits < 0, np.float32(-1), np.float32(1))


def _bit_cast(x: Array, *, new_dtype: np.dtype) -> Array:
    if x.dtype.itemsize != 4 or new_dtype.itemsize != 4:
        raise NoRuleError(f"a bit cast from {x.dtype} to {new_dtype}")
    bits = _to_bits(x) if x.dtype == np.float32 else x.astype(np.int32)
    return _from_bits(bits) if new_dtype == np.float32 else bits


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
    "shift_left": lambda x, bits: x * _power_of_two(bits),
    "shift_right_arithmetic": _shift_right,
    "shift_right_logical": _shift_right_logical,
    "sinpi": lambda x: jnp.sin(math.pi * x),
    "square": lambda x: x * x,
}


def _formula(function: Callable[..., Array], g: Translator, op: Operation) -> Results:
    return g.call(function, op.operands)


RULES: dict[str, Rule] = {
    **{name: partial(_arithmetic, name.title()) for name in _SAME_NAME_IN_ONNX},
    **{name: partial(_comparison, op_type) for name, op_type in _COMPARISONS.items()},
    **{name: partial(_logical, name.title()) for name in ("and", "not", "or", "xor")},
    **{name: partial(_formula, function) for name, function in _FORMULAS.items()},
    **dict.fromkeys(_IDENTITIES, lambda _, op: op.operands),
    "add_any": partial(_arithmetic, "Add"),
    "bitcast_convert_type": jax_rule(_bit_cast),
    "convert_element_type": _convert,
    "div": _divide,
    "integer_pow": jax_rule(_integer_power),
    "max": partial(_min_or_max, "Max"),
    "min": partial(_min_or_max, "Min"),
    "round": jax_rule(_round),
    "select_n": _select,
}
