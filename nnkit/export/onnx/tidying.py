"""Makes a translated graph smaller, and stores each weight as its node reads it."""

import math

import numpy as np
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator
from onnx_ir.passes import common

from nnkit.export.onnx.builder import OPSET, dtype_of, is_fixed, shape_of

_FOLDED = """
    Add Cast Concat Equal Expand Gather Less Max Min Mul Not Range Reshape Slice Squeeze Sub
    Transpose Unsqueeze Where
""".split()
_FEW_BYTES = 4096  # what other constants than weights may add


def _array(value: ir.Value | None) -> np.ndarray | None:
    return None if value is None or value.const_value is None else value.const_value.numpy()


def _store(model: ir.Model, value: ir.Value, array: np.ndarray, leaf: str | None) -> None:
    stored = ir.val(value.name, type=value.type, shape=value.shape)
    stored.const_value = ir.Tensor(array, name=value.name)
    stored.meta.update(shape=array.shape, leaf=leaf)
    value.replace_all_uses_with(stored)
    model.graph.register_initializer(stored)


def _fold(model: ir.Model, node: ir.Node) -> None:
    """Work out a node of constants, unless the file would grow: by int8 made float, or by a tie."""
    arrays = {value: array for value in node.inputs if (array := _array(value)) is not None}
    (output,) = node.outputs
    if len(arrays) != len(set(node.inputs)) or not is_fixed(*shape_of(output)):
        return
    spent = [value for value in arrays if value and value.consumers() == (node,)]
    freed = sum(arrays[value].nbytes for value in spent)
    leaf = next(filter(None, (value.meta.get("leaf") for value in arrays if value)), None)
    if math.prod(shape_of(output)) * dtype_of(output).itemsize > freed + (
        0 if leaf else _FEW_BYTES
    ):
        return
    evaluator = ReferenceEvaluator(ir.to_proto(node), opsets={"": OPSET})
    with np.errstate(all="ignore"):
        (result,) = evaluator.run(
            None, {str(value.name): arrays[value] for value in arrays if value}
        )
    _store(model, output, np.asarray(result, dtype_of(output)), leaf)
    assert node.graph is not None
    node.graph.remove(node, safe=True)
    for value in spent:
        del model.graph.initializers[str(value.name)]


def tidy(model: ir.Model) -> None:
    common.RemoveUnusedNodesPass()(model)
    common.CommonSubexpressionEliminationPass()(model)
    for node in list(model.graph.all_nodes()):
        if node.op_type in _FOLDED:
            _fold(model, node)
    common.RemoveUnusedNodesPass()(model)
    taken = {value.name for value in (*model.graph.inputs, *model.graph.outputs)}
    for value in list(model.graph.initializers.values()):
        if (leaf := value.meta.get("leaf")) and leaf not in taken:
            value.name = leaf
            taken.add(leaf)
    common.NameFixPass()(model)
