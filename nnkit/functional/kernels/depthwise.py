"""Depthwise convolution as a sum of shifted products: XLA's is up to 100 times slower on CPU."""

import math
from functools import reduce

import jax
import jax.numpy as jnp
from jax import Array

from nnkit.functional.arrays import wide
from nnkit.functional.derivatives import with_reverse_rule
from nnkit.functional.windows import Window

MOST_PLACES = 49  # each place of a kernel is a term of the compiled program
_ROWS_A_PASS = 8


def _plain(window: Window, x: Array, kernel: Array) -> Array:
    factors = jnp.expand_dims(wide(kernel), range(kernel.ndim - 2, 2 * kernel.ndim - 4))
    terms = (wide(tap) * factors[place] for place, tap in window.taps(x))
    return reduce(jnp.add, terms).astype(x.dtype)


def _channel_sums(products: list[Array]) -> Array:
    """Adding a few rows in the pass that multiplies them leaves less for the slow reduction."""
    batch = products[0].shape[0]
    rows = math.gcd(batch, _ROWS_A_PASS) if isinstance(batch, int) else 1
    grouped = [a.reshape(rows, -1, *a.shape[1:]) for a in products]
    partial = jnp.stack([reduce(jnp.add, (a[row] for row in range(rows))) for a in grouped])
    return partial.sum(range(1, partial.ndim - 1))


def _backward(window: Window, saved: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    x, kernel = saved
    widths = [
        (span - 1 - before, length + before - (count - 1) * stride - 1, stride - 1)
        for length, count, span, stride, (before, _) in zip(
            x.shape[1:-1],
            cotangent.shape[1:-1],
            window.spans,
            window.strides,
            window.padding,
            strict=True,
        )
    ]
    rank = len(widths)
    spread = jax.lax.pad(cotangent, jnp.zeros((), x.dtype), [(0, 0, 0), *widths, (0, 0, 0)])
    back = Window(window.size, (1,) * rank, window.dilation, ((0, 0),) * rank)
    sums = _channel_sums([wide(tap) * wide(cotangent) for _, tap in window.taps(x)])
    return _plain(back, spread, jnp.flip(kernel, range(rank))), sums.reshape(kernel.shape).astype(
        x.dtype
    )


# (window, x, a kernel of shape (*window, 1, channels))
shifted_products = with_reverse_rule(
    _plain, lambda window, *arrays: (_plain(window, *arrays), arrays), _backward
)
