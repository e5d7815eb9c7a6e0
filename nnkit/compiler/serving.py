"""`compile`: a model and its weights as one fast function of the input."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from nnkit import checks
from nnkit.compiler.initialization import check_fit
from nnkit.compiler.keys import as_key
from nnkit.compiler.passes.folding import for_inference
from nnkit.compiler.programs import Program
from nnkit.compiler.rows import Rows, survey
from nnkit.compiler.state import ModelState
from nnkit.errors import BadValueError
from nnkit.graph.analysis import Graph
from nnkit.graph.nodes import Model


class Server:
    """What `compile` returns. Its caches only ever gain entries, so threads need no lock."""

    def __init__(self, program: Program, state: ModelState, sizes: Sequence[int]) -> None:
        self._program, self._sizes = program, sorted(set(sizes))
        self._state = jax.device_put(state)
        self._leaves, structure = jax.tree.flatten(self._state)
        self._apart: dict[Hashable, bool] = {}
        self._direct: set[Any] = set()  # arrays like these need no check and no padding

        def forward(leaves: list[Array], x: Any, key: Array | None = None) -> Any:
            return program.apply(jax.tree.unflatten(structure, leaves), x, False, key=key).outputs

        self._forward = jax.jit(forward)

    def __call__(self, x: Any = None, *, key: Array | int | None = None) -> Any:
        """The model's output, for data as `predict` takes it."""
        try:
            if (type(x), x.shape, x.dtype) in self._direct and key is None:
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
        rows = self._rows(data)
        if rows and rows not in self._sizes:
            return self._in_pieces(data, rows)
        result = self._run(data)
        if len(data) == 1 and not any(spec.embeddings for spec in inputs.specs.values()):
            self._direct.update((type(x), x.shape, x.dtype) for own in data.values() if own is x)
        return result

    def _run(self, data: Mapping[str, Any]) -> Any:
        # One array goes bare, as in a direct call, so that both use one compiled program.
        bare = list(data) == self._program.inputs.required and len(data) == 1
        return self._forward(self._leaves, next(iter(data.values())) if bare else data)

    def _rows(self, data: Mapping[str, Any]) -> int:
        """The batch size, or 0 where the batch can be neither padded nor split."""
        lengths = {a.shape[:1] for a in data.values()}
        if (
            len(lengths) != 1
            or () in lengths
            or any(isinstance(a, jax.core.Tracer) for a in data.values())
        ):
            return 0
        form = tuple((name, a.shape[1:], a.dtype) for name, a in data.items())
        if form not in self._apart:
            found = survey(self._program, self._state, data, training=False)
            batched = found.batched.issuperset(self._program.graph.outputs)
            self._apart[form] = found.rows == Rows.APART and batched
        return lengths.pop()[0] if self._apart[form] else 0

    def _in_pieces(self, data: Mapping[str, Any], rows: int) -> Any:
        """Padding and cutting happen on the host: on the device, each new size would compile."""
        host, most, outputs = jax.tree.map(np.asarray, data), self._sizes[-1], []
        for start in range(0, rows, most):
            size = next(own for own in self._sizes if own >= min(rows - start, most))
            places = np.minimum(np.arange(start, start + size), rows - 1)
            outputs.append(self._run({name: a[places] for name, a in host.items()}))
            if len(outputs) > 1:  # the piece before leaves the device while this one runs
                outputs[-2] = jax.tree.map(np.asarray, outputs[-2])
        return jax.device_put(jax.tree.map(lambda *parts: np.concatenate(parts)[:rows], *outputs))

    def warm_up(self, *sizes: int, x: Any = None) -> None:
        """Compile now for these batch sizes, by default all. `x` is an example, of any batch size."""
        inputs = self._program.inputs
        example = inputs.declared() if x is None else inputs.stand_ins(inputs.arrays(x))
        for size in checks.integers("A batch size", sizes) or self._sizes:
            zeros = {name: np.zeros((size, *a.shape[1:]), a.dtype) for name, a in example.items()}
            for data in (zeros, jax.device_put(zeros)):
                jax.block_until_ready(self(data))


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
    graph = Graph(model)
    check_fit(Program(graph), state)
    graph, state = for_inference(graph, state)
    return Server(Program(graph, precision, optimize=True, loops=False), state, sizes)
