"""A weight that is one array of floats, and the products that layers take with any weight."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from nnkit import functional as F
from nnkit import initializers
from nnkit.functional.arrays import floating, is_floating
from nnkit.functional.linear import is_thin, thin_dense
from nnkit.graph.weights import LeafSpec, ReadLeaf, UpdateLeaf, Weight, WeightFormat


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Plain:
    array: Array
    is_transposed: bool = field(default=False, metadata={"static": True})  # from how it is stored

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    def matmul(self, x: Array, bias: Array | None = None) -> Array:
        x = floating(x)
        if not is_thin(x, self.array):
            return F.dense(x, self.array, bias)
        return thin_dense(
            x, self.array.T if self.is_transposed else self.array, bias, self.is_transposed
        )

    def rows(self, ids: Array) -> Array:
        return F.embedding(ids, self.array)

    def dense(self) -> Array:
        return self.array

    def transposed(self) -> "Plain":
        # XLA takes the transpose into the product.
        return Plain(self.array.T, not self.is_transposed)

    def astype(self, dtype: DTypeLike) -> "Plain":
        return (
            replace(self, array=self.array.astype(dtype)) if is_floating(self.array.dtype) else self
        )


@dataclass(frozen=True)
class PlainFormat:
    suffixes = ()

    def load(self, spec: LeafSpec, read: ReadLeaf, update: UpdateLeaf) -> Weight:
        return Plain(read("", spec))


PLAIN = PlainFormat()


@partial(jax.jit, static_argnums=0)
def dense_weight(format: WeightFormat, leaves: Mapping[str, Array]) -> Array:
    """The array that a weight stands for, from its leaves by their suffixes."""
    unused = LeafSpec(leaves[""].shape, initializers.zeros())
    return format.load(unused, lambda suffix, _: leaves[suffix], lambda *_: None).dense()


class Deferred(NamedTuple):
    """A product that is put off, so that a loss can take it a few rows at a time."""

    x: Array
    kernel: Weight
    bias: Array | None

    def logits(self) -> Array:
        return self.kernel.matmul(self.x, self.bias)


def products(x: Array, kernels: Sequence[Weight], biases: Sequence[Array | None]) -> list[Array]:
    """`x @ kernel + bias` for several kernels."""
    rows = x.size // max(x.shape[-1], 1)
    arrays = [kernel.array for kernel in kernels if isinstance(kernel, Plain)]
    # One product is faster than several, once there are enough rows to pay for the joining.
    if 1 < len(kernels) == len(arrays) and isinstance(rows, int) and rows >= x.shape[-1]:
        offsets = [
            jnp.zeros(array.shape[1], array.dtype) if bias is None else bias
            for array, bias in zip(arrays, biases, strict=True)
        ]
        biased = any(bias is not None for bias in biases)
        joined = F.dense(x, jnp.hstack(arrays), jnp.hstack(offsets) if biased else None)
        ends = itertools.accumulate(array.shape[1] for array in arrays[:-1])
        return jnp.split(joined, list(ends), axis=-1)
    return [kernel.matmul(x, bias) for kernel, bias in zip(kernels, biases, strict=True)]
