"""A weight in a stream's loop over layers: one of several matrices, multiplied where it lies."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import jax
from jax import Array
from jax.typing import DTypeLike

from nnkit.functional.kernels.matmul import OneOf, as_array
from nnkit.functional.linear import thin_dense
from nnkit.graph.weights import Weight
from nnkit.weights.int4 import Int4
from nnkit.weights.low_rank import LowRank
from nnkit.weights.plain import Plain
from nnkit.weights.quantized import Int8


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class InPlace:
    """`Plain` for a `OneOf`. Anything but a product needs a copy of the matrix, and calls `on_copy`."""

    matrix: OneOf
    on_copy: Callable[[], None] = field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return self.matrix.shape

    def _plain(self) -> Plain:
        self.on_copy()
        return Plain(as_array(self.matrix))

    def matmul(self, x: Array, bias: Array | None = None) -> Array:
        if x.dtype != self.matrix.dtype:
            return self._plain().matmul(x, bias)
        return thin_dense(x, self.matrix, bias)

    def rows(self, ids: Array) -> Array:
        return self._plain().rows(ids)

    def dense(self) -> Array:
        return self._plain().dense()

    def transposed(self) -> Weight:
        return self._plain().transposed()

    def astype(self, dtype: DTypeLike) -> Weight:
        return self if dtype == self.matrix.dtype else self._plain().astype(dtype)


def in_place(weight: Weight, matrix: OneOf, on_copy: Callable[[], None]) -> Weight:
    """A weight that has no norm, with `matrix` in place of the one that it stores."""
    if isinstance(weight, LowRank):
        return replace(weight, base=in_place(weight.base, matrix, on_copy))
    if isinstance(weight, Int8 | Int4):
        return replace(weight, levels=matrix)
    return InPlace(matrix, on_copy)
