"""Plain products, with a matrix that may be one of several until the program runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import jax
import numpy as np
from jax import Array
from jax.typing import DTypeLike

T = TypeVar("T")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class OneOf:
    """`arrays[index]`, for a loop over layers. A stack would copy each matrix at every use."""

    arrays: tuple[Array, ...]
    index: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.arrays[0].shape

    @property
    def dtype(self) -> np.dtype[np.generic]:
        return self.arrays[0].dtype


Matrix = Array | OneOf


@jax.jit
def picked(index: Array, options: Sequence[T]) -> T:
    """A copy of `options[index]`, each of which is a tree of arrays."""
    branches = [partial(lambda at, options: options[at], at) for at in range(len(options))]
    return jax.lax.switch(index, branches, options)


def copied(matrix: Matrix) -> Array:
    """The matrix as an array."""
    return picked(matrix.index, matrix.arrays) if isinstance(matrix, OneOf) else matrix


@partial(jax.jit, static_argnums=(0, 3))  # so that products of one shape are traced once
def _dot_in_place(transposed: bool, x: Array, matrix: OneOf, dtype: DTypeLike) -> Array:
    """Each branch is one call of XLA's library, so none has machine code to compile."""

    def branch(at: int, x: Array, arrays: tuple[Array, ...]) -> Array:
        return dot(transposed, x, arrays[at], dtype)

    branches = [partial(branch, at) for at in range(len(matrix.arrays))]
    return jax.lax.switch(matrix.index, branches, x, matrix.arrays)


def dot(transposed: bool, x: Array, matrix: Matrix, dtype: DTypeLike) -> Array:
    """`x @ matrix`, or with its transpose, for a matrix `x`. The sums are in `dtype`."""
    if isinstance(matrix, OneOf):
        return _dot_in_place(transposed, x, matrix, dtype)
    axes = (((1,), (int(transposed),)), ((), ()))
    return jax.lax.dot_general(x, matrix, axes, preferred_element_type=dtype)
