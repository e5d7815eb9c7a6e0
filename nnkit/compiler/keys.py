"""Random keys: each draw folds stable hashes of its layer and its purpose into the caller's key."""

import hashlib

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from nnkit import checks
from nnkit.functional.random import typed_key


def as_key(key: object) -> Array:
    """A key from a key or an integer seed."""
    if checks.is_integer(key):
        checks.number("A seed", key, -(2**31), 2**32, "[)")
        return jax.random.key(np.asarray(key).astype(np.uint32))
    if isinstance(key, Array) and key.ndim == 0 and jax.numpy.issubdtype(key.dtype, np.integer):
        return jax.random.key(key)
    return typed_key(key)


def stable_hash(*parts: str | int) -> np.uint32:
    """A hash that is the same in every process and version."""
    text = "\0".join(map(str, parts)).encode("utf-8", "surrogatepass")
    return np.uint32(int.from_bytes(hashlib.sha256(text).digest()[:4], "little"))


def derive_key(key: Array, layer: ArrayLike, draw: ArrayLike) -> Array:
    """The key of one draw. Both hashes cover the layer's name, so two draws collide once in 2 ** 64."""
    return jax.random.fold_in(jax.random.fold_in(key, layer), draw)
