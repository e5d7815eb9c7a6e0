"""A quantile sketch of many scores and their yes-or-no targets, in bounded memory.

It is a list of scores with weights, positive for yes and negative for no. Once the list is full,
neighbours of one sign merge into their median. Only the scores' order is used, so their scale and
offset cannot matter, as they do for a histogram with fixed bins.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnkit.metrics.totals import MERGE, START, Accumulator, Arrays

SKETCH = "nnkit.sketch"
CAPACITY = 1 << 13  # so many scores of a column are held exactly
_BINS = CAPACITY // 4  # for each sign


class Sketch(NamedTuple):
    scores: Array  # `(columns, length)`
    weights: Array  # of that shape, and zero from `filled` on
    filled: Array  # how much of the length is in use
    nan_flag: Array  # 0, or NaN if a score or a label made no sense


def sketch_of(scores: Array, actual: Array, weights: Array) -> Accumulator:
    """The sketch of one batch, from arrays of shape `(rows, columns)`. `actual` holds bools."""
    largest = np.finfo(scores.dtype).max
    valid = ~jnp.isnan(weights)
    nan_flag = jnp.where(valid.all(), 0, jnp.nan).astype(scores.dtype)
    signed = jnp.where(valid, jnp.where(actual, weights, -weights), 0)
    scores = jnp.where(valid, jnp.clip(scores, -largest, largest), 0)
    return {SKETCH: (scores.T, signed.T, jnp.asarray(len(scores), scores.dtype), nan_flag)}


def sort_descending(scores: Array, weights: Array) -> tuple[Array, Array]:
    """One column, from the highest score to the lowest."""
    negated, weights = jax.lax.sort((-scores, weights), num_keys=1, is_stable=False)
    return -negated, weights


def cumulative_weights(scores: Array, weights: Array) -> tuple[Array, Array]:
    """For each of the sorted scores, the weight of those above it, and of those above or equal."""
    running = jnp.cumsum(weights)
    changes = scores[1:] != scores[:-1]
    ends = jnp.where(jnp.append(changes, True), running, jnp.inf)
    starts = jnp.append(jnp.zeros(1, running.dtype), jnp.where(changes, running[:-1], 0))
    return jax.lax.cummax(starts), jax.lax.cummin(ends, reverse=True)


def _bin(scores: Array, weights: Array) -> tuple[Array, Array]:
    """The median and the weight of each of `_BINS` runs of the sorted scores.

    Half of the bins go by equal weight, and half by equal ratios of the weight from the top,
    where the precision is most sensitive.
    """
    above, through = cumulative_weights(scores, weights)
    total = jnp.where(through[-1] > 0, through[-1], 1)
    depth = (above + through) / 2 / total
    top = jnp.clip(jnp.where(through > 0, through, total).min() / total, 1e-12, 1)
    place = (depth + jnp.log1p(depth / top) / jnp.log1p(1 / top)) / 2
    bins = jnp.clip((place * _BINS).astype(jnp.int32), 0, _BINS - 1)
    binned = jax.ops.segment_sum(weights, bins, _BINS)
    medians = jnp.searchsorted(jnp.cumsum(weights), jnp.cumsum(binned) - binned / 2)
    return scores.at[medians].get(mode="clip"), binned


@jax.vmap
def _compress(scores: Array, weights: Array) -> tuple[Array, Array]:
    """Each column in half the capacity: the bins of its yes, then those of its no."""
    scores, weights = sort_descending(scores, weights)
    signs = jnp.array([[1], [-1]], weights.dtype)
    scores, weights = jax.vmap(_bin, (None, 0))(scores, jnp.maximum(signs * weights[None], 0))
    return scores.ravel(), (signs * weights).ravel()


def _pad_to_capacity(*arrays: Array) -> tuple[Array, Array]:
    scores, weights = (jnp.pad(a, [(0, 0), (0, CAPACITY - a.shape[1])]) for a in arrays)
    return scores, weights


@jax.jit
def _merge(first: Arrays, later: Arrays) -> Arrays:
    """Append a later sketch to the first, and compress where they do not fit. Either may be a batch's."""
    total, part = Sketch(*first), Sketch(*later)
    half = jnp.asarray(CAPACITY // 2, total.filled.dtype)
    length = part.scores.shape[1]
    nan_flag = total.nan_flag + part.nan_flag

    def compress(sketch: Sketch) -> Sketch:
        return Sketch(*_pad_to_capacity(*_compress(sketch.scores, sketch.weights)), half, nan_flag)

    def append(sketch: Sketch) -> Sketch:
        room = [(0, 0), (0, length if length > CAPACITY // 2 else 0)]
        start = sketch.filled.astype(jnp.int32)
        scores, weights = (
            jax.lax.dynamic_update_slice_in_dim(jnp.pad(old, room), new, start, axis=1)
            for old, new in zip(sketch[:2], part[:2], strict=True)
        )
        return Sketch(scores, weights, sketch.filled + part.filled, nan_flag)

    def trim(sketch: Sketch) -> Sketch:
        return Sketch(sketch.scores[:, :CAPACITY], sketch.weights[:, :CAPACITY], *sketch[2:])

    if total.scores.shape[1] > CAPACITY:
        total = compress(total)
    total = Sketch(*_pad_to_capacity(total.scores, total.weights), total.filled, nan_flag)
    if length > CAPACITY // 2:  # which would not fit even after the first is compressed
        both = append(total)
        return tuple(jax.lax.cond(both.filled > CAPACITY, compress, trim, both))
    # This runs once at most. A loop updates the lists in place, where a branch would copy them.
    total = jax.lax.while_loop(lambda sketch: sketch.filled + length > CAPACITY, compress, total)
    return tuple(append(total))


def _empty(like: Arrays) -> Arrays:
    shape = (like[0].shape[0], CAPACITY)
    return tuple(np.zeros(size, like[0].dtype) for size in (shape, shape, (), ()))


MERGE[SKETCH] = _merge
START[SKETCH] = _empty
