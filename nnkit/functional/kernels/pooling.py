"""Pooling and resizing by slices and gathers, forward and backward.

`lax.reduce_window` has a slow gradient on CPU, and for a dilated maximum none. XLA's CPU backend
fuses a short sum of gathers into one pass. But the gradient that JAX gives a gather is a scatter,
which is several times slower, so the rules here gather by the transposed table.
"""

import math
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnkit.functional.arrays import is_static
from nnkit.functional.derivatives import primal, with_reverse_rule, with_two_way_rule
from nnkit.functional.kernels.variants import KernelVariant
from nnkit.functional.resampling import (
    AdaptiveBins,
    PixelTable,
    Resampling,
    SlidingWindows,
    align,
    gather,
    weighted_gather,
)
from nnkit.functional.windows import Window

# Each gather, and each element of a tile, is a term of the compiled program.
_MAX_GATHERS = 32
_MAX_TILE_SIZE = 27


def _beats(other: Array, best: Array) -> Array:
    """Where `other` replaces the running maximum. In a tie `best` stays, and NaN always wins."""
    return (other > best) | jnp.isnan(other)


def _separable_maxima(window: Window, x: Array) -> Array:
    """Max pooling an axis at a time: a window's sizes add up to fewer terms than they multiply to."""
    for axis in reversed(range(x.ndim - 2)):
        slices = window.along(axis).slices(x, -jnp.inf)
        x = reduce(lambda best, other: jnp.where(_beats(other, best), other, best), slices)
    return x


def _tiles_forward(window: Window, x: Array) -> tuple[Array, Array]:
    """The maximum of each tile, and its index in the tile."""
    best, *others = window.slices(x)
    winner = jnp.zeros(best.shape, jnp.int8)
    for index, other in enumerate(others, start=1):
        wins = _beats(other, best)
        best = jnp.where(wins, other, best)
        winner = jnp.where(wins, index, winner)
    return best, winner


def _tiles_backward(window: Window, winner: Array, cotangent: Array) -> tuple[Array]:
    # The input is seen as (batch, rows of tiles, rows in a tile, ..., channels).
    rank = len(window.size)
    within = range(2, 2 * rank + 1, 2)
    between = [0, *range(1, 2 * rank + 2, 2)]
    indices = np.arange(math.prod(window.size), dtype=np.int8).reshape(window.size)
    won = jnp.expand_dims(winner, within) == np.expand_dims(indices, between)
    d_tiles = jnp.where(won, jnp.expand_dims(cotangent, within), 0)
    lengths = [tiles * size for tiles, size in zip(winner.shape[1:-1], window.size, strict=True)]
    return (d_tiles.reshape(winner.shape[0], *lengths, winner.shape[-1]),)


_max_of_tiles = with_reverse_rule(primal(_tiles_forward), _tiles_forward, _tiles_backward)


def _is_tiling(window: Window, x: Array) -> bool:
    disjoint = window.spans == window.size == window.strides and not np.any(window.padding)
    return disjoint and math.prod(window.size) <= _MAX_TILE_SIZE


def _tiled_maxima(window: Window, x: Array) -> Array:
    """Max pooling by windows that do not overlap, whose gradient is one pass over the input."""
    ends = [length - length % size for length, size in zip(x.shape[1:-1], window.size, strict=True)]
    return _max_of_tiles(window, jax.lax.slice(x, (0,) * x.ndim, (x.shape[0], *ends, x.shape[-1])))


SEPARABLE_MAXIMA = KernelVariant(_separable_maxima)
TILED_MAXIMA = KernelVariant(_tiled_maxima, _is_tiling)


def _transposed_table(resampling: Resampling) -> PixelTable:
    """For each old pixel, the new pixels that read it, with their weights."""
    table = resampling.table()
    readers, columns = np.nonzero(table.weights)
    order = np.argsort(table.sources[readers, columns], kind="stable")
    readers = readers[order]
    columns = columns[order]
    pixels = table.sources[readers, columns]
    slots = np.arange(len(pixels)) - np.searchsorted(pixels, pixels)
    sources = np.zeros((resampling.old, slots.max() + 1), np.int32)
    weights = np.zeros(sources.shape)
    sources[pixels, slots] = readers
    weights[pixels, slots] = table.weights[readers, columns]
    return PixelTable(sources, weights)


def _sum_of_gathers(table: PixelTable, axis: int, x: Array) -> Array:
    columns = np.flatnonzero(table.weights.any(axis=0))
    if len(columns) > _MAX_GATHERS:
        return weighted_gather(x, axis, *table).sum(axis + 1)
    terms = (weighted_gather(x, axis, table.sources[:, k], table.weights[:, k]) for k in columns)
    return reduce(jnp.add, terms)


def _sums(resampling: Resampling, x: Array) -> Array:
    return _sum_of_gathers(resampling.table(), resampling.axis, x)


def _sums_backward(resampling: Resampling, _: None, cotangent: Array) -> tuple[Array]:
    return (_sum_of_gathers(_transposed_table(resampling), resampling.axis, cotangent),)


def _maxima(resampling: Resampling, x: Array) -> tuple[Array, Array]:
    """The first largest value that each new pixel reads, and which old pixel that is."""
    axis = resampling.axis
    table = np.asarray(resampling.table().sources, np.int32).T
    indices = partial(align, axis=axis, ndim=x.ndim, dtype=np.int32)

    def compare(leader: tuple[Array, Array], sources: Array) -> tuple[tuple[Array, Array], None]:
        best, winner = leader
        other = gather(x, axis, sources)
        wins = _beats(other, best)
        return (jnp.where(wins, other, best), jnp.where(wins, indices(sources), winner)), None

    first = gather(x, axis, table[0])
    leader = first, jnp.zeros_like(first, np.int32) + indices(table[0])
    # A loop, since XLA would fuse the gathers of one axis into each gather of the next.
    return jax.lax.scan(compare, leader, jnp.asarray(table[1:]))[0]


def _maxima_backward(resampling: Resampling, winner: Array, cotangent: Array) -> tuple[Array]:
    axis = resampling.axis
    readers = _transposed_table(resampling)
    terms = []
    for sources, weights in zip(readers.sources.T, readers.weights.T, strict=True):
        pixel = align(np.where(weights, np.arange(resampling.old), -1), axis, winner.ndim, np.int32)
        won = gather(winner, axis, sources) == pixel
        terms.append(jnp.where(won, gather(cotangent, axis, sources), 0))
    return (reduce(jnp.add, terms),)


def _needs_few_gathers(resampling: Resampling, _: Array) -> bool:
    if not is_static(resampling.old):
        return False
    pixels, terms = resampling.table().sources.shape
    return max(terms, pixels // resampling.old) <= _MAX_GATHERS


GATHERED_SUMS = KernelVariant(
    with_two_way_rule(_sums, lambda *args: (_sums(*args), None), _sums_backward),
    lambda resampling, _: is_static(resampling.old),
)
GATHERED_MAXIMA = KernelVariant(
    with_two_way_rule(primal(_maxima), _maxima, _maxima_backward), _needs_few_gathers
)


def _separable_sums(options: tuple[Window, bool], x: Array) -> Array:
    """Sums or means over windows that overlap, an axis at a time."""
    for axis in range(1, x.ndim - 1):
        x = GATHERED_SUMS.run(SlidingWindows(axis, x.shape[axis], *options), x)
    return x


def _overlaps(options: tuple[Window, bool], x: Array) -> bool:
    return is_static(*x.shape[1:-1]) and options[0].spans != options[0].strides


def _equal_bins(bins: AdaptiveBins, x: Array) -> Array:
    """Sums or means over bins of one size, by a reshape, which needs no table."""
    axis = bins.axis
    tiles = x.reshape(*x.shape[:axis], bins.new, bins.old // bins.new, *x.shape[axis + 1 :])
    return tiles.mean(axis + 1) if bins.averaged else tiles.sum(axis + 1)


SEPARABLE_SUMS = KernelVariant(_separable_sums, _overlaps)
EQUAL_BINS = KernelVariant(_equal_bins, lambda b, _: is_static(b.old) and b.old % b.new == 0)
