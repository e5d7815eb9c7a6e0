"""A summary of many scores and their yes-or-no targets, in bounded memory.

It is a list of scores with weights, positive for yes and negative for no. Once the list is full,
neighbours of one sign merge into their median. Only the scores' order is used, so their scale and
offset cannot matter, as they do for a histogram with fixed bins.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnkit.metrics.summaries import Merger, summary_kind

CAPACITY = 1 << 13  # so many scores of a column are held exactly
_GROUPS = CAPACITY // 4  # for each sign


class Sketch(NamedTuple):
    scores: Array  # `(columns, length)`
    weights: Array  # alike, and zero from `filled` on
    filled: Array
    fault: Array  # 0, or NaN if a score or a label made no sense


def ranked(scores: Array, weights: Array) -> tuple[Array, Array]:
    """One column from the highest score to the lowest."""
    negated, weights = jax.lax.sort((-scores, weights), num_keys=1, is_stable=False)
    return -negated, weights


def weight_around(scores: Array, weights: Array) -> tuple[Array, Array]:
    """For each of some ranked scores, the weight of the higher ones, and that with its equals."""
    running = jnp.cumsum(weights)
    changes = scores[1:] != scores[:-1]
    ends = jnp.where(jnp.append(changes, True), running, jnp.inf)
    starts = jnp.append(jnp.zeros(1, running.dtype), jnp.where(changes, running[:-1], 0))
    return jax.lax.cummax(starts), jax.lax.cummin(ends, reverse=True)


def _grouped(scores: Array, weights: Array) -> tuple[Array, Array]:
    """Ranked scores as `_GROUPS` of them.

    Half of the groups go by equal weight, and half by equal ratios of the weight from the top,
    where the precision is most sensitive.
    """
    above, through = weight_around(scores, weights)
    total = jnp.where(through[-1] > 0, through[-1], 1)
    depth = (above + through) / 2 / total
    top = jnp.clip(jnp.where(through > 0, through, total).min() / total, 1e-12, 1)
    place = (depth + jnp.log1p(depth / top) / jnp.log1p(1 / top)) / 2
    groups = jnp.clip((place * _GROUPS).astype(jnp.int32), 0, _GROUPS - 1)
    merged = jax.ops.segment_sum(weights, groups, _GROUPS)
    medians = jnp.searchsorted(jnp.cumsum(weights), jnp.cumsum(merged) - merged / 2)
    return scores.at[medians].get(mode="clip"), merged


@jax.vmap
def _shrunk(scores: Array, weights: Array) -> tuple[Array, Array]:
    """Columns of half the capacity."""
    scores, weights = ranked(scores, weights)
    signs = jnp.array([[1], [-1]], weights.dtype)
    scores, weights = jax.vmap(_grouped, (None, 0))(scores, jnp.maximum(signs * weights[None], 0))
    return scores.ravel(), (signs * weights).ravel()


def _roomy(scores: Array, weights: Array) -> tuple[Array, Array]:
    """Columns of the full capacity, from any of another length."""
    if scores.shape[1] > CAPACITY:
        scores, weights = _shrunk(scores, weights)
    room = [(0, 0), (0, CAPACITY - scores.shape[1])]
    return jnp.pad(scores, room), jnp.pad(weights, room)


@jax.jit
def _merged(first: tuple[Array, ...], later: tuple[Array, ...]) -> tuple[Array, ...]:
    total = Sketch(*first)
    part = Sketch(*later)
    half = jnp.asarray(CAPACITY // 2, total.filled.dtype)
    length = part.scores.shape[1]
    fault = total.fault + part.fault

    def shrunk(sketch: Sketch) -> Sketch:
        return Sketch(*_roomy(*_shrunk(sketch.scores, sketch.weights)), half, fault)

    if total.scores.shape[1] > CAPACITY:
        total = shrunk(total)
    total = Sketch(*_roomy(total.scores, total.weights), total.filled, fault)

    def appended(sketch: Sketch) -> Sketch:
        room = [(0, 0), (0, length if length > CAPACITY // 2 else 0)]
        start = sketch.filled.astype(jnp.int32)
        scores, weights = (
            jax.lax.dynamic_update_slice_in_dim(jnp.pad(old, room), new, start, axis=1)
            for old, new in zip(sketch[:2], part[:2], strict=True)
        )
        return Sketch(scores, weights, sketch.filled + part.filled, fault)

    def cut(sketch: Sketch) -> Sketch:
        return Sketch(sketch.scores[:, :CAPACITY], sketch.weights[:, :CAPACITY], *sketch[2:])

    if length > CAPACITY // 2:
        both = appended(total)
        return tuple(jax.lax.cond(both.filled > CAPACITY, shrunk, cut, both))
    # This runs once at most. A loop updates the lists in place, where a branch would copy them.
    total = jax.lax.while_loop(lambda sketch: sketch.filled + length > CAPACITY, shrunk, total)
    return tuple(appended(total))


def _empty(like: tuple[Array, ...]) -> tuple[np.ndarray, ...]:
    shape = (like[0].shape[0], CAPACITY)
    return tuple(np.zeros(size, like[0].dtype) for size in (shape, shape, (), ()))


SKETCH = summary_kind("sketch", Merger(_empty, _merged))


def sketch_of(scores: Array, actual: Array, weights: Array) -> dict[str, tuple[Array, ...]]:
    """The summary of a batch, from arrays of shape `(rows, columns)`. `actual` holds bools."""
    largest = np.finfo(scores.dtype).max
    sound = ~jnp.isnan(weights)
    fault = jnp.where(sound.all(), 0, jnp.nan).astype(scores.dtype)
    signed = jnp.where(sound, jnp.where(actual, weights, -weights), 0)
    scores = jnp.where(sound, jnp.clip(scores, -largest, largest), 0)
    filled = jnp.asarray(len(scores), scores.dtype)
    return {SKETCH: tuple(Sketch(scores.T, signed.T, filled, fault))}
