"""Rules for operations that make arrays, or rearrange them whatever their values are."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nnkit.export.onnx.builder import (
    LazyTensor,
    Shape,
    cast,
    compute_dtype,
    materialize,
    shape_of,
)
from nnkit.export.onnx.translator import (
    Operation,
    Rule,
    Translator,
    jax_rule,
    onnx_node,
)
from nnkit.functional.arrays import is_static

_PAST_THE_END = 2**62  # past either end of any axis


def _permuted(values: Sequence[int], order: Sequence[int]) -> list[int]:
    return [values[axis] for axis in order]


def _broadcast(_: Translator, operation: Operation) -> LazyTensor:
    return operation.operands[0].moved(operation.shape, operation.params["broadcast_dimensions"])


def _transpose(_: Translator, operation: Operation) -> LazyTensor:
    places = np.argsort(operation.params["permutation"]).tolist()
    return operation.operands[0].moved(operation.shape, places)


def _reshape(translator: Translator, operation: Operation) -> LazyTensor:
    builder = translator.builder
    value = materialize(builder, operation.operands[0], operation.params["dimensions"])
    return LazyTensor.of(builder.reshape(value, operation.shape))


def _squeeze(translator: Translator, operation: Operation) -> LazyTensor:
    builder = translator.builder
    x = operation.operands[0]
    dropped = operation.params["dimensions"]
    value = x.value
    if places := [place for place, axis in enumerate(x.axes) if axis in dropped]:
        sizes = [size for place, size in enumerate(shape_of(value)) if place not in places]
        value = builder.add("Squeeze", [value, builder.sizes(places)], sizes)
    kept = [axis for axis in range(len(x.shape)) if axis not in dropped]
    return LazyTensor(value, operation.shape, tuple(kept.index(a) for a in x.axes if a in kept))


def _concatenate(translator: Translator, operation: Operation) -> LazyTensor:
    builder = translator.builder
    if 0 in operation.shape:
        return _empty(translator, operation)
    order = operation.operands[0].order
    parts = [
        materialize(builder, part, order) for part in operation.operands if 0 not in part.shape
    ]
    axis = order.index(operation.params["dimension"])
    joined = builder.add("Concat", parts, _permuted(operation.shape, order), axis=axis)
    return LazyTensor.of(joined, order)


def _slice_node(
    translator: Translator, x: LazyTensor, shape: Shape, cuts: dict[int, tuple[int, int, int]]
) -> LazyTensor:
    """`cuts` has the start, the end and the step for some axes."""
    if not cuts:
        return x
    builder = translator.builder
    starts, ends, steps = zip(*cuts.values(), strict=True)
    axes = [x.order.index(axis) for axis in cuts]
    inputs = [materialize(builder, x, x.order), *map(builder.sizes, (starts, ends, axes, steps))]
    return LazyTensor.of(builder.add("Slice", inputs, _permuted(shape, x.order)), x.order)


def _slice(translator: Translator, operation: Operation) -> LazyTensor:
    x = operation.operands[0]
    params = operation.params
    steps = params["strides"] or [1] * len(x.shape)
    ranges = zip(params["start_indices"], params["limit_indices"], steps, strict=True)
    cuts = {axis: cut for axis, cut in enumerate(ranges) if cut != (0, x.shape[axis], 1)}
    return _slice_node(translator, x, operation.shape, cuts)


def _reverse(translator: Translator, operation: Operation) -> LazyTensor:
    cuts = dict.fromkeys(operation.params["dimensions"], (-1, -_PAST_THE_END, -1))
    return _slice_node(translator, operation.operands[0], operation.shape, cuts)


def _split(translator: Translator, operation: Operation) -> list[LazyTensor]:
    edges = itertools.pairwise([0, *itertools.accumulate(operation.params["sizes"])])
    axis = operation.params["axis"]
    return [
        _slice_node(translator, operation.operands[0], result.shape, {axis: (start, end, 1)})
        for result, (start, end) in zip(operation.results, edges, strict=True)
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


def _pad(translator: Translator, operation: Operation) -> LazyTensor | list[LazyTensor]:
    config = operation.params["padding_config"]
    if any(gap for _, _, gap in config):
        return translator.call(lambda x, fill: _interior_pad(x, fill, config), operation.operands)
    if all(before == 0 and after == 0 for before, after, _ in config):
        return operation.operands[0]
    builder = translator.builder
    x, fill = (cast(builder, each, compute_dtype(each.dtype)) for each in operation.operands)
    widths = [config[axis][side] for side in (0, 1) for axis in x.order]
    inputs = [materialize(builder, x, x.order), builder.sizes(widths), fill.value]
    return LazyTensor.of(builder.add("Pad", inputs, _permuted(operation.shape, x.order)), x.order)


def _size(translator: Translator, size: int) -> LazyTensor:
    builder = translator.builder
    if is_static(size):
        return LazyTensor.of(builder.constant(np.int64(size)))
    return LazyTensor.of(builder.reshape(builder.size(size), ()))


def _iota(translator: Translator, operation: Operation) -> LazyTensor:
    axis = operation.params["dimension"]
    length = operation.shape[axis]
    limits = [_size(translator, size).value for size in (0, length, 1)]
    return LazyTensor(translator.builder.add("Range", limits, (length,)), operation.shape, (axis,))


def _empty(translator: Translator, operation: Operation) -> LazyTensor:
    return translator.constant(0, operation.dtype).moved(operation.shape, ())


def _stack(*parts: Array, axis: int) -> Array:
    return lax.concatenate([lax.expand_dims(part, [axis]) for part in parts], axis)


def _unstack(x: Array, *, axis: int) -> list[Array]:
    return [lax.index_in_dim(x, index, axis, keepdims=False) for index in range(x.shape[axis])]


def _tile(x: Array, *, reps: Shape, **_: Any) -> Array:
    shape = [size * times for size, times in zip(x.shape, reps, strict=True)]
    return onnx_node("Tile", x, tuple(reps), shape=shape)


RULES: dict[str, Rule] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": _concatenate,
    "dim_as_value": lambda translator, operation: _size(translator, operation.params["dim"]),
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
