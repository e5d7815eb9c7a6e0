"""Attention a block of queries at a time, in memory linear in the length.

As in FlashAttention, the backward pass recomputes a block's weights. `BLOCKWISE` skips the keys
after a block under `causal`. `SLIDING_WINDOW` reads only the keys in a block's windows, so its time
is linear too. Within this file, arrays are `(batch, heads, time, head size)`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from nnkit.functional.arrays import is_static, wide, wide_dtype
from nnkit.functional.derivatives import primal, with_reverse_rule
from nnkit.functional.kernels.variants import KernelVariant
from nnkit.functional.random import keep_mask_at

BLOCK_SIZE = 128  # queries
_CAUSAL_LOOPS = 4  # each loop over blocks has its own number of keys, and so its own code


class AttentionOptions(NamedTuple):
    """The static options of attention."""

    causal: bool
    scale: float
    window: int | None = None
    softcap: float | None = None


class ScoreModifiers(NamedTuple):
    """The optional arrays of attention. `mask` and `bias` have the four axes of the scores."""

    mask: Array | None = None
    dropout_key: Array | None = None
    dropout_rate: Array | float = 0.0
    bias: Array | None = None


class _Problem(NamedTuple):
    """The lengths and options of the whole attention that a block is part of."""

    queries: int
    keys: int
    options: AttentionOptions

    @property
    def offset(self) -> int:
        """The position of the first query among the keys."""
        return self.keys - self.queries if self.options.causal else 0


class _QueryBlock(NamedTuple):
    """Adjacent queries with the keys that they may see, and where both start in the whole."""

    query: Array
    key: Array
    value: Array
    mods: ScoreModifiers
    first_query: Array | int = 0
    first_key: Array | int = 0


class _SoftmaxStats(NamedTuple):
    """What the backward pass keeps of each query, in at least float32."""

    output: Array
    maximum: Array  # of the scores
    total: Array  # of `exp(score - maximum)`


_Residuals = tuple[_QueryBlock, _SoftmaxStats]


def soft_cap(scores: Array, softcap: float | None) -> Array:
    return scores if softcap is None else softcap * jnp.tanh(scores / softcap)


def _einsum(spec: str, a: Array, b: Array) -> Array:
    return jnp.einsum(spec, a.astype(b.dtype), b, preferred_element_type=wide_dtype(b.dtype))


def _indices(shape: tuple[int, ...], axis: int) -> Array:
    line = [size if i == axis else 1 for i, size in enumerate(shape)]
    return jax.lax.broadcasted_iota(jnp.int32, line, axis)


def _scores(problem: _Problem, block: _QueryBlock) -> Array:
    products = _einsum("bhqd,bhkd->bhqk", block.query, block.key)
    return soft_cap(products * problem.options.scale, problem.options.softcap)


def _mask_scores(problem: _Problem, block: _QueryBlock, scores: Array) -> Array:
    """The scores with their bias, and `-inf` for each key that a query does not see."""
    mask, _, _, bias = block.mods
    if bias is not None:
        scores += bias
    queries = _indices(scores.shape, 2) + block.first_query + problem.offset
    keys = _indices(scores.shape, 3) + block.first_key
    if problem.options.causal:
        scores = jnp.where(keys <= queries, scores, -jnp.inf)
    if problem.options.window is not None:
        scores = jnp.where(jnp.abs(queries - keys) < problem.options.window, scores, -jnp.inf)
    return scores if mask is None else jnp.where(mask, scores, -jnp.inf)


def _dropout(problem: _Problem, block: _QueryBlock, weights: Array) -> Array:
    """Apply the block's part of the mask that `dropout` would give all the weights."""
    _, key, rate, _ = block.mods
    if key is None:
        return weights
    rows, heads, queries, keys = (_indices(weights.shape, axis) for axis in range(4))
    queries = heads * problem.queries + queries + block.first_query
    columns = queries * problem.keys + keys + block.first_key
    return jnp.where(keep_mask_at(key, rows, columns, rate), weights, 0) / (1 - rate)


def _block_forward(problem: _Problem, block: _QueryBlock) -> tuple[Array, _Residuals]:
    scores = _mask_scores(problem, block, _scores(problem, block))
    maximum = jax.lax.stop_gradient(scores.max(-1, keepdims=True, initial=-jnp.inf))
    maximum = jnp.where(maximum == -jnp.inf, 0, maximum)
    weights = jnp.exp(scores - maximum)  # not yet divided by their total
    total = weights.sum(-1, keepdims=True)
    total = jnp.where(total == 0, 1, total)
    output = _einsum("bhqk,bhkd->bhqd", _dropout(problem, block, weights), block.value) / total
    return output.astype(block.query.dtype), (block, _SoftmaxStats(output, maximum, total))


def _block_backward(problem: _Problem, saved: _Residuals, cotangent: Array) -> tuple[_QueryBlock]:
    block, stats = saved
    options = problem.options
    dtype = block.query.dtype
    scores = _scores(problem, block)
    weights = jnp.exp(_mask_scores(problem, block, scores) - stats.maximum)
    d_sum = wide(cotangent) / stats.total
    d_weights = _dropout(problem, block, _einsum("bhqd,bhkd->bhqk", d_sum, block.value))
    d_scores = weights * (d_weights - (d_sum * stats.output).sum(-1, keepdims=True))
    d_bias = None
    if (bias := block.mods.bias) is not None:
        broadcast_axes = [axis for axis, size in enumerate(bias.shape) if size == 1]
        d_bias = d_scores.sum(broadcast_axes, keepdims=True)
    if options.softcap is not None:
        d_scores *= 1 - jnp.square(scores / options.softcap)
    d_query = _einsum("bhqk,bhkd->bhqd", d_scores, block.key) * options.scale
    d_key = _einsum("bhqk,bhqd->bhkd", d_scores, block.query) * options.scale
    d_value = _einsum("bhqk,bhqd->bhkd", _dropout(problem, block, weights), d_sum.astype(dtype))
    gradients = [gradient.astype(dtype) for gradient in (d_query, d_key, d_value)]
    d_mods = ScoreModifiers._make([None, None, None, d_bias])
    return (_QueryBlock._make([*gradients, d_mods, None, None]),)


_attend_block = with_reverse_rule(primal(_block_forward), _block_forward, _block_backward)


def _as_one_block(query: Array, key: Array, value: Array, mods: ScoreModifiers) -> _QueryBlock:
    """Move the heads before the time, and repeat keys and values for each of their query heads."""
    group = query.shape[2] // key.shape[2]
    key = jnp.repeat(key, group, axis=2).swapaxes(1, 2)
    value = jnp.repeat(value, group, axis=2).swapaxes(1, 2)
    return _QueryBlock(query.swapaxes(1, 2), key, value, mods)


def _split_blocks(x: Array, size: int) -> Array:
    """Cut the time axis into blocks: `(blocks, batch, heads, size, ...)`."""
    return jnp.moveaxis(x.reshape(*x.shape[:2], x.shape[2] // size, size, x.shape[3]), 2, 0)


def _join_blocks(blocks: Array) -> Array:
    return jax.lax.collapse(jnp.moveaxis(blocks, 0, 2), 2, 4)


def _loop_blocks(problem: _Problem, whole: _QueryBlock, first: int, count: int, size: int) -> Array:
    """The outputs of `count` blocks of `size` queries, from query `first` on."""
    end = first + count * size
    keys = max(end + problem.offset, 0) if problem.options.causal else problem.keys
    queries = whole.query[:, :, first:end]
    key = whole.key[:, :, :keys]
    value = whole.value[:, :, :keys]
    bias = None if whole.mods.bias is None else whole.mods.bias[..., :keys]
    # Rows that the loop slices itself would each cost a gradient as large as the whole bias.
    bias_rows = bias[:, :, first:end] if bias is not None and bias.shape[2] > 1 else None

    def one_block(query: Array, bias_rows: Array | None, start: Array | int) -> Array:
        mask = None if whole.mods.mask is None else whole.mods.mask[..., :keys]
        if mask is not None and mask.shape[2] > 1:
            mask = jax.lax.dynamic_slice_in_dim(mask, start, size, 2)
        mods = whole.mods._replace(mask=mask, bias=bias if bias_rows is None else bias_rows)
        return _attend_block(problem, _QueryBlock(query, key, value, mods, start))

    if count == 1:
        return one_block(queries, bias_rows, first)
    blocks = jax.tree.map(lambda x: _split_blocks(x, size), (queries, bias_rows))
    starts = jnp.arange(first, end, size, dtype=jnp.int32)
    return _join_blocks(jax.lax.map(lambda item: one_block(*item), (*blocks, starts)))


def _blockwise(
    options: AttentionOptions, query: Array, key: Array, value: Array, mods: ScoreModifiers
) -> Array:
    problem = _Problem(query.shape[1], key.shape[1], options)
    whole = _as_one_block(query, key, value, mods)
    if not is_static(problem.queries) or problem.queries <= BLOCK_SIZE:
        return _attend_block(problem, whole).swapaxes(1, 2)

    blocks, rest = divmod(problem.queries, BLOCK_SIZE)
    per_loop = -(-blocks // _CAUSAL_LOOPS) if options.causal else blocks
    parts = [
        _loop_blocks(problem, whole, block * BLOCK_SIZE, min(per_loop, blocks - block), BLOCK_SIZE)
        for block in range(0, blocks, per_loop)
    ]
    if rest:
        parts.append(_loop_blocks(problem, whole, blocks * BLOCK_SIZE, 1, rest))
    return jnp.concatenate(parts, axis=2).swapaxes(1, 2)


BLOCKWISE = KernelVariant(_blockwise)


def _keys_in_windows(options: AttentionOptions, queries: int) -> int:
    """How many keys the windows of so many adjacent queries cover."""
    return queries + ((options.window or 1) - 1) * (1 if options.causal else 2)


def _window_block(problem: _Problem, whole: _QueryBlock, query: Array, start: Array) -> _QueryBlock:
    """The block of the queries from `start` on, with only the keys that their windows cover."""
    count = _keys_in_windows(problem.options, query.shape[2])
    first = start + problem.offset - (problem.options.window or 1) + 1
    first = jnp.clip(first, 0, problem.keys - count)
    key = jax.lax.dynamic_slice_in_dim(whole.key, first, count, 2)
    value = jax.lax.dynamic_slice_in_dim(whole.value, first, count, 2)
    mods = whole.mods
    if mods.mask is not None and mods.mask.shape[3] > 1:
        mods = mods._replace(mask=jax.lax.dynamic_slice_in_dim(mods.mask, first, count, 3))
    return _QueryBlock(query, key, value, mods, start, first)


def _block_starts(blocks: Array) -> Array:
    return blocks.shape[3] * jnp.arange(len(blocks), dtype=jnp.int32)


def _windows_forward(problem: _Problem, whole: _QueryBlock) -> tuple[Array, _Residuals]:
    """Loop over blocks. `whole.query` and the output have the layout of `_split_blocks`."""

    def one_block(item: tuple[Array, Array]) -> tuple[Array, _SoftmaxStats]:
        output, (_, stats) = _block_forward(problem, _window_block(problem, whole, *item))
        return output, stats

    outputs, stats = jax.lax.map(one_block, (whole.query, _block_starts(whole.query)))
    return outputs, (whole, stats)


def _windows_backward(problem: _Problem, saved: _Residuals, cotangents: Array) -> tuple[object]:
    """Each block adds to the gradient of its own keys. JAX would make one of all keys for each."""
    whole, all_stats = saved

    def add_at(total: Array, part: Array, start: Array | int) -> Array:
        before = jax.lax.dynamic_slice_in_dim(total, start, part.shape[2], 2)
        return jax.lax.dynamic_update_slice_in_dim(total, before + wide(part), start, 2)

    def one_block(
        totals: list[Array], item: tuple[Array, Array, _SoftmaxStats, Array]
    ) -> tuple[list[Array], Array]:
        query, start, stats, cotangent = item
        block = _window_block(problem, whole, query, start)
        (d_block,) = _block_backward(problem, (block, stats), cotangent)
        d_key = add_at(totals[0], d_block.key, block.first_key)
        return [d_key, add_at(totals[1], d_block.value, block.first_key)], d_block.query

    zeros = [jnp.zeros_like(wide(whole.key)), jnp.zeros_like(wide(whole.value))]
    items = whole.query, _block_starts(whole.query), all_stats, cotangents
    totals, d_query = jax.lax.scan(one_block, zeros, items)
    d_key, d_value = (total.astype(d_query.dtype) for total in totals)
    return (_QueryBlock._make([d_query, d_key, d_value, None, None, None]),)


_attend_windows = with_reverse_rule(primal(_windows_forward), _windows_forward, _windows_backward)


def _sliding_window(
    options: AttentionOptions, query: Array, key: Array, value: Array, mods: ScoreModifiers
) -> Array:
    problem = _Problem(query.shape[1], key.shape[1], options)
    size = min(BLOCK_SIZE, problem.queries)
    padded = jnp.pad(query, ((0, 0), (0, -problem.queries % size), (0, 0), (0, 0)))
    whole = _as_one_block(padded, key, value, mods)
    outputs = _attend_windows(problem, whole._replace(query=_split_blocks(whole.query, size)))
    return _join_blocks(outputs)[:, :, : problem.queries].swapaxes(1, 2)


def _has_narrow_window(
    options: AttentionOptions, query: Array, key: Array, value: Array, mods: ScoreModifiers
) -> bool:
    queries = query.shape[1]
    keys = key.shape[1]
    if options.window is None or not is_static(queries, keys) or not queries:
        return False
    if mods.bias is not None or (mods.mask is not None and mods.mask.shape[2] != 1):
        return False  # a bias, or a mask for each query, is itself quadratic in the length
    blockwise_keys = keys // 2 if options.causal else keys  # on average
    return _keys_in_windows(options, min(BLOCK_SIZE, queries)) < blockwise_keys


SLIDING_WINDOW = KernelVariant(_sliding_window, _has_narrow_window)
