"""`export`: a model with its weights, as a file that runs without nnkit."""

from nnkit.compiler.serving import inference_program
from nnkit.compiler.state import ModelState
from nnkit.errors import import_extra
from nnkit.export import stablehlo
from nnkit.graph.nodes import Model
from nnkit.paths import StrPath, location
from nnkit.urls import uploading


def export(
    path: StrPath,
    model: Model,
    state: ModelState,
    *,
    x: object = None,
    precision: str | None = None,
) -> None:
    """Write the model for inference: as ONNX if `path` ends in ".onnx", and else as StableHLO.

    ONNX needs the `onnx` extra, and StableHLO the `export` extra. A free size stays free where the
    model traces with it symbolic; otherwise the example `x` fixes it. An optional input becomes a
    required one if `x` has it, and is else left out. An id out of range gives NaN.

    ONNX inputs and outputs keep their names. StableHLO serves CPU, CUDA and TPU, and takes an
    array or, if `x` is a dict or there are several inputs, a dict.

    >>> model = nk.input("x", (None, 4)) >> nk.dense(2)
    >>> nk.export("model.jax", model, nk.build(model)[0](0))
    >>> with open("model.jax", "rb") as file:
    ...     program = jax.export.deserialize(bytearray(file.read()))
    >>> program.call(np.ones((3, 4), np.float32)).shape
    (3, 2)
    """
    target = location(path)
    if target.name.lower().endswith(".onnx"):
        import_extra("onnx_ir", "onnx")
        write = import_extra("nnkit.export.onnx.writer", "onnx").write
    else:
        import_extra("flatbuffers", "export")
        write = stablehlo.write
    with uploading(target) as local:
        write(local, *inference_program(model, state, precision, x), x)
