"""The attention layer."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from nnkit import checks
from nnkit.errors import BadTypeError, BadValueError
from nnkit.functional.rotary import checked_scaling, turned_channels
from nnkit.graph.context import Forward
from nnkit.graph.definitions import layer
from nnkit.graph.traits import Declared, Traits
from nnkit.initializers import InitializerLike
from nnkit.layers.attention_caches import decoding
from nnkit.layers.attention_heads import Heads
from nnkit.layers.common import matrix, optional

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
    turned_channels(head_size or 0, scaling)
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
    size = None if head_size is None else checks.integer("head_size", head_size)
    biased = _biased_parts(use_bias)
    attend = Heads(
        heads=heads,
        groups=groups,
        size=size,
        causal=causal,
        window=None if window is None else checks.integer("window", window),
        scale=None if scale is None else checks.number("scale", scale),
        softcap=None if softcap is None else checks.positive("softcap", softcap),
        norm_epsilon=_norm_epsilon(qk_norm),
        rope=_scaling(rope, size),
        max_length=None if max_length is None else checks.integer("max_length", max_length),
        rate=checks.rate(dropout, "dropout"),
        return_weights=return_weights,
        kernels={part: matrix(f"{part}_kernel", kernel_init) for part in _PARTS},
        biases={part: optional(f"{part}_bias", bias_init, part in biased) for part in _PARTS},
    )
    traits = Traits(
        masks=("mask",),
        positionwise=False,
        draws_by_row=True,
        matrices=tuple(f"{part}_kernel" for part in _PARTS),
        decoding=decoding(attend),
        max_length=max_length,
    )
    plain_options = {
        "use_bias": biased if isinstance(use_bias, Collection) else use_bias,
        "rope": attend.rope if isinstance(rope, Mapping) else rope,
    }
    return Declared(attend.forward, traits, plain_options)
