"""Activations and softmax. At a kink, the gradient is PyTorch's."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from nnkit import checks
from nnkit.errors import BadValueError
from nnkit.functional.arrays import (
    Axes,
    boolean,
    broadcast_weight,
    broadcasts_to,
    floating,
    safe_divide,
    wide,
)
from nnkit.functional.derivatives import with_reverse_rule
from nnkit.functional.kernels.elementwise import GELU_BY_ERF, in_float32
from nnkit.functional.kernels.variants import Kernel


def relu(x: ArrayLike) -> Array:
    """`max(x, 0)`."""
    return jax.nn.relu(floating(x))


def relu6(x: ArrayLike) -> Array:
    """`min(max(x, 0), 6)`."""
    return jax.nn.relu6(floating(x))


def leaky_relu(x: ArrayLike, negative_slope: float = 0.01) -> Array:
    """`x` where positive, else `negative_slope * x`."""
    x = floating(x)
    return jnp.where(x > 0, x, checks.number("negative_slope", negative_slope) * x)


def prelu(x: ArrayLike, slope: ArrayLike) -> Array:
    """`x` where positive, else `slope * x`, with one slope for each channel."""
    x = floating(x)
    return jnp.where(x > 0, x, broadcast_weight("slope", slope, x) * x)


def elu(x: ArrayLike, alpha: float = 1.0) -> Array:
    """`x` where positive, else `alpha * (exp(x) - 1)`."""
    return jax.nn.elu(floating(x), checks.number("alpha", alpha))


def celu(x: ArrayLike, alpha: float = 1.0) -> Array:
    """`x` where positive, else `alpha * (exp(x / alpha) - 1)`."""
    alpha = checks.positive("alpha", alpha)
    return alpha * jax.nn.elu(floating(x) / alpha)


def selu(x: ArrayLike) -> Array:
    """`1.0507 * elu(x, 1.6733)`, which keeps zero mean and unit variance."""
    return jax.nn.selu(floating(x))


def _tanh_gelu(_: None, x: Array) -> Array:
    return jax.nn.gelu(x)


FLOAT32_GELU = in_float32(_tanh_gelu)
TANH_GELU = Kernel(_tanh_gelu, cpu=[FLOAT32_GELU])
EXACT_GELU = Kernel(lambda _, x: jax.nn.gelu(x, approximate=False), default=[GELU_BY_ERF])


def gelu(x: ArrayLike, approximate: bool = True) -> Array:
    """`x * Phi(x)`, with the normal distribution function. PyTorch's default is the exact form."""
    return (TANH_GELU if approximate else EXACT_GELU)(None, floating(x))


def sigmoid(x: ArrayLike) -> Array:
    """`1 / (1 + exp(-x))`."""
    return jax.nn.sigmoid(floating(x))


def log_sigmoid(x: ArrayLike) -> Array:
    """`-log(1 + exp(-x))`."""
    return jax.nn.log_sigmoid(floating(x))


def hard_sigmoid(x: ArrayLike) -> Array:
    """`relu6(x + 3) / 6`."""
    return jax.nn.hard_sigmoid(floating(x))


def silu(x: ArrayLike) -> Array:
    """`x * sigmoid(x)`."""
    return jax.nn.silu(floating(x))


def hard_silu(x: ArrayLike) -> Array:
    """`x * hard_sigmoid(x)`, PyTorch's `hardswish`."""
    return jax.nn.hard_silu(floating(x))


def tanh(x: ArrayLike) -> Array:
    """The hyperbolic tangent."""
    return jnp.tanh(floating(x))


def hard_tanh(x: ArrayLike) -> Array:
    """`x` clipped to [-1, 1]."""
    x = floating(x)
    return jnp.where(jnp.abs(x) >= 1, jnp.sign(x), x)


def softplus(x: ArrayLike) -> Array:
    """`log(1 + exp(x))`, exact also above 20, where PyTorch returns `x`."""
    return jax.nn.softplus(floating(x))


def softsign(x: ArrayLike) -> Array:
    """`x / (1 + |x|)`."""
    return jax.nn.soft_sign(floating(x))


def mish(x: ArrayLike) -> Array:
    """`x * tanh(softplus(x))`."""
    return jax.nn.mish(floating(x))


def exp(x: ArrayLike) -> Array:
    """The exponential."""
    return jnp.exp(floating(x))


# The softmax of `jax.nn` gives NaN for a row that holds `+inf`, or is wholly masked.


def subtract_max(x: Array, maximum: Array) -> Array:
    """`x - maximum`, where `inf - inf` is 0, and a row of nothing but `-inf` stays so."""
    return jnp.where(x == jnp.inf, 0, x - jnp.where(maximum == -jnp.inf, 0, maximum))


def shift_logits(x: Array, axes: Axes) -> Array:
    """`x` less its maximum over `axes`, in at least float32."""
    x = wide(x)
    maximum = jnp.max(x, axes, keepdims=True, initial=-jnp.inf)
    return subtract_max(x, jax.lax.stop_gradient(maximum))


def log_normalizer(logits: Array, axes: Axes) -> Array:
    """The log-sum-exp of what `shift_logits` gives, and zero for a wholly masked row."""
    total = jnp.exp(logits).sum(axes, keepdims=True)
    return jnp.log(jnp.where(total == 0, 1, total))


def _softmax(axes: Axes, x: Array) -> Array:
    exponentials = jnp.exp(shift_logits(x, axes))
    return safe_divide(exponentials, exponentials.sum(axes, keepdims=True)).astype(x.dtype)


def _softmax_backward(axes: Axes, y: Array, cotangent: Array) -> tuple[Array]:
    weighted = jnp.where(y == 0, 0, wide(cotangent)) * wide(y)
    return ((weighted - wide(y) * weighted.sum(axes, keepdims=True)).astype(y.dtype),)


def _log_softmax(axes: Axes, x: Array) -> Array:
    logits = shift_logits(x, axes)
    return (logits - log_normalizer(logits, axes)).astype(x.dtype)


def _log_softmax_backward(axes: Axes, y: Array, cotangent: Array) -> tuple[Array]:
    cotangent = wide(cotangent)
    gradient = cotangent - jnp.exp(wide(y)) * cotangent.sum(axes, keepdims=True)
    empty = jnp.all(y == -jnp.inf, axes, keepdims=True)
    return (jnp.where(empty, 0, gradient).astype(y.dtype),)


SOFTMAX = Kernel(
    with_reverse_rule(_softmax, lambda axes, x: (y := _softmax(axes, x), y), _softmax_backward)
)
_log_softmax_with_rule = with_reverse_rule(
    _log_softmax, lambda axes, x: (y := _log_softmax(axes, x), y), _log_softmax_backward
)


def _mask_logits(x: Array, where: ArrayLike | None) -> Array:
    if where is None:
        return x
    where = boolean(where, "where")
    if not broadcasts_to(where.shape, x.shape):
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
    return SOFTMAX(checks.axes(axis, x.ndim), _mask_logits(x, where))


def log_softmax(x: ArrayLike, axis: checks.Axis = -1, *, where: ArrayLike | None = None) -> Array:
    """`x - log(sum(exp(x)))`: the logarithm of `softmax`, so `-inf` where that is zero."""
    x = floating(x)
    y = _log_softmax_with_rule(checks.axes(axis, x.ndim), _mask_logits(x, where))
    return _mask_logits(y, where)
