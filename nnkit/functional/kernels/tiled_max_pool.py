"""Max pooling over windows that do not overlap, with a gradient that is one pass over the input."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnkit.functional.derivatives import with_reverse_rule
from nnkit.functional.windows import Window

MOST_PLACES = 27  # each place of a window is a term of the compiled program

Sizes = tuple[int, ...]


def beats(other: Array, best: Array) -> Array:
    """In a tie the earlier value stays, and NaN always wins."""
    return (other > best) | jnp.isnan(other)


def _forward(size: Sizes, x: Array) -> tuple[Array, Array]:
    window = Window(size, size, (1,) * len(size), ((0, 0),) * len(size))
    best, *others = (tap for _, tap in window.taps(x))
    winner = jnp.zeros(best.shape, jnp.int8)
    for place, other in enumerate(others, start=1):
        wins = beats(other, best)
        best, winner = jnp.where(wins, other, best), jnp.where(wins, place, winner)
    return best, winner


def _backward(size: Sizes, winner: Array, cotangent: Array) -> tuple[Array]:
    within = range(2, 2 * len(size) + 1, 2)  # the axes of (batch, rows, 2, columns, 2, channels)
    places = np.arange(math.prod(size), dtype=np.int8).reshape(size)
    places = np.expand_dims(places, [0, *range(1, 2 * len(size) + 2, 2)])
    spread = jnp.where(
        jnp.expand_dims(winner, within) == places, jnp.expand_dims(cotangent, within), 0
    )
    lengths = [count * own for count, own in zip(winner.shape[1:-1], size, strict=True)]
    return (spread.reshape(winner.shape[0], *lengths, winner.shape[-1]),)


_ruled = with_reverse_rule(lambda size, x: _forward(size, x)[0], _forward, _backward)


def max_of_tiles(x: Array, size: Sizes) -> Array:
    ends = [length - length % own for length, own in zip(x.shape[1:-1], size, strict=True)]
    return _ruled(size, jax.lax.slice(x, (0,) * x.ndim, (x.shape[0], *ends, x.shape[-1])))
