"""What the attention layer computes for whole sequences."""

from collections.abc import Mapping
from dataclasses import dataclass

import jax
from jax import Array
from jax.typing import ArrayLike

from nnkit import checks
from nnkit import functional as F
from nnkit.errors import BadValueError
from nnkit.functional.positions import sequence
from nnkit.functional.rotary import Scaling
from nnkit.graph.context import Context
from nnkit.layers.common import Matrix, OptionalParameter, channels
from nnkit.weights.weight import products


@dataclass(frozen=True, kw_only=True)
class Heads:
    """An attention layer's options, checked."""

    heads: int
    groups: int
    size: int | None
    causal: bool
    window: int | None
    scale: float | None
    softcap: float | None
    norm_epsilon: float | None
    rope: Scaling | None
    max_length: int | None
    rate: float
    return_weights: bool
    kernels: Mapping[str, Matrix]
    biases: Mapping[str, OptionalParameter]

    def _project(self, ctx: Context, x: Array, **widths: int) -> list[Array]:
        kernels = [self.kernels[part](ctx, (channels(x), n)) for part, n in widths.items()]
        biases = [self.biases[part](ctx, (n,)) for part, n in widths.items()]
        return products(x, kernels, biases)

    def head_size(self, x: Array) -> int:
        if self.size is None:
            checks.divides("heads", self.heads, "the width", channels(x))
        return self.size or channels(x) // self.heads

    def split(self, ctx: Context, x: Array, size: int, *parts: str) -> list[Array]:
        """These projections of `x` as `(batch, time, heads, size)`, before any rotation."""
        x = sequence(x)
        counts = {part: self.heads if part == "query" else self.groups for part in parts}
        projected = self._project(ctx, x, **{part: n * size for part, n in counts.items()})
        results = []
        for (part, count), array in zip(counts.items(), projected, strict=True):
            array = array.reshape(*array.shape[:2], count, size)
            if self.norm_epsilon and part != "value":
                scale = ctx.param(f"{part}_scale", (size,), "ones")
                array = F.rms_norm(array, scale, epsilon=self.norm_epsilon)
            results.append(array)
        return results

    def turned(self, x: Array, positions: Array | None = None, offset: ArrayLike = 0) -> Array:
        if self.rope is None:
            return x
        return F.rope(x, scaling=self.rope, positions=positions, offset=offset)

    def output(self, ctx: Context, x: Array, mixed: Array) -> Array:
        merged = jax.lax.collapse(mixed, 2)
        return self._project(ctx, merged, output=channels(x))[0]

    def check_length(self, keys: int) -> None:
        if self.max_length and keys > self.max_length:
            raise BadValueError(f"There are {keys} keys, but max_length is {self.max_length}.")

    def forward(
        self,
        ctx: Context,
        x: Array,
        context: Array | None = None,
        mask: Array | None = None,
        bias: Array | None = None,
        positions: Array | None = None,
    ) -> Array | tuple[Array, Array]:
        if positions is not None and (self.rope is None or context is not None):
            raise BadValueError("positions= needs a layer with rope=, and one without a context.")
        size = self.head_size(x)
        if context is None:
            query, key, value = self.split(ctx, x, size, "query", "key", "value")
        else:
            (query,) = self.split(ctx, x, size, "query")
            key, value = self.split(ctx, context, size, "key", "value")
        self.check_length(key.shape[1])
        rate = self.rate if ctx.training else 0.0
        result = F.attention(
            self.turned(query, positions, key.shape[1] - query.shape[1] if self.causal else 0),
            self.turned(key, positions),
            value,
            mask=mask,
            bias=bias,
            causal=self.causal,
            window=self.window,
            scale=self.scale,
            softcap=self.softcap,
            dropout=rate,
            dropout_key=ctx.key() if rate else None,
            return_weights=self.return_weights,
        )
        if isinstance(result, tuple):
            return self.output(ctx, x, result[0]), result[1]
        return self.output(ctx, x, result)
