"""Running a model on a stream of batches."""

from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import jax
import numpy as np
from jax import Array

from nnkit.compiler.caching import cached
from nnkit.compiler.serving import inference_program
from nnkit.compiler.state import ModelState, all_leaves
from nnkit.errors import NonFiniteError
from nnkit.functional.arrays import wide
from nnkit.graph.nodes import Model

Inputs = dict[str, np.ndarray]

# On CPU, a second batch uses the cores that the first leaves idle between its products.
_THREADS = 2
_MOST_WAITING = 8


class Runner:
    """A model with one output, after the passes for inference."""

    def __init__(self, model: Model, state: ModelState) -> None:
        self._given = all_leaves(state)
        program, state = inference_program(model, state, None)

        def forward(state: ModelState, inputs: Inputs) -> Array:
            return wide(program.apply(state, inputs, False).outputs)

        self._inputs = program.inputs
        self._state = jax.device_put(state)
        self._forward = cached(program.written, (Runner,), lambda: jax.jit(forward))
        self._compiled: dict[Hashable, jax.stages.Compiled] = {}

    def holds(self, state: ModelState) -> bool:
        """Whether it was made of these very arrays."""
        old, new = self._given, all_leaves(state)
        return old.keys() == new.keys() and all(old[path][1] is new[path][1] for path in old)

    def _compiled_for(self, inputs: Inputs) -> jax.stages.Compiled:
        """It is made in the caller's thread, where the caller's JAX settings hold."""
        form = tuple((name, array.shape, array.dtype) for name, array in inputs.items())
        if form not in self._compiled:
            self._compiled[form] = self._forward.lower(self._state, inputs).compile()
        return self._compiled[form]

    def _output(self, compiled: jax.stages.Compiled, inputs: Inputs) -> np.ndarray:
        output = np.asarray(compiled(self._state, inputs))
        if not (output < np.inf).all():
            raise NonFiniteError(
                "The model's output holds a NaN or an infinity. In float16 the cause is likely an "
                "overflow: use bfloat16 or float32. Else nk.build(model, debug=True) names the layer."
            )
        return output

    def __call__(self, batches: Iterable[Inputs]) -> Iterator[np.ndarray]:
        """The output for each batch, in at least float32."""
        waiting: deque[Future[np.ndarray]] = deque()
        pool = ThreadPoolExecutor(_THREADS)
        try:
            for inputs in batches:
                self._inputs.check_ids(inputs)
                waiting.append(pool.submit(self._output, self._compiled_for(inputs), inputs))
                while waiting and (waiting[0].done() or len(waiting) > _MOST_WAITING):
                    yield waiting.popleft().result()
            while waiting:
                yield waiting.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)
