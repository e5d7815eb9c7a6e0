"""`export`: a model with its weights as StableHLO, for any process that has JAX."""

from typing import Any

import jax

from nnkit.compiler.initialization import check_fit
from nnkit.compiler.passes.folding import for_inference
from nnkit.compiler.programs import Program
from nnkit.compiler.state import ModelState
from nnkit.errors import BadValueError, import_extra
from nnkit.functional.derivatives import forward_mode
from nnkit.graph.analysis import Graph
from nnkit.graph.nodes import Model
from nnkit.storage.container import StrPath, atomically

MAX_BYTES = 2**31 - 2**26  # of the weights: the file's format ends at 2 GiB


def export(
    path: StrPath, model: Model, state: ModelState, *, x: Any = None, precision: str | None = None
) -> None:
    """Write a program for CPU, CUDA and TPU, with a free batch size. It needs the `export` extra.

    The example `x` fixes the sizes that the model leaves free, other than the batch's, and which
    optional inputs there are. The program takes an array or, if `x` is a dict or there are
    several inputs, a dict. Compiled code cannot raise: an id out of range gives NaN.

    >>> model = nk.input("x", (None, 4)) >> nk.dense(2)
    >>> nk.export("model.jax", model, nk.build(model)[0](0))
    >>> with open("model.jax", "rb") as file:
    ...     program = jax.export.deserialize(bytearray(file.read()))
    >>> program.call(np.ones((3, 4), np.float32)).shape
    (3, 2)
    """
    import_extra("flatbuffers", "export")
    graph = Graph(model)
    check_fit(Program(graph), state, x)
    if (size := sum(leaf.nbytes for leaf in jax.tree.leaves(state))) > MAX_BYTES:
        raise BadValueError(f"The weights take {size} bytes; an export holds up to {MAX_BYTES}.")
    graph, state = for_inference(graph, state)
    program, (batch,) = (
        Program(graph, precision, True, loops=False),
        jax.export.symbolic_shape("batch"),
    )
    inputs, shapes = program.inputs, {}
    example = inputs.declared() if x is None else inputs.stand_ins(inputs.arrays(x))
    for name, own in example.items():
        inputs.specs[name].check_shape(own.shape)
        free = own.ndim and (inputs.specs[name].shape or (None,))[0] is None
        shapes[name] = jax.ShapeDtypeStruct(
            (batch, *own.shape[1:]) if free else own.shape, own.dtype
        )
    bare = len(shapes) == 1 and not isinstance(x, dict)
    forward = jax.jit(lambda x: program.apply(state, x, False).outputs)
    with forward_mode():  # which leaves out cuDNN's kernels, as they do not export
        lower = jax.export.export(forward, platforms=("cpu", "cuda", "tpu"))
        exported = lower(next(iter(shapes.values())) if bare else shapes)
    with atomically(path) as draft:
        draft.write_bytes(exported.serialize())
