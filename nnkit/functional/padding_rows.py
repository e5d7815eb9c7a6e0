"""The row of an embedding's table that stands for padding."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from nnkit import checks
from nnkit.errors import BadIndexError


def checked_padding_id(padding_id: int | None, rows: int) -> int | None:
    if padding_id is None:
        return None
    if not 0 <= checks.integer("padding_id", padding_id, minimum=None) < rows:
        raise BadIndexError(f"padding_id must be an id from 0 to {rows - 1}, got {padding_id}.")
    return int(padding_id)


def with_fixed_padding(vectors: Array, ids: Array, padding_id: int | None) -> Array:
    """The `vectors` of these ids, with no gradient for those of padding."""
    if padding_id is None:
        return vectors
    is_padding = ids.astype(jnp.int32) == padding_id
    return jnp.where(is_padding[..., None], jax.lax.stop_gradient(vectors), vectors)


@dataclass(frozen=True)
class ZeroRow:
    """An initializer, with one row of its table set to zero."""

    initializer: Callable[[Array, tuple[int, ...], DTypeLike], Array]
    row: int

    def __call__(self, key: Array, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        return jnp.asarray(self.initializer(key, shape, dtype)).at[self.row].set(0)
