"""A matrix of integers from -127 to 127, with one step size for each stored column."""

from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from nnkit import functional as F
from nnkit.functional.arrays import add_bias, floating, wide, wide_dtype
from nnkit.functional.int8 import int8_product

STEP = "_step"  # ends the name of the leaf that holds the step sizes


@jax.jit
def rounded(matrix: Array) -> tuple[Array, Array]:
    """The levels and the steps that come nearest to a matrix."""
    steps = (jnp.abs(wide(matrix)).max(0, keepdims=True) / 127).astype(matrix.dtype)
    levels = jnp.round(wide(matrix) / jnp.where(steps == 0, 1, wide(steps)))
    return jnp.clip(levels, -127, 127).astype(jnp.int8), steps


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Int8:
    """`levels * steps`, or its transpose. The steps scale a product, and never the levels."""

    levels: Array
    steps: Array  # `(1, columns)`
    dtype: np.dtype[np.generic] = field(metadata={"static": True})
    is_transposed: bool = field(default=False, metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return self.levels.shape[::-1] if self.is_transposed else self.levels.shape

    def matmul(self, x: Array, bias: Array | None = None) -> Array:
        x = floating(x)
        rows = x.reshape(-1, x.shape[-1])
        steps = self.steps.astype(wide_dtype(x.dtype))
        if self.is_transposed:
            y = int8_product(True, wide(rows) * steps, self.levels)
        else:
            y = int8_product(False, rows, self.levels) * steps
        return add_bias(y, bias).astype(x.dtype).reshape(*x.shape[:-1], self.shape[1])

    def rows(self, ids: Array) -> Array:
        steps = wide(self.steps)
        # `F.embedding` checks the ids, and gives NaN for those out of range.
        if self.is_transposed:
            scaled = F.embedding(ids, steps.T) * self.levels.T[ids].astype(steps.dtype)
        else:
            ones = F.embedding(ids, jnp.ones((len(self.levels), 1), steps.dtype))
            scaled = F.scale(ones * self.levels[ids].astype(steps.dtype), steps[0])
        return scaled.astype(self.dtype)

    def dense(self) -> Array:
        steps = wide(self.steps)
        matrix = (self.levels.astype(steps.dtype) * steps).astype(self.dtype)
        return matrix.T if self.is_transposed else matrix

    def transposed(self) -> "Int8":
        return replace(self, is_transposed=not self.is_transposed)

    def astype(self, dtype: DTypeLike) -> "Int8":
        return replace(self, dtype=np.dtype(dtype))
