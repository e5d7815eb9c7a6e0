"""Elementwise activations. At a kink, the gradient is PyTorch's."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from nnkit import checks
from nnkit.functional.arrays import floating, spread
from nnkit.functional.kernels.forms import kernel
from nnkit.functional.kernels.gelu import BY_ERF
from nnkit.functional.kernels.half_precision import rounded_once
from nnkit.functional.kernels.standard import Standard


def _by_erfc(_: None, x: Array) -> Array:
    return jax.nn.gelu(x, approximate=False)


def _by_tanh(_: None, x: Array) -> Array:
    return jax.nn.gelu(x)


WIDE_GELU = rounded_once(_by_tanh)

_approximate_gelu = kernel(_by_tanh, cpu=[WIDE_GELU], standard=Standard.TANH_GELU)
_exact_gelu = kernel(_by_erfc, default=[BY_ERF], standard=Standard.GELU)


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
    return jnp.where(x > 0, x, spread("slope", slope, x) * x)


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


def gelu(x: ArrayLike, approximate: bool = True) -> Array:
    """`x * Phi(x)`, with the normal distribution function. PyTorch's default is the exact form."""
    return (_approximate_gelu if approximate else _exact_gelu)(None, floating(x))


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
