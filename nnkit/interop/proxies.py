"""`Proxy`: a tensor of the PyTorch program as a node of the model, and elementwise math on it.

A proxy's node may have the tensor's axes in another order. So a permutation costs nothing, and a
node is transposed only where a layer needs another order. That keeps channels last inside a model.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from nnkit.functional.arrays import is_floating
from nnkit.graph.nodes import Node
from nnkit.graph.primitives import constant
from nnkit.interop.assembly import Leaf, TorchParameter, auxiliary
from nnkit.interop.fx_nodes import BATCH, TranslationError, is_batched
from nnkit.interop.operations import FLOAT, operation
from nnkit.interop.torch_api import TorchTensor, torch
from nnkit.layers.arithmetic import add, multiply, subtract
from nnkit.layers.shapes import flatten, reshape, transpose

Shape = tuple[int, ...]
Order = tuple[int, ...]  # for each axis of a node, which of the tensor's axes it is
Ints = Sequence[int]
Value = Any  # a `Proxy`, or a constant: a number, an array or a tensor of PyTorch's

_LAYERS = {"add": add, "multiply": multiply, "subtract": subtract}
_PREDICATES = "equal greater greater_equal isinf isnan less less_equal not_equal".split()


def dtype_of(value: Value) -> str:
    """The model's dtype for a value: `FLOAT`, or one of at most 32 bits."""
    dtype = value.dtype if hasattr(value, "dtype") else np.asarray(value).dtype
    name = str(dtype).removeprefix("torch.")
    if "complex" in name:
        raise TranslationError("on complex numbers")
    return FLOAT if "float" in name else name.replace("64", "32")


def to_numpy(tensor: TorchTensor) -> np.ndarray:
    """A copy on the host, in float32 if it had half precision."""
    tensor = tensor.detach().cpu()
    if tensor.is_floating_point() and tensor.element_size() < 4:
        tensor = tensor.float()
    return np.array(tensor.numpy())


def op(function: str, /, *nodes: Node, **arguments: object) -> Node:
    """Apply one of `OPERATIONS`."""
    return operation(function, arguments or None, name=function)(*nodes)


@dataclass(frozen=True, eq=False)
class Int64:
    """How to compute an integer tensor in 64 bits: one of `INT64_STEPS` on others, or a node."""

    growth: float  # the factor by which constants have made it larger than the nodes it comes from
    function: str | None = None
    operands: tuple["Int64", ...] = ()
    options: Mapping[str, object] = field(default_factory=dict)
    node: Node | None = None


@dataclass(frozen=True, eq=False)
class Proxy:
    node: Node
    order: Order
    shape: Shape  # the tensor's, with `BATCH` for the batch size
    dtype: str
    parameter: TorchParameter | None = None  # if it is one, or a permutation of one
    before_reshape: "Proxy | None" = None  # so that a reshape and its inverse cancel
    int64: Int64 | None = None  # if it may need more than the node's 32 bits
    transposes: dict[Order, Node] = field(default_factory=dict)  # of the node, so far

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def node_axis(self, axis: int) -> int:
        """Where one of the tensor's axes is in the node."""
        return self.order.index(axis % self.ndim)

    def to_node(self, order: Ints | None = None) -> Node:
        """A node with the tensor's axes in this order: by default, in PyTorch's."""
        axes = tuple(map(self.node_axis, range(self.ndim) if order is None else order))
        if axes == tuple(range(self.ndim)):
            return self.node
        if axes not in self.transposes:
            with auxiliary():
                self.transposes[axes] = transpose(axes)(self.node)
        return self.transposes[axes]

    def with_node(self, node: Node) -> "Proxy":
        """A proxy of this shape, order and dtype, with other values."""
        return Proxy(node, self.order, self.shape, self.dtype)

    def map(self, layer: Callable[[Node], Node]) -> "Proxy":
        """Apply a layer that keeps the shape and the dtype."""
        return self.with_node(layer(self.node))

    def channels_last(self) -> Order:
        return (0, *range(2, self.ndim), 1)

    def ending_in(self, *axes: int) -> Order:
        """The node's order, but with these axes last."""
        last = [axis % self.ndim for axis in axes]
        return (*(axis for axis in self.order if axis not in last), *last)

    def permute(self, axes: Ints) -> "Proxy":
        axes = [axis % self.ndim for axis in axes]
        order = tuple(axes.index(axis) for axis in self.order)
        shape = tuple(self.shape[axis] for axis in axes)
        return replace(self, order=order, shape=shape, before_reshape=None)

    def cast(self, dtype: str) -> "Proxy":
        if dtype == self.dtype:
            return self
        with auxiliary():
            return Proxy(op("cast", self.node, dtype=dtype), self.order, self.shape, dtype)

    def reshape(self, shape: Ints) -> "Proxy":
        if (shape := tuple(shape)) == self.shape:
            return self
        source = self.before_reshape or self
        return source if shape == source.shape else _reshape(source, shape)

    def auxiliary_reshape(self, shape: Ints) -> "Proxy":
        with auxiliary():
            return self.reshape(shape)

    def affine(self, scale: Value = None, shift: Value = None, trailing: int = 0) -> "Proxy":
        """`self * scale + shift`, where each of the two lacks this many last axes."""
        x = self
        for function, value in (("multiply", scale), ("add", shift)):
            if value is not None:
                x = elementwise(function, x, value.reshape((*value.shape, *[1] * trailing)))
        return x


def _axis_groups(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """Pairs of the shortest runs of old and of new axes that hold the same values."""
    olds = [axis for axis, size in enumerate(old) if size != 1]
    news = [axis for axis, size in enumerate(new) if size != 1]
    groups = []
    while olds:
        before, after = [olds.pop(0)], [news.pop(0)]
        while gap := math.prod(old[a] for a in before) - math.prod(new[a] for a in after):
            if gap < 0:
                before.append(olds.pop(0))
            else:
                after.append(news.pop(0))
        groups.append((before, after))
    return groups


def _reshape(x: Proxy, shape: Shape) -> Proxy:
    """Each group of axes stays where the node has it, so that channels stay last."""
    if 0 in shape or sum(map(is_batched, shape)) > 1:
        raise TranslationError("on a tensor that is empty, or has the batch on two axes")
    groups = sorted(_axis_groups(x.shape, shape), key=lambda pair: min(map(x.node_axis, pair[0])))
    old_order = [axis for before, _ in groups for axis in before]
    order = [axis for _, after in groups for axis in after]
    ones = [axis for axis, size in enumerate(shape) if size == 1]
    order = sorted(order + ones) if order == sorted(order) else [*order[:-1], *ones, order[-1]]
    if shape and shape[order[0]] == 1:  # the batch goes first, as layers expect
        order.sort(key=lambda axis: shape[axis] == 1 and BATCH in shape)
    if old_order == [axis for axis in x.order if x.shape[axis] != 1]:
        old_order = list(x.order)
    old_order += [axis for axis in x.order if axis not in old_order]
    node = x.to_node(old_order)
    sizes = tuple(shape[axis] for axis in order)
    if len(sizes) > 1 and old_order and sizes[0] == x.shape[old_order[0]] == BATCH:
        node = flatten()(node) if len(sizes) == 2 else reshape(sizes[1:])(node)
    else:
        node = op("reshape", node, shape=tuple(-1 if is_batched(n) else n for n in sizes))
    return Proxy(node, tuple(order), shape, x.dtype, before_reshape=x)


def as_array(value: Value, dtype: str | None = None) -> np.ndarray:
    """A constant in a dtype that JAX has."""
    if is_batched(value):
        raise TranslationError("with the batch size as a number")
    array = to_numpy(value) if torch.is_tensor(value) else np.asarray(value)
    if dtype == FLOAT and not is_floating(array.dtype):
        array = array.astype(np.float64)
    if array.dtype == np.int64:  # beyond 32 bits, a number can only be meant as a bound
        array = array.clip(np.iinfo(np.int32).min, np.iinfo(np.int32).max)
    wanted = array.dtype if dtype in (None, FLOAT) else dtype
    with np.errstate(over="ignore"):
        return array.astype(jax.dtypes.canonicalize_dtype(wanted))


def as_proxy(value: Value, dtype: str | None = None, order: Order | None = None) -> Proxy:
    """With an `order`, the value gains axes in front to have as many; a constant takes that order."""
    shape = (1,) * (len(order or ()) - np.ndim(value)) + tuple(np.shape(value))
    with auxiliary():
        if isinstance(value, Proxy):
            return value.cast(dtype or value.dtype).reshape(shape)
        array = as_array(value, dtype).reshape(shape)
        order = tuple(range(array.ndim)) if order is None else order
        return Proxy(constant(array.transpose(order)), order, shape, dtype_of(array))


def as_leaf(value: Value, axes: Ints | None = None) -> Leaf | None:
    """The value with its axes in this order, if it is a parameter."""
    if not isinstance(value, Proxy) or value.parameter is None:
        return None
    return value.parameter.leaf([value.node_axis(axis) for axis in axes or range(value.ndim)])


def common_order(values: Sequence[Value], ndim: int) -> Order:
    """The order of the largest proxy. Of two as large, one that a layer has reordered leads."""
    plain = tuple(range(ndim))
    leaders = [value for value in values if isinstance(value, Proxy) and value.ndim == ndim]
    if not leaders:
        return plain
    return max(leaders, key=lambda x: (math.prod(x.shape), x.order != plain)).order


def elementwise(function: str, *values: Value, dtype: str | None = None) -> Proxy:
    """One of `OPERATIONS` on values that broadcast, each as `dtype` but for `where`'s condition."""
    conditions = ["bool"] if function == "where" else []
    if dtype is None:
        given = {dtype_of(value) for value in values[len(conditions) :]}
        dtype = FLOAT if FLOAT in given else "int32" if len(given) > 1 else given.pop()
    order = common_order(values, max(map(np.ndim, values)))
    dtypes = conditions + [dtype] * len(values)
    operands = [as_proxy(value, kind, order) for value, kind in zip(values, dtypes, strict=False)]
    if function in ("add", "multiply"):  # surgery takes a layer's first input for the main one
        operands.sort(key=lambda x: not any(map(is_batched, x.shape)))
    shapes = [x.shape for x in operands]
    shape = tuple(min(sizes) and max(sizes) for sizes in zip(*shapes, strict=True))
    nodes = [x.to_node(order) for x in operands]
    if function in _LAYERS and shape in shapes:
        return Proxy(_LAYERS[function](*nodes), order, shape, dtype)
    return Proxy(op(function, *nodes), order, shape, "bool" if function in _PREDICATES else dtype)
