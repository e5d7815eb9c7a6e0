"""Max pooling by slices: `lax.reduce_window` has no gradient with dilation, and a slow one on CPU."""

import math
from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnkit.functional.derivatives import with_reverse_rule
from nnkit.functional.kernels.forms import Form
from nnkit.functional.windows import Window

_MOST_PLACES = 27  # each place of a tile is a term of the compiled program


def beats(other: Array, best: Array) -> Array:
    """In a tie the earlier value stays, and NaN always wins."""
    return (other > best) | jnp.isnan(other)


def _first_largest(best: Array, other: Array) -> Array:
    return jnp.where(beats(other, best), other, best)


def _axis_by_axis(window: Window, x: Array) -> Array:
    for axis in reversed(range(x.ndim - 2)):
        x = reduce(_first_largest, (tap for _, tap in window.along(axis).taps(x, -jnp.inf)))
    return x


def _forward(window: Window, x: Array) -> tuple[Array, Array]:
    best, *others = (tap for _, tap in window.taps(x))
    winner = jnp.zeros(best.shape, jnp.int8)
    for place, other in enumerate(others, start=1):
        wins = beats(other, best)
        best = jnp.where(wins, other, best)
        winner = jnp.where(wins, place, winner)
    return best, winner


def _backward(window: Window, winner: Array, cotangent: Array) -> tuple[Array]:
    # The input is seen as (batch, rows of tiles, rows in a tile, ..., channels).
    rank = len(window.size)
    within = range(2, 2 * rank + 1, 2)
    between = [0, *range(1, 2 * rank + 2, 2)]
    places = np.arange(math.prod(window.size), dtype=np.int8).reshape(window.size)
    won = jnp.expand_dims(winner, within) == np.expand_dims(places, between)
    spread = jnp.where(won, jnp.expand_dims(cotangent, within), 0)
    lengths = [tiles * size for tiles, size in zip(winner.shape[1:-1], window.size, strict=True)]
    return (spread.reshape(winner.shape[0], *lengths, winner.shape[-1]),)


_ruled = with_reverse_rule(lambda window, x: _forward(window, x)[0], _forward, _backward)


def _is_tiling(window: Window, x: Array) -> bool:
    apart = window.spans == window.size == window.strides and not np.any(window.padding)
    return apart and math.prod(window.size) <= _MOST_PLACES


def _of_tiles(window: Window, x: Array) -> Array:
    axes = zip(x.shape[1:-1], window.size, strict=True)
    ends = [length - length % size for length, size in axes]
    return _ruled(window, jax.lax.slice(x, (0,) * x.ndim, (x.shape[0], *ends, x.shape[-1])))


# Where windows do not overlap, the gradient is one pass over the input.
TILES = Form(_of_tiles, _is_tiling)

# A window's sizes add up to fewer terms than they multiply to.
AXIS_BY_AXIS = Form(_axis_by_axis)
