"""Microbatches: taking a step's batch a few rows at a time.

`accumulate=` asks for that. On CPU a step also does it unasked, so that its values stay in the
cache: XLA's temporary buffer comes back as fresh pages at every call once it passes about 32 MiB.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from nnkit.compiler.independence.rows import RowAnalysis
from nnkit.compiler.state import ModelState
from nnkit.training.data.batches import Batch

SLICE_BYTES = 16 << 20


class Microbatches(NamedTuple):
    """Equal parts of a step's batch, stacked, and the row of that batch at which each starts."""

    batch: Batch
    first_row: ArrayLike

    @property
    def rows_each(self) -> int:
        return int(jax.tree.leaves(self.batch)[0].shape[1]) if self.batch.has_rows else 1

    def first(self) -> "Microbatches":
        """The first part, as `jax.lax.scan` would give it."""
        return jax.tree.map(lambda a: a[0], self)


def split_batch(batch: Batch, size: int) -> list[Microbatches]:
    """The microbatches of `size` rows, and then the rest, if there is any."""
    count, rest = divmod(batch.rows, size)
    even = jax.tree.map(lambda a: a[: count * size].reshape(count, size, *a.shape[1:]), batch)
    stacks = [Microbatches(even, jnp.arange(count, dtype=jnp.int32) * size)]
    if rest:
        last = jax.tree.map(lambda a: a[None, -rest:], batch)
        if rest == 1 and last.mask is None:
            last = last.with_mask(jnp.ones((1, 1), bool))
        stacks.append(Microbatches(last, jnp.full(1, count * size, jnp.int32)))
    return stacks


def transform_microbatches(
    transform: Callable[[Batch, Array, ArrayLike], Batch],
    batch: Batch,
    key: Array,
    size: int | None,
) -> tuple[Batch, int | None]:
    """A step's batch, transformed `size` rows at a time, and how many rows each such became."""
    if size is None or size >= batch.rows:
        return transform(batch, key, 0), None

    def one(part: Microbatches) -> Batch:
        return transform(part.batch, key, part.first_row).with_mask(None)

    def joined(*stacks: Array) -> Array:
        return jnp.concatenate([jax.lax.collapse(stack, 0, 2) for stack in stacks])

    stacks = [jax.lax.map(one, stack) for stack in split_batch(batch, size)]
    return jax.tree.map(joined, *stacks), Microbatches(stacks[0], 0).rows_each


def _bytes_per_row(analysis: RowAnalysis, state: ModelState) -> int:
    """An estimate: each layer's output or, if more, the products with its kernels."""
    total = 0
    for step, outputs in analysis.shapes.items():
        leaves = state.params.get(step.owner) or state.frozen.get(step.owner, {})
        widths = sum(leaf.shape[-1] for leaf in leaves.values() if leaf.ndim > 1)
        given = analysis.shapes.get(step.sources[0], []) if step.sources else []
        inner = widths * sum(math.prod(a.shape[1:-1]) for a in given)
        size = max(inner, sum(math.prod(a.shape[1:]) for a in outputs))
        total += size * max([4, *(a.dtype.itemsize for a in outputs)])  # halves are widened on CPU
    return total


def rows_in_cache(analysis: RowAnalysis, state: ModelState, rows: int) -> int:
    """The size of a microbatch on CPU. Each one adds to all gradients, so few are better."""
    weights = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state.params))
    most = max(1, max(SLICE_BYTES, 3 * weights) // max(_bytes_per_row(analysis, state), 1))
    if most >= rows:
        return rows
    # A remainder would compile the model a second time.
    return next((size for size in range(most, (most - 1) // 2, -1) if rows % size == 0), most)
