"""`export`: a model with its weights as StableHLO, for any process that has JAX."""

import jax

from nnkit.compiler.serving import inference_program
from nnkit.compiler.shapes import example_shapes
from nnkit.compiler.state import ModelState, check_state
from nnkit.errors import BadValueError, import_extra
from nnkit.functional.derivatives import forward_mode
from nnkit.graph.nodes import Model
from nnkit.paths import StrPath, local_path
from nnkit.storage.container import atomically

MAX_BYTES = 2**31 - 2**26  # of the weights: the file's format ends at 2 GiB


def export(
    path: StrPath,
    model: Model,
    state: ModelState,
    *,
    x: object = None,
    precision: str | None = None,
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
    path = local_path(path)
    if (size := sum(leaf.nbytes for leaf in jax.tree.leaves(check_state(state)))) > MAX_BYTES:
        raise BadValueError(f"The weights take {size} bytes; an export holds up to {MAX_BYTES}.")
    program, state = inference_program(model, state, precision, x)
    (batch,) = jax.export.symbolic_shape("batch")
    shapes = example_shapes(program, x)
    for name, array in shapes.items():
        spec = program.inputs.specs[name]
        spec.check_shape(array.shape)
        if spec.has_free_batch(array):
            shapes[name] = jax.ShapeDtypeStruct((batch, *array.shape[1:]), array.dtype)
    bare = len(shapes) == 1 and not isinstance(x, dict)
    forward = jax.jit(lambda x: program.apply(state, x, False).outputs)
    with forward_mode():  # which leaves out cuDNN's kernels, as they do not export
        lower = jax.export.export(forward, platforms=("cpu", "cuda", "tpu"))
        exported = lower(next(iter(shapes.values())) if bare else shapes)
    with atomically(path) as draft:
        draft.write_bytes(exported.serialize())
