"""Traces a model, translates it, and writes the files."""

import glob
import secrets
from pathlib import Path

import jax
import onnx_ir as ir
from jax.extend.core import ClosedJaxpr

from nnkit.compiler.inputs import Shapes
from nnkit.compiler.programs import Program
from nnkit.compiler.state import ModelState, all_leaves, from_leaves
from nnkit.errors import file_errors
from nnkit.export.onnx.builder import Builder, onnx_dtype
from nnkit.export.onnx.interface import add_inputs, add_outputs, output_names
from nnkit.export.onnx.rules.table import RULES
from nnkit.export.onnx.tidying import tidy
from nnkit.export.onnx.translator import Scopes, Translator
from nnkit.export.search import check_reshapes
from nnkit.export.sizes import freest
from nnkit.functional.kernels.standard import portably
from nnkit.storage.container import atomically, flush

MAX_BYTES = 2**31 - 2**26  # of the weights in the model's own file, whose format ends at 2 GiB
_IR_VERSION = 9
_TOKEN_DIGITS = 16


def _translated(program: Program, state: ModelState, x: object) -> ir.Model:
    leaves = all_leaves(state)
    arrays = [array for _, array in leaves.values()]
    scopes = Scopes()

    def forward(weights: list[jax.Array], data: dict[str, jax.Array]) -> object:
        pairs = zip(leaves.items(), weights, strict=True)
        given = {path: (group, weight) for (path, (group, _)), weight in pairs}
        traced_state = from_leaves(given, state.frozen_buffers)
        return program.apply(traced_state, data, False, observer=scopes).outputs

    def trace(shapes: Shapes) -> tuple[ClosedJaxpr, object]:
        with portably():
            jaxpr, outputs = jax.make_jaxpr(forward, return_shape=True)(arrays, shapes)
        check_reshapes(jaxpr.jaxpr)
        return jaxpr, outputs

    traced = freest(program, state, x, trace)
    jaxpr, outputs = traced.result
    builder = Builder()
    translator = Translator(builder, RULES, scopes)
    declared = {name: traced.shapes[name] for name in program.inputs.specs if name in traced.shapes}
    inputs = add_inputs(builder, declared, traced.bounds)
    weights = [
        translator.constant(array, onnx_dtype(like.dtype), path)
        for path, array, like in zip(leaves, arrays, jaxpr.in_avals, strict=False)
    ]
    results = translator.run(jaxpr, [*weights, *jax.tree.leaves(inputs)])
    add_outputs(builder, output_names(program.written, outputs), results)
    model = ir.Model(builder.root, ir_version=_IR_VERSION, producer_name="nnkit")
    tidy(model)
    return model


def _remove_unused_data(target: Path) -> None:
    """That of an earlier export to this path, or of one that failed."""
    pattern = f"{glob.escape(target.name)}.{'[0-9a-f]' * _TOKEN_DIGITS}.data"
    with file_errors("remove the old data of", target):
        if files := list(target.parent.glob(pattern)):
            content = target.read_bytes() if target.is_file() else b""
            for file in files:
                if file.name.encode() not in content:
                    file.unlink(missing_ok=True)


def _save(path: Path, model: ir.Model) -> None:
    """External data gets a new name each time, so the old model is whole until the new one is."""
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


def write(path: Path, program: Program, state: ModelState, x: object) -> None:
    _save(path, _translated(program, state, x))
