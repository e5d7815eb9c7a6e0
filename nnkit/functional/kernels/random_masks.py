"""Random masks from a keyed integer hash, which on CPU is several times faster than threefry.

An element's bits depend on the key, its row and its place in the row. The key's first word
counts the rows, so a slice of a batch can draw the very mask it would have had in the whole.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from nnkit.errors import BadTypeError
from nnkit.functional.arrays import describe


def typed_key(key: object) -> Array:
    """One key of `jax.random.key`, from such a key or one of `jax.random.PRNGKey`."""
    if isinstance(key, Array | np.ndarray):
        if jnp.issubdtype(key.dtype, jax.dtypes.prng_key) and key.ndim == 0:
            return jnp.asarray(key)
        if key.dtype == np.uint32 and key.ndim == 1:
            return jax.random.wrap_key_data(jnp.asarray(key))
    raise BadTypeError(f"Expected one key, such as jax.random.key(0), got {describe(key)}.")


def skip_rows(key: Array, rows: ArrayLike) -> Array:
    """The key whose masks are those of `key` from row `rows` on."""
    words = jax.random.key_data(key).at[0].add(jnp.asarray(rows).astype(jnp.uint32))
    return jax.random.wrap_key_data(words, impl=jax.random.key_impl(key))


def _mix(x: Array, salt: Array) -> Array:
    """A salted bijection of 32-bit words, with the multipliers of Chris Wellons's `triple32`."""
    x = (x ^ (x >> 17)) * np.uint32(0xED5AD4BB)
    x = ((x ^ (x >> 11)) + salt) * np.uint32(0xAC4C1B51)
    x = (x ^ (x >> 15)) * np.uint32(0x31848BAB)
    return x ^ (x >> 14)


def bits_at(key: Array, rows: Array, columns: Array) -> Array:
    """A random 32-bit word for each of these places."""
    counter, *words = jax.random.key_data(key)
    salt = jnp.uint32(0x9E3779B9)
    for word in words:
        salt = _mix(word, salt)
    rows = counter + rows.astype(jnp.uint32)
    return _mix(columns.astype(jnp.uint32) + _mix(rows, salt), _mix(~rows, ~salt))


def keep_at(key: Array, rows: Array, columns: Array, rate: ArrayLike) -> Array:
    """Bools that are False with probability `rate`, resolved to 2 ** -24, at these places."""
    bits = bits_at(key, rows, columns)
    threshold = (jnp.asarray(rate, jnp.float32) * 2.0**24).astype(jnp.int32)
    return (bits >> 8).astype(jnp.int32) >= threshold


@partial(jax.jit, static_argnums=1)
def keep_mask(key: Array, shape: tuple[int, ...], rate: ArrayLike) -> Array:
    """`keep_at` every place of an array."""
    rows = jnp.arange(math.prod(shape[:1]), dtype=jnp.uint32)
    columns = jnp.arange(math.prod(shape[1:]), dtype=jnp.uint32)
    return keep_at(key, rows[:, None], columns[None, :], rate).reshape(shape)
