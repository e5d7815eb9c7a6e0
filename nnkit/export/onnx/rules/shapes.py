"""Rules for operations that make arrays, or rearrange them whatever their values are."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nnkit.export.onnx.builder import LazyTensor, Shape, shape_of
from nnkit.export.onnx.translator import Operation, Results, Rule, Translator, jax_rule, onnx_node
from nnkit.functional.arrays import is_static

_BEFORE_THE_START = -(2**62)  # of any axis


def _permuted(values: Sequence[int], order: Sequence[int]) -> list[int]:
    return [values[axis] for axis in order]


def _broadcast(_: Translator, op: Operation) -> LazyTensor:
    return op.operands[0].broadcast_in_dim(op.shape, op.params["broadcast_dimensions"])


def _transpose(_: Translator, op: Operation) -> LazyTensor:
    new_axes = np.argsort(op.params["permutation"]).tolist()
    return op.operands[0].broadcast_in_dim(op.shape, new_axes)


def _reshape(g: Translator, op: Operation) -> LazyTensor:
    value = g.materialize(op.operands[0], op.params["dimensions"])
    return LazyTensor.of(g.reshape(value, op.shape))


def _squeeze(g: Translator, op: Operation) -> LazyTensor:
    x = op.operands[0]
    dropped = op.params["dimensions"]
    value = x.value
    if places := [place for place, axis in enumerate(x.axes) if axis in dropped]:
        sizes = [size for place, size in enumerate(shape_of(value)) if place not in places]
        value = g.add("Squeeze", [value, g.sizes(places)], sizes)
    kept = [axis for axis in range(len(x.shape)) if axis not in dropped]
    return LazyTensor(value, op.shape, tuple(kept.index(a) for a in x.axes if a in kept))


def _concatenate(g: Translator, op: Operation) -> LazyTensor:
    if 0 in op.shape:
        return _empty(g, op)
    order = op.operands[0].order
    parts = [g.materialize(part, order) for part in op.operands if 0 not in part.shape]
    axis = order.index(op.params["dimension"])
    joined = g.add("Concat", parts, _permuted(op.shape, order), axis=axis)
    return LazyTensor.of(joined, order)


def _slice_node(
    g: Translator, x: LazyTensor, shape: Shape, cuts: dict[int, tuple[int, int, int]]
) -> LazyTensor:
    """Slice `x` to `shape`. `cuts` has the start, the end and the step for some axes."""
    if not cuts:
        return x
    starts, ends, steps = zip(*cuts.values(), strict=True)
    axes = [x.order.index(axis) for axis in cuts]
    inputs = [g.materialize(x, x.order), *map(g.sizes, (starts, ends, axes, steps))]
    return LazyTensor.of(g.add("Slice", inputs, _permuted(shape, x.order)), x.order)


def _slice(g: Translator, op: Operation) -> LazyTensor:
    x = op.operands[0]
    steps = op.params["strides"] or [1] * len(x.shape)
    ranges = zip(op.params["start_indices"], op.params["limit_indices"], steps, strict=True)
    cuts = {axis: cut for axis, cut in enumerate(ranges) if cut != (0, x.shape[axis], 1)}
    return _slice_node(g, x, op.shape, cuts)


def _reverse(g: Translator, op: Operation) -> LazyTensor:
    cuts = dict.fromkeys(op.params["dimensions"], (-1, _BEFORE_THE_START, -1))
    return _slice_node(g, op.operands[0], op.shape, cuts)


def _split(g: Translator, op: Operation) -> list[LazyTensor]:
    edges = itertools.pairwise([0, *itertools.accumulate(op.params["sizes"])])
    axis = op.params["axis"]
    return [
        _slice_node(g, op.operands[0], result.shape, {axis: (start, end, 1)})
        for result, (start, end) in zip(op.results, edges, strict=True)
    ]


def _interior_pad(x: Array, fill: Array, config: Sequence[tuple[int, int, int]]) -> Array:
    for axis, (_, _, gap) in enumerate(config):
        if gap:
            length = x.shape[axis]
            widths = [(0, gap * (other == axis + 1), 0) for other in range(x.ndim + 1)]
            spaced = lax.pad(jnp.expand_dims(x, axis + 1), fill, widths)
            joined = lax.collapse(spaced, axis, axis + 2)
            x = lax.slice_in_dim(joined, 0, length * (gap + 1) - gap, axis=axis)
    return lax.pad(x, fill, [(before, after, 0) for before, after, _ in config])


def _pad(g: Translator, op: Operation) -> Results:
    config = op.params["padding_config"]
    if any(gap for _, _, gap in config):
        return g.call(lambda x, fill: _interior_pad(x, fill, config), op.operands)
    if all(before == 0 and after == 0 for before, after, _ in config):
        return op.operands[0]
    x, fill = map(g.convert, op.operands)
    widths = [config[axis][side] for side in (0, 1) for axis in x.order]
    inputs = [g.materialize(x, x.order), g.sizes(widths), fill.value]
    return LazyTensor.of(g.add("Pad", inputs, _permuted(op.shape, x.order)), x.order)


def _size(g: Translator, size: int) -> LazyTensor:
    if is_static(size):
        return LazyTensor.of(g.initializer(np.int64(size)))
    return LazyTensor.of(g.reshape(g.size(size), ()))


def _iota(g: Translator, op: Operation) -> LazyTensor:
    axis = op.params["dimension"]
    length = op.shape[axis]
    limits = [_size(g, size).value for size in (0, length, 1)]
    return LazyTensor(g.add("Range", limits, (length,)), op.shape, (axis,))


def _empty(g: Translator, op: Operation) -> LazyTensor:
    return g.constant(0, op.dtype).broadcast_in_dim(op.shape, ())


def _stack(*parts: Array, axis: int) -> Array:
    return lax.concatenate([lax.expand_dims(part, [axis]) for part in parts], axis)


def _unstack(x: Array, *, axis: int) -> list[Array]:
    return [lax.index_in_dim(x, index, axis, keepdims=False) for index in range(x.shape[axis])]


def _tile(x: Array, *, reps: Shape, **_: Any) -> Array:
    shape = tuple(size * times for size, times in zip(x.shape, reps, strict=True))
    return onnx_node("Tile", x, tuple(reps), shape=shape)


RULES: dict[str, Rule] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": _concatenate,
    "dim_as_value": lambda g, op: _size(g, op.params["dim"]),
    "empty": _empty,
    "empty2": _empty,
    "iota": _iota,
    "pad": _pad,
    "reshape": _reshape,
    "rev": _reverse,
    "slice": _slice,
    "split": _split,
    "squeeze": _squeeze,
    "stack": jax_rule(_stack),
    "tile": jax_rule(_tile),
    "transpose": _transpose,
    "unstack": jax_rule(_unstack),
}
