"""cuDNN's fused attention, where it applies. It has no derivative but its first, in reverse mode."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from nnkit.functional.derivatives import with_reverse_rule
from nnkit.functional.kernels.blocked_attention import Hiding, attend

Options = tuple[bool, float]  # causal, scale


def applies(query: Array, key: Array, value: Array, causal: bool) -> bool:
    """cuDNN raises, already while tracing, on whatever it cannot do."""
    (_, queries, _, size), keys = query.shape, key.shape[1]
    return (
        query.dtype in (jnp.bfloat16, jnp.float16)
        and all(isinstance(own, int) and own > 0 for own in (*query.shape, keys))
        and size == value.shape[3] <= 128
        and size % 8 == 0
        and queries % 2 == keys % 2 == 0
        and (queries == keys or not causal)
        and jax.default_backend() == "gpu"
        and "cuda" in jax.devices()[0].client.platform_version
        and float(jax.devices()[0].compute_capability) >= 8
    )


def _plain(options: Options, query: Array, key: Array, value: Array) -> Array:
    return attend(query, key, value, *options, Hiding(0, None, None, jnp.float32(0)))


def _fused(options: Options, query: Array, key: Array, value: Array) -> Array:
    return jax.nn.dot_product_attention(
        query, key, value, is_causal=options[0], scale=options[1], implementation="cudnn"
    )


def _either(use: Callable[..., Any], options: Options, *arrays: Array) -> Any:
    """`use(function, *arrays)` of cuDNN on CUDA; of the plain one elsewhere and for derivatives."""
    plain, fused = (partial(use, partial(own, options)) for own in (_plain, _fused))

    @jax.custom_jvp
    def chosen(*arrays: Array) -> Any:
        return jax.lax.platform_dependent(*arrays, cuda=fused, default=plain)

    chosen.defjvp(lambda primals, tangents: jax.jvp(plain, primals, tangents))
    return chosen(*arrays)


# The backward rule spells the forward call again, to get its statistics; XLA runs it once.
_output = partial(_either, lambda function, *arrays: jax.vjp(function, *arrays)[0])
_gradients = partial(
    _either, lambda function, *arrays: jax.vjp(function, *arrays[:3])[1](arrays[3])
)

fused_attention = with_reverse_rule(
    _plain,
    lambda options, *arrays: (_output(options, *arrays), arrays),
    lambda options, arrays, cotangent: _gradients(options, *arrays, cotangent),
    alone=partial(_either, lambda function, *arrays: function(*arrays)),
)
