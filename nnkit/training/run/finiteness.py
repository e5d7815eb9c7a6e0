"""Finding the leaves of a pytree that are not finite, with one transfer from the device."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from nnkit.functional.arrays import is_floating
from nnkit.training.placement import is_key, to_host

Test = Callable[[Array], Array]


def is_non_finite(leaf: Array) -> Array:
    return ~jnp.isfinite(leaf)


@partial(jax.jit, static_argnums=0)
def _flags(test: Test, tree: object) -> Array:
    def flag(leaf: Array) -> Array | bool:
        return not is_key(leaf) and is_floating(leaf.dtype) and test(leaf).any()

    return jnp.array([flag(leaf) for leaf in jax.tree.leaves(tree)], bool)


def flagged(test: Test, tree: object) -> list[tuple[object, ...]]:
    """The paths of the floating leaves in which `test` holds of any value."""
    flags = to_host(_flags(test, tree))
    if not flags.any():
        return []
    pairs = zip(jax.tree.leaves_with_path(tree), flags, strict=True)
    return [path for (path, _), flag in pairs if flag]
