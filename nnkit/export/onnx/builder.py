"""Builds an ONNX graph, in which every value has its dtype and shape.

A `LazyTensor` puts off transposes and broadcasts until an operator needs them. So the transposes
around channels-first convolutions cancel, and no mask or bias is expanded.
"""

import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import onnx_ir as ir
from jax.typing import ArrayLike, DTypeLike

from nnkit.export.symbolic import evaluate
from nnkit.functional.arrays import is_static

OPSET = 20  # the first with Gelu
Shape = tuple[int, ...]  # of which any may be symbolic
DType = np.dtype[Any]
Inputs = Sequence[ir.Value | None]  # of a node; None leaves an optional one out

_SHARED_BYTES = 1024  # smaller constants are stored once for all their uses


class ValueType(NamedTuple):
    shape: Shape
    dtype: DType


class NoRuleError(Exception):
    """Names what ONNX cannot express. The translator adds the layer, and raises it for the user."""


def onnx_dtype(dtype: DTypeLike) -> DType:
    """The dtype in which the graph computes. Runtimes have few kernels for bfloat16 or float8."""
    if jnp.issubdtype(dtype, jax.dtypes.extended) or jnp.issubdtype(dtype, jnp.complexfloating):
        raise NoRuleError(f"values of dtype {dtype}")
    if jnp.issubdtype(dtype, jnp.floating) and not np.issubdtype(dtype, np.floating):
        return np.dtype(np.float32)
    return np.dtype(dtype)


def compute_dtype(dtype: DType) -> DType:
    """A wider dtype for bools and for short or unsigned integers, for which runtimes lack kernels."""
    if dtype.kind in "biu" and dtype.itemsize < 4:
        return np.dtype(np.int32)
    return np.dtype(np.int64) if dtype == np.uint32 else dtype


def dtype_of(value: ir.Value) -> DType:
    assert value.dtype is not None
    return value.dtype.numpy()


def shape_of(value: ir.Value) -> Shape:
    return value.meta["shape"]


@dataclass(frozen=True)
class LazyTensor:
    """An array of `shape`, of which axis `axes[i]` is axis `i` of `value`. The rest is broadcast."""

    value: ir.Value
    shape: Shape
    axes: tuple[int, ...]

    @staticmethod
    def of(value: ir.Value, axes: Sequence[int] | None = None) -> "LazyTensor":
        """A value with nothing broadcast, whose axes are in order or stand for `axes`."""
        stored = shape_of(value)
        axes = tuple(range(len(stored)) if axes is None else axes)
        return LazyTensor(value, tuple(stored[axes.index(axis)] for axis in sorted(axes)), axes)

    @property
    def dtype(self) -> DType:
        return dtype_of(self.value)

    @property
    def order(self) -> tuple[int, ...]:
        """The order of all its axes in which `materialize` needs no transpose."""
        return self.axes if len(self.axes) == len(self.shape) else tuple(range(len(self.shape)))

    @property
    def scalar(self) -> float | None:
        """Its value, if it is a single constant."""
        held = self.value.const_value
        return held.numpy().item() if held is not None and held.size == 1 else None

    def broadcast_in_dim(self, shape: Sequence[int], new_axes: Sequence[int]) -> "LazyTensor":
        """Broadcast and transpose to `shape`, with its axis `i` at `new_axes[i]`. Adds no node."""
        return LazyTensor(self.value, tuple(shape), tuple(new_axes[axis] for axis in self.axes))


class Builder:
    """Adds nodes to `graph`, but constants and sizes to `root`, where every subgraph sees them."""

    def __init__(self) -> None:
        self.root = ir.Graph([], [], nodes=[], opset_imports={"": OPSET}, name="model")
        self.graph = self.root
        self.prefix = ""  # of the names of new nodes
        self._numbers = itertools.count()
        self._cache: dict[Hashable, ir.Value] = {}

    def value(self, shape: Sequence[int], dtype: DTypeLike, name: str | None = None) -> ir.Value:
        sizes = [int(size) if is_static(size) else str(size) for size in shape]
        kind = ir.DataType.from_numpy(np.dtype(dtype))
        value = ir.val(name or f"value_{next(self._numbers)}", kind, sizes)
        value.meta["shape"] = tuple(shape)
        return value

    def node(
        self, op_type: str, inputs: Inputs, types: Iterable[ValueType], **attributes: Any
    ) -> list[ir.Value]:
        """Add a node, and return its outputs, which have these `types`."""
        outputs = [self.value(*output) for output in types]
        name = f"{self.prefix}{op_type}_{next(self._numbers)}"
        ir.node(op_type, inputs, attributes, outputs=outputs, graph=self.graph, name=name)
        return outputs

    def add(
        self,
        op_type: str,
        inputs: Sequence[ir.Value],
        shape: Sequence[int],
        dtype: DTypeLike | None = None,
        **attributes: Any,
    ) -> ir.Value:
        """Add a node with one output, by default of the first input's dtype."""
        output = ValueType(tuple(shape), dtype_of(inputs[0]) if dtype is None else np.dtype(dtype))
        return self.node(op_type, inputs, [output], **attributes)[0]

    def cast(self, value: ir.Value, dtype: DTypeLike) -> ir.Value:
        if dtype_of(value) == dtype:
            return value
        kind = ir.DataType.from_numpy(np.dtype(dtype))
        return self.add("Cast", [value], shape_of(value), dtype, to=int(kind))

    def initializer(self, data: ArrayLike, name: str | None = None) -> ir.Value:
        """A constant that the file stores. `name` is the path of the leaf that it holds, if any."""
        array = np.asarray(data)
        is_shared = name is None and array.nbytes < _SHARED_BYTES
        key = (array.dtype, array.shape, array.tobytes()) if is_shared else object()
        if key not in self._cache:
            value = self.value(array.shape, array.dtype)
            value.meta["leaf"] = name
            value.const_value = ir.Tensor(array, name=value.name)
            self.root.register_initializer(value)
            self._cache[key] = value
        return self._cache[key]

    @contextmanager
    def within(self, graph: ir.Graph) -> Iterator[None]:
        outer = self.graph
        self.graph = graph
        try:
            yield
        finally:
            self.graph = outer

    def define(self, symbol: str, size: ir.Value) -> ir.Value:
        """Give a symbol its size at run time, unless it has one. Return the size that it has."""
        return self._cache.setdefault(symbol, size)

    def _size_leaf(self, leaf: str | int) -> ir.Value:
        return self._cache[leaf] if isinstance(leaf, str) else self.sizes([leaf])

    def _size_operation(self, function: str, first: ir.Value, second: ir.Value) -> ir.Value:
        key = (function, first, second)
        if key in self._cache:
            return self._cache[key]
        if function == "floordiv":  # ONNX's Div rounds toward zero
            remainder = self._size_operation("mod", first, second)
            multiple = self._size_operation("sub", first, remainder)
            self._cache[key] = self.add("Div", [multiple, second], (1,))
        else:
            self._cache[key] = self.add(function.title(), [first, second], (1,))
        return self._cache[key]

    def size(self, formula: object) -> ir.Value:
        """A size or its formula, as a vector of one."""
        with self.within(self.root):
            return evaluate(str(formula), self._size_leaf, self._size_operation)

    def sizes(self, sizes: Sequence[int]) -> ir.Value:
        """A vector of int64, worked out at run time where a size is symbolic."""
        if is_static(*sizes):
            return self.initializer(np.array(sizes, np.int64))
        key = tuple(map(str, sizes))
        if key not in self._cache:
            parts = [self.size(size) for size in sizes]
            with self.within(self.root):
                self._cache[key] = self.add("Concat", parts, (len(parts),), axis=0)
        return self._cache[key]

    def reshape(self, value: ir.Value, shape: Sequence[int]) -> ir.Value:
        if shape_of(value) == tuple(shape):
            return value
        wanted = list(shape)
        symbolic = [axis for axis, size in enumerate(shape) if not is_static(size)]
        if len(symbolic) == 1 and 0 not in shape:
            wanted[symbolic[0]] = -1
        return self.add("Reshape", [value, self.sizes(wanted)], shape, allowzero=int(0 in shape))

    def convert(self, tensor: LazyTensor, dtype: DType | None = None) -> LazyTensor:
        """Cast a tensor, by default to the `compute_dtype` of its own."""
        dtype = compute_dtype(tensor.dtype) if dtype is None else dtype
        return replace(tensor, value=self.cast(tensor.value, dtype))

    def _with_axes(self, tensor: LazyTensor, order: Sequence[int]) -> ir.Value:
        """A value with the axes of `order`, of size 1 where the tensor is broadcast."""
        value = tensor.value
        present = [axis for axis in order if axis in tensor.axes]
        sizes = dict(zip(tensor.axes, shape_of(value), strict=True))
        shape = [sizes.get(axis, 1) for axis in order]
        if tuple(present) != tensor.axes:
            permutation = [tensor.axes.index(axis) for axis in present]
            value = self.add("Transpose", [value], [sizes[a] for a in present], perm=permutation)
        if absent := [place for place, axis in enumerate(order) if axis not in tensor.axes]:
            value = self.add("Unsqueeze", [value, self.sizes(absent)], shape)
        return value

    def materialize(self, tensor: LazyTensor, order: Sequence[int] | None = None) -> ir.Value:
        """Carry out the transpose and the broadcast. The axes are in their own order or in `order`."""
        order = range(len(tensor.shape)) if order is None else order
        shape = tuple(tensor.shape[axis] for axis in order)
        if 0 in shape:  # ONNX Runtime mistakes an Expand to no elements for one that does nothing
            empty = self.add("ConstantOfShape", [self.sizes(shape)], shape, np.float32)
            return self.cast(empty, tensor.dtype)
        value = self._with_axes(tensor, order)
        if shape_of(value) == shape:
            return value
        return self.add("Expand", [value, self.sizes(shape)], shape)

    def elementwise(
        self, op_type: str, operands: Sequence[LazyTensor], shape: Shape, dtype: DType
    ) -> LazyTensor:
        """Add an elementwise node, in the layout of its largest operand."""
        order = max(operands, key=lambda x: sum(size != 1 for size in shape_of(x.value))).axes
        present = {axis for operand in operands for axis in operand.axes}
        if present != set(order):
            order = tuple(sorted(present))
        values = []
        sizes = dict.fromkeys(order, 1)
        for operand in operands:
            # ONNX supplies leading axes itself.
            first = min((order.index(axis) for axis in operand.axes), default=len(order))
            values.append(self._with_axes(operand, order[first:]))
            stored = zip(operand.axes, shape_of(operand.value), strict=True)
            sizes |= {axis: size for axis, size in stored if size != 1}
        return LazyTensor(self.add(op_type, values, list(sizes.values()), dtype), shape, order)
