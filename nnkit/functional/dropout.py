"""The kinds of dropout. A rate lies in [0, 1); an invalid traced rate gives NaN."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from nnkit import checks
from nnkit.functional.arrays import floating, wide, wide_dtype, with_min_rank
from nnkit.functional.random import keep_mask, typed_key

_SELU_MINIMUM = -1.7580993408473766


def checked_rate(rate: ArrayLike, dtype: DTypeLike, name: str = "rate") -> Array:
    """A rate for values of `dtype`. An invalid one raises or, if it is traced, becomes NaN."""
    if not (isinstance(rate, jax.core.Tracer) and rate.ndim == 0 and rate.dtype != bool):
        return jnp.asarray(checks.rate(rate, name), wide_dtype(dtype))
    rate = jnp.asarray(rate, wide_dtype(dtype))
    return jnp.where((rate >= 0) & (rate < 1), rate, jnp.nan)


def _sample(key: Array, x: Array, rate: ArrayLike, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """A dropout mask of this `shape`, and the probability with which it keeps an element."""
    rate = checked_rate(rate, x.dtype)
    return keep_mask(typed_key(key), shape, rate), 1 - rate


def _dropout(key: Array, x: Array, rate: ArrayLike, shape: tuple[int, ...]) -> Array:
    keep, keep_rate = _sample(key, x, rate, shape)
    return (jnp.where(keep, wide(x), 0) * (1 / keep_rate)).astype(x.dtype)


def _alpha_dropout(key: Array, x: Array, rate: ArrayLike, shape: tuple[int, ...]) -> Array:
    keep, keep_rate = _sample(key, x, rate, shape)
    gain = jax.lax.rsqrt(keep_rate * (1 + (1 - keep_rate) * _SELU_MINIMUM**2))
    dropped = jnp.where(keep, wide(x), _SELU_MINIMUM)
    return (gain * (dropped - (1 - keep_rate) * _SELU_MINIMUM)).astype(x.dtype)


def _channel_mask_shape(x: Array) -> tuple[int, ...]:
    with_min_rank(x, 2, "(batch, ..., channels)")
    return (x.shape[0], *[1] * (x.ndim - 2), x.shape[-1])


def dropout(key: Array, x: ArrayLike, rate: ArrayLike) -> Array:
    """Zero each element with probability `rate`, and divide the rest by `1 - rate`.

    >>> sorted(set(F.dropout(jax.random.key(0), jnp.ones(100), 0.5).tolist()))
    [0.0, 2.0]
    """
    x = floating(x)
    return _dropout(key, x, rate, x.shape)


def spatial_dropout(key: Array, x: ArrayLike, rate: ArrayLike) -> Array:
    """`dropout` of whole channels, with one draw for each example and channel."""
    x = floating(x)
    return _dropout(key, x, rate, _channel_mask_shape(x))


def drop_path(key: Array, x: ArrayLike, rate: ArrayLike) -> Array:
    """`dropout` of whole examples: stochastic depth, when it ends a residual branch."""
    x = with_min_rank(floating(x), 1, "(batch, ...)")
    return _dropout(key, x, rate, (x.shape[0], *[1] * (x.ndim - 1)))


def alpha_dropout(key: Array, x: ArrayLike, rate: ArrayLike) -> Array:
    """Dropout for SELU networks, which keeps zero mean and unit variance."""
    x = floating(x)
    return _alpha_dropout(key, x, rate, x.shape)


def feature_alpha_dropout(key: Array, x: ArrayLike, rate: ArrayLike) -> Array:
    """`alpha_dropout` of whole channels."""
    x = floating(x)
    return _alpha_dropout(key, x, rate, _channel_mask_shape(x))
