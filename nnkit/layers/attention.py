"""The attention layer."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from nnkit import checks
from nnkit import functional as F
from nnkit.errors import BadValueError
from nnkit.functional.arrays import wide
from nnkit.functional.positions import sequence
from nnkit.graph.context import Context, Forward
from nnkit.graph.decoding import Cursor, Decoding
from nnkit.graph.definitions import layer
from nnkit.graph.traits import Declared, Traits
from nnkit.initializers import InitializerLike
from nnkit.layers.common import Matrix, OptionalParameter, channels, matrix, optional
from nnkit.weights.weight import products

_PARTS = ("query", "key", "value", "output")


class _Cache(NamedTuple):
    """Each `(batch, key-value heads, capacity, head size)`."""

    keys: Array
    values: Array


@dataclass(frozen=True)
class _Attention:
    heads: int
    groups: int
    size: int | None
    causal: bool
    base: float | None
    max_length: int | None
    rate: float
    kernels: Mapping[str, Matrix]
    biases: Mapping[str, OptionalParameter]

    def _project(self, ctx: Context, x: Array, **widths: int) -> list[Array]:
        kernels = [self.kernels[part](ctx, (channels(x), n)) for part, n in widths.items()]
        biases = [self.biases[part](ctx, (n,)) for part, n in widths.items()]
        return products(x, kernels, biases)

    def _heads(self, ctx: Context, x: Array, context: Array | None = None) -> list[Array]:
        """Query, key and value, before any rotation."""
        width = channels(x)
        x = sequence(x)
        if self.size is None:
            checks.divides("heads", self.heads, "the width", width)
        size = self.size or width // self.heads
        query = {"query": self.heads * size}
        pair = {"key": self.groups * size, "value": self.groups * size}
        if context is None:
            parts = self._project(ctx, x, **query, **pair)
        else:
            parts = self._project(ctx, x, **query) + self._project(ctx, sequence(context), **pair)
        return [a.reshape(*a.shape[:2], a.shape[2] // size, size) for a in parts]

    def _turned(self, x: Array, offset: ArrayLike = 0) -> Array:
        return F.rope(x, base=self.base, offset=offset) if self.base else x

    def _output(self, ctx: Context, x: Array, mixed: Array) -> Array:
        merged = jax.lax.collapse(mixed, 2)
        return self._project(ctx, merged, output=channels(x))[0]

    def forward(
        self, ctx: Context, x: Array, context: Array | None = None, mask: Array | None = None
    ) -> Array:
        query, key, value = self._heads(ctx, x, context)
        if self.max_length and key.shape[1] > self.max_length:
            raise BadValueError(
                f"There are {key.shape[1]} keys, but max_length is {self.max_length}."
            )
        query = self._turned(query, key.shape[1] - query.shape[1] if self.causal else 0)
        rate = self.rate if ctx.training else 0.0
        mixed = F.attention(
            query,
            self._turned(key),
            value,
            mask=mask,
            causal=self.causal,
            dropout=rate,
            dropout_key=ctx.key() if rate else None,
        )
        return self._output(ctx, x, mixed)

    def start(self, ctx: Context, x: Array, cursor: Cursor) -> _Cache:
        _, key, value = self._heads(ctx, x)
        widths = ((0, 0), (0, 0), (0, cursor.capacity - x.shape[1]), (0, 0))
        return _Cache(*(jnp.pad(a.swapaxes(1, 2), widths) for a in (self._turned(key), value)))

    def step(self, ctx: Context, x: Array, cache: _Cache, cursor: Cursor) -> tuple[Array, _Cache]:
        query, key, value = self._heads(ctx, x)
        rows, position = jnp.arange(len(x)), cursor.position

        @jax.vmap
        def turned(token: Array, offset: Array) -> Array:
            return self._turned(token[None], offset)[0, 0]

        keys = cache.keys.at[rows, :, position].set(turned(key, position))
        values = cache.values.at[rows, :, position].set(value[:, 0])
        size = keys.shape[3]
        query = turned(query, position).reshape(len(x), self.groups, -1, size)
        scores = wide(jnp.einsum("bghd,bgkd->bghk", query, keys)) * size**-0.5
        seen = jnp.arange(cursor.capacity, dtype=position.dtype)[None] <= position[:, None]
        weights = F.softmax(scores, where=seen[:, None, None]).astype(values.dtype)
        mixed = jnp.einsum("bghk,bgkd->bghd", weights, values)
        return self._output(ctx, x, mixed[:, None]), _Cache(keys, values)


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
    kernels = {part: matrix(f"{part}_kernel", kernel_init) for part in _PARTS}
    biases = {part: optional(f"{part}_bias", bias_init, use_bias) for part in _PARTS}
    attend = _Attention(heads, groups, head_size, causal, base, max_length, rate, kernels, biases)
    traits = Traits(
        masks=("mask",),
        positionwise=False,
        draws_by_row=True,
        matrices=tuple(f"{part}_kernel" for part in _PARTS),
        decoding=Decoding(attend.step, attend.start, time_axis=2) if causal else None,
        max_length=max_length,
    )
    return Declared(attend.forward, traits)
