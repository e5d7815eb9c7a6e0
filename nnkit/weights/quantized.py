"""A weight in int8: integers from -127 to 127, with one step size for each stored column or row."""

from dataclasses import dataclass, field, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from nnkit import functional as F
from nnkit.errors import BadValueError
from nnkit.functional.arrays import floating, wide, wide_dtype
from nnkit.functional.kernels.matmul import Matrix, as_array
from nnkit.functional.linear import add_bias, int8_product, rounded_product
from nnkit.graph.weights import LeafSpec, ReadLeaf, UpdateLeaf, Weight

STEP = "_step"  # ends the name of the leaf that holds the step sizes


def transposed_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """That of the transpose of a matrix, or of each in a stack."""
    return (*shape[:-2], shape[-1], shape[-2])


@partial(jax.jit, static_argnames="axis")
def _round_to_int8(matrix: Array, axis: int) -> tuple[Array, Array]:
    """The levels and the steps that come nearest to a matrix. A step serves all along `axis`."""
    steps = (jnp.abs(wide(matrix)).max(axis, keepdims=True) / 127).astype(matrix.dtype)
    levels = jnp.round(wide(matrix) / jnp.where(steps == 0, 1, wide(steps)))
    return jnp.clip(levels, -127, 127).astype(jnp.int8), steps


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Int8:
    """`levels * steps`, or its transpose. The steps scale a product, and never the levels.

    Both may have a first axis of experts, which is to be taken off before a product.
    """

    levels: Matrix
    steps: Array  # `(1, columns)` or `(rows, 1)`
    dtype: np.dtype[np.generic] = field(metadata={"static": True})
    rounds_inputs: bool = field(default=False, metadata={"static": True})
    is_transposed: bool = field(default=False, metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return transposed_shape(self.levels.shape) if self.is_transposed else self.levels.shape

    def _oriented(self, stored: Array) -> Array:
        return stored.mT if self.is_transposed else stored

    def matmul(self, x: Array, bias: Array | None = None) -> Array:
        x = floating(x)
        rows = x.reshape(-1, x.shape[-1])
        steps = self._oriented(self.steps).astype(wide_dtype(x.dtype))
        product = rounded_product if self.rounds_inputs else int8_product
        if len(steps) == 1:
            y = product(self.is_transposed, rows, self.levels) * steps
        else:
            y = product(self.is_transposed, wide(rows) * steps.T, self.levels)
        return add_bias(y, bias).astype(x.dtype).reshape(*x.shape[:-1], self.shape[1])

    def rows(self, ids: Array) -> Array:
        levels = self._oriented(as_array(self.levels))
        steps = wide(self._oriented(self.steps))
        # `F.embedding` checks the ids, and gives NaN for those out of range.
        if len(steps) == 1:
            ones = F.embedding(ids, jnp.ones((len(levels), 1), steps.dtype))
            scaled = F.scale(ones * levels[ids].astype(steps.dtype), steps[0])
        else:
            scaled = F.embedding(ids, steps) * levels[ids].astype(steps.dtype)
        return scaled.astype(self.dtype)

    def dense(self) -> Array:
        steps = wide(self.steps)
        return self._oriented(
            (as_array(self.levels).astype(steps.dtype) * steps).astype(self.dtype)
        )

    def transposed(self) -> "Int8":
        return replace(self, is_transposed=not self.is_transposed)

    def astype(self, dtype: DTypeLike) -> "Int8":
        return replace(self, dtype=np.dtype(dtype))


def _never_initialized(*_: object) -> Array:
    raise BadValueError("Quantized leaves come only from models.quantize: pass start=state.")


buffer_spec = partial(LeafSpec, init=_never_initialized, is_buffer=True)


@dataclass(frozen=True)
class Int8Format:
    """Two buffers: the levels, and their steps."""

    rounds_inputs: bool = False  # to 16 bits, so that the product is one of integers
    is_transposed: bool = False  # both are stored as their transposes
    suffixes = (STEP,)

    def load(self, spec: LeafSpec, read: ReadLeaf, update: UpdateLeaf) -> Weight:
        *stack, rows, columns = transposed_shape(spec.shape) if self.is_transposed else spec.shape
        shape = (*stack, rows, 1) if self.is_transposed else (*stack, 1, columns)
        steps = read(STEP, buffer_spec(shape))
        levels = read(
            "", buffer_spec((*stack, rows, columns), dtype=np.int8, weight_axes=spec.weight_axes)
        )
        return Int8(levels, steps, steps.dtype, self.rounds_inputs, self.is_transposed)

    def store(self, matrix: Array | np.ndarray) -> dict[str, Array]:
        """The leaves that come nearest to a matrix, by their suffixes."""
        stored, axis = (matrix.mT, -1) if self.is_transposed else (matrix, -2)
        return dict(zip(("", STEP), _round_to_int8(stored, axis), strict=True))
