"""The steps that the loop runs, many in one compiled call. Those that share a call are a span."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from nnkit.callbacks.protocol import Logs
from nnkit.compiler.caching import jit
from nnkit.compiler.keys import as_key, stable_hash
from nnkit.compiler.sharding import Placement
from nnkit.errors import BadTypeError, BadValueError
from nnkit.functional.arrays import describe, wide_dtype
from nnkit.metrics.base import mean
from nnkit.training.arguments import scalar_logs
from nnkit.training.data.batches import Batch, BatchStack, pick, row_count
from nnkit.training.nonfinite import nonfinite_arrays
from nnkit.training.state import State, UserState, cast_like, layout_changes
from nnkit.training.sums import Sums, Totals, total_and_count


def training_key(seed: object) -> Array:
    """The key of a run. Each step gets it with the number of earlier steps folded in."""
    return jax.random.fold_in(as_key(seed), stable_hash("train"))


class StepSpan(NamedTuple):
    """The steps from `start` up to `stop` of a stack, which come after `done` steps of the run."""

    start: int
    stop: int
    done: int
    key_data: np.ndarray  # of the run's key

    def packed(self) -> np.ndarray:
        """The span as one array, since each argument of a compiled call costs a transfer."""
        return np.array([self.start, self.stop, self.done, *self.key_data], np.uint32)


def step_key(span: Array, index: ArrayLike) -> Array:
    """The key of the step at `index` of the stack, from a packed span."""
    number = span[2] + jnp.asarray(index).astype(span.dtype) - span[0]
    return jax.random.fold_in(jax.random.wrap_key_data(span[3:]), number)


class SpanResult(NamedTuple):
    state: State
    totals: Totals
    last_sums: Sums  # of the last step
    stop: Array  # the index after that of the last step
    finite: Array  # False if the last step failed, and so ended the span


class LoopStep(ABC):
    """What the loop runs: a pure step, compiled a span at a time. `fit`'s is a `TrainingStep`."""

    max_span = 1 << 20

    def __init__(self, placement: Placement, compile: Callable[..., Any] = jit) -> None:
        self.placement = placement
        self._jitted = jit(self.__call__)
        self._run_span = compile(self._span, donate=(0, 1))

    @abstractmethod
    def __call__(self, state: Any, batch: Batch, key: Array) -> tuple[State, Sums]:
        """One step: the next state, and what it logs."""

    @abstractmethod
    def is_finite(self, state: Any, sums: Sums) -> Array:
        """Whether the run may go on after the step that gave these."""

    @abstractmethod
    def explain(self, state: Any, sums: Sums, batches: list[Batch], when: str) -> str:
        """The error message for a step on these host batches, after which it may not."""

    @abstractmethod
    def logs(self, sums: Sums) -> Logs:
        """The means and metrics that the host sums of some steps come to."""

    def sum_shapes(self, state: State, batch: Batch, key: Array) -> Sums:
        """Trace a step, and give the shapes of its sums."""
        return self._jitted.eval_shape(state, batch, key)[1]

    def run_span(
        self, state: State, totals: Totals, stack: BatchStack, span: StepSpan
    ) -> SpanResult:
        """Run the steps, and add their sums to the totals. The state and totals are donated."""
        return self._run_span(state, totals, stack.parts[0], span.packed())

    def _span(self, state: State, totals: Totals, stacked: Batch, span: Array) -> SpanResult:
        """Stop at the first step that is not finite.

        The span is a value, not a size: however the steps are shared out, the same code runs.
        """

        def one_step(now: SpanResult) -> SpanResult:
            key = step_key(span, now.stop)
            state, sums = self._jitted(now.state, pick(stacked, now.stop), key)
            sums = jax.tree.map(lambda leaf: leaf.astype(wide_dtype(leaf.dtype)), sums)
            totals = now.totals.plus(sums)
            return SpanResult(state, totals, sums, now.stop + 1, self.is_finite(state, sums))

        start, stop = span[:2].astype(jnp.int32)
        shapes = self.sum_shapes(state, pick(stacked, start), step_key(span, start))
        zeros = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, wide_dtype(leaf.dtype)), shapes)
        first = SpanResult(state, totals, zeros, start, jnp.asarray(True))
        if row_count(stacked) == 1:
            return one_step(first)
        return jax.lax.while_loop(lambda now: (now.stop < stop) & now.finite, one_step, first)


class UserStep(LoopStep):
    """The `step(state, batch, key)` of `nk.loop`. A log that is named as a loss must stay finite."""

    def __init__(self, function: Callable[..., object], placement: Placement) -> None:
        super().__init__(placement)
        self._function = function

    def __call__(self, state: UserState, batch: Batch, key: Array) -> tuple[UserState, Sums]:
        new, sums = self.unsharded(state, self.placement.constrain_batch(batch), key)
        return self.placement.constrain_state(new, {}), sums

    def unsharded(self, state: UserState, batch: Batch, key: Array) -> tuple[UserState, Sums]:
        """The step as it is on any number of devices."""
        returned = self._function(state.tree, batch.data, key)
        if type(returned) is not tuple or len(returned) != 2:
            raise BadTypeError(
                f"The step must return (state, logs), got {describe(returned)}. Its logs may be {{}}."
            )
        tree, logs = returned[0], scalar_logs("step", returned[1])
        if changes := layout_changes(tree, state.tree):
            raise BadValueError(
                "The step must return a state of the structure, shapes and dtypes that it got, "
                f"but {changes}. Start from a state like the one it returns, or cast."
            )
        new = cast_like(UserState(tree), state)
        rows = jnp.float32(batch.rows)
        return new, {name: total_and_count(value, rows) for name, value in logs.items()}

    def logs(self, sums: Sums) -> Logs:
        return {name: float(mean(pair)) for name, pair in sums.items()}

    def is_finite(self, state: UserState, sums: Sums) -> Array:
        losses = [total for name, (total, _) in sums.items() if _is_loss(name)]
        return jnp.all(jnp.array([jnp.isfinite(total) for total in losses], bool))

    def explain(self, state: UserState, sums: Sums, batches: list[Batch], when: str) -> str:
        logs = self.logs(sums)
        name = next(name for name in logs if _is_loss(name) and not np.isfinite(logs[name]))
        cause = nonfinite_arrays(batches) or " The learning rate may be too high."
        return f"The log {name!r} is non-finite ({logs[name]}) {when}.{cause}"


def _is_loss(name: str) -> bool:
    return "loss" in name.lower().split("_")
