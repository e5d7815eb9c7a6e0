"""Resizing and pooling along one axis as a short sum of gathers, forward and backward.

XLA's CPU backend fuses such a sum into one pass. The gradient that JAX gives a gather is a
scatter, which is several times slower, so the rules here gather by the transposed table.
"""

from functools import partial, reduce

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nnkit.functional.derivatives import with_two_way_rule
from nnkit.functional.kernels.forms import Form, fixed
from nnkit.functional.kernels.max_pool import beats
from nnkit.functional.taps import AxisMap, Taps, gathered, lined_up, weighted_taps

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


def _sums(mapping: AxisMap, x: Array) -> Array:
    return _sum_of_gathers(mapping.taps(), mapping.axis, x)


def _sums_backward(mapping: AxisMap, _: None, cotangent: Array) -> tuple[Array]:
    return (_sum_of_gathers(_transposed(mapping.taps(), mapping.old), mapping.axis, cotangent),)


def _maxima(mapping: AxisMap, x: Array) -> tuple[Array, Array]:
    """The first largest value that each new pixel reads, and which old pixel that is."""
    axis = mapping.axis
    table = np.asarray(mapping.taps().sources, np.int32).T
    places = partial(lined_up, axis=axis, ndim=x.ndim, dtype=np.int32)

    def compared(leader: tuple[Array, Array], sources: Array) -> tuple[tuple[Array, Array], None]:
        best, winner = leader
        other = gathered(x, axis, sources)
        wins = beats(other, best)
        return (jnp.where(wins, other, best), jnp.where(wins, places(sources), winner)), None

    first = gathered(x, axis, table[0])
    leader = first, jnp.zeros_like(first, np.int32) + places(table[0])
    # A loop, since XLA would fuse the gathers of one axis into each gather of the next.
    return lax.scan(compared, leader, jnp.asarray(table[1:]))[0]


def _maxima_backward(mapping: AxisMap, winner: Array, cotangent: Array) -> tuple[Array]:
    axis = mapping.axis
    readers = _transposed(mapping.taps(), mapping.old)
    terms = []
    for sources, weights in zip(readers.sources.T, readers.weights.T, strict=True):
        place = lined_up(np.where(weights, np.arange(mapping.old), -1), axis, winner.ndim, np.int32)
        won = gathered(winner, axis, sources) == place
        terms.append(jnp.where(won, gathered(cotangent, axis, sources), 0))
    return (reduce(jnp.add, terms),)


def _is_short(mapping: AxisMap, _: Array) -> bool:
    if not fixed(mapping.old):
        return False
    pixels, terms = mapping.taps().sources.shape
    return max(terms, pixels // mapping.old) <= _MOST_TERMS


GATHERS = Form(
    with_two_way_rule(_sums, lambda mapping, x: (_sums(mapping, x), None), _sums_backward),
    lambda mapping, _: fixed(mapping.old),
)
GATHERED_MAXIMA = Form(
    with_two_way_rule(lambda mapping, x: _maxima(mapping, x)[0], _maxima, _maxima_backward),
    _is_short,
)
