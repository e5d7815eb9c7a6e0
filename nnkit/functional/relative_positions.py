"""T5's bias of attention scores by the distance from a query to a key."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from nnkit import checks
from nnkit.errors import BadValueError
from nnkit.functional.arrays import floating


def bucket_table(buckets: int, max_distance: int, causal: bool) -> np.ndarray:
    """The bucket of each `key - query`, from `-max_distance` to `max_distance`."""
    checks.flags(causal=causal)
    checks.integer("buckets", buckets, minimum=2 if causal else 4)
    each_way = buckets if causal else buckets // 2
    exact = each_way // 2
    checks.integer("max_distance", max_distance, minimum=exact + 1)
    offsets = np.arange(-max_distance, max_distance + 1)
    distances = np.maximum(-offsets, 0) if causal else np.abs(offsets)
    # Each step rounds to float32, since that decides the edges of trained models' buckets.
    ratios = np.maximum(distances, exact).astype(np.float32) / np.float32(exact)
    logarithms = np.log(ratios, dtype=np.float64).astype(np.float32)
    shares = logarithms / np.float32(math.log(max_distance / exact))
    far = exact + (shares * np.float32(each_way - exact)).astype(np.int32)
    chosen = np.where(distances < exact, distances, np.minimum(far, each_way - 1))
    return (chosen if causal else chosen + each_way * (offsets > 0)).astype(np.int32)


def bias_between(table: Array, queries: Array, keys: int, max_distance: int, causal: bool) -> Array:
    """`(rows, heads, queries, keys)`, for queries at the positions `(rows, queries)`."""
    by_offset = table[bucket_table(len(table), max_distance, causal)].T
    offsets = jnp.arange(keys, dtype=queries.dtype)[None, None] - queries[:, :, None]
    places = jnp.clip(offsets, -max_distance, max_distance) + max_distance
    return jnp.take(by_offset, places, axis=1, mode="clip").swapaxes(0, 1)


def relative_position_bias(
    x: ArrayLike, table: ArrayLike, *, max_distance: int = 128, causal: bool = False
) -> Array:
    """T5's `bias` for attention over a sequence `x`, of shape `(1, heads, time, time)`.

    `table` is `(buckets, heads)`. Half of the buckets serve the keys after the query, unless
    `causal`. Near keys have a bucket each; farther ones share buckets, which widen up to
    `max_distance`. Only the length of `x` counts.

    >>> F.relative_position_bias(jnp.ones((1, 3, 8)), jnp.arange(8)[:, None])[0, 0].tolist()
    [[0.0, 5.0, 6.0], [1.0, 0.0, 5.0], [2.0, 1.0, 0.0]]
    """
    table = floating(table)
    if table.ndim != 2:
        raise BadValueError(f"Expected a table of shape (buckets, heads), got {table.shape}.")
    shape = jnp.asarray(x).shape
    if len(shape) < 2:
        raise BadValueError(f"Expected an input of shape (batch, time, ...), got {shape}.")
    queries = jnp.arange(shape[1], dtype=jnp.int32)[None]
    return bias_between(table, queries, shape[1], max_distance, causal)
