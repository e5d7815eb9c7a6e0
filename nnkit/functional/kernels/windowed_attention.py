"""Attention within a window, in time and memory linear in the length.

Each block of queries meets only the run of keys that its windows cover, and adds to the gradient of
that run alone. JAX would make a gradient of all the keys for each block.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from nnkit.functional.arrays import wide
from nnkit.functional.derivatives import with_reverse_rule
from nnkit.functional.kernels import blocked_attention
from nnkit.functional.kernels.blocked_attention import (
    Block,
    Hiding,
    Saved,
    Scoring,
    Whole,
    block_backward,
    block_forward,
    heads_first,
)
from nnkit.functional.kernels.forms import Form, fixed


class _Sums(NamedTuple):
    """What the gradient needs of each block, as in `Saved`."""

    mixed: Array
    top: Array
    total: Array


def _covered(scoring: Scoring, queries: int) -> int:
    """How many keys the windows of so many adjacent queries cover."""
    return queries + ((scoring.window or 1) - 1) * (1 if scoring.causal else 2)


def _block(whole: Whole, everything: Block, query: Array, start: Array) -> Block:
    count = _covered(whole.scoring, query.shape[2])
    first = jnp.clip(start + whole.shift - (whole.scoring.window or 1) + 1, 0, whole.keys - count)
    key = jax.lax.dynamic_slice_in_dim(everything.key, first, count, 2)
    value = jax.lax.dynamic_slice_in_dim(everything.value, first, count, 2)
    hiding = everything.hiding
    if hiding.mask is not None and hiding.mask.shape[3] > 1:
        hiding = hiding._replace(mask=jax.lax.dynamic_slice_in_dim(hiding.mask, first, count, 3))
    return Block(query, key, value, hiding, start, first)


def _starts(queries: Array) -> Array:
    return queries.shape[3] * jnp.arange(len(queries), dtype=jnp.int32)


def _forward(whole: Whole, everything: Block) -> tuple[Array, tuple[Block, _Sums]]:
    """The queries come, and the result goes, as `(blocks, batch, heads, size, head size)`."""

    def one_block(item: tuple[Array, Array]) -> tuple[Array, _Sums]:
        mixed, saved = block_forward(whole, _block(whole, everything, *item))
        return mixed, _Sums(*saved[1:])

    mixed, sums = jax.lax.map(one_block, (everything.query, _starts(everything.query)))
    return mixed, (everything, sums)


def _backward(whole: Whole, saved: tuple[Block, _Sums], cotangents: Array) -> tuple[object]:
    everything, all_sums = saved

    def one_block(
        totals: list[Array], item: tuple[Array, Array, _Sums, Array]
    ) -> tuple[list[Array], Array]:
        query, start, sums, cotangent = item
        block = _block(whole, everything, query, start)
        (to,) = block_backward(whole, Saved(block, *sums), cotangent)

        def added(total: Array, part: Array) -> Array:
            before = jax.lax.dynamic_slice_in_dim(total, block.first_key, part.shape[2], 2)
            return jax.lax.dynamic_update_slice_in_dim(
                total, before + wide(part), block.first_key, 2
            )

        return [added(totals[0], to.key), added(totals[1], to.value)], to.query

    zeros = [jnp.zeros_like(wide(everything.key)), jnp.zeros_like(wide(everything.value))]
    items = everything.query, _starts(everything.query), all_sums, cotangents
    totals, to_query = jax.lax.scan(one_block, zeros, items)
    to_key, to_value = (total.astype(to_query.dtype) for total in totals)
    return (Block._make([to_query, to_key, to_value, None, None, None]),)


_attend = with_reverse_rule(lambda whole, block: _forward(whole, block)[0], _forward, _backward)


def _in_windows(scoring: Scoring, query: Array, key: Array, value: Array, hiding: Hiding) -> Array:
    whole = Whole(query.shape[1], key.shape[1], scoring)
    size = min(blocked_attention.BLOCK, whole.queries)
    padded = jnp.pad(query, ((0, 0), (0, -whole.queries % size), (0, 0), (0, 0)))
    everything = heads_first(padded, key, value, hiding)
    batch, heads, length, head_size = everything.query.shape
    blocks = everything.query.reshape(batch, heads, length // size, size, head_size)
    mixed = _attend(whole, everything._replace(query=jnp.moveaxis(blocks, 2, 0)))
    return jax.lax.collapse(jnp.moveaxis(mixed, 0, 2), 2, 4)[:, :, : whole.queries].swapaxes(1, 2)


def _applies(scoring: Scoring, query: Array, key: Array, value: Array, hiding: Hiding) -> bool:
    """A bias, or a mask for each query, is itself quadratic in the length."""
    queries = query.shape[1]
    keys = key.shape[1]
    if scoring.window is None or not fixed(queries, keys) or not queries:
        return False
    # Plain blocks leave out about half of the keys under `causal`.
    worth = keys // 2 if scoring.causal else keys
    by_key = hiding.bias is None and (hiding.mask is None or hiding.mask.shape[2] == 1)
    return by_key and _covered(scoring, min(blocked_attention.BLOCK, queries)) < worth


IN_WINDOWS = Form(_in_windows, _applies)
