"""A mixture of experts: each token goes through the few feed-forward blocks that it scores best."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from nnkit import checks
from nnkit.errors import BadValueError
from nnkit.functional.arrays import at_least, floating, ratio, weight, wide
from nnkit.functional.kernels.expert_tiles import IN_TILES, Expert, Stacks, is_stack
from nnkit.functional.kernels.forms import kernel
from nnkit.functional.linear import dense, swiglu


class Routing(NamedTuple):
    """Where each token goes. Tokens lie on the first axis."""

    probabilities: Array  # of all the experts
    choices: Array  # `top_k` of them
    shares: Array  # of each choice in the result


def checked_top_k(top_k: int, experts: int) -> int:
    if checks.integer("top_k", top_k) > experts:
        raise BadValueError(f"top_k ({top_k}) cannot be more than the experts ({experts}).")
    return top_k


def route(tokens: Array, router_kernel: Array, top_k: int) -> Routing:
    probabilities = jax.nn.softmax(dense(wide(tokens), wide(router_kernel)))
    best, choices = jax.lax.top_k(probabilities, top_k)
    return Routing(probabilities, choices, best / best.sum(-1, keepdims=True))


def _chosen(choices: Array, experts: int) -> Array:
    """`(tokens, top_k, experts)` bools."""
    return choices[:, :, None] == jnp.arange(experts, dtype=choices.dtype)[None, None]


def imbalance(routing: Routing, keep: Array) -> Array:
    """`experts * sum(share of the tokens that chose each * its mean probability)`.

    Only the tokens that `keep` marks count. It is `top_k` where the experts are used alike.
    """
    experts = routing.probabilities.shape[1]
    dtype = routing.probabilities.dtype
    tokens = keep.sum(dtype=dtype)
    loads = (_chosen(routing.choices, experts) & keep[:, None, None]).sum((0, 1), dtype=dtype)
    totals = jnp.where(keep[:, None], routing.probabilities, 0).sum(0)
    return experts * (ratio(loads, tokens) * ratio(totals, tokens)).sum()


def _every_expert(expert: Expert, tokens: Array, stacks: Stacks, choices: Array) -> Array:
    """`(tokens, top_k, width)`: what each chosen expert makes of its token."""
    axes = jax.tree.map(lambda leaf: 0 if is_stack(leaf) else None, stacks)
    outputs = jax.vmap(expert, (None, axes), out_axes=1)(tokens, stacks)
    return jnp.take_along_axis(outputs, choices[:, :, None], axis=1, mode="clip")


_chosen_experts = kernel(_every_expert, default=[IN_TILES])


def mixture(expert: Expert, tokens: Array, stacks: Stacks, routing: Routing) -> Array:
    outputs = _chosen_experts(expert, tokens, stacks, routing.choices)
    return (wide(outputs) * routing.shares[:, :, None]).sum(1).astype(tokens.dtype)


def _gated(tokens: Array, kernels: Stacks) -> Array:
    return swiglu(tokens, *kernels)


def moe(
    x: ArrayLike,
    router_kernel: ArrayLike,
    gate_kernel: ArrayLike,
    up_kernel: ArrayLike,
    down_kernel: ArrayLike,
    *,
    top_k: int = 2,
) -> Array:
    """The mean of `top_k` experts' `swiglu`, weighted by `softmax(x @ router_kernel)` among them.

    `router_kernel` is `(width, experts)`, `gate_kernel` and `up_kernel` are
    `(experts, width, hidden)`, and `down_kernel` is `(experts, hidden, width)`.
    """
    x = at_least(floating(x), 1, "(..., width)")
    width = x.shape[-1]
    experts = (jnp.shape(router_kernel) or (1,))[-1]
    hidden = (jnp.shape(gate_kernel) or (1,))[-1]
    router = weight("router_kernel", router_kernel, (width, experts), x)
    stacks = (
        weight("gate_kernel", gate_kernel, (experts, width, hidden), x),
        weight("up_kernel", up_kernel, (experts, width, hidden), x),
        weight("down_kernel", down_kernel, (experts, hidden, width), x),
    )
    tokens = x.reshape(-1, width)
    routing = route(tokens, router, checked_top_k(top_k, experts))
    return mixture(_gated, tokens, stacks, routing).reshape(x.shape)
