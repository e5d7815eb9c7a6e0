"""Experts that see only their own tokens, in work that grows with `top_k` and not with their number.

Tokens are sorted by expert and cut into tiles of one size, each for one expert. There are enough
tiles for any routing, and the loop skips the empty ones. On CPU, `jax.lax.ragged_dot` would run
every expert on every token.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from nnkit.functional.arrays import is_floating, is_static, wide
from nnkit.functional.derivatives import saving_inputs, with_reverse_rule
from nnkit.functional.kernels.variants import KernelVariant

# Trees of arrays. An array of rank 3 has the experts on its first axis; the experts share all others.
ExpertWeights = tuple[Any, ...]
Expert = Callable[[Array, ExpertWeights], Array]  # takes `(tokens, width)` and one expert's weights
_Gradients = dict[int, Array]  # of the floating leaves of the weights, by their index

_ROWS_PER_COPY = 64  # cost about as much as copying an expert's weights and gradients


class _Tiling(NamedTuple):
    owners: Array  # the expert of each tile, or one past the last for an empty tile
    sources: Array  # `(tiles, size)`: the token in each row, or one past the last
    rows: Array  # `(tokens, top_k)`: where each choice lies among the rows of all tiles


def is_stacked(leaf: Array) -> bool:
    return leaf.ndim == 3


def _expert_count(weights: ExpertWeights) -> int:
    return next(len(leaf) for leaf in jax.tree.leaves(weights) if is_stacked(leaf))


def _tile_size(choices: Array, experts: int) -> int:
    """Rows in a tile. Small tiles copy weights often, and large ones end in many empty rows."""
    best = math.sqrt(_ROWS_PER_COPY * choices.size / experts)
    return min(len(choices), 1 << max(round(math.log2(best)), 0))


def _tiling(choices: Array, experts: int) -> _Tiling:
    """Sort the choices by expert, and round each expert's rows up to whole tiles."""
    tokens, top_k = choices.shape
    size = _tile_size(choices, experts)
    tiles = (choices.size + min(experts, choices.size) * (size - 1)) // size
    indices = jnp.arange(choices.size, dtype=jnp.int32)
    owners, order = jax.lax.sort_key_val(choices.ravel(), indices)
    loads = jnp.zeros(experts, jnp.int32).at[owners].add(1)
    rounded = -(-loads // size) * size
    ends = jnp.cumsum(rounded, dtype=jnp.int32)
    gaps = ends - rounded - (jnp.cumsum(loads, dtype=jnp.int32) - loads)  # empty rows before each
    rows = indices + gaps[owners]
    starts = size * jnp.arange(tiles, dtype=jnp.int32)
    sources = jnp.full(tiles * size, tokens, jnp.int32).at[rows].set(order // top_k)
    return _Tiling(
        owners=(ends[None] <= starts[:, None]).sum(1, dtype=jnp.int32),
        sources=sources.reshape(tiles, size),
        rows=jnp.zeros_like(rows).at[order].set(rows).reshape(choices.shape),
    )


def _weights_of(owner: Array, weights: ExpertWeights) -> ExpertWeights:
    def pick(leaf: Array) -> Array:
        return jax.lax.dynamic_index_in_dim(leaf, owner, keepdims=False)

    return tuple(jax.tree.map(lambda leaf: pick(leaf) if is_stacked(leaf) else leaf, weights))


def _forward(expert: Expert, tiles: Array, weights: ExpertWeights, owners: Array) -> Array:
    def one_tile(item: tuple[Array, Array]) -> Array:
        tile, owner = item
        used = owner < _expert_count(weights)
        return jax.lax.cond(used, lambda: expert(tile, _weights_of(owner, weights)), lambda: tile)

    return jax.lax.map(one_tile, (tiles, owners))


def _backward(
    expert: Expert, inputs: tuple[Array, ExpertWeights, Array], cotangents: Array
) -> tuple[object, ...]:
    """Each tile adds to its own expert's gradient. JAX would make one of all experts for each."""
    tiles, weights, owners = inputs
    leaves, structure = jax.tree.flatten(weights)

    def add(owner: Array, total: Array, part: Array) -> Array:
        if not is_stacked(total):
            return total + wide(part)
        before = jax.lax.dynamic_index_in_dim(total, owner, keepdims=False)
        return jax.lax.dynamic_update_index_in_dim(total, before + wide(part), owner, 0)

    def one_tile(totals: _Gradients, item: tuple[Array, Array, Array]) -> tuple[_Gradients, Array]:
        tile, owner, cotangent = item

        def backward() -> tuple[_Gradients, Array]:
            d_tile, d_weights = jax.vjp(expert, tile, _weights_of(owner, weights))[1](cotangent)
            parts = {at: d for at, d in enumerate(jax.tree.leaves(d_weights)) if at in totals}
            return jax.tree.map(partial(add, owner), totals, parts), d_tile

        return jax.lax.cond(owner < _expert_count(weights), backward, lambda: (totals, cotangent))

    zeros = {at: jnp.zeros_like(wide(a)) for at, a in enumerate(leaves) if is_floating(a.dtype)}
    totals, d_tiles = jax.lax.scan(one_tile, zeros, (tiles, owners, cotangents))
    d_leaves = [totals[at].astype(a.dtype) if at in totals else None for at, a in enumerate(leaves)]
    return d_tiles, jax.tree.unflatten(structure, d_leaves), None


_run_tiles = with_reverse_rule(_forward, saving_inputs(_forward), _backward)


def _grouped(expert: Expert, tokens: Array, weights: ExpertWeights, choices: Array) -> Array:
    tiling = _tiling(choices, _expert_count(weights))
    tiles = tokens.at[tiling.sources].get(mode="fill", fill_value=0)
    outputs = _run_tiles(expert, tiles, weights, tiling.owners)
    return jax.lax.collapse(outputs, 0, 2)[tiling.rows]


GROUPED_TOKENS = KernelVariant(
    _grouped, lambda _, tokens, *rest: is_static(*tokens.shape) and tokens.size > 0
)
