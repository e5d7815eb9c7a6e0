"""Experts that see only their own tokens, in work that grows with `top_k` and not with their number.

Tokens are sorted by expert and cut into tiles of one size, each for one expert. There are enough
tiles for any routing, and a loop passes over the empty ones. `jax.lax.ragged_dot` would run every
expert on every token on CPU.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from nnkit.functional.arrays import is_floating, wide
from nnkit.functional.derivatives import with_reverse_rule
from nnkit.functional.kernels.forms import Form, fixed

# Trees of weights. An array of three axes has the experts on its first; all experts share the rest.
Stacks = tuple[Any, ...]
Expert = Callable[[Array, Stacks], Array]  # of `(tokens, width)` and one expert's weights

_ROWS_A_COPY = 64  # that cost about as much as taking an expert's weights and gradients in and out


class _Layout(NamedTuple):
    owners: Array  # the expert of each tile, or one past the last for an empty tile
    sources: Array  # `(tiles, size)`: the token in each row, or one past the last
    rows: Array  # `(tokens, top_k)`: where each choice lies among the rows of all tiles


def is_stack(leaf: Array) -> bool:
    return leaf.ndim == 3


def _count(stacks: Stacks) -> int:
    return next(len(leaf) for leaf in jax.tree.leaves(stacks) if is_stack(leaf))


def _tile_size(choices: Array, experts: int) -> int:
    """Small tiles copy weights often, and large ones end with many empty rows."""
    best = math.sqrt(_ROWS_A_COPY * choices.size / experts)
    return min(len(choices), 1 << max(round(math.log2(best)), 0))


def _layout(choices: Array, experts: int) -> _Layout:
    tokens, top_k = choices.shape
    size = _tile_size(choices, experts)
    tiles = (choices.size + min(experts, choices.size) * (size - 1)) // size
    places = jnp.arange(choices.size, dtype=jnp.int32)
    owners, order = jax.lax.sort_key_val(choices.ravel(), places)
    loads = jnp.zeros(experts, jnp.int32).at[owners].add(1)
    rounded = -(-loads // size) * size
    ends = jnp.cumsum(rounded, dtype=jnp.int32)
    gaps = ends - rounded - (jnp.cumsum(loads, dtype=jnp.int32) - loads)  # empty rows before each
    rows = places + gaps[owners]
    starts = size * jnp.arange(tiles, dtype=jnp.int32)
    sources = jnp.full(tiles * size, tokens, jnp.int32).at[rows].set(order // top_k)
    return _Layout(
        owners=(ends[None] <= starts[:, None]).sum(1, dtype=jnp.int32),
        sources=sources.reshape(tiles, size),
        rows=jnp.zeros_like(rows).at[order].set(rows).reshape(choices.shape),
    )


def _weights_of(owner: Array, stacks: Stacks) -> Stacks:
    def pick(leaf: Array) -> Array:
        return jax.lax.dynamic_index_in_dim(leaf, owner, keepdims=False) if is_stack(leaf) else leaf

    return tuple(jax.tree.map(pick, stacks))


def _forward(expert: Expert, tiles: Array, stacks: Stacks, owners: Array) -> Array:
    def one_tile(item: tuple[Array, Array]) -> Array:
        tile, owner = item
        return jax.lax.cond(
            owner < _count(stacks), lambda: expert(tile, _weights_of(owner, stacks)), lambda: tile
        )

    return jax.lax.map(one_tile, (tiles, owners))


def _backward(
    expert: Expert, saved: tuple[Array, Stacks, Array], cotangents: Array
) -> tuple[object, ...]:
    """Each tile adds to its own expert's gradient. JAX would make one of the whole stack for each."""
    tiles, stacks, owners = saved
    leaves, structure = jax.tree.flatten(stacks)

    def added(owner: Array, total: Array, part: Array) -> Array:
        if not is_stack(total):
            return total + wide(part)
        before = jax.lax.dynamic_index_in_dim(total, owner, keepdims=False)
        return jax.lax.dynamic_update_index_in_dim(total, before + wide(part), owner, 0)

    def one_tile(
        totals: dict[int, Array], item: tuple[Array, Array, Array]
    ) -> tuple[dict[int, Array], Array]:
        tile, owner, cotangent = item

        def pulled() -> tuple[dict[int, Array], Array]:
            to_tile, to_weights = jax.vjp(expert, tile, _weights_of(owner, stacks))[1](cotangent)
            parts = {
                at: part for at, part in enumerate(jax.tree.leaves(to_weights)) if at in totals
            }
            return jax.tree.map(partial(added, owner), totals, parts), to_tile

        return jax.lax.cond(owner < _count(stacks), pulled, lambda: (totals, cotangent))

    zeros = {at: jnp.zeros_like(wide(a)) for at, a in enumerate(leaves) if is_floating(a.dtype)}
    totals, to_tiles = jax.lax.scan(one_tile, zeros, (tiles, owners, cotangents))
    gradients = [
        totals[at].astype(a.dtype) if at in totals else None for at, a in enumerate(leaves)
    ]
    return to_tiles, jax.tree.unflatten(structure, gradients), None


_through_experts = with_reverse_rule(
    _forward, lambda expert, *arrays: (_forward(expert, *arrays), arrays), _backward
)


def _in_tiles(expert: Expert, tokens: Array, stacks: Stacks, choices: Array) -> Array:
    layout = _layout(choices, _count(stacks))
    tiles = tokens.at[layout.sources].get(mode="fill", fill_value=0)
    outputs = _through_experts(expert, tiles, stacks, layout.owners)
    return jax.lax.collapse(outputs, 0, 2)[layout.rows]


IN_TILES = Form(_in_tiles, lambda _, tokens, *rest: fixed(*tokens.shape) and tokens.size > 0)
