"""LoRA: a weight of any format, plus the product of two thin matrices."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import jax
from jax import Array
from jax.typing import DTypeLike

from nnkit import functional as F
from nnkit import initializers
from nnkit.graph.weights import LeafSpec, ReadLeaf, UpdateLeaf, Weight, WeightFormat
from nnkit.weights.plain import Plain

DOWN, UP = "_lora_down", "_lora_up"  # end the names of the two leaves


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LowRank:
    """`base + scale * down @ up`.

    The two terms meet only in the result. Their sum would cost a gradient as large as the base,
    and in half precision would round a small update away.
    """

    base: Weight
    down: Array  # for a convolution, a kernel with `rank` output channels
    up: Array
    scale: float = field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape

    def update(self, thin: Array) -> Array:
        """The adapter's term, from what `down` has given."""
        return F.dense(thin * self.scale, self.up)

    def matmul(self, x: Array, bias: Array | None = None) -> Array:
        return self.base.matmul(x, bias) + self.update(F.dense(x, self.down))

    def rows(self, ids: Array) -> Array:
        return self.base.rows(ids) + self.update(F.embedding(ids, self.down))

    def dense(self) -> Array:
        return self.base.dense() + self.update(self.down)

    def transposed(self) -> Weight:
        if self.down.ndim > 2:
            return Plain(self.dense().T)
        return LowRank(self.base.transposed(), self.up.T, self.down.T, self.scale)

    def astype(self, dtype: DTypeLike) -> "LowRank":
        down, up = self.down.astype(dtype), self.up.astype(dtype)
        return replace(self, base=self.base.astype(dtype), down=down, up=up)


@dataclass(frozen=True)
class LoraFormat:
    """The leaves of `base`, and two trainable ones whose product starts as zeros."""

    base: WeightFormat
    rank: int
    alpha: float

    @property
    def suffixes(self) -> tuple[str, ...]:
        return (*self.base.suffixes, DOWN, UP)

    def adapter_specs(self, shape: tuple[int, ...]) -> dict[str, LeafSpec]:
        return {
            DOWN: LeafSpec((*shape[:-1], self.rank), initializers.lecun_uniform()),
            UP: LeafSpec((self.rank, shape[-1]), initializers.zeros()),
        }

    def load(self, spec: LeafSpec, read: ReadLeaf, update: UpdateLeaf) -> Weight:
        base = self.base.load(spec, read, update)
        down, up = (read(*item) for item in self.adapter_specs(spec.shape).items())
        return LowRank(base, down, up, self.alpha / self.rank)


def base_format(format: WeightFormat) -> WeightFormat:
    """A format without its adapter, if it has one."""
    return format.base if isinstance(format, LoraFormat) else format


def with_base(format: WeightFormat, base: WeightFormat) -> WeightFormat:
    """`base`, with the adapter of `format` if that has one."""
    return replace(format, base=base) if isinstance(format, LoraFormat) else base


def convolved(
    convolve: Callable[[Array, Array | None], Array],
    kernel: Weight,
    bias: Array | None,
    groups: int,
) -> Array:
    """`convolve(kernel, bias)` for a kernel of any format."""
    if not isinstance(kernel, LowRank):
        return convolve(kernel.dense(), bias)
    base = convolve(kernel.base.dense(), bias)
    if groups == 1:
        return base + kernel.update(convolve(kernel.down, None))
    # Each group reads channels of its own, so there is no thin result for all of them.
    return base + convolve(kernel.update(kernel.down), None)
