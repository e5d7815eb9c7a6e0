"""The mixture-of-experts layer."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from nnkit import checks, initializers
from nnkit import functional as F
from nnkit.functional.arrays import append_axes, floating, leading_mask
from nnkit.functional.experts import checked_top_k, load_balancing_loss, mixture, route
from nnkit.graph.context import Context, Forward
from nnkit.graph.definitions import layer
from nnkit.graph.traits import Declared, Traits
from nnkit.graph.weights import Weight
from nnkit.initializers import Initializer, InitializerLike
from nnkit.layers.common import channels, matrix, param


@dataclass(frozen=True)
class _EachExpert:
    """Starts each expert as a matrix of its own. A whole stack would count as a convolution's."""

    init: Initializer

    def __call__(self, key: Array, shape: Sequence[int], dtype: DTypeLike) -> Array:
        keys = jax.random.split(key, shape[0])
        return jax.vmap(lambda key: self.init(key, tuple(shape[1:]), dtype))(keys)


def _expert(tokens: Array, kernels: tuple[Weight, ...]) -> Array:
    gate, up, down = kernels
    return down.matmul(F.silu(gate.matmul(tokens)) * up.matmul(tokens))


def _real_tokens(ctx: Context, x: Array, mask: Array | None) -> Array:
    keep = jnp.ones((*x.shape[:-1], 1), bool)
    if mask is not None:
        keep &= mask
    if (rows := ctx.example_mask) is not None and rows.shape == x.shape[:-1][:1]:
        keep &= append_axes(rows, x.ndim)
    return keep.ravel()


@layer(rowwise=True, positionwise=True)
def moe(
    experts: int,
    hidden: int,
    *,
    top_k: int = 2,
    balance: float = 0.01,
    kernel_init: InitializerLike = "glorot_uniform",
    name: str | None = None,
) -> Forward:
    """Mixtral's mixture of experts over the last axis, called as `layer(x, mask=m)`.

    Each token goes through the `top_k` of the `swiglu` blocks that `softmax(x @ router_kernel)`
    rates best, and their results are averaged by those ratings. No token is dropped.

    Unless `balance` is 0, the layer adds the loss "balance": that factor, times `experts`, times
    the sum over experts of the share of the batch's tokens that chose each and its mean rating.
    `mask` has the shape of `x` without its last axis, and keeps padding out of that loss.

    Parameters: `router_kernel` `(width, experts)`, `gate_kernel` and `up_kernel`
    `(experts, width, hidden)`, `down_kernel` `(experts, hidden, width)`.
    """
    checked_top_k(top_k, checks.integer("experts", experts))
    checks.integer("hidden", hidden)
    factor = checks.number("balance", balance, 0, ends="[)")
    router = param("router_kernel", kernel_init)
    each_expert = _EachExpert(initializers.resolve(kernel_init))
    gate, up, down = (
        matrix(f"{part}_kernel", each_expert, stacked=True) for part in ("gate", "up", "down")
    )

    def forward(ctx: Context, x: Array, mask: Array | None = None) -> Array:
        width = channels(x)
        tokens = floating(x).reshape(-1, width)
        routing = route(tokens, router(ctx, (width, experts)), top_k)
        keep = None if mask is None else leading_mask(mask, x, x.ndim - 1)
        if factor:
            ctx.add_loss(
                "balance", factor * load_balancing_loss(routing, _real_tokens(ctx, x, keep))
            )
        stacks = (
            gate(ctx, (experts, width, hidden)),
            up(ctx, (experts, width, hidden)),
            down(ctx, (experts, hidden, width)),
        )
        return mixture(_expert, tokens, stacks, routing).reshape(x.shape)

    traits = Traits(masks=("mask",), masks_losses=True)
    return Declared(forward, traits)
