"""LoRA: a weight of any form, plus the product of two thin matrices."""

from dataclasses import dataclass, field, replace

import jax
from jax import Array
from jax.typing import DTypeLike

from nnkit import functional as F
from nnkit.weights.weight import Weight

DOWN, UP = "_lora_down", "_lora_up"  # end the names of the two leaves


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LowRank:
    """`base + scale * down @ up`.

    The two terms meet only in the result. Their sum would cost a gradient as large as the base,
    and in half precision would round a small update away.
    """

    base: Weight
    down: Array
    up: Array
    scale: float = field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape

    def _update(self, thin: Array) -> Array:
        return F.dense(thin * self.scale, self.up)

    def matmul(self, x: Array, bias: Array | None = None) -> Array:
        return self.base.matmul(x, bias) + self._update(F.dense(x, self.down))

    def rows(self, ids: Array) -> Array:
        return self.base.rows(ids) + self._update(F.embedding(ids, self.down))

    def dense(self) -> Array:
        return self.base.dense() + self._update(self.down)

    def transposed(self) -> "LowRank":
        return LowRank(self.base.transposed(), self.up.T, self.down.T, self.scale)

    def astype(self, dtype: DTypeLike) -> "LowRank":
        down, up = self.down.astype(dtype), self.up.astype(dtype)
        return replace(self, base=self.base.astype(dtype), down=down, up=up)
