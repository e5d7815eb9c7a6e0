"""Adds nodes to an ONNX graph, each with its dtype and shape."""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx_ir as ir
from jax.typing import ArrayLike, DTypeLike

from nnkit.export.formulas import evaluate

OPSET = 20  # the first with Gelu
Shape = tuple[int, ...]  # of which any may be symbolic
DType = np.dtype[Any]

_ON_SIZES = {"add": "Add", "sub": "Sub", "mul": "Mul", "mod": "Mod", "max": "Max", "min": "Min"}
_SHARED_BYTES = 1024  # smaller constants are stored once for all their uses


class UnsupportedError(Exception):
    """Says what has no translation. The translator adds the layer."""


def onnx_dtype(dtype: DTypeLike) -> DType:
    """The dtype in which the graph computes. Runtimes have few kernels for bfloat16 or float8."""
    if jnp.issubdtype(dtype, jax.dtypes.extended) or jnp.issubdtype(dtype, jnp.complexfloating):
        raise UnsupportedError(f"values of dtype {dtype}")
    if jnp.issubdtype(dtype, jnp.floating) and not np.issubdtype(dtype, np.floating):
        return np.dtype(np.float32)
    return np.dtype(dtype)


def is_fixed(*sizes: int) -> bool:
    return not any(map(jax.export.is_symbolic_dim, sizes))


def dtype_of(value: ir.Value) -> DType:
    assert value.dtype is not None
    return value.dtype.numpy()


def shape_of(value: ir.Value) -> Shape:
    return value.meta["shape"]


class Builder:
    """Constants and sizes go into `root`, where every subgraph sees them; the rest into `graph`."""

    def __init__(self) -> None:
        self.root = ir.Graph([], [], nodes=[], opset_imports={"": OPSET}, name="model")
        self.graph = self.root
        self.prefix = ""  # of the names of new nodes
        self._numbers = itertools.count()
        self._known: dict[Hashable, ir.Value] = {}

    def value(self, shape: Sequence[int], dtype: DTypeLike, name: str | None = None) -> ir.Value:
        sizes = [int(size) if is_fixed(size) else str(size) for size in shape]
        kind = ir.DataType.from_numpy(np.dtype(dtype))
        value = ir.val(name or f"value_{next(self._numbers)}", kind, sizes)
        value.meta["shape"] = tuple(shape)
        return value

    def node(
        self,
        operation: str,
        inputs: Sequence[ir.Value | None],
        outputs: Sequence[ir.Value],
        **attributes: Any,
    ) -> ir.Node:
        name = f"{self.prefix}{operation}_{next(self._numbers)}"
        return ir.node(operation, inputs, attributes, outputs=outputs, graph=self.graph, name=name)

    def add(
        self,
        operation: str,
        inputs: Sequence[ir.Value],
        shape: Sequence[int],
        dtype: DTypeLike | None = None,
        **attributes: Any,
    ) -> ir.Value:
        """The one output of a new node, by default of the first input's dtype."""
        output = self.value(shape, dtype_of(inputs[0]) if dtype is None else dtype)
        self.node(operation, inputs, [output], **attributes)
        return output

    def cast(self, value: ir.Value, dtype: DTypeLike) -> ir.Value:
        if dtype_of(value) == dtype:
            return value
        kind = ir.DataType.from_numpy(np.dtype(dtype))
        return self.add("Cast", [value], shape_of(value), dtype, to=int(kind))

    def constant(self, data: ArrayLike, name: str | None = None) -> ir.Value:
        array = np.asarray(data)
        is_shared = name is None and array.nbytes < _SHARED_BYTES
        key = (array.dtype, array.shape, array.tobytes()) if is_shared else object()
        if key not in self._known:
            value = self.value(array.shape, array.dtype)
            value.meta["leaf"] = name
            value.const_value = ir.Tensor(array, name=value.name)
            self.root.register_initializer(value)
            self._known[key] = value
        return self._known[key]

    @contextmanager
    def within(self, graph: ir.Graph) -> Iterator[None]:
        outer = self.graph
        self.graph = graph
        try:
            yield
        finally:
            self.graph = outer

    def measure(self, value: ir.Value, axis: int) -> ir.Value:
        """The size of an axis at run time, as a vector of one."""
        return self.add("Shape", [value], (1,), np.int64, start=axis, end=axis + 1)

    def define(self, symbol: str, size: ir.Value) -> ir.Value:
        """Give a symbol its value, unless it has one. That is returned."""
        return self._known.setdefault(symbol, size)

    def _leaf(self, leaf: str | int) -> ir.Value:
        return self._known[leaf] if isinstance(leaf, str) else self.sizes([leaf])

    def _combined(self, function: str, first: ir.Value, second: ir.Value) -> ir.Value:
        key = (function, first, second)
        if key in self._known:
            return self._known[key]
        if function == "floordiv":  # ONNX's Div rounds toward zero
            whole = self._combined("sub", first, self._combined("mod", first, second))
            self._known[key] = self.add("Div", [whole, second], (1,))
        else:
            self._known[key] = self.add(_ON_SIZES[function], [first, second], (1,))
        return self._known[key]

    def size(self, formula: object) -> ir.Value:
        """A size or its formula, as a vector of one."""
        with self.within(self.root):
            return evaluate(str(formula), self._leaf, self._combined)

    def sizes(self, sizes: Sequence[int]) -> ir.Value:
        """A vector of int64, worked out at run time where a size is symbolic."""
        if is_fixed(*sizes):
            return self.constant(np.array(sizes, np.int64))
        key = tuple(map(str, sizes))
        if key not in self._known:
            parts = [self.size(size) for size in sizes]
            with self.within(self.root):
                self._known[key] = self.add("Concat", parts, (len(parts),), axis=0)
        return self._known[key]

    def reshape(self, value: ir.Value, shape: Sequence[int]) -> ir.Value:
        if shape_of(value) == tuple(shape):
            return value
        wanted = list(shape)
        symbolic = [axis for axis, size in enumerate(shape) if not is_fixed(size)]
        if len(symbolic) == 1 and 0 not in shape:
            wanted[symbolic[0]] = -1
        return self.add("Reshape", [value, self.sizes(wanted)], shape, allowzero=int(0 in shape))
