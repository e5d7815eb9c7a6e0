"""Convolutions that XLA's CPU backend runs slowly, as products and convolutions that it runs fast."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from nnkit.functional.correlation import Geometry
from nnkit.functional.kernels.convolution_gradients import WITH_TUNED_GRADIENTS
from nnkit.functional.kernels.forms import Form, fixed
from nnkit.functional.linear import dense


def _is_pointwise(geometry: Geometry, x: Array, kernel: Array) -> bool:
    return math.prod(kernel.shape[:-2]) == geometry.groups == 1 and not geometry.dilates_input


def _as_product(geometry: Geometry, x: Array, kernel: Array) -> Array:
    ((_, tap),) = geometry.window(kernel).taps(x)
    return dense(tap, kernel.reshape(kernel.shape[-2:]))


def _is_volume(geometry: Geometry, x: Array, kernel: Array) -> bool:
    return x.ndim == 5 and fixed(x.shape[1]) and geometry.groups == 1 and not geometry.dilates_input


def _as_planes(geometry: Geometry, x: Array, kernel: Array) -> Array:
    """One 2-D convolution, with the input's depth in the batch and the kernel's in the channels."""
    taps = [tap for _, tap in geometry.window(kernel).along(0).taps(x)]
    planes = jnp.concatenate(taps, axis=-1)
    flat_kernel = jax.lax.collapse(jnp.moveaxis(kernel, 0, 2), 2, 4)
    flat = Geometry(
        geometry.strides[1:], geometry.padding[1:], (1, 1), geometry.kernel_dilation[1:], groups=1
    )
    y = WITH_TUNED_GRADIENTS.run(flat, jax.lax.collapse(planes, 0, 2), flat_kernel)
    return y.reshape(*planes.shape[:2], *y.shape[1:])


AS_PRODUCT = Form(_as_product, _is_pointwise)
AS_PLANES = Form(_as_planes, _is_volume)
