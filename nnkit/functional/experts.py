"""A mixture of experts: a router sends each token through a few of many feed-forward blocks."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from nnkit import checks
from nnkit.errors import BadValueError
from nnkit.functional.arrays import checked_weight, floating, safe_divide, wide, with_min_rank
from nnkit.functional.kernels import experts as tuned
from nnkit.functional.kernels.experts import Expert, ExpertWeights, is_stacked
from nnkit.functional.kernels.variants import Kernel
from nnkit.functional.linear import dense, swiglu


class Routing(NamedTuple):
    """The router's decision for each token."""

    probabilities: Array  # `(tokens, experts)`
    choices: Array  # `(tokens, top_k)`: the chosen experts
    gates: Array  # `(tokens, top_k)`: their weights in the result, which sum to one


def checked_top_k(top_k: int, experts: int) -> int:
    if checks.integer("top_k", top_k) > experts:
        raise BadValueError(f"top_k ({top_k}) cannot be more than the experts ({experts}).")
    return top_k


def route(tokens: Array, router_kernel: Array, top_k: int) -> Routing:
    probabilities = jax.nn.softmax(dense(wide(tokens), wide(router_kernel)))
    best, choices = jax.lax.top_k(probabilities, top_k)
    return Routing(probabilities, choices, best / best.sum(-1, keepdims=True))


def load_balancing_loss(routing: Routing, keep: Array) -> Array:
    """`experts * sum(fraction of the tokens that chose an expert * its mean probability)`.

    Only the tokens that `keep` marks count. The loss is `top_k` where all experts are used alike.
    """
    experts = routing.probabilities.shape[1]
    dtype = routing.probabilities.dtype
    tokens = keep.sum(dtype=dtype)
    choices = routing.choices[:, :, None]
    one_hot = choices == jnp.arange(experts, dtype=choices.dtype)[None, None]
    loads = (one_hot & keep[:, None, None]).sum((0, 1), dtype=dtype)
    totals = jnp.where(keep[:, None], routing.probabilities, 0).sum(0)
    return experts * (safe_divide(loads, tokens) * safe_divide(totals, tokens)).sum()


def _run_experts(expert: Expert, tokens: Array, weights: ExpertWeights, choices: Array) -> Array:
    """The chosen experts' outputs, `(tokens, top_k, width)`, by running all on every token."""
    axes = jax.tree.map(lambda leaf: 0 if is_stacked(leaf) else None, weights)
    outputs = jax.vmap(expert, (None, axes), out_axes=1)(tokens, weights)
    return jnp.take_along_axis(outputs, choices[:, :, None], axis=1, mode="clip")


_RUN_EXPERTS = Kernel(_run_experts, default=[tuned.GROUPED_TOKENS])


def mixture(expert: Expert, tokens: Array, weights: ExpertWeights, routing: Routing) -> Array:
    """For each token, the sum of its chosen experts' outputs times their gates."""
    outputs = _RUN_EXPERTS(expert, tokens, weights, routing.choices)
    return (wide(outputs) * routing.gates[:, :, None]).sum(1).astype(tokens.dtype)


def _swiglu_expert(tokens: Array, kernels: ExpertWeights) -> Array:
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
    x = with_min_rank(floating(x), 1, "(..., width)")
    width = x.shape[-1]
    experts = (jnp.shape(router_kernel) or (1,))[-1]
    hidden = (jnp.shape(gate_kernel) or (1,))[-1]
    router = checked_weight("router_kernel", router_kernel, (width, experts), x)
    kernels = (
        checked_weight("gate_kernel", gate_kernel, (experts, width, hidden), x),
        checked_weight("up_kernel", up_kernel, (experts, width, hidden), x),
        checked_weight("down_kernel", down_kernel, (experts, hidden, width), x),
    )
    tokens = x.reshape(-1, width)
    routing = route(tokens, router, checked_top_k(top_k, experts))
    return mixture(_swiglu_expert, tokens, kernels, routing).reshape(x.shape)
