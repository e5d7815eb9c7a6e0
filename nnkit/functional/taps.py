"""Maps along one axis in which each new pixel reads a few old ones: resizing and pooling."""

from typing import NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

Table = np.ndarray | Array


class Taps(NamedTuple):
    """Pixel `i` is the sum over `k` of `weights[i, k]` times the old pixel `sources[i, k]`."""

    sources: Table
    weights: Table


class AxisMap(Protocol):
    """The static options of such a map, from an axis of `old` pixels."""

    @property
    def axis(self) -> int: ...

    @property
    def old(self) -> int: ...

    def taps(self) -> Taps: ...


def gathered(x: Array, axis: int, sources: Table) -> Array:
    return x.at[(slice(None),) * axis + (sources,)].get(mode="promise_in_bounds")


def lined_up(table: Table, axis: int, ndim: int, dtype: DTypeLike) -> Array:
    """A table that broadcasts against what it gathers along `axis` from an array of rank `ndim`."""
    return jnp.asarray(table.reshape((1,) * axis + table.shape + (1,) * (ndim - axis - 1)), dtype)


def weighted_taps(x: Array, axis: int, sources: Table, weights: Table) -> Array:
    """`weights * x[sources]` along `axis`. Under a weight of zero, even NaN gives zero."""
    factors = lined_up(weights, axis, x.ndim, x.dtype)
    return jnp.where(factors == 0, 0, gathered(x, axis, sources) * factors)


def sum_of_taps(mapping: AxisMap, x: Array) -> Array:
    """Each new pixel from its few neighbors. A matrix product would spread one NaN to all."""
    return weighted_taps(x, mapping.axis, *mapping.taps()).sum(mapping.axis + 1)


def largest_of_taps(mapping: AxisMap, x: Array) -> Array:
    """Of what each new pixel reads, the first largest. A tap without a weight must be a repeat."""
    values = gathered(x, mapping.axis, mapping.taps().sources)
    winners = values.argmax(mapping.axis + 1, keepdims=True)
    return jnp.take_along_axis(values, winners, mapping.axis + 1).squeeze(mapping.axis + 1)
