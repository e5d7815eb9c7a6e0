"""Writes a model as ONNX: traces it, translates it, folds its constants, and saves the files."""

import glob
import math
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path

import jax
import numpy as np
import onnx_ir as ir
from jax.extend.core import ClosedJaxpr
from onnx.reference import ReferenceEvaluator
from onnx_ir.passes import common

from nnkit.compiler.inputs import Shapes
from nnkit.compiler.layer_scopes import LayerScopes
from nnkit.compiler.programs import Program
from nnkit.compiler.state import ModelState, all_leaves, from_leaves
from nnkit.errors import file_errors, warn
from nnkit.export.free_sizes import check_reshapes, trace_with_free_sizes
from nnkit.export.onnx.builder import OPSET, Builder, LazyTensor, dtype_of, onnx_dtype, shape_of
from nnkit.export.onnx.rules import RULES
from nnkit.export.onnx.rules.standard import trace_kernel
from nnkit.export.onnx.translator import Translator
from nnkit.export.symbolic import Bound
from nnkit.functional.arrays import is_static
from nnkit.functional.kernels.variants import intercept_kernels
from nnkit.graph.graph import Graph
from nnkit.storage.container import atomically, flush

MAX_BYTES = 2**31 - 2**26  # of the weights in the model's own file, whose format ends at 2 GiB
_IR_VERSION = 9
_TOKEN_DIGITS = 16
_FOLDABLE = """
    Add Cast Concat Equal Expand Gather Less Max Min Mul Not Range Reshape Slice Squeeze Sub
    Transpose Unsqueeze Where
""".split()
_FOLDING_ALLOWANCE = 4096  # the bytes by which folding may grow a constant that is no weight


def write(path: Path, program: Program, state: ModelState, x: object) -> None:
    _save(path, _translate(program, state, x))


def _translate(program: Program, state: ModelState, x: object) -> ir.Model:
    leaves = all_leaves(state)
    arrays = [array for _, array in leaves.values()]
    scopes = LayerScopes()

    def forward(weights: list[jax.Array], data: dict[str, jax.Array]) -> object:
        pairs = zip(leaves.items(), weights, strict=True)
        given = {path: (group, weight) for (path, (group, _)), weight in pairs}
        traced_state = from_leaves(given, state.frozen_buffers)
        return program.apply(traced_state, data, False, observer=scopes).outputs

    def trace(shapes: Shapes) -> tuple[ClosedJaxpr, object]:
        with intercept_kernels(trace_kernel):
            jaxpr, outputs = jax.make_jaxpr(forward, return_shape=True)(arrays, shapes)
        check_reshapes(jaxpr.jaxpr)
        return jaxpr, outputs

    traced = trace_with_free_sizes(program, state, x, trace)
    jaxpr, outputs = traced.result
    translator = Translator(RULES, scopes)
    declared = {name: traced.shapes[name] for name in program.inputs.specs if name in traced.shapes}
    inputs = _add_inputs(translator, declared, traced.bounds)
    weights = [
        translator.constant(array, onnx_dtype(like.dtype), path)
        for path, array, like in zip(leaves, arrays, jaxpr.in_avals, strict=False)
    ]
    results = translator.run(jaxpr, [*weights, *jax.tree.leaves(inputs)])
    _add_outputs(translator, _output_names(program.written, outputs), results)
    model = ir.Model(translator.root, ir_version=_IR_VERSION, producer_name="nnkit")
    _simplify(model)
    return model


def _assert_sizes(
    builder: Builder, value: ir.Value, violations: Mapping[str, ir.Value]
) -> ir.Value:
    """`value`, passed through nodes that fail at run time if a violation is true.

    ONNX cannot assert, and runtimes let sizes of one name differ. So a violation is made an index
    out of range, in a node whose name the runtime then reports.
    """
    if not violations:
        return value
    shape = builder.add("Shape", [value], (len(shape_of(value)),), np.int64)
    for condition, violated in violations.items():
        zero = builder.add("Gather", [builder.sizes([0]), builder.cast(violated, np.int64)], (1,))
        builder.graph[-1].name = f"the model needs {condition}"
        shape = builder.add("Add", [shape, zero], shape_of(shape))
    return builder.add("Reshape", [value, shape], shape_of(value))


def _add_inputs(builder: Builder, shapes: Shapes, bounds: Sequence[Bound]) -> dict[str, LazyTensor]:
    """Declare the inputs, with checks that their free sizes agree and keep within `bounds`."""
    values = {}
    violations = {}
    for name, array in shapes.items():
        value = builder.value(array.shape, onnx_dtype(array.dtype), name)
        builder.root.inputs.append(value)
        values[name] = value
        for axis, symbol in enumerate(array.shape):
            if is_static(symbol):
                continue
            size = builder.add("Shape", [value], (1,), np.int64, start=axis, end=axis + 1)
            if (first := builder.define(str(symbol), size)) is not size:
                is_equal = builder.add("Equal", [size, first], (1,), bool)
                condition = f"axis {axis} of {name} to have the size {symbol}"
                violations[condition] = builder.add("Not", [is_equal], (1,))
    for bound in bounds:
        violations[str(bound)] = builder.add("Greater", list(map(builder.size, bound)), (1,), bool)
    return {
        name: LazyTensor.of(_assert_sizes(builder, value, violations) if shape_of(value) else value)
        for name, value in values.items()
    }


def _output_names(graph: Graph, outputs: object) -> list[str]:
    """Name the outputs by a dict's keys, or else by their layers. Parts follow after dots."""
    names = []
    paths = jax.tree.leaves_with_path(jax.tree.unflatten(graph.structure, graph.outputs))
    values = jax.tree.structure(graph.model).flatten_up_to(outputs)  # type: ignore[attr-defined]
    for (path, step), value in zip(paths, values, strict=True):
        has_key = any(isinstance(key, jax.tree_util.DictKey) for key in path)
        stem = jax.tree_util.keystr(path, simple=True, separator=".") if has_key else step.name
        for inner_path, _ in jax.tree.leaves_with_path(value):
            part = jax.tree_util.keystr(inner_path, simple=True, separator=".")
            names.append(f"{stem}.{part}" if part else stem)
    return names


def _add_outputs(builder: Builder, names: Sequence[str], tensors: Sequence[LazyTensor]) -> None:
    taken = {value.name for value in builder.root.inputs}
    for wanted, tensor in zip(names, tensors, strict=True):
        name = wanted
        while name in taken or not name or (name != wanted and name in names):
            name += "_output"
        if name != wanted:
            warn(f"In ONNX no two values share a name, so the output {wanted!r} is {name!r}.")
        taken.add(name)
        output = builder.add("Identity", [builder.materialize(tensor)], tensor.shape)
        output.name = name
        builder.root.outputs.append(output)


def _fold(model: ir.Model, node: ir.Node) -> None:
    """Replace a node of constants by its result, which stores each weight as its reader needs it.

    A node stays if the file would grow, as where int8 becomes float or a tied weight has two uses.
    """
    (output,) = node.outputs
    arrays = {x: x.const_value.numpy() for x in node.inputs if x and x.const_value is not None}
    if len(arrays) != len(set(node.inputs)) or not is_static(*shape_of(output)):
        return
    unshared = [value for value in arrays if value.consumers() == (node,)]
    leaf = next(filter(None, (value.meta.get("leaf") for value in arrays)), None)
    budget = sum(arrays[value].nbytes for value in unshared) + (0 if leaf else _FOLDING_ALLOWANCE)
    if math.prod(shape_of(output)) * dtype_of(output).itemsize > budget:
        return
    evaluator = ReferenceEvaluator(ir.to_proto(node), opsets={"": OPSET})
    with np.errstate(all="ignore"):
        (result,) = evaluator.run(None, {str(value.name): arrays[value] for value in arrays})
    array = np.asarray(result, dtype_of(output))
    folded = ir.val(output.name, type=output.type, shape=output.shape)
    folded.const_value = ir.Tensor(array, name=output.name)
    folded.meta.update(shape=array.shape, leaf=leaf)
    output.replace_all_uses_with(folded)
    model.graph.register_initializer(folded)
    assert node.graph is not None
    node.graph.remove(node, safe=True)
    for value in unshared:
        del model.graph.initializers[str(value.name)]


def _simplify(model: ir.Model) -> None:
    """Drop unused and repeated nodes, fold constants, and name each weight after its leaf."""
    common.RemoveUnusedNodesPass()(model)
    common.CommonSubexpressionEliminationPass()(model)
    for node in list(model.graph.all_nodes()):
        if node.op_type in _FOLDABLE:
            _fold(model, node)
    common.RemoveUnusedNodesPass()(model)
    taken = {value.name for value in (*model.graph.inputs, *model.graph.outputs)}
    for value in list(model.graph.initializers.values()):
        if (leaf := value.meta.get("leaf")) and leaf not in taken:
            value.name = leaf
            taken.add(leaf)
    common.NameFixPass()(model)


def _remove_unused_data(target: Path) -> None:
    """Remove the external data of an earlier export to this path, or of one that failed."""
    pattern = f"{glob.escape(target.name)}.{'[0-9a-f]' * _TOKEN_DIGITS}.data"
    with file_errors("remove the old data of", target):
        if files := list(target.parent.glob(pattern)):
            content = target.read_bytes() if target.is_file() else b""
            for file in files:
                if file.name.encode() not in content:
                    file.unlink(missing_ok=True)


def _save(path: Path, model: ir.Model) -> None:
    """Save atomically. External data gets a new name each time, so the old model stays intact."""
    constants = [value.const_value for value in model.graph.initializers.values()]
    is_large = sum(tensor.nbytes for tensor in constants if tensor is not None) > MAX_BYTES
    target = path.resolve()
    data = f"{target.name}.{secrets.token_hex(_TOKEN_DIGITS // 2)}.data"
    try:
        with atomically(path) as draft:
            ir.save(model, draft, format="protobuf", external_data=data if is_large else None)
            if is_large:
                flush(draft.with_name(data))
                draft.with_name(data).replace(target.with_name(data))
    finally:
        _remove_unused_data(target)
