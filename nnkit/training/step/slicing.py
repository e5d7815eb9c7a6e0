"""Micro-batches: on CPU, a step takes its batch in slices whose values stay in the cache.

XLA's temporary buffer comes back as fresh pages at every call once it passes about 32 MiB.
"""

import math

import jax

from nnkit.compiler.independence.rows import Survey
from nnkit.compiler.state import ModelState

SLICE_BYTES = 24 << 20


def _bytes_a_row(survey: Survey, state: ModelState) -> int:
    """An estimate: each layer's output or, if more, the products with its kernels."""
    total = 0
    for step, outputs in survey.shapes.items():
        leaves = state.params.get(step.owner) or state.frozen.get(step.owner, {})
        widths = sum(leaf.shape[-1] for leaf in leaves.values() if leaf.ndim > 1)
        given = survey.shapes.get(step.sources[0], []) if step.sources else []
        inner = widths * sum(math.prod(a.shape[1:-1]) for a in given)
        size = max(inner, sum(math.prod(a.shape[1:]) for a in outputs))
        total += size * max((a.dtype.itemsize for a in outputs), default=0)
    return total


def slice_rows(survey: Survey, state: ModelState, rows: int) -> int:
    """How many rows a slice should have. Each slice adds to all gradients, so few are better."""
    weights = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state.params))
    most = max(1, max(SLICE_BYTES, 2 * weights) // max(_bytes_a_row(survey, state), 1))
    if most >= rows:
        return rows
    # A remainder would compile the model a second time.
    return next((size for size in range(most, (most - 1) // 2, -1) if rows % size == 0), most)
