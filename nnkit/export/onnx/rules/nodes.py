"""Rules that are written in JAX, from simpler operations and from ONNX's own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
import onnx_ir as ir
from jax import Array
from jax.extend.core import Primitive

from nnkit.export.onnx.builder import Shape, dtype_of
from nnkit.export.onnx.tensors import Tensor, computable, whole
from nnkit.export.onnx.translator import Operation, Rule, Translator

# An array; or sizes, which become a vector of int64; or None, for an input that is left out.
Input = Array | Shape | None

_ON_ANY_DTYPE = ("Gather", "GatherElements", "Slice", "Tile")
_GIVE_INDICES = ("ArgMax", "ArgMin", "TopK")  # as their last output


def in_jax(function: Callable[..., object]) -> Rule:
    """The rule that `function(*operands, **params)` computes."""
    return lambda translator, operation: translator.call(
        partial(function, **operation.params), operation.operands
    )


@dataclass(frozen=True, eq=False)
class _Node:
    operation: str
    others: dict[int, Shape | None]  # the inputs that are no arrays, by place
    results: Sequence[jax.ShapeDtypeStruct]
    attributes: dict[str, Any]


_node = Primitive("onnx_node")
_node.multiple_results = True
_node.def_abstract_eval(
    lambda *_, node: [jax.core.ShapedArray(like.shape, like.dtype) for like in node.results]
)


def nodes(
    operation: str,
    inputs: Sequence[Input],
    results: Sequence[jax.ShapeDtypeStruct],
    **attributes: Any,
) -> list[Array]:
    """The outputs of one ONNX node."""
    others = {at: given for at, given in enumerate(inputs) if isinstance(given, tuple | None)}
    arrays = [given for at, given in enumerate(inputs) if at not in others]
    return _node.bind(*arrays, node=_Node(operation, others, results, attributes))


def node(
    operation: str, x: Array, *others: Input, shape: Sequence[int] | None = None, **attributes: Any
) -> Array:
    """The one output of an ONNX node, with the dtype of `x` and by default its shape."""
    like = jax.ShapeDtypeStruct(x.shape if shape is None else shape, x.dtype)
    return nodes(operation, [x, *others], [like], **attributes)[0]


def _emit(translator: Translator, operation: Operation) -> list[Tensor]:
    builder = translator.builder
    spec: _Node = operation.params["node"]
    values = [whole(builder, operand) for operand in operation.operands]
    if spec.operation not in _ON_ANY_DTYPE:
        values = [builder.cast(value, computable(dtype_of(value))) for value in values]
    dtypes = [dtype_of(values[0])] * len(operation.results)
    if spec.operation in _GIVE_INDICES:
        dtypes[-1] = np.dtype(np.int64)
    inputs: list[ir.Value | None] = list(values)
    for place, sizes in spec.others.items():
        inputs.insert(place, None if sizes is None else builder.sizes(sizes))
    shapes = [result.shape for result in operation.results]
    outputs = list(map(builder.value, shapes, dtypes))
    builder.node(spec.operation, inputs, outputs, **spec.attributes)
    return [Tensor.of(output) for output in outputs]


RULES: dict[str, Rule] = {_node.name: _emit}
