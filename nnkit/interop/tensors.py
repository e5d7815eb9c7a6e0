"""A tensor of the module as a node, whose axes may be in another order.

So a permutation costs nothing, and a node is transposed only where a layer needs another order.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from nnkit.functional.arrays import is_floating
from nnkit.graph.nodes import Node
from nnkit.graph.primitives import constant
from nnkit.interop.marks import Parameter, UnsupportedError, helping
from nnkit.interop.operations import FLOAT, operation
from nnkit.interop.torch_api import TorchTensor, torch
from nnkit.layers.shapes import flatten, reshape, transpose

BATCH = 10_000_019  # stands for the batch size: a prime, so it shows in any size that it is part of

Shape = tuple[int, ...]
Order = tuple[int, ...]


def is_batched(size: object) -> bool:
    return isinstance(size, int) and size != 0 and size % BATCH == 0


def dtype_name(dtype: object) -> str:
    """Ours for a dtype of PyTorch's."""
    name = str(dtype).removeprefix("torch.")
    if "complex" in name:
        raise UnsupportedError("on complex numbers")
    return FLOAT if "float" in name else name.replace("64", "32")


def to_numpy(tensor: TorchTensor) -> np.ndarray:
    """A copy on the host, in float32 if it had half precision."""
    tensor = tensor.detach().cpu()
    if tensor.is_floating_point() and tensor.element_size() < 4:
        tensor = tensor.float()
    return np.array(tensor.numpy())


def computed(function: str, /, *nodes: Node, **arguments: object) -> Node:
    return operation(function, arguments or None, name=function)(*nodes)


@dataclass(frozen=True, eq=False)
class Int64:
    """An integer tensor as one of `INT64_STEPS` on others, or without a `function` as a node."""

    gain: float  # the factor by which constants have made it larger than the nodes it comes from
    function: str | None = None
    operands: tuple["Int64", ...] = ()
    options: Mapping[str, object] = field(default_factory=dict)
    node: Node | None = None


@dataclass(frozen=True, eq=False)
class Tensor:
    node: Node
    order: Order  # which of PyTorch's axes each axis of the node is
    shape: Shape  # PyTorch's
    dtype: str
    parameter: Parameter | None = None  # where it is one, or a permutation of one
    unshaped: "Tensor | None" = None  # what it is a reshape of
    exact: "Int64 | None" = None  # for an int64 that may need more than the node's 32 bits
    transposes: dict[Order, Node] = field(default_factory=dict)  # of the node, so far

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def place(self, axis: int) -> int:
        """Where one of PyTorch's axes is in the node."""
        return self.order.index(axis % self.ndim)

    def ordered(self, order: Sequence[int]) -> Node:
        """The node, with PyTorch's axes in this order."""
        places = tuple(map(self.place, order))
        if places == tuple(range(self.ndim)):
            return self.node
        if places not in self.transposes:
            with helping():
                self.transposes[places] = transpose(places)(self.node)
        return self.transposes[places]

    def plain(self) -> Node:
        return self.ordered(range(self.ndim))

    def ending_in(self, *axes: int) -> Order:
        """The node's order, but with these axes last."""
        last = [axis % self.ndim for axis in axes]
        return (*(axis for axis in self.order if axis not in last), *last)

    def permuted(self, axes: Sequence[int]) -> "Tensor":
        axes = [axis % self.ndim for axis in axes]
        order = tuple(axes.index(axis) for axis in self.order)
        return replace(self, order=order, shape=tuple(self.shape[a] for a in axes), unshaped=None)

    def holding(self, node: Node) -> "Tensor":
        """A tensor like this one, with other values."""
        return Tensor(node, self.order, self.shape, self.dtype)

    def cast(self, dtype: str) -> "Tensor":
        if dtype == self.dtype:
            return self
        with helping():
            return Tensor(computed("cast", self.node, dtype=dtype), self.order, self.shape, dtype)

    def reshaped(self, shape: Sequence[int]) -> "Tensor":
        shape = tuple(shape)
        if shape == self.shape:
            return self
        source = self.unshaped or self
        return source if shape == source.shape else _reshaped(source, shape)


def _runs(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of old axes that hold the same values as a run of new ones."""
    olds = [axis for axis, size in enumerate(old) if size != 1]
    news = [axis for axis, size in enumerate(new) if size != 1]
    runs = []
    while olds:
        run = [olds.pop(0)], [news.pop(0)]
        while gap := math.prod(old[a] for a in run[0]) - math.prod(new[a] for a in run[1]):
            if gap < 0:
                run[0].append(olds.pop(0))
            else:
                run[1].append(news.pop(0))
        runs.append(run)
    return runs


def _reshaped(x: Tensor, shape: Shape) -> Tensor:
    """Runs of axes stay where the node has them, so that channels stay last."""
    if 0 in shape or sum(map(is_batched, shape)) > 1:
        raise UnsupportedError("on a tensor that is empty, or has the batch on two axes")
    runs = sorted(_runs(x.shape, shape), key=lambda run: min(map(x.place, run[0])))
    old_order = [axis for run in runs for axis in run[0]]
    order = [axis for run in runs for axis in run[1]]
    ones = [axis for axis, size in enumerate(shape) if size == 1]
    order = sorted(order + ones) if order == sorted(order) else [*order[:-1], *ones, order[-1]]
    if shape and shape[order[0]] == 1:  # the batch goes first, as layers expect
        order.sort(key=lambda axis: shape[axis] == 1 and BATCH in shape)
    if old_order == [axis for axis in x.order if x.shape[axis] != 1]:
        old_order = list(x.order)
    old_order += [axis for axis in x.order if axis not in old_order]
    node = x.ordered(old_order)
    sizes = tuple(shape[axis] for axis in order)
    if len(sizes) > 1 and old_order and sizes[0] == x.shape[old_order[0]] == BATCH:
        node = flatten()(node) if len(sizes) == 2 else reshape(sizes[1:])(node)
    else:
        node = computed("reshape", node, shape=tuple(-1 if is_batched(n) else n for n in sizes))
    return Tensor(node, tuple(order), shape, x.dtype, unshaped=x)


def array_of(value: object, dtype: str | None = None) -> np.ndarray:
    """A number or a fixed tensor, in a dtype that JAX has."""
    if is_batched(value):
        raise UnsupportedError("with the batch size as a number")
    array = to_numpy(value) if torch.is_tensor(value) else np.asarray(value)
    if dtype == FLOAT and not is_floating(array.dtype):
        array = array.astype(np.float64)
    if array.dtype == np.int64:  # beyond 32 bits, a number can only be meant as a bound
        array = array.clip(np.iinfo(np.int32).min, np.iinfo(np.int32).max)
    wanted = array.dtype if dtype in (None, FLOAT) else dtype
    with np.errstate(over="ignore"):
        return array.astype(jax.dtypes.canonicalize_dtype(wanted))


def as_tensor(value: Any, dtype: str | None = None, order: Order | None = None) -> Tensor:
    """A `Tensor` of a number, a fixed tensor or one that is computed.

    With an `order`, it gains axes in front until it has as many, and if fixed it is in that order.
    """
    if isinstance(value, Tensor):
        with helping():
            missing = 0 if order is None else len(order) - value.ndim
            return value.cast(dtype or value.dtype).reshaped((1,) * missing + value.shape)
    array = array_of(value, dtype)
    order = tuple(range(array.ndim)) if order is None else order
    array = array.reshape((1,) * (len(order) - array.ndim) + array.shape)
    with helping():
        node = constant(array.transpose(order))
    return Tensor(node, order, array.shape, dtype_name(array.dtype))


def shape_of(value: Any) -> Shape:
    return tuple(getattr(value, "shape", ()))


def common_order(values: Sequence[object], ndim: int) -> Order:
    """That of the largest of the values. Of two alike, one that a layer has reordered leads."""
    plain = tuple(range(ndim))
    leaders = [value for value in values if isinstance(value, Tensor) and value.ndim == ndim]
    if not leaders:
        return plain
    return max(leaders, key=lambda x: (math.prod(x.shape), x.order != plain)).order
