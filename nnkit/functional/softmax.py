"""Softmax and log-softmax. `jax.nn`'s give NaN for infinite and for wholly hidden rows."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from nnkit import checks
from nnkit.errors import BadValueError
from nnkit.functional.arrays import boolean, floating, ratio, wide
from nnkit.functional.derivatives import with_reverse_rule
from nnkit.functional.kernels.forms import kernel
from nnkit.functional.kernels.standard import Standard

Axes = tuple[int, ...]


def below(x: Array, top: Array) -> Array:
    """`x` less its maximum `top`. An infinite maximum gives the limit."""
    return jnp.where(x == jnp.inf, 0, x - jnp.where(top == -jnp.inf, 0, top))


def shifted(x: Array, axes: Axes) -> Array:
    """`x` less its maximum, in at least float32."""
    x = wide(x)
    return below(x, jax.lax.stop_gradient(jnp.max(x, axes, keepdims=True, initial=-jnp.inf)))


def log_total(logits: Array, axes: Axes) -> Array:
    """The log-sum-exp of shifted logits, and zero for a row with nothing in it."""
    total = jnp.exp(logits).sum(axes, keepdims=True)
    return jnp.log(jnp.where(total == 0, 1, total))


def _softmax(axes: Axes, x: Array) -> Array:
    powers = jnp.exp(shifted(x, axes))
    return ratio(powers, powers.sum(axes, keepdims=True)).astype(x.dtype)


def _softmax_backward(axes: Axes, y: Array, cotangent: Array) -> tuple[Array]:
    weighted = jnp.where(y == 0, 0, wide(cotangent)) * wide(y)
    return ((weighted - wide(y) * weighted.sum(axes, keepdims=True)).astype(y.dtype),)


def _log_softmax(axes: Axes, x: Array) -> Array:
    logits = shifted(x, axes)
    return (logits - log_total(logits, axes)).astype(x.dtype)


def _log_softmax_backward(axes: Axes, y: Array, cotangent: Array) -> tuple[Array]:
    cotangent = wide(cotangent)
    gradient = cotangent - jnp.exp(wide(y)) * cotangent.sum(axes, keepdims=True)
    empty = jnp.all(y == -jnp.inf, axes, keepdims=True)
    return (jnp.where(empty, 0, gradient).astype(y.dtype),)


_ruled_softmax = with_reverse_rule(
    _softmax, lambda axes, x: (y := _softmax(axes, x), y), _softmax_backward
)
_ruled_log_softmax = with_reverse_rule(
    _log_softmax, lambda axes, x: (y := _log_softmax(axes, x), y), _log_softmax_backward
)
_standard_softmax = kernel(_ruled_softmax, standard=Standard.SOFTMAX)


def _hide(x: Array, where: ArrayLike | None) -> Array:
    if where is None:
        return x
    where = boolean(where, "where")
    sizes = zip(where.shape[::-1], x.shape[::-1], strict=False)
    if where.ndim > x.ndim or any(size not in (1, full) for size, full in sizes):
        raise BadValueError(f"where, of shape {where.shape}, does not broadcast to {x.shape}.")
    return jnp.where(jnp.broadcast_to(where, x.shape), x, -jnp.inf)


def softmax(x: ArrayLike, axis: checks.Axis = -1, *, where: ArrayLike | None = None) -> Array:
    """`exp(x) / sum(exp(x))` over `axis`: an int, a tuple, or None for all axes.

    Entries where `where` is False get zero, whatever they hold. Unlike in PyTorch, a row with
    nothing left gives zeros, and `+inf` takes all the mass.

    >>> F.softmax(jnp.array([1.0, 1.0, 9.0]), where=jnp.array([True, True, False])).tolist()
    [0.5, 0.5, 0.0]
    """
    x = floating(x)
    return _standard_softmax(checks.axes(axis, x.ndim), _hide(x, where))


def log_softmax(x: ArrayLike, axis: checks.Axis = -1, *, where: ArrayLike | None = None) -> Array:
    """`x - log(sum(exp(x)))`: the logarithm of `softmax`, so `-inf` where that is zero."""
    x = floating(x)
    return _hide(_ruled_log_softmax(checks.axes(axis, x.ndim), _hide(x, where)), where)
