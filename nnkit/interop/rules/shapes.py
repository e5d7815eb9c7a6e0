"""Operations that make, move, join and pick values."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from nnkit.interop.dataflow import operator_name
from nnkit.interop.marks import UnsupportedError, helping
from nnkit.interop.rules.calls import BatchAxisError, Call, Value, rule, sizes_of
from nnkit.interop.rules.elementwise import apply, dtype_of
from nnkit.interop.tensors import (
    BATCH,
    Shape,
    Tensor,
    as_tensor,
    common_order,
    computed,
    is_batched,
    shape_of,
)
from nnkit.interop.torch_api import FxNode, torch
from nnkit.layers.arithmetic import concatenate
from nnkit.layers.shapes import tile

_COPIES = "alias clone contiguous lift_fresh_copy resolve_conj resolve_neg to to_copy type_as"
RESHAPES = "flatten reshape reshape_as squeeze unflatten unsafe_view unsqueeze view view_as"
_PERMUTATIONS = "mT movedim numpy_T permute swapaxes swapdims t transpose"
_SPLITS = "chunk split split_with_sizes unsafe_chunk unsafe_split"
_PICKS = (
    "cat copy expand flip gather index index_select repeat roll select slice stack unbind where"
)
MOVES = f"{_COPIES} {RESHAPES} {_PERMUTATIONS} {_SPLITS} {_PICKS}".split()  # they change no value


@rule(_COPIES)
def _copy(call: Call, x: Value) -> Value:
    return as_tensor(x, call.dtype)


@rule(RESHAPES)
def _reshape(call: Call, x: Value) -> Tensor:
    return as_tensor(x).reshaped(call.shape)


def _permutation(node: FxNode, ndim: int, arguments: Sequence[Any]) -> list[int]:
    """Found by what PyTorch does to a tensor whose sizes number its axes."""
    probe = torch.empty(list(range(2, ndim + 2)), device="meta")
    return [size - 2 for size in node.target(probe, *arguments).shape]


@rule(_PERMUTATIONS)
def _permute(call: Call, x: Tensor) -> Tensor:
    return x.permuted(_permutation(call.node, x.ndim, call.node.args[1:]))


def expanded(call: Call, value: Value, shape: Shape, dtype: str | None = None) -> Tensor:
    order = common_order([value], len(shape))
    x = as_tensor(value, dtype, order)
    if x.shape == shape:
        return x
    sizes = [shape[axis] for axis in order]
    sizes = [-size // BATCH if is_batched(size) else size for size in sizes]
    node = x.ordered(order)
    # Where the tensor has the batch already, the node needs no input to tell it.
    has_batch = bool(sizes) and x.shape[order[0]] == BATCH
    batch = call.shared.batch if min(sizes) < 0 and not has_batch else node
    return Tensor(computed("expand", node, batch, shape=tuple(sizes)), order, shape, x.dtype)


@rule("expand expand_as broadcast_to")
def _expand(call: Call, x: Value) -> Tensor:
    return expanded(call, x, call.shape)


@rule("copy fill")
def _overwrite(call: Call, x: Value, source: Value) -> Tensor:
    return expanded(call, source, call.shape, call.dtype)


@rule("empty empty_like new_empty zero zeros zeros_like new_zeros")
@rule("ones ones_like new_ones full full_like new_full")
def _filled(call: Call, fill_value: float | None = None) -> Value:
    value = int("ones" in call.name) if fill_value is None else fill_value
    if any(map(is_batched, (*call.shape, value))):
        return expanded(call, value, call.shape, call.dtype)
    traced = call.node.meta["val"]
    if call.name == "zero":  # in place, so views of it must see the change
        return expanded(call, value, call.shape, call.dtype)
    return torch.full(call.shape, value, dtype=traced.dtype, device=traced.device)


@rule("arange")
def _count(call: Call, start: int = 0, step: int = 1) -> Tensor:
    if start != 0 or step != 1:
        raise UnsupportedError("with the batch size, and a start or a step")
    node = computed("row_numbers", call.shared.batch, times=call.shape[0] // BATCH)
    return Tensor(node, (0,), call.shape, "int32").cast(call.dtype)


@rule("repeat")
def _repeat(call: Call, value: Value, counts: Sequence[int]) -> Tensor:
    x = as_tensor(value, order=common_order([value], len(counts)))
    tiles = [1 if size == 1 else count for size, count in zip(x.shape, counts, strict=True)]
    if any(map(is_batched, tiles)):
        raise UnsupportedError("of a long axis, by the batch size")
    if set(tiles) != {1}:
        shape = tuple(map(operator.mul, x.shape, tiles))
        x = Tensor(tile([tiles[axis] for axis in x.order])(x.node), x.order, shape, x.dtype)
    return expanded(call, x, call.shape)


def _resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def joined(values: Sequence[Value], axis: int, dtype: str | None = None) -> Tensor:
    values = [value for value in values if 0 not in shape_of(value)]
    order = common_order(values, len(shape_of(values[0])))
    parts = [as_tensor(value, dtype, order) for value in values]
    if len(parts) == 1:
        return parts[0]
    axis %= len(order)
    node = concatenate([part.ordered(order) for part in parts], axis=order.index(axis))
    shape = _resized(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
    return Tensor(node, order, shape, parts[0].dtype)


def stacked(values: Sequence[Value], axis: int, shape: Shape, dtype: str | None = None) -> Tensor:
    axis %= len(shape)
    with helping():
        parts = [as_tensor(value).reshaped(_resized(shape, axis, 1)) for value in values]
    return joined(parts, axis, dtype)


@rule("cat concat concatenate")
def _concatenate(call: Call, values: Sequence[Value], axis: int) -> Tensor:
    return joined(values, axis, call.dtype)


@rule("stack")
def _stack(call: Call, values: Sequence[Value], axis: int) -> Tensor:
    return stacked(values, axis, call.shape, call.dtype)


def _key(x: Tensor, axis: int, part: slice | int) -> tuple[Any, ...]:
    return (*[slice(None)] * x.place(axis), part)


def sliced(x: Tensor, axis: int, part: slice) -> Tensor:
    axis %= x.ndim
    size = x.shape[axis]
    start, stop, step = part.indices(size)
    shape = _resized(x.shape, axis, len(range(start, stop, step)))
    if shape == x.shape and step == 1:
        return x
    if not is_batched(size):
        return Tensor(x.node[_key(x, axis, part)], x.order, shape, x.dtype)
    if start % BATCH or stop % BATCH or step != 1:
        raise UnsupportedError("that takes a part of the batch")
    # Batches that were joined along this axis.
    batches = x.reshaped((*x.shape[:axis], size // BATCH, BATCH, *x.shape[axis + 1 :]))
    return sliced(batches, axis, slice(start // BATCH, stop // BATCH)).reshaped(shape)


def selected(x: Tensor, axis: int, index: int) -> Tensor:
    axis %= x.ndim
    if is_batched(x.shape[axis]):
        raise BatchAxisError("one place is picked from axis 0 of the example")
    shape = (*x.shape[:axis], *x.shape[axis + 1 :])
    if x.shape[axis] == 1 and x.unshaped is not None and x.unshaped.shape == shape:
        return x.unshaped
    order = tuple(other - (other > axis) for other in x.order if other != axis)
    return Tensor(x.node[_key(x, axis, index)], order, shape, x.dtype)


def _slice(start: int | None = None, end: int | None = None, step: int = 1) -> slice:
    return slice(start or None, None if end is None or end >= 2**62 else end, step)


@rule("slice")
def _slice_axis(call: Call, x: Value, axis: int, start: int, end: int, step: int) -> Tensor:
    return sliced(as_tensor(x), axis, _slice(start, end, step))


@rule("select")
def _select(call: Call, x: Tensor, axis: int, index: int) -> Tensor:
    return selected(x, axis, index)


@rule("unbind")
def _unbind(call: Call, x: Tensor, axis: int) -> list[Tensor]:
    return [selected(x, axis, index) for index in range(len(call.shapes))]


@rule(_SPLITS)
def _split(call: Call, x: Tensor, dim: int = 0) -> list[Tensor]:
    ends = itertools.accumulate((shape[dim] for shape in call.shapes), initial=0)
    return [sliced(x, dim, slice(*bounds)) for bounds in itertools.pairwise(ends)]


@rule("flip")
def _flip(call: Call, x: Tensor, axes: Sequence[int]) -> Tensor:
    places = [x.place(axis) for axis in axes]
    key = tuple(slice(None, None, -1 if place in places else 1) for place in range(x.ndim))
    return x.holding(x.node[key])


@rule("roll")
def _roll(call: Call, x: Tensor, shifts: Sequence[int], axes: Sequence[int]) -> Tensor:
    if not axes or any(map(is_batched, shifts)):
        raise UnsupportedError
    return x.holding(computed("roll", x.node, shift=tuple(shifts), axis=tuple(map(x.place, axes))))


@rule("tril triu")
def _triangle(call: Call, x: Tensor, diagonal: int) -> Tensor:
    if any(map(is_batched, x.shape[-2:])):
        raise UnsupportedError
    keep = getattr(np, call.name)(np.ones(x.shape[-2:], bool), diagonal)
    return apply("where", keep, x, 0, dtype=x.dtype)


@rule("index unsafe_index")
def indexed(call: Call, value: Value, indices: Sequence[Value]) -> Tensor:
    x = as_tensor(value)
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if any(dtype_of(index) in ("bool", "uint8") for index in given.values()):
        raise UnsupportedError("by a mask, which gives a size that depends on data")
    plain = tuple(range(max(len(index.shape) for index in given.values())))
    nodes = [as_tensor(index, order=plain).plain() for index in given.values()]
    if len(given) == len(plain) == 1:
        place = x.place(*given)
        return call.result(computed("take", x.node, *nodes, axes=(place,)), x.order)
    return call.result(computed("take", x.plain(), *nodes, axes=tuple(given)))


@rule("index_select")
def _index_select(call: Call, x: Value, axis: int, index: Value) -> Tensor:
    index = as_tensor(index, order=(0,))
    return indexed(call, x, [None] * (axis % len(x.shape)) + [index])


@rule("gather")
def _gather(call: Call, value: Value, axis: int, index: Value) -> Tensor:
    x = as_tensor(value)
    axis %= x.ndim
    for other, size in enumerate(index.shape):
        x = x if other == axis else sliced(x, other, slice(size))
    node = computed(
        "take_along_axis", x.node, as_tensor(index).ordered(x.order), axis=x.place(axis)
    )
    return call.result(node, x.order)


def _put(base: Tensor, part: Tensor, axis: int, key: slice) -> Tensor:
    if part.shape == base.shape:
        return part
    if is_batched(base.shape[axis]):
        raise UnsupportedError("that is written to, on a part of the batch")
    return base.holding(
        computed("put", base.node, part.ordered(base.order), key=_key(base, axis, key))
    )


def unviewed(node: FxNode, view: Value, base: Value, *arguments: Any) -> Value:
    """The base of the view that `node` took, once that view has been written to."""
    name = operator_name(node).strip("_")
    if node.target is operator.getitem:
        return [view if place == arguments[0] else part for place, part in enumerate(base)]
    shape = sizes_of(node.args[0].meta["val"].shape)
    if name in _SPLITS.split():
        return joined(view, arguments[1] if arguments[1:] else 0)
    if name == "unbind":
        return stacked(view, arguments[0] if arguments else 0, shape)
    if name in f"{_COPIES} {RESHAPES}".split():
        return view.reshaped(shape)
    if name in _PERMUTATIONS.split():
        return view.permuted(np.argsort(_permutation(node, len(shape), arguments)).tolist())
    if name not in ("slice", "select"):
        raise UnsupportedError("whose result is written to in place")
    axis = arguments[0] % len(shape) if arguments else 0
    if name == "slice":
        return _put(as_tensor(base), view, axis, _slice(*arguments[1:]))
    index = arguments[1] % shape[axis]
    return _put(
        as_tensor(base), view.reshaped(_resized(shape, axis, 1)), axis, slice(index, index + 1)
    )
