"""The attention layer."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from nnkit import checks
from nnkit import functional as F
from nnkit.errors import BadValueError
from nnkit.functional.positions import sequence
from nnkit.graph.context import Context, Forward
from nnkit.graph.definitions import layer
from nnkit.initializers import InitializerLike
from nnkit.layers.common import OptionalParameter, Parameter, channels, optional, parameter

_PARTS = ("query", "key", "value", "output")


@dataclass(frozen=True)
class Attention:
    """The layer's forward function, in the parts that decoding with a cache needs."""

    heads: int
    groups: int
    size: int | None
    causal: bool
    base: float | None
    max_length: int | None
    rate: float
    kernels: Mapping[str, Parameter]
    biases: Mapping[str, OptionalParameter]

    def _project(self, ctx: Context, x: Array, **widths: int) -> list[Array]:
        kernels = [self.kernels[part](ctx, (channels(x), n)) for part, n in widths.items()]
        biases: list[Any] = [self.biases[part](ctx, (n,)) for part, n in widths.items()]
        tokens = x.shape[0] * x.shape[1]
        if len(widths) == 1 or not isinstance(tokens, int) or tokens < channels(x):
            return [F.dense(x, *weights) for weights in zip(kernels, biases, strict=True)]
        # One product is faster than three, once there are enough tokens to pay for the joining.
        joined = F.dense(x, jnp.hstack(kernels), None if biases[0] is None else jnp.hstack(biases))
        return jnp.split(joined, list(itertools.accumulate(widths.values()))[:-1], axis=-1)

    def heads_of(self, ctx: Context, x: Array, context: Array | None = None) -> list[Array]:
        """Query, key and value, before any rotation."""
        width, x = channels(x), sequence(x)
        if self.size is None:
            checks.divides("heads", self.heads, "the width", width)
        size = self.size or width // self.heads
        query, pair = (
            {"query": self.heads * size},
            dict.fromkeys(("key", "value"), self.groups * size),
        )
        if context is None:
            parts = self._project(ctx, x, **query, **pair)
        else:
            parts = self._project(ctx, x, **query) + self._project(ctx, sequence(context), **pair)
        return [a.reshape(*a.shape[:2], a.shape[2] // size, size) for a in parts]

    def turned(self, x: Array, offset: ArrayLike = 0) -> Array:
        return F.rope(x, base=self.base, offset=offset) if self.base else x

    def output(self, ctx: Context, x: Array, mixed: Array) -> Array:
        merged = jax.lax.collapse(mixed, 2)
        return self._project(ctx, merged, output=channels(x))[0]

    def __call__(
        self, ctx: Context, x: Array, context: Array | None = None, mask: Array | None = None
    ) -> Array:
        query, key, value = self.heads_of(ctx, x, context)
        if self.max_length and key.shape[1] > self.max_length:
            raise BadValueError(
                f"There are {key.shape[1]} keys, but max_length is {self.max_length}."
            )
        query = self.turned(query, key.shape[1] - query.shape[1] if self.causal else 0)
        rate, seed = (self.rate, ctx.key()) if ctx.training and self.rate else (0.0, None)
        mixed = F.attention(
            query,
            self.turned(key),
            value,
            mask=mask,
            causal=self.causal,
            dropout=rate,
            dropout_key=seed,
        )
        return self.output(ctx, x, mixed)


@layer(rowwise=True)
def attention(
    heads: int,
    *,
    causal: bool = False,
    kv_heads: int | None = None,
    head_size: int | None = None,
    rope: bool | float = False,
    max_length: int | None = None,
    dropout: float = 0.0,
    use_bias: bool = True,
    kernel_init: InitializerLike = "glorot_uniform",
    bias_init: InitializerLike = "zeros",
    name: str | None = None,
) -> Forward:
    """Multi-head attention over `(batch, time, width)`, called as `layer(x, context=c, mask=m)`.

    Keys and values come from `context`, by default `x`. `mask` is `(batch, keys)` or
    `(batch, heads, queries, keys)`, and True means keep: the opposite of PyTorch's
    `key_padding_mask`. `head_size` defaults to `width / heads`. `rope` is True, or the base of the
    rotary positions in place of 10,000; channel `i` of a head pairs with `i + head_size / 2`.
    More keys than `max_length` raise.

    Parameters: `query_kernel` `(width, heads * head_size)`, `key_kernel` and `value_kernel`
    `(context width, kv_heads * head_size)`, `output_kernel` `(heads * head_size, width)`, and
    `query_bias`, `key_bias`, `value_bias`, `output_bias`. Columns go head by head.
    """
    checks.integer("heads", heads)
    groups = heads if kv_heads is None else checks.integer("kv_heads", kv_heads)
    checks.divides("kv_heads", groups, "heads", heads)
    checks.flags(causal=causal)
    rate = checks.rate(dropout, "dropout")
    base = None if rope is False else 10_000.0 if rope is True else checks.positive("rope", rope)
    if head_size is not None and checks.integer("head_size", head_size) % 2 and base:
        raise BadValueError(f"rope needs an even head_size, got {head_size}.")
    if max_length is not None:
        checks.integer("max_length", max_length)
    kernels = {part: parameter(f"{part}_kernel", kernel_init) for part in _PARTS}
    biases = {part: optional(f"{part}_bias", bias_init, use_bias) for part in _PARTS}
    return Attention(heads, groups, head_size, causal, base, max_length, rate, kernels, biases)
