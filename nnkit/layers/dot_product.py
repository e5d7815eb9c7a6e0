"""The attention layer."""

import itertools
from typing import Any

import jax.numpy as jnp
from jax import Array

from nnkit import checks
from nnkit import functional as F
from nnkit.errors import BadValueError
from nnkit.functional.positions import sequence
from nnkit.graph.context import Context, Forward
from nnkit.graph.definitions import layer
from nnkit.initializers import InitializerLike
from nnkit.layers.common import channels, optional, parameter

_PARTS = ("query", "key", "value", "output")


@layer(rowwise=True)
def attention(
    heads: int,
    *,
    causal: bool = False,
    kv_heads: int | None = None,
    head_size: int | None = None,
    rope: bool | float = False,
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
    kernels = {part: parameter(f"{part}_kernel", kernel_init) for part in _PARTS}
    biases = {part: optional(f"{part}_bias", bias_init, use_bias) for part in _PARTS}

    def project(ctx: Context, x: Array, **widths: int) -> list[Array]:
        """Several projections of `x`, as one product."""
        kernel = jnp.hstack([kernels[part](ctx, (channels(x), n)) for part, n in widths.items()])
        shifts: list[Any] = [biases[part](ctx, (n,)) for part, n in widths.items()]
        joined = F.dense(x, kernel, jnp.hstack(shifts) if use_bias else None)
        return jnp.split(joined, list(itertools.accumulate(widths.values()))[:-1], axis=-1)

    def forward(
        ctx: Context, x: Array, context: Array | None = None, mask: Array | None = None
    ) -> Array:
        width, x = channels(x), sequence(x)
        if head_size is None:
            checks.divides("heads", heads, "the width", width)
        size = head_size or width // heads
        wanted = {"key": groups * size, "value": groups * size}
        if context is None:
            parts = project(ctx, x, query=heads * size, **wanted)
        else:
            parts = project(ctx, x, query=heads * size) + project(ctx, sequence(context), **wanted)
        query, key, value = (a.reshape(*a.shape[:2], a.shape[2] // size, size) for a in parts)
        if base:
            query = F.rope(query, base=base, offset=key.shape[1] - query.shape[1] if causal else 0)
            key = F.rope(key, base=base)
        share, seed = (rate, ctx.key()) if ctx.training and rate else (0.0, None)
        mixed = F.attention(
            query, key, value, mask=mask, causal=causal, dropout=share, dropout_key=seed
        )
        return project(ctx, mixed.reshape(*x.shape[:2], heads * size), output=width)[0]

    return forward
