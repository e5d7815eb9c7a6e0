"""LoRA: a weight of any format, plus the product of two thin matrices."""

from dataclasses import dataclass, field, replace
from functools import partial

import jax
import jax.numpy as jnp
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
    dropout: float = field(default=0.0, metadata={"static": True})  # of the adapter's input
    key: Array | None = None  # of that dropout, which `ctx.weight` sets in training

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape

    def dropped(self, x: Array) -> Array:
        """What the adapter sees of an input."""
        return x if self.key is None else F.dropout(self.key, x, self.dropout)

    def thin(self, x: Array) -> Array:
        return F.dense(self.dropped(x), self.down)

    def update(self, thin: Array) -> Array:
        """The adapter's term, from what `down` has given."""
        return F.dense(thin * self.scale, self.up)

    def matmul(self, x: Array, bias: Array | None = None) -> Array:
        return self.base.matmul(x, bias) + self.update(self.thin(x))

    def rows(self, ids: Array) -> Array:
        return self.base.rows(ids) + self.update(F.embedding(ids, self.down))

    def dense(self) -> Array:
        # There is no input to drop from. To drop a row of `down` drops that feature of every input.
        kept = self.dropped(jnp.ones((*self.down.shape[:-1], 1), self.down.dtype))
        return self.base.dense() + self.update(self.down * kept)

    def transposed(self) -> Weight:
        if self.down.ndim > 2:
            return Plain(self.dense().T)
        return replace(self, base=self.base.transposed(), down=self.up.T, up=self.down.T)

    def astype(self, dtype: DTypeLike) -> "LowRank":
        down, up = self.down.astype(dtype), self.up.astype(dtype)
        return replace(self, base=self.base.astype(dtype), down=down, up=up)


@dataclass(frozen=True)
class LoraFormat:
    """The leaves of `base`, and two trainable ones whose product starts as zeros."""

    base: WeightFormat
    rank: int
    alpha: float
    dropout: float = 0.0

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
        return LowRank(base, down, up, self.alpha / self.rank, self.dropout)


def base_format(format: WeightFormat) -> WeightFormat:
    """A format without its adapter, if it has one."""
    return format.base if isinstance(format, LoraFormat) else format


def with_base(format: WeightFormat, base: WeightFormat) -> WeightFormat:
    """`base`, with the adapter of `format` if that has one."""
    return replace(format, base=base) if isinstance(format, LoraFormat) else base


def convolved(convolve: partial[Array], kernel: Weight, bias: Array | None, groups: int) -> Array:
    """`convolve(kernel, bias)` for a kernel of any format. `convolve` holds the input and options."""
    if not isinstance(kernel, LowRank):
        return convolve(kernel.dense(), bias)
    base = convolve(kernel.base.dense(), bias)
    convolve = partial(convolve.func, kernel.dropped(*convolve.args), **convolve.keywords)
    if groups == 1:
        return base + kernel.update(convolve(kernel.down, None))
    # Each group reads channels of its own, so there is no thin result for all of them.
    return base + convolve(kernel.update(kernel.down), None)
