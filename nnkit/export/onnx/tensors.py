"""Values whose transposes and broadcasts are put off until an operation needs them.

So the transposes around channels-first convolutions cancel, and no mask or bias is copied out.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from nnkit.export.onnx.builder import Builder, DType, Shape, dtype_of, shape_of


@dataclass(frozen=True)
class Tensor:
    """An array of `shape`, of which axis `axes[i]` is axis `i` of `value`. The rest is broadcast."""

    value: ir.Value
    shape: Shape
    axes: tuple[int, ...]

    @staticmethod
    def of(value: ir.Value, axes: Sequence[int] | None = None) -> "Tensor":
        """All of a value, whose axes are in order or stand for `axes`."""
        stored = shape_of(value)
        axes = tuple(range(len(stored)) if axes is None else axes)
        return Tensor(value, tuple(stored[axes.index(axis)] for axis in sorted(axes)), axes)

    @property
    def dtype(self) -> DType:
        return dtype_of(self.value)

    @property
    def order(self) -> tuple[int, ...]:
        """The order of all its axes that takes no transpose."""
        return self.axes if len(self.axes) == len(self.shape) else tuple(range(len(self.shape)))

    @property
    def number(self) -> float | None:
        """What it holds, if that is one constant."""
        held = self.value.const_value
        return held.numpy().item() if held is not None and held.size == 1 else None

    def moved(self, shape: Sequence[int], places: Sequence[int]) -> "Tensor":
        """Broadcast to `shape`, with its axis `i` at `places[i]`."""
        return Tensor(self.value, tuple(shape), tuple(places[axis] for axis in self.axes))


def cast(builder: Builder, tensor: Tensor, dtype: DType) -> Tensor:
    return replace(tensor, value=builder.cast(tensor.value, dtype))


def computable(dtype: DType) -> DType:
    """Runtimes have few kernels for bools, and for short or unsigned integers."""
    if dtype.kind in "biu" and dtype.itemsize < 4:
        return np.dtype(np.int32)
    return np.dtype(np.int64) if dtype == np.uint32 else dtype


def lined_up(builder: Builder, tensor: Tensor, order: Sequence[int]) -> ir.Value:
    """A value with the axes of `order`, of size 1 where the tensor is broadcast."""
    value = tensor.value
    present = [axis for axis in order if axis in tensor.axes]
    sizes = dict(zip(tensor.axes, shape_of(value), strict=True))
    shape = [sizes.get(axis, 1) for axis in order]
    if tuple(present) != tensor.axes:
        permutation = [tensor.axes.index(axis) for axis in present]
        value = builder.add(
            "Transpose", [value], [sizes[axis] for axis in present], perm=permutation
        )
    if absent := [place for place, axis in enumerate(order) if axis not in tensor.axes]:
        value = builder.add("Unsqueeze", [value, builder.sizes(absent)], shape)
    return value


def whole(builder: Builder, tensor: Tensor, order: Sequence[int] | None = None) -> ir.Value:
    """A value with every element, whose axes are in their own order or in `order`."""
    order = range(len(tensor.shape)) if order is None else order
    shape = tuple(tensor.shape[axis] for axis in order)
    if 0 in shape:  # ONNX Runtime mistakes an Expand to no elements for one that does nothing
        empty = builder.add("ConstantOfShape", [builder.sizes(shape)], shape, np.float32)
        return builder.cast(empty, tensor.dtype)
    value = lined_up(builder, tensor, order)
    if shape_of(value) == shape:
        return value
    return builder.add("Expand", [value, builder.sizes(shape)], shape)


def _extent(tensor: Tensor) -> int:
    return sum(size != 1 for size in shape_of(tensor.value))


def broadcast(
    builder: Builder, operation: str, operands: Sequence[Tensor], shape: Shape, dtype: DType
) -> Tensor:
    """An elementwise operation, in the layout of its largest operand."""
    order = max(operands, key=_extent).axes
    present = {axis for operand in operands for axis in operand.axes}
    if present != set(order):
        order = tuple(sorted(present))
    values = []
    sizes = dict.fromkeys(order, 1)
    for operand in operands:
        # ONNX supplies leading axes itself.
        first = min((order.index(axis) for axis in operand.axes), default=len(order))
        values.append(lined_up(builder, operand, order[first:]))
        stored = zip(operand.axes, shape_of(operand.value), strict=True)
        sizes |= {axis: size for axis, size in stored if size != 1}
    return Tensor(builder.add(operation, values, list(sizes.values()), dtype), shape, order)
