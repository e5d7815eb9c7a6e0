"""Attention a block of queries at a time, in memory linear in the length.

Arrays are heads-first here. A block keeps no weights for its gradient but works them out again,
and under `causal` it leaves out the keys that none of its queries sees.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from nnkit.functional.arrays import wide, wide_dtype
from nnkit.functional.derivatives import with_reverse_rule
from nnkit.functional.kernels.forms import Form, fixed
from nnkit.functional.kernels.random_masks import keep_at

BLOCK = 128  # queries
_CAUSAL_SPANS = 4  # each has its own number of keys, and so its own code


class Scoring(NamedTuple):
    """The static options of attention."""

    causal: bool
    scale: float
    window: int | None = None
    softcap: float | None = None


class Hiding(NamedTuple):
    """The arrays that hide keys or weigh them. `mask` and `bias` have four axes; `rate` needs a key."""

    mask: Array | None = None
    dropout_key: Array | None = None
    rate: Array | float = 0.0
    bias: Array | None = None


class Whole(NamedTuple):
    """The attention that a block is part of."""

    queries: int
    keys: int
    scoring: Scoring

    @property
    def shift(self) -> int:
        """The place among the keys of the first query."""
        return self.keys - self.queries if self.scoring.causal else 0


class Block(NamedTuple):
    query: Array
    key: Array
    value: Array
    hiding: Hiding
    start: Array | int  # the first query's place in the whole
    first_key: Array | int = 0  # and the first key's


class Saved(NamedTuple):
    block: Block
    mixed: Array
    top: Array  # each query's largest score
    total: Array  # each query's sum of `exp(score - top)`


def _product(spec: str, a: Array, b: Array) -> Array:
    return jnp.einsum(spec, a.astype(b.dtype), b, preferred_element_type=wide_dtype(b.dtype))


def _places(shape: tuple[int, ...], axis: int) -> Array:
    line = [size if i == axis else 1 for i, size in enumerate(shape)]
    return jax.lax.broadcasted_iota(jnp.int32, line, axis)


def capped(scores: Array, softcap: float | None) -> Array:
    return scores if softcap is None else softcap * jnp.tanh(scores / softcap)


def _plain_scores(whole: Whole, block: Block) -> Array:
    products = _product("bhqd,bhkd->bhqk", block.query, block.key)
    return capped(products * whole.scoring.scale, whole.scoring.softcap)


def _hidden(whole: Whole, block: Block, scores: Array) -> Array:
    """The scores with their bias, and `-inf` for each key that a query does not see."""
    mask, _, _, bias = block.hiding
    if bias is not None:
        scores += bias
    queries = _places(scores.shape, 2) + block.start + whole.shift
    keys = _places(scores.shape, 3) + block.first_key
    if whole.scoring.causal:
        scores = jnp.where(keys <= queries, scores, -jnp.inf)
    if whole.scoring.window is not None:
        scores = jnp.where(jnp.abs(queries - keys) < whole.scoring.window, scores, -jnp.inf)
    return scores if mask is None else jnp.where(mask, scores, -jnp.inf)


def _dropped(whole: Whole, block: Block, weights: Array) -> Array:
    """What `dropout` of all the weights at once would make of this block's."""
    _, dropout_key, rate, _ = block.hiding
    if dropout_key is None:
        return weights
    rows, heads, queries, keys = (_places(weights.shape, axis) for axis in range(4))
    columns = (heads * whole.queries + queries + block.start) * whole.keys + keys + block.first_key
    return jnp.where(keep_at(dropout_key, rows, columns, rate), weights, 0) / (1 - rate)


def block_forward(whole: Whole, block: Block) -> tuple[Array, Saved]:
    scores = _hidden(whole, block, _plain_scores(whole, block))
    top = jax.lax.stop_gradient(scores.max(-1, keepdims=True, initial=-jnp.inf))
    top = jnp.where(top == -jnp.inf, 0, top)
    powers = jnp.exp(scores - top)
    total = powers.sum(-1, keepdims=True)
    total = jnp.where(total == 0, 1, total)
    mixed = _product("bhqk,bhkd->bhqd", _dropped(whole, block, powers), block.value) / total
    return mixed.astype(block.query.dtype), Saved(block, mixed, top, total)


def block_backward(whole: Whole, saved: Saved, cotangent: Array) -> tuple[Block]:
    block = saved.block
    dtype = block.query.dtype
    scores = _plain_scores(whole, block)
    powers = jnp.exp(_hidden(whole, block, scores) - saved.top)
    share = wide(cotangent) / saved.total
    to_weights = _dropped(whole, block, _product("bhqd,bhkd->bhqk", share, block.value))
    to_scores = powers * (to_weights - (share * saved.mixed).sum(-1, keepdims=True))
    to_bias = None
    if (bias := block.hiding.bias) is not None:
        shared = [axis for axis, size in enumerate(bias.shape) if size == 1]
        to_bias = to_scores.sum(shared, keepdims=True)
    if whole.scoring.softcap is not None:
        to_scores *= 1 - jnp.square(scores / whole.scoring.softcap)
    to_query = _product("bhqk,bhkd->bhqd", to_scores, block.key) * whole.scoring.scale
    to_key = _product("bhqk,bhqd->bhkd", to_scores, block.query) * whole.scoring.scale
    to_value = _product("bhqk,bhqd->bhkd", _dropped(whole, block, powers), share.astype(dtype))
    gradients = [gradient.astype(dtype) for gradient in (to_query, to_key, to_value)]
    return (Block._make([*gradients, Hiding._make([None, None, None, to_bias]), None, None]),)


_attend = with_reverse_rule(
    lambda whole, block: block_forward(whole, block)[0], block_forward, block_backward
)


def _span(whole: Whole, everything: Block, first: int, count: int, size: int) -> Array:
    """`count` blocks of `size` queries, from query `first` on."""
    end = first + count * size
    seen = max(end + whole.keys - whole.queries, 0) if whole.scoring.causal else whole.keys
    queries = everything.query[:, :, first:end]
    key = everything.key[:, :, :seen]
    value = everything.value[:, :, :seen]
    hiding = everything.hiding

    bias = None if hiding.bias is None else hiding.bias[..., :seen]
    # Rows that the loop slices itself would each cost a gradient as large as the whole bias.
    bias_rows = bias[:, :, first:end] if bias is not None and bias.shape[2] > 1 else None

    def one_block(query: Array, bias_rows: Array | None, start: Array | int) -> Array:
        mask = None if hiding.mask is None else hiding.mask[..., :seen]
        if mask is not None and mask.shape[2] > 1:
            mask = jax.lax.dynamic_slice_in_dim(mask, start, size, 2)
        part = hiding._replace(mask=mask, bias=bias if bias_rows is None else bias_rows)
        return _attend(whole, Block(query, key, value, part, start))

    def in_blocks(rows: Array) -> Array:
        return jnp.moveaxis(rows.reshape(*rows.shape[:2], count, size, rows.shape[3]), 2, 0)

    if count == 1:
        return one_block(queries, bias_rows, first)
    blocks = jax.tree.map(in_blocks, (queries, bias_rows))
    starts = jnp.arange(first, end, size, dtype=jnp.int32)
    mixed = jax.lax.map(lambda item: one_block(*item), (*blocks, starts))
    return jax.lax.collapse(jnp.moveaxis(mixed, 0, 2), 2, 4)


def heads_first(query: Array, key: Array, value: Array, hiding: Hiding) -> Block:
    """All of an attention as one block, with a key and a value for each head of the queries."""
    members = query.shape[2] // key.shape[2]
    key = jnp.repeat(key, members, axis=2).swapaxes(1, 2)
    value = jnp.repeat(value, members, axis=2).swapaxes(1, 2)
    return Block(query.swapaxes(1, 2), key, value, hiding, start=0)


def _in_blocks(scoring: Scoring, query: Array, key: Array, value: Array, hiding: Hiding) -> Array:
    whole = Whole(query.shape[1], key.shape[1], scoring)
    everything = heads_first(query, key, value, hiding)
    if not fixed(whole.queries) or whole.queries <= BLOCK:
        return _attend(whole, everything).swapaxes(1, 2)

    blocks, rest = divmod(whole.queries, BLOCK)
    per_span = -(-blocks // _CAUSAL_SPANS) if scoring.causal else blocks
    parts = [
        _span(whole, everything, block * BLOCK, min(per_span, blocks - block), BLOCK)
        for block in range(0, blocks, per_span)
    ]
    if rest:
        parts.append(_span(whole, everything, blocks * BLOCK, 1, rest))
    return jnp.concatenate(parts, axis=2).swapaxes(1, 2)


IN_BLOCKS = Form(_in_blocks)
