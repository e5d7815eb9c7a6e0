"""Rules for operators that make, move, join and pick values, and for writes to their views."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from nnkit.interop.fx_nodes import BATCH, TranslationError, is_batched, operator_name, sizes_of
from nnkit.interop.proxies import (
    Proxy,
    Shape,
    Value,
    as_proxy,
    common_order,
    dtype_of,
    elementwise,
    op,
)
from nnkit.interop.rules.call import BatchAxisError, Call, rule
from nnkit.interop.torch_api import FxNode, torch
from nnkit.layers.arithmetic import concatenate
from nnkit.layers.shapes import tile

_COPIES = "alias clone contiguous lift_fresh_copy resolve_conj resolve_neg to to_copy type_as"
RESHAPES = "flatten reshape reshape_as squeeze unflatten unsafe_view unsqueeze view view_as"
_PERMUTATIONS = "mT movedim numpy_T permute swapaxes swapdims t transpose"
_SPLITS = "chunk split split_with_sizes unsafe_chunk unsafe_split"
_PICKS = "expand flip gather index index_select repeat roll select slice unbind where"
# The operators that change no value.
MOVES = f"{_COPIES} {RESHAPES} {_PERMUTATIONS} {_SPLITS} {_PICKS} cat copy stack".split()


@rule(_COPIES)
def _copy(call: Call, x: Value) -> Value:
    return as_proxy(x, call.dtype)


@rule(RESHAPES)
def _reshape(call: Call, x: Value) -> Proxy:
    return as_proxy(x).reshape(call.shape)


def _permutation(node: FxNode, ndim: int, arguments: Sequence[Any]) -> list[int]:
    """The node's permutation, read from what it does to a tensor whose sizes number its axes."""
    probe = torch.empty(list(range(2, ndim + 2)), device="meta")
    return [size - 2 for size in node.target(probe, *arguments).shape]


@rule(_PERMUTATIONS)
def _permute(call: Call, x: Proxy) -> Proxy:
    return x.permute(_permutation(call.node, x.ndim, call.node.args[1:]))


def expand(call: Call, value: Value, shape: Shape, dtype: str | None = None) -> Proxy:
    order = common_order([value], len(shape))
    x = as_proxy(value, dtype, order)
    if x.shape == shape:
        return x
    sizes = [shape[axis] for axis in order]
    sizes = [-size // BATCH if is_batched(size) else size for size in sizes]
    node = x.to_node(order)
    # Where the tensor has the batch already, the node needs no input to tell it.
    has_batch = bool(sizes) and x.shape[order[0]] == BATCH
    batch = call.translation.batch if min(sizes) < 0 and not has_batch else node
    return Proxy(op("expand", node, batch, shape=tuple(sizes)), order, shape, x.dtype)


@rule("expand expand_as broadcast_to")
def _broadcast(call: Call, x: Value) -> Proxy:
    return expand(call, x, call.shape)


@rule("copy fill")
def _overwrite(call: Call, x: Value, source: Value) -> Proxy:
    return expand(call, source, call.shape, call.dtype)


@rule("empty empty_like new_empty zero zeros zeros_like new_zeros")
@rule("ones ones_like new_ones full full_like new_full")
def _full(call: Call, fill_value: float | None = None) -> Value:
    value = int("ones" in call.name) if fill_value is None else fill_value
    # `zero_` works in place, so the tensor's views must see the change.
    if any(map(is_batched, (*call.shape, value))) or call.name == "zero":
        return expand(call, value, call.shape, call.dtype)
    traced = call.node.meta["val"]
    return torch.full(call.shape, value, dtype=traced.dtype, device=traced.device)


@rule("arange")
def _arange(call: Call, start: int = 0, step: int = 1) -> Proxy:
    if start != 0 or step != 1:
        raise TranslationError("with the batch size, and a start or a step")
    node = op("row_numbers", call.translation.batch, times=call.shape[0] // BATCH)
    return Proxy(node, (0,), call.shape, "int32").cast(call.dtype)


@rule("repeat")
def _repeat(call: Call, value: Value, counts: list[int]) -> Proxy:
    x = as_proxy(value, order=common_order([value], len(counts)))
    tiles = [1 if size == 1 else count for size, count in zip(x.shape, counts, strict=True)]
    if any(map(is_batched, tiles)):
        raise TranslationError("of a long axis, by the batch size")
    if set(tiles) != {1}:
        shape = tuple(map(operator.mul, x.shape, tiles))
        x = Proxy(tile([tiles[axis] for axis in x.order])(x.node), x.order, shape, x.dtype)
    return expand(call, x, call.shape)


def _resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def join(values: Sequence[Value], axis: int, dtype: str | None = None) -> Proxy:
    values = [value for value in values if 0 not in np.shape(value)]
    order = common_order(values, np.ndim(values[0]))
    parts = [as_proxy(value, dtype, order) for value in values]
    if len(parts) == 1:
        return parts[0]
    axis %= len(order)
    node = concatenate([part.to_node(order) for part in parts], axis=order.index(axis))
    shape = _resized(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
    return Proxy(node, order, shape, parts[0].dtype)


def stack(values: Sequence[Value], axis: int, shape: Shape, dtype: str | None = None) -> Proxy:
    axis %= len(shape)
    parts = [as_proxy(value).auxiliary_reshape(_resized(shape, axis, 1)) for value in values]
    return join(parts, axis, dtype)


@rule("cat concat concatenate")
def _cat(call: Call, values: Sequence[Value], axis: int) -> Proxy:
    return join(values, axis, call.dtype)


@rule("stack")
def _stack(call: Call, values: Sequence[Value], axis: int) -> Proxy:
    return stack(values, axis, call.shape, call.dtype)


def _key(x: Proxy, axis: int, part: slice | int) -> tuple[Any, ...]:
    """The index into `x`'s node that takes this part of an axis."""
    return (*[slice(None)] * x.node_axis(axis), part)


def slice_axis(x: Proxy, axis: int, part: slice) -> Proxy:
    axis %= x.ndim
    size = x.shape[axis]
    start, stop, step = part.indices(size)
    shape = _resized(x.shape, axis, len(range(start, stop, step)))
    if shape == x.shape and step == 1:
        return x
    if not is_batched(size):
        return Proxy(x.node[_key(x, axis, part)], x.order, shape, x.dtype)
    if start % BATCH or stop % BATCH or step != 1:
        raise TranslationError("that takes a part of the batch")
    # Batches that were joined along this axis.
    batches = x.reshape((*x.shape[:axis], size // BATCH, BATCH, *x.shape[axis + 1 :]))
    return slice_axis(batches, axis, slice(start // BATCH, stop // BATCH)).reshape(shape)


def select(x: Proxy, axis: int, index: int) -> Proxy:
    axis %= x.ndim
    if is_batched(x.shape[axis]):
        raise BatchAxisError("one place is picked from axis 0 of the example")
    shape = (*x.shape[:axis], *x.shape[axis + 1 :])
    if x.shape[axis] == 1 and x.before_reshape is not None and x.before_reshape.shape == shape:
        return x.before_reshape
    order = tuple(other - (other > axis) for other in x.order if other != axis)
    return Proxy(x.node[_key(x, axis, index)], order, shape, x.dtype)


def _python_slice(start: int | None = None, end: int | None = None, step: int = 1) -> slice:
    return slice(start or None, None if end is None or end >= 2**62 else end, step)


@rule("slice")
def _slice(call: Call, x: Value, axis: int, start: int, end: int, step: int) -> Proxy:
    return slice_axis(as_proxy(x), axis, _python_slice(start, end, step))


@rule("select")
def _select(call: Call, x: Proxy, axis: int, index: int) -> Proxy:
    return select(x, axis, index)


@rule("unbind")
def _unbind(call: Call, x: Proxy, axis: int) -> list[Proxy]:
    return [select(x, axis, index) for index in range(len(call.shapes))]


@rule(_SPLITS)
def _split(call: Call, x: Proxy, dim: int = 0) -> list[Proxy]:
    ends = itertools.accumulate((shape[dim] for shape in call.shapes), initial=0)
    return [slice_axis(x, dim, slice(*bounds)) for bounds in itertools.pairwise(ends)]


@rule("flip")
def _flip(call: Call, x: Proxy, axes: list[int]) -> Proxy:
    flipped = [axis % x.ndim for axis in axes]
    key = tuple(slice(None, None, -1 if axis in flipped else 1) for axis in x.order)
    return x.with_node(x.node[key])


@rule("roll")
def _roll(call: Call, x: Proxy, shifts: list[int], axes: list[int]) -> Proxy:
    if not axes or any(map(is_batched, shifts)):
        raise TranslationError
    return x.with_node(op("roll", x.node, shift=tuple(shifts), axis=tuple(map(x.node_axis, axes))))


@rule("tril triu")
def _triangle(call: Call, x: Proxy, diagonal: int) -> Proxy:
    if any(map(is_batched, x.shape[-2:])):
        raise TranslationError
    keep = getattr(np, call.name)(np.ones(x.shape[-2:], bool), diagonal)
    return elementwise("where", keep, x, 0, dtype=x.dtype)


@rule("index unsafe_index")
def take(call: Call, value: Value, indices: Sequence[Value]) -> Proxy:
    x = as_proxy(value)
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if any(dtype_of(index) in ("bool", "uint8") for index in given.values()):
        raise TranslationError("by a mask, which gives a size that depends on data")
    plain = tuple(range(max(len(index.shape) for index in given.values())))
    nodes = [as_proxy(index, order=plain).to_node() for index in given.values()]
    if len(given) == len(plain) == 1:
        return call.result(op("take", x.node, *nodes, axes=(x.node_axis(*given),)), x.order)
    return call.result(op("take", x.to_node(), *nodes, axes=tuple(given)))


@rule("index_select")
def _index_select(call: Call, x: Value, axis: int, index: Value) -> Proxy:
    index = as_proxy(index, order=(0,))
    return take(call, x, [None] * (axis % len(x.shape)) + [index])


@rule("gather")
def _gather(call: Call, value: Value, axis: int, index: Value) -> Proxy:
    x = as_proxy(value)
    axis %= x.ndim
    for other, size in enumerate(index.shape):
        x = x if other == axis else slice_axis(x, other, slice(size))
    indices = as_proxy(index).to_node(x.order)
    return call.result(op("take_along_axis", x.node, indices, axis=x.node_axis(axis)), x.order)


def _put(base: Proxy, part: Proxy, axis: int, key: slice) -> Proxy:
    if part.shape == base.shape:
        return part
    if is_batched(base.shape[axis]):
        raise TranslationError("that is written to, on a part of the batch")
    return base.with_node(op("put", base.node, part.to_node(base.order), key=_key(base, axis, key)))


def write_back(node: FxNode, view: Value, base: Value, *arguments: Any) -> Value:
    """The base of the view that `node` took, once that view has been written to."""
    name = operator_name(node)
    if node.target is operator.getitem:
        return [view if place == arguments[0] else part for place, part in enumerate(base)]
    shape = sizes_of(node.args[0].meta["val"].shape)
    if name in _SPLITS.split():
        return join(view, arguments[1] if arguments[1:] else 0)
    if name == "unbind":
        return stack(view, arguments[0] if arguments else 0, shape)
    if name in f"{_COPIES} {RESHAPES}".split():
        return view.reshape(shape)
    if name in _PERMUTATIONS.split():
        return view.permute(np.argsort(_permutation(node, len(shape), arguments)).tolist())
    if name not in ("slice", "select"):
        raise TranslationError("whose result is written to in place")
    axis = arguments[0] % len(shape) if arguments else 0
    if name == "slice":
        return _put(as_proxy(base), view, axis, _python_slice(*arguments[1:]))
    index = arguments[1] % shape[axis]
    part = view.reshape(_resized(shape, axis, 1))
    return _put(as_proxy(base), part, axis, slice(index, index + 1))
