"""A model with its weights as StableHLO, for any process that has JAX."""

from collections.abc import Mapping
from pathlib import Path

import jax

from nnkit.compiler.inputs import Shapes
from nnkit.compiler.programs import Program
from nnkit.compiler.state import ModelState
from nnkit.errors import BadValueError
from nnkit.export.free_sizes import check_reshapes, trace_with_free_sizes
from nnkit.functional.derivatives import forward_mode
from nnkit.storage.container import atomically

MAX_BYTES = 2**31 - 2**26  # of the weights: the file's format ends at 2 GiB


def write(path: Path, program: Program, state: ModelState, x: object) -> None:
    if (size := sum(leaf.nbytes for leaf in jax.tree.leaves(state))) > MAX_BYTES:
        raise BadValueError(
            f"The weights take {size} bytes; StableHLO holds up to {MAX_BYTES}. "
            'A path that ends in ".onnx" has no such limit.'
        )

    def lowered(shapes: Shapes) -> jax.export.Exported:
        bare = len(shapes) == 1 and not isinstance(x, Mapping)
        forward = jax.jit(lambda x: program.apply(state, x, False).outputs)
        argument = next(iter(shapes.values())) if bare else shapes
        with forward_mode():  # which leaves out cuDNN's kernels, as they do not export
            check_reshapes(forward.trace(argument).jaxpr.jaxpr)
            return jax.export.export(forward, platforms=("cpu", "cuda", "tpu"))(argument)

    exported = trace_with_free_sizes(program, state, x, lowered).result
    with atomically(path) as draft:
        draft.write_bytes(exported.serialize())
