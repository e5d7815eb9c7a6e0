"""A weight in four bits: integers from -8 to 7, with one step size for each group of them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from nnkit import functional as F
from nnkit.functional.arrays import floating, safe_divide, wide
from nnkit.functional.kernels.int4 import PER_WORD, level, pack, unpack
from nnkit.functional.kernels.matmul import Matrix, as_array
from nnkit.functional.linear import add_bias, int4_product
from nnkit.graph.weights import LeafSpec, ReadLeaf, UpdateLeaf, Weight
from nnkit.weights.quantized import STEP, Int8Format, buffer_spec, transposed_shape

GROUP_SIZES = (8, 16, 32, 64, 128, 256)
ROW_STEP = "_row_step"  # in place of `STEP`, where the groups lie along the weight's rows
# The levels at which a group's peak, its value of the largest magnitude, is tried.
_PEAK_LEVELS = (-8.0, -8.25, -8.5, -7.75, -7.5, -7.25, -7.0, -6.75)
_MAX_COLUMNS = 4096  # that are rounded together
MAX_ERROR = 2  # in steps: the peak lies at -9 at most, and a value as large of the other sign at 7

Pair = tuple[Array, Array]


def _nearest(values: Array) -> Array:
    return jnp.clip(jnp.round(values), -8, 7)


def _importance(rows: Array) -> Array:
    """How much an error in each row counts: the inverse of the row's variance, among these rows.

    Training gives small weights to an input that is large. GPT-2 has a few such inputs, and without
    this its perplexity grows several times. Few columns say little, so there the rows count more alike.
    """
    variances = safe_divide(rows, jnp.abs(rows).max()).var(1, keepdims=True)
    relative = safe_divide(variances, variances.mean()) + 8 / rows.shape[1]
    # Coarsely, so that the result does not depend on the order in which devices sum the columns.
    return jax.lax.reduce_precision(1 / relative, exponent_bits=8, mantissa_bits=3)


def _round_group(rows: Array) -> tuple[Array, Array]:
    """The words and steps of one group of rows. A step is the best of a few least-squares fits."""
    values = wide(rows)
    low, high = values.min(0, keepdims=True), values.max(0, keepdims=True)
    peaks = jnp.where(high > -low, high, low)
    ratios = safe_divide(values, peaks)
    weights = _importance(values) * jnp.sqrt(jnp.abs(ratios))
    tried = np.array(_PEAK_LEVELS, values.dtype)[:, None]

    def add_row(sums: Pair, row: Pair) -> tuple[Pair, None]:
        """On CPU this loop is several times as fast as a reduction."""
        ratio, weight = row
        levels = _nearest(ratio * tried)
        return (sums[0] + weight * levels * ratio, sums[1] + weight * levels * levels), None

    zeros = jnp.zeros_like(values, shape=(len(tried), values.shape[1]))
    products, squares = jax.lax.scan(add_row, (zeros, zeros), (ratios[:, None], weights[:, None]))[
        0
    ]
    gains = safe_divide(products**2, squares)  # by how much each fit lowers the squared error
    best = jnp.take_along_axis(safe_divide(squares, products), gains.argmax(0)[None], 0)
    steps = (peaks / jnp.clip(best, -9, -6)).astype(rows.dtype)
    return pack(_nearest(safe_divide(values, wide(steps)))), steps


@partial(jax.jit, static_argnums=0)
def _round_to_int4(format: "Int4Format", matrix: Array) -> tuple[Array, Array]:
    """The words and steps of a matrix, or of a stack. It takes a tile at a time, to save memory."""
    if matrix.ndim > 2:
        return jax.lax.map(partial(_round_to_int4, format), matrix)
    order = slice(None, None, -1 if format.is_transposed else 1)
    (length, columns), size = matrix.shape[order], format.group_size
    across = -(-columns // _MAX_COLUMNS)
    width = -(-columns // across)

    def add_tile(number: Array, leaves: Pair) -> Pair:
        group = number // across
        column = jnp.minimum(number % across * width, columns - width)  # the last may overlap
        tile = jax.lax.dynamic_slice(matrix, (group * size, column)[order], [size, width][order])
        words, steps = _round_group(tile.T if format.is_transposed else tile)
        return (
            jax.lax.dynamic_update_slice(leaves[0], words, (group * len(words), column)),
            jax.lax.dynamic_update_slice(leaves[1], steps, (group, column)),
        )

    words = jnp.zeros((length // PER_WORD, columns), jnp.uint32)
    steps = jnp.zeros((length // size, columns), matrix.dtype)
    return jax.lax.fori_loop(0, len(steps) * across, add_tile, (words, steps))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Int4:
    """The matrix that `kernels/int4.py` describes, or its transpose.

    Both arrays may have a first axis of experts, which is to be taken off before a product.
    """

    levels: Matrix  # `(rows / 8, columns)`, as words
    steps: Array  # `(rows / group_size, columns)`
    dtype: np.dtype[np.generic] = field(metadata={"static": True})
    is_transposed: bool = field(default=False, metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        *stack, words, columns = self.levels.shape
        stored = (*stack, PER_WORD * words, columns)
        return transposed_shape(stored) if self.is_transposed else stored

    def matmul(self, x: Array, bias: Array | None = None) -> Array:
        x = floating(x)
        rows = x.reshape(-1, x.shape[-1])
        y = int4_product(self.is_transposed, rows, as_array(self.levels), self.steps)
        return add_bias(y, bias).astype(x.dtype).reshape(*x.shape[:-1], self.shape[1])

    def rows(self, ids: Array) -> Array:
        words, count = as_array(self.levels), self.shape[0]
        # `F.embedding` checks the ids, and gives NaN for those out of range.
        ones = F.embedding(ids, jnp.ones((count, 1), wide(self.steps).dtype))
        at = jnp.ravel(ids).astype(jnp.int32)
        if self.is_transposed:
            found = unpack(words[:, at], self.steps[:, at]).T
        else:
            steps = wide(self.steps[at // (count // len(self.steps))])
            found = level(words[at // PER_WORD], at[:, None] % PER_WORD).astype(steps.dtype) * steps
        return (ones * found.reshape(*jnp.shape(ids), self.shape[1])).astype(self.dtype)

    def dense(self) -> Array:
        matrix = unpack(as_array(self.levels), self.steps).astype(self.dtype)
        return matrix.mT if self.is_transposed else matrix

    def transposed(self) -> "Int4":
        return replace(self, is_transposed=not self.is_transposed)

    def astype(self, dtype: DTypeLike) -> "Int4":
        return replace(self, dtype=np.dtype(dtype))


@dataclass(frozen=True)
class Int4Format:
    """Two buffers: the packed levels, and their steps."""

    group_size: int
    is_transposed: bool = False  # both are stored as their transposes

    @property
    def suffixes(self) -> tuple[str, ...]:
        return (ROW_STEP if self.is_transposed else STEP,)

    def divides(self, shape: tuple[int, ...]) -> bool:
        """Whether a matrix of this shape is whole groups."""
        return shape[-1 if self.is_transposed else -2] % self.group_size == 0

    def load(self, spec: LeafSpec, read: ReadLeaf, update: UpdateLeaf) -> Weight:
        *stack, rows, columns = transposed_shape(spec.shape) if self.is_transposed else spec.shape
        words = buffer_spec((*stack, rows // PER_WORD, columns), dtype=np.uint32)
        # Rounded up, so that rows beyond the last whole group are refused for this leaf's shape.
        steps = read(self.suffixes[0], buffer_spec((*stack, -(-rows // self.group_size), columns)))
        levels = read("", replace(words, weight_axes=spec.weight_axes))
        return Int4(levels, steps, steps.dtype, self.is_transposed)

    def store(self, matrix: Array | np.ndarray) -> dict[str, Array]:
        """The leaves that come nearest to a matrix, by their suffixes."""
        return dict(zip(("", *self.suffixes), _round_to_int4(self, matrix), strict=True))


Quantized = Int8Format | Int4Format


def stored_int4(leaves: Mapping[str, Array], path: str) -> Int4 | None:
    """The weight at `path` if it has four bits, known by a state's leaves without their model."""
    steps = leaves.get(path + STEP, leaves.get(path + ROW_STEP))
    if steps is None or leaves[path].dtype != np.uint32:
        return None
    return Int4(leaves[path], steps, steps.dtype, path + ROW_STEP in leaves)
