"""Counter-based random numbers for dropout and augmentation, with the batch first.

A number is a hash of the key, its row and its index in the row. So a slice, a shard or a padded
batch gets the numbers that the whole batch would, which `jax.random` does not promise. On CPU the
hash is also several times faster than threefry.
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
    """A key whose row 0 is row `rows` of `key`. The first word of a key counts the rows."""
    words = jax.random.key_data(key).at[0].add(jnp.asarray(rows).astype(jnp.uint32))
    return jax.random.wrap_key_data(words, impl=jax.random.key_impl(key))


def _mix(x: Array, salt: Array) -> Array:
    """A salted bijection of 32-bit words, with the multipliers of Chris Wellons's `triple32`."""
    x = (x ^ (x >> 17)) * np.uint32(0xED5AD4BB)
    x = ((x ^ (x >> 11)) + salt) * np.uint32(0xAC4C1B51)
    x = (x ^ (x >> 15)) * np.uint32(0x31848BAB)
    return x ^ (x >> 14)


def _bits_at(key: Array, rows: Array, columns: Array) -> Array:
    """A random 32-bit word for each pair of a row and a column index."""
    counter, *words = jax.random.key_data(key)
    salt = jnp.uint32(0x9E3779B9)
    for word in words:
        salt = _mix(word, salt)
    rows = counter + rows.astype(jnp.uint32)
    return _mix(columns.astype(jnp.uint32) + _mix(rows, salt), _mix(~rows, ~salt))


def _indices(shape: tuple[int, ...]) -> tuple[Array, Array]:
    """The row and column indices of an array, with all its axes after the first as one."""
    rows = jnp.arange(math.prod(shape[:1]), dtype=jnp.uint32)
    columns = jnp.arange(math.prod(shape[1:]), dtype=jnp.uint32)
    return rows[:, None], columns[None, :]


def keep_mask_at(key: Array, rows: Array, columns: Array, rate: ArrayLike) -> Array:
    """The elements of `keep_mask` at these row and column indices."""
    bits = _bits_at(key, rows, columns)
    threshold = (jnp.asarray(rate, jnp.float32) * 2.0**24).astype(jnp.int32)
    return (bits >> 8).astype(jnp.int32) >= threshold


@partial(jax.jit, static_argnums=1)
def keep_mask(key: Array, shape: tuple[int, ...], rate: ArrayLike) -> Array:
    """A dropout mask: bools that are False with probability `rate`, resolved to 2 ** -24."""
    return keep_mask_at(key, *_indices(shape), rate).reshape(shape)


def uniform(key: Array, shape: tuple[int, ...]) -> Array:
    """Float32 numbers in (0, 1)."""
    bits = _bits_at(typed_key(key), *_indices(shape))
    return (((bits >> 9).astype(jnp.float32) + 0.5) * 2.0**-23).reshape(shape)


def normal(key: Array, shape: tuple[int, ...]) -> Array:
    """Float32 numbers of the standard normal distribution."""
    return math.sqrt(2) * jax.lax.erf_inv(2 * uniform(key, shape) - 1)


def uniform_to_index(numbers: Array, count: int | Array) -> Array:
    """Turn the `numbers` of `uniform` into integers from 0 to `count - 1`."""
    return jnp.minimum((numbers * jnp.float32(count)).astype(jnp.int32), count - 1)
