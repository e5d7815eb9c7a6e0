"""`compile`: a model and its weights as one fast function of the input."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from nnkit import checks
from nnkit.compiler import passes
from nnkit.compiler.caching import shared_jit
from nnkit.compiler.host import AnyArray
from nnkit.compiler.independence.rows import Rows, analyze_rows
from nnkit.compiler.initialization import check_fit
from nnkit.compiler.keys import as_key
from nnkit.compiler.programs import Program, named
from nnkit.compiler.shapes import example_shapes
from nnkit.compiler.state import ModelState
from nnkit.errors import BadValueError
from nnkit.graph.graph import Graph
from nnkit.graph.nodes import Model


class Server:
    """The function that `compile` returns. Its caches only ever gain entries, so threads need no lock."""

    def __init__(self, program: Program, state: ModelState, sizes: Sequence[int]) -> None:
        self._program = program
        self._sizes = sorted(set(sizes))
        # On CPU a device array would share the memory of a NumPy leaf, which its owner may change.
        own = jax.tree.map(lambda a: a.copy() if isinstance(a, np.ndarray) else a, state)
        self._state = jax.device_put(own)
        self._leaves, structure = jax.tree.flatten(self._state)
        self._can_pad: dict[Hashable, bool] = {}  # by the inputs' dtypes and shapes, less the batch
        # The type, shape and dtype of each array that has proved to need no check and no padding.
        self._fast_path: set[tuple[object, ...]] = set()

        def forward(leaves: list[Array], x: object, key: Array | None = None) -> object:
            return program.apply(jax.tree.unflatten(structure, leaves), x, False, key=key).outputs

        self._forward = shared_jit(program.written, (program.precision, structure), forward)

    def __call__(self, x: Any = None, *, key: Array | int | None = None) -> Any:
        """The model's output, for data as `predict` takes it."""
        try:
            if (type(x), x.shape, x.dtype) in self._fast_path and key is None:
                return self._forward(self._leaves, x)
        except (AttributeError, TypeError):  # not an array
            pass
        inputs = self._program.inputs
        data = inputs.arrays(x)
        inputs.check_ids(data)
        data = inputs.narrowed(data)
        for name, array in data.items():
            inputs.specs[name].check_shape(array.shape)
        if key is not None:
            return self._forward(self._leaves, data, as_key(key))
        rows = self._paddable_rows(data)
        if rows and rows not in self._sizes:
            return self._run_in_pieces(data, rows)
        result = self._run(data)
        if not inputs.checks_values and [array is x for array in data.values()] == [True]:
            self._fast_path.add((type(x), x.shape, x.dtype))
        return result

    def _run(self, data: Mapping[str, AnyArray]) -> object:
        # One array goes bare, as on the fast path, so that both use one compiled program.
        bare = list(data) == self._program.inputs.required and len(data) == 1
        return self._forward(self._leaves, next(iter(data.values())) if bare else data)

    def _paddable_rows(self, data: Mapping[str, AnyArray]) -> int:
        """The batch size, or 0 where the batch can be neither padded nor split."""
        lengths = {a.shape[:1] for a in data.values()}
        traced = any(isinstance(a, jax.core.Tracer) for a in data.values())
        if len(lengths) != 1 or () in lengths or traced:
            return 0
        signature = tuple((name, a.shape[1:], a.dtype) for name, a in data.items())
        if signature not in self._can_pad:
            proved = analyze_rows(self._program, self._state, data, False, with_losses=False)
            batched = all(step in proved.shapes for step in self._program.graph.outputs)
            self._can_pad[signature] = proved.rows == Rows.INDEPENDENT and batched
        return lengths.pop()[0] if self._can_pad[signature] else 0

    def _run_in_pieces(self, data: Mapping[str, AnyArray], rows: int) -> object:
        """Run a batch in pieces of the compiled sizes, with the last row repeated as padding.

        Cutting and padding happen on the host: on the device, each new size would compile.
        """
        host = jax.tree.map(np.asarray, data)
        most = self._sizes[-1]
        outputs = []
        for start in range(0, rows, most):
            size = next(size for size in self._sizes if size >= min(rows - start, most))
            places = np.minimum(np.arange(start, start + size), rows - 1)
            outputs.append(self._run({name: a[places] for name, a in host.items()}))
            if len(outputs) > 1:  # the piece before leaves the device while this one runs
                outputs[-2] = jax.tree.map(np.asarray, outputs[-2])
        return jax.device_put(jax.tree.map(lambda *parts: np.concatenate(parts)[:rows], *outputs))

    def warm_up(self, *sizes: int, x: object = None) -> None:
        """Compile now for these batch sizes, by default all. `x` is an example, of any batch size."""
        example = example_shapes(self._program, x)
        for size in checks.integers("A batch size", sizes) or self._sizes:
            zeros = {name: np.zeros((size, *a.shape[1:]), a.dtype) for name, a in example.items()}
            for data in (zeros, jax.device_put(zeros)):
                jax.block_until_ready(self(data))


def inference_program(
    model: Model, state: ModelState, precision: object, x: object = None
) -> tuple[Program, ModelState]:
    """A model's program and state after the passes for inference, such as folding batch norms."""
    written = Graph(model)
    check_fit(Program(written), state, x)
    graph, state = passes.for_inference(written, state, named(precision))
    return Program(graph, precision, written=written), state


def compile(
    model: Model,
    state: ModelState,
    *,
    precision: str | None = None,
    batch_sizes: Sequence[int] = (1, 2, 4, 8, 16, 32, 64, 128, 256),
) -> Server:
    """A function `serve(x)` for inference, which several threads may call at once.

    The weights go to the device once, with batch norms and LoRA adapters folded in. Where rows
    are proved independent, a batch is padded to the next of `batch_sizes`, and a larger one runs
    in pieces, so that new sizes do not compile. `serve.warm_up()` compiles them all ahead.

    >>> model = nk.input("x", (None, 4)) >> nk.dense(2) >> nk.batch_norm()
    >>> serve = nk.compile(model, nk.build(model)[0](0))
    >>> serve(np.ones((3, 4))).shape
    (3, 2)
    """
    if not (sizes := checks.integers("batch_sizes", batch_sizes)):
        raise BadValueError("batch_sizes must hold at least one size.")
    return Server(*inference_program(model, state, precision), sizes)
