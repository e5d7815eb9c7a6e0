"""Many steps in one compiled call."""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from nnkit.compiler.caching import jit
from nnkit.compiler.keys import as_key, tag
from nnkit.functional.arrays import wide_dtype
from nnkit.training.data.blocks import pick
from nnkit.training.data.formats import BatchT, row_count
from nnkit.training.run.totals import Sums, Totals

StateT = TypeVar("StateT")


def training_key(seed: object) -> Array:
    """The key of a run. Each step gets it with the number of earlier steps folded in."""
    return jax.random.fold_in(as_key(seed), tag("train"))


class Span(NamedTuple):
    """Steps `start` to `stop` of a block, which come after `done` steps of the run."""

    start: int
    stop: int
    done: int
    key_data: np.ndarray  # of the run's key

    def packed(self) -> np.ndarray:
        """One array, since each argument of a compiled call costs a transfer."""
        return np.array([self.start, self.stop, self.done, *self.key_data], np.uint32)


def step_key(span: Array, index: ArrayLike) -> Array:
    """The key of the step at `index` of the block, from a packed span."""
    number = span[2] + jnp.asarray(index).astype(span.dtype) - span[0]
    return jax.random.fold_in(jax.random.wrap_key_data(span[3:]), number)


class Outcome(NamedTuple, Generic[StateT]):
    state: StateT
    totals: Totals
    last: Sums  # of the last step
    reached: Array  # the index after that of the last step
    sound: Array  # whether the run may go on


def _always(state: object, sums: Sums) -> Array:
    return jnp.asarray(True)


class Steps(Generic[StateT, BatchT]):
    """Runs `step(state, batch, key) -> (state, sums)` over blocks, for as long as it `is_sound`."""

    def __init__(
        self,
        step: Callable[[StateT, BatchT, Array], tuple[StateT, Sums]],
        is_sound: Callable[[StateT, Sums], Array] = _always,
        compile: Callable[..., Callable[..., Outcome[StateT]]] = jit,
    ) -> None:
        self._step = jit(step)
        self._is_sound = is_sound
        self._advance = compile(self._take, donate=(0, 1))

    def sum_shapes(self, state: StateT, batch: BatchT, key: Array) -> Sums:
        return self._step.eval_shape(state, batch, key)[1]

    def _take(self, state: StateT, totals: Totals, part: BatchT, span: Array) -> Outcome[StateT]:
        """The span is a value, not a size: however the steps are shared out, the same code runs."""

        def one(now: Outcome[StateT]) -> Outcome[StateT]:
            key = step_key(span, now.reached)
            state, sums = self._step(now.state, pick(part, now.reached), key)
            sums = jax.tree.map(lambda leaf: leaf.astype(wide_dtype(leaf.dtype)), sums)
            totals = now.totals.plus(sums)
            return Outcome(state, totals, sums, now.reached + 1, self._is_sound(state, sums))

        start, stop = span[:2].astype(jnp.int32)
        shapes = self.sum_shapes(state, pick(part, start), step_key(span, start))
        zeros = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, wide_dtype(leaf.dtype)), shapes)
        first = Outcome(state, totals, zeros, start, jnp.asarray(True))
        if row_count(part) == 1:
            return one(first)
        return jax.lax.while_loop(lambda now: (now.reached < stop) & now.sound, one, first)

    def advance(self, state: StateT, totals: Totals, part: BatchT, span: Span) -> Outcome[StateT]:
        """The steps of a span, or those up to an unsound one. The state and totals are donated."""
        return self._advance(state, totals, part, span.packed())
