"""Resizing as a short sum of gathers, forward and backward.

XLA's CPU backend fuses such a sum into one pass. The gradient that JAX gives a gather is a
scatter, which is several times slower, so the rule here gathers by the transposed table.
"""

from functools import reduce

import jax.numpy as jnp
import numpy as np
from jax import Array

from nnkit.functional.derivatives import with_reverse_rule
from nnkit.functional.interpolation import Resizing, Taps, taps_of, weighted_taps
from nnkit.functional.kernels.forms import Form, fixed

_MOST_TERMS = 32  # each is a part of the compiled program


def _transposed(taps: Taps, old: int) -> Taps:
    """For each old pixel, the new pixels that read it."""
    readers, columns = np.nonzero(taps.weights)
    order = np.argsort(taps.sources[readers, columns], kind="stable")
    readers = readers[order]
    columns = columns[order]
    pixels = taps.sources[readers, columns]
    slots = np.arange(len(pixels)) - np.searchsorted(pixels, pixels)
    sources = np.zeros((old, slots.max() + 1), np.int32)
    weights = np.zeros(sources.shape)
    sources[pixels, slots] = readers
    weights[pixels, slots] = taps.weights[readers, columns]
    return Taps(sources, weights)


def _sum_of_gathers(taps: Taps, axis: int, x: Array) -> Array:
    columns = np.flatnonzero(taps.weights.any(axis=0))
    if len(columns) > _MOST_TERMS:
        return weighted_taps(x, axis, *taps).sum(axis + 1)
    terms = (weighted_taps(x, axis, taps.sources[:, k], taps.weights[:, k]) for k in columns)
    return reduce(jnp.add, terms)


def _forward(resizing: Resizing, x: Array) -> Array:
    return _sum_of_gathers(taps_of(resizing), resizing.axis, x)


def _backward(resizing: Resizing, _: None, cotangent: Array) -> tuple[Array]:
    taps = _transposed(taps_of(resizing), resizing.old)
    return (_sum_of_gathers(taps, resizing.axis, cotangent),)


GATHERS = Form(
    with_reverse_rule(_forward, lambda resizing, x: (_forward(resizing, x), None), _backward),
    lambda resizing, _: fixed(resizing.old),
)
