"""LoRA: a weight of any form, plus the product of two thin matrices."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import jax
from jax import Array
from jax.typing import DTypeLike

from nnkit import functional as F
from nnkit.graph.context import Weight
from nnkit.weights.weight import Plain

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


def convolved(
    convolve: Callable[[Array, Array | None], Array],
    kernel: Weight,
    bias: Array | None,
    groups: int,
) -> Array:
    """`convolve(kernel, bias)` for a kernel of any form."""
    if not isinstance(kernel, LowRank):
        return convolve(kernel.dense(), bias)
    base = convolve(kernel.base.dense(), bias)
    if groups == 1:
        return base + kernel.update(convolve(kernel.down, None))
    # Each group reads channels of its own, so there is no thin result for all of them.
    return base + convolve(kernel.update(kernel.down), None)
