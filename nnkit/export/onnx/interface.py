"""What a runtime sees of a model: its named inputs and outputs, and the sizes that it takes."""

from collections.abc import Mapping, Sequence

import jax
import numpy as np
import onnx_ir as ir

from nnkit.compiler.inputs import Shapes
from nnkit.errors import warn
from nnkit.export.formulas import Bound
from nnkit.export.onnx.builder import Builder, is_fixed, onnx_dtype, shape_of
from nnkit.export.onnx.tensors import Tensor, whole
from nnkit.graph.analysis import Graph


def _checked(builder: Builder, value: ir.Value, faults: Mapping[str, ir.Value]) -> ir.Value:
    """`value`, once no fault is true.

    ONNX cannot assert, and runtimes let sizes of one name differ. So a fault is made an index out
    of range, in a node whose name the runtime then reports.
    """
    if not faults:
        return value
    shape = builder.add("Shape", [value], (len(shape_of(value)),), np.int64)
    for condition, fault in faults.items():
        zero = builder.value((1,), np.int64)
        check = builder.node("Gather", [builder.sizes([0]), builder.cast(fault, np.int64)], [zero])
        check.name = f"the model needs {condition}"
        shape = builder.add("Add", [shape, zero], shape_of(shape))
    return builder.add("Reshape", [value, shape], shape_of(value))


def add_inputs(builder: Builder, shapes: Shapes, bounds: Sequence[Bound]) -> dict[str, Tensor]:
    values = {}
    faults = {}
    for name, array in shapes.items():
        value = builder.value(array.shape, onnx_dtype(array.dtype), name)
        builder.root.inputs.append(value)
        values[name] = value
        for axis, symbol in enumerate(array.shape):
            if is_fixed(symbol):
                continue
            size = builder.measure(value, axis)
            if (first := builder.define(str(symbol), size)) is not size:
                is_equal = builder.add("Equal", [size, first], (1,), bool)
                condition = f"axis {axis} of {name} to have the size {symbol}"
                faults[condition] = builder.add("Not", [is_equal], (1,))
    for bound in bounds:
        faults[str(bound)] = builder.add("Greater", list(map(builder.size, bound)), (1,), bool)
    return {
        name: Tensor.of(_checked(builder, value, faults) if shape_of(value) else value)
        for name, value in values.items()
    }


def output_names(graph: Graph, outputs: object) -> list[str]:
    """A dict's keys; without one, the layers' names. Parts of either follow after dots."""
    names = []
    places = jax.tree.leaves_with_path(jax.tree.unflatten(graph.structure, graph.outputs))
    values = jax.tree.structure(graph.model).flatten_up_to(outputs)  # type: ignore[attr-defined]
    for (place, step), value in zip(places, values, strict=True):
        has_key = any(isinstance(key, jax.tree_util.DictKey) for key in place)
        stem = jax.tree_util.keystr(place, simple=True, separator=".") if has_key else step.name
        for within, _ in jax.tree.leaves_with_path(value):
            part = jax.tree_util.keystr(within, simple=True, separator=".")
            names.append(f"{stem}.{part}" if part else stem)
    return names


def add_outputs(builder: Builder, names: Sequence[str], tensors: Sequence[Tensor]) -> None:
    taken = {value.name for value in builder.root.inputs}
    for wanted, tensor in zip(names, tensors, strict=True):
        name = wanted
        while name in taken or not name or (name != wanted and name in names):
            name += "_output"
        if name != wanted:
            warn(f"In ONNX no two values share a name, so the output {wanted!r} is {name!r}.")
        taken.add(name)
        output = builder.value(tensor.shape, tensor.dtype, name)
        builder.node("Identity", [whole(builder, tensor)], [output])
        builder.root.outputs.append(output)
