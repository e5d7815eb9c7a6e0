"""Random keys: each draw folds stable hashes of its layer and its purpose into the caller's key."""

import hashlib
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from nnkit import checks
from nnkit.compiler.host import is_unplaced
from nnkit.functional.random import typed_key

_THREEFRY = "threefry2x32"
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))


def as_key(key: object) -> Array:
    """A key from a key or an integer seed."""
    if checks.is_integer(key):
        checks.number("A seed", key, -(2**31), 2**32, "[)")
        seed = np.asarray(key).astype(np.uint32)
        config: Any = jax.config
        if config.jax_default_prng_impl != _THREEFRY or config.jax_random_seed_offset:
            return jax.random.key(seed)
        return key_from_words(np.array([0, seed], np.uint32))  # which compiles nothing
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


def threefry(key0: Any, key1: Any, x0: Any, x1: Any) -> tuple[Any, Any]:
    """JAX's hash, Threefry-2x32 with 20 rounds, on arrays of uint32 from JAX or from NumPy.

    On CPU, JAX's own is a loop, which takes three times as long to compile.
    """
    schedule = (key0, key1, key0 ^ key1 ^ np.uint32(0x1BD11BDA))
    x0, x1 = x0 + key0, x1 + key1
    for group in range(1, 6):
        for rotation in _ROTATIONS[1 - group % 2]:
            x0 = x0 + x1
            x1 = (x1 << rotation | x1 >> (32 - rotation)) ^ x0
        x0 = x0 + schedule[group % 3]
        x1 = x1 + schedule[(group + 1) % 3] + np.uint32(group)
    return x0, x1


def host_words(key: Array) -> np.ndarray | None:
    """The two words of a key of JAX's default kind, if the host can draw from it."""
    is_default = str(jax.random.key_impl(key)) == _THREEFRY and jax.threefry_partitionable.value
    return np.asarray(jax.random.key_data(key)) if is_default and is_unplaced(key) else None


def key_from_words(words: np.ndarray) -> Array:
    return jax.random.wrap_key_data(jax.device_put(words), impl=_THREEFRY)


def fold_on_host(words: np.ndarray, *numbers: ArrayLike) -> np.ndarray:
    """The words of a key after `jax.random.fold_in` of each number."""
    key0, key1 = words
    with np.errstate(over="ignore"):
        for number in numbers:
            key0, key1 = threefry(key0, key1, np.uint32(0), number)
    return np.array([key0, key1])
