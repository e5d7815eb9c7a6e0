"""Bit casts of 32 bits, in arithmetic: the opset has none, and JAX's special functions use them."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from nnkit.export.onnx.builder import UnsupportedError
from nnkit.export.onnx.rules.nodes import in_jax
from nnkit.export.onnx.translator import Rule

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
    digits = rest - jnp.maximum(exponent - 1, 0) * _UNIT
    size = jnp.where(rest > _INFINITY, np.nan, digits.astype(np.float32) / _UNIT * _power(exponent))
    return size * jnp.where(bits < 0, np.float32(-1), np.float32(1))


def _bit_cast(x: Array, *, new_dtype: np.dtype) -> Array:
    if x.dtype.itemsize != 4 or new_dtype.itemsize != 4:
        raise UnsupportedError(f"a bit cast from {x.dtype} to {new_dtype}")
    bits = _to_bits(x) if x.dtype == np.float32 else x.astype(np.int32)
    return _from_bits(bits) if new_dtype == np.float32 else bits


RULES: dict[str, Rule] = {"bitcast_convert_type": in_jax(_bit_cast)}
