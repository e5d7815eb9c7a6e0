"""The attention layer."""

from collections.abc import Collection, Mapping
from typing import Any

import jax
import numpy as np
from jax import Array

from nnkit import checks, initializers
from nnkit import functional as F
from nnkit.errors import BadTypeError, BadValueError
from nnkit.functional.arrays import as_sequence
from nnkit.functional.positions import checked_scaling, rotary_channels
from nnkit.graph.context import Context, Forward
from nnkit.graph.definitions import layer
from nnkit.graph.traits import Declared, Traits
from nnkit.initializers import InitializerLike
from nnkit.layers import kv_cache
from nnkit.layers.common import channels
from nnkit.weights.plain import products

_PARTS = ("query", "key", "value", "output")


def _biased_parts(use_bias: object) -> tuple[str, ...]:
    if isinstance(use_bias, bool | np.bool_):
        return _PARTS if use_bias else ()
    if isinstance(use_bias, str | Mapping) or not isinstance(use_bias, Collection):
        raise BadTypeError(
            f'use_bias must be True or False, or parts such as ("query", "value"); got {use_bias!r}.'
        )
    chosen = [checks.choice("part of use_bias", part, _PARTS) for part in use_bias]
    return tuple(part for part in _PARTS if part in chosen)


def _scaling(rope: object, head_size: int | None) -> dict[str, Any] | None:
    if rope is False:
        return None
    if not isinstance(rope, Mapping):
        rope = {} if rope is True else {"rope_theta": checks.positive("rope", rope)}
        if head_size is not None and head_size % 2:
            raise BadValueError(f"rope needs an even head_size, got {head_size}.")
    scaling = checked_scaling(rope)
    rotary_channels(head_size or 0, scaling)
    return scaling


def _norm_epsilon(qk_norm: object) -> float | None:
    if isinstance(qk_norm, bool | np.bool_):
        return 1e-6 if qk_norm else None
    return checks.positive("qk_norm", qk_norm)


@layer(rowwise=True)
def attention(
    heads: int,
    *,
    causal: bool = False,
    window: int | None = None,
    kv_heads: int | None = None,
    head_size: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    qk_norm: bool | float = False,
    rope: bool | float | Mapping[str, Any] = False,
    max_length: int | None = None,
    dropout: float = 0.0,
    return_weights: bool = False,
    use_bias: bool | Collection[str] = True,
    kernel_init: InitializerLike = "glorot_uniform",
    bias_init: InitializerLike = "zeros",
    name: str | None = None,
) -> Forward:
    """Multi-head attention over `(batch, time, width)`.

    It is called as `layer(x, context=c, mask=m, bias=b, positions=p)`. Keys and values come from
    `context`, by default `x`. `mask` is `(batch, keys)` or `(batch, heads, queries, keys)`, and
    True means keep: the opposite of PyTorch's `key_padding_mask`. With `window=n`, query `i` sees
    only the keys `j` with `|i - j| < n`, in time and memory linear in the length. More keys than
    `max_length` raise.

    A score is `scale * query . key`, by default over the root of `head_size`, which defaults to
    `width / heads`. `softcap=c` makes it `c * tanh(score / c)`. Then `bias`,
    `(batch or 1, heads or 1, queries, keys)`, is added. `return_weights` gives
    `(output, weights)`, with weights of shape `(batch, heads, queries, keys)`.

    `qk_norm` is True, or an epsilon in place of 1e-6, for an RMS norm of each head of queries and
    keys. Rotary positions follow it: `rope` is True, or their base in place of 10,000, or a dict
    with the keys of transformers' `rope_parameters`, as `functional.rope` takes. Channel `i` of a
    head pairs with `i + head_size / 2`. They count from 0, or are `positions`, `(batch, time)`
    integers.

    Parameters: `query_kernel` `(width, heads * head_size)`, `key_kernel` and `value_kernel`
    `(context width, kv_heads * head_size)`, `output_kernel` `(heads * head_size, width)`, and
    `query_bias`, `key_bias`, `value_bias`, `output_bias`. Columns go head by head. `use_bias` may
    list the parts that have one, as in `("query", "value")`. `qk_norm` adds `query_scale` and
    `key_scale` `(head_size,)`.
    """
    checks.integer("heads", heads)
    groups = heads if kv_heads is None else checks.integer("kv_heads", kv_heads)
    checks.divides("kv_heads", groups, "heads", heads)
    checks.flags(causal=causal, return_weights=return_weights)
    for option, size in {
        "head_size": head_size,
        "window": window,
        "max_length": max_length,
    }.items():
        if size is not None:
            checks.integer(option, size)
    scale = None if scale is None else checks.number("scale", scale)
    softcap = None if softcap is None else checks.positive("softcap", softcap)
    rate = checks.rate(dropout, "dropout")
    biased = _biased_parts(use_bias)
    norm_epsilon = _norm_epsilon(qk_norm)
    scaling = _scaling(rope, head_size)
    kernel_init, bias_init = map(initializers.resolve, (kernel_init, bias_init))

    def project(ctx: Context, x: Array, **widths: int) -> list[Array]:
        kernels = [
            ctx.weight(f"{part}_kernel", (channels(x), width), kernel_init)
            for part, width in widths.items()
        ]
        biases = [
            ctx.param(f"{part}_bias", (width,), bias_init) if part in biased else None
            for part, width in widths.items()
        ]
        return products(x, kernels, biases)

    def split_heads(ctx: Context, x: Array, size: int, *parts: str) -> list[Array]:
        """These projections of `x` as `(batch, time, heads, size)`, before any rotation."""
        counts = {part: heads if part == "query" else groups for part in parts}
        projected = project(ctx, as_sequence(x), **{part: n * size for part, n in counts.items()})
        results = []
        for (part, count), array in zip(counts.items(), projected, strict=True):
            array = array.reshape(*array.shape[:2], count, size)
            if norm_epsilon and part != "value":
                gain = ctx.param(f"{part}_scale", (size,), "ones")
                array = F.rms_norm(array, gain, epsilon=norm_epsilon)
            results.append(array)
        return results

    def rotated(x: Array, positions: Array | None, offset: int = 0) -> Array:
        if scaling is None:
            return x
        return F.rope(x, scaling=scaling, positions=positions, offset=offset)

    def forward(
        ctx: Context,
        x: Array,
        context: Array | None = None,
        mask: Array | None = None,
        bias: Array | None = None,
        positions: Array | None = None,
    ) -> object:
        if positions is not None and (scaling is None or context is not None):
            raise BadValueError("positions= needs a layer with rope=, and one without a context.")
        if head_size is None:
            checks.divides("heads", heads, "the width", channels(x))
        size = head_size or channels(x) // heads
        if context is None:
            query, key, value = split_heads(ctx, x, size, "query", "key", "value")
        else:
            (query,) = split_heads(ctx, x, size, "query")
            key, value = split_heads(ctx, context, size, "key", "value")
        keeps_past = ctx.streaming and causal and context is None
        if max_length and key.shape[1] > max_length and not keeps_past:
            raise BadValueError(f"There are {key.shape[1]} keys, but max_length is {max_length}.")

        weights = np.zeros(())  # a stream does not give them
        if keeps_past or (ctx.streaming and not causal and context is not None):
            positions = ctx.positions if positions is None else positions
            query, key = rotated(query, positions), rotated(key, positions if causal else None)
            attend = kv_cache.self_attention if causal else kv_cache.cross_attention
            options = kv_cache.ScoreOptions(size**-0.5 if scale is None else scale, softcap, window)
            mixed = attend(ctx, options, query, key, value, mask, bias)
        else:
            result = F.attention(
                rotated(query, positions, key.shape[1] - query.shape[1] if causal else 0),
                rotated(key, positions),
                value,
                mask=mask,
                bias=bias,
                causal=causal,
                window=window,
                scale=scale,
                softcap=softcap,
                dropout=rate if ctx.training else 0.0,
                dropout_key=ctx.key() if ctx.training and rate else None,
                return_weights=return_weights,
            )
            mixed, weights = result if return_weights else (result, weights)
        (output,) = project(ctx, jax.lax.collapse(mixed, 2), output=channels(x))
        return (output, weights) if return_weights else output

    traits = Traits(masks=("mask",), positionwise=False, draws_by_row=True, max_length=max_length)
    plain_options = {
        "use_bias": biased if isinstance(use_bias, Collection) else use_bias,
        "rope": scaling if isinstance(rope, Mapping) else rope,
    }
    return Declared(forward, traits, plain_options)
