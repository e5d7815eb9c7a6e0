"""Position information for sequences, whose time axis is axis 1."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from nnkit import checks
from nnkit.errors import BadValueError
from nnkit.functional.arrays import floating, weight, wide_dtype


def sequence(x: ArrayLike) -> Array:
    """`x` as a floating array of shape `(batch, time, features)`."""
    x = floating(x)
    if x.ndim != 3:
        raise BadValueError(f"Expected an input of shape (batch, time, features), got {x.shape}.")
    return x


def _angles(x: Array, base: float) -> Array:
    """`position / base ** (2i / features)`, of shape `(time, ceil(features / 2))`."""
    dtype = wide_dtype(x.dtype)
    features = x.shape[-1]
    frequencies = checks.positive("base", base) ** (-np.arange(0, features, 2) / features)
    positions = jnp.arange(x.shape[1], dtype=dtype)
    return jnp.outer(positions, jnp.asarray(frequencies, dtype))


def learned_positions(x: ArrayLike, table: ArrayLike) -> Array:
    """Add row `t` of `table`, of shape `(max length, features)`, to step `t` of `x`."""
    x = sequence(x)
    table = weight("table", table, (*jnp.shape(table)[:1], x.shape[-1]), x)
    if x.shape[1] > len(table):
        raise BadValueError(
            f"The input has {x.shape[1]} steps, but only {len(table)} positions exist."
        )
    return x + table[None, : x.shape[1]]


def sinusoidal_positions(x: ArrayLike, *, base: float = 10_000.0) -> Array:
    """Add `sin(t / base ** (2i / features))` to channel `2i` of step `t`, the cosine to `2i + 1`."""
    x = sequence(x)
    angles = _angles(x, base)
    waves = jnp.stack([jnp.sin(angles), jnp.cos(angles)], axis=-1).reshape(1, x.shape[1], -1)
    return x + waves[..., : x.shape[-1]].astype(x.dtype)
