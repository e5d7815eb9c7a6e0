"""NaNs and infinities: finding them in the state of a run, and naming their cause."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnkit.compiler.caching import jit
from nnkit.compiler.debug.nonfinite import (
    Ranges,
    call_on_host,
    check_backward,
    check_forward,
    nonfinite_flags,
    record_ranges,
    zero_probes,
)
from nnkit.compiler.frames import Observer
from nnkit.compiler.host import to_devices
from nnkit.compiler.sharding import Placement, is_key, to_host
from nnkit.compiler.state import Leaves, ModelState, flat
from nnkit.errors import NonFiniteError, listing
from nnkit.functional.arrays import is_floating
from nnkit.graph.graph import Graph
from nnkit.storage.trees import leaf_name
from nnkit.training.data.batches import Batch
from nnkit.training.objective.base import Objective, ObjectiveResult, StepInfo
from nnkit.training.state import TrainState, UserState

# Raises if the state after so many steps is not fit to be validated, saved or returned.
StateCheck = Callable[[Any, int], None]
_TRY_DEBUG = " To find the layer that is to blame, pass debug=True."
_SKIPPED = "skip_state"  # where optax notes the norms of the gradients that it did not use


def all_finite(tree: object) -> Array:
    return jnp.all(jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)], bool))


def _is_nonfinite(leaf: Array) -> Array:
    return ~jnp.isfinite(leaf)


def _has_nonfinite_sum(leaf: Array) -> Array:
    return ~jnp.isfinite(leaf.sum())


@partial(jax.jit, static_argnums=0)
def _flags(test: Callable[[Array], Array], tree: object) -> Array:
    def flag(leaf: Array) -> Array | bool:
        return not is_key(leaf) and is_floating(leaf.dtype) and test(leaf).any()

    return jnp.array([flag(leaf) for leaf in jax.tree.leaves(tree)], bool)


def _leaves_where(test: Callable[[Array], Array], tree: object) -> list[str]:
    """The paths of the floating leaves in which `test`, for some non-finite values, holds of any."""
    if not to_host(_flags(_has_nonfinite_sum, tree)).any():  # which needs no flag for each value
        return []
    flags = to_host(_flags(test, tree))
    pairs = zip(jax.tree.leaves_with_path(tree), flags, strict=True) if flags.any() else ()
    return [leaf_name(path) for (path, _), flag in pairs if flag]


def watch_train_state(start: TrainState, debug: bool) -> StateCheck:
    """The check of `fit`. A leaf that starts out infinite, such as a best value, may stay so."""

    def nonfinite(state: TrainState) -> set[str]:
        params, buffers = state.model_state.params, state.model_state.buffers
        groups = {"params": params, "buffers": buffers, "optimizer": state.opt_state}
        return set(_leaves_where(_is_nonfinite, groups))

    def within(group: str, paths: set[str]) -> list[str]:
        return sorted(path.partition("/")[2] for path in paths if path.partition("/")[0] == group)

    excused = nonfinite(start)
    if paths := within("params", excused):
        raise NonFiniteError(
            f"The run would start from non-finite weights, in {listing(paths)}. "
            "Check state=, and the initializers."
        )
    buffers = flat(start.model_state.buffers)
    if paths := [p for p in within("buffers", excused) if np.isnan(to_host(buffers[p])).any()]:
        raise NonFiniteError(
            f"The run would start from statistics that hold a NaN, in {listing(paths)}. "
            "Check state=, and the initializers."
        )

    def check(state: TrainState, step: int) -> None:
        found = nonfinite(state) - excused
        if paths := within("params", found):
            raise NonFiniteError(
                f"Step {step} made the weights non-finite, in {listing(paths)}: its gradient was NaN "
                "or too large. Lower the learning rate or clip the gradient. No checkpoint holds "
                f"these weights.{'' if debug else _TRY_DEBUG}"
            )
        if paths := within("buffers", found):
            raise NonFiniteError(
                f"By step {step}, the running statistics {listing(paths)} are non-finite, and would "
                "stay so. Look for a huge value in the data. No checkpoint holds these statistics."
            )
        if paths := [path for path in within("optimizer", found) if _SKIPPED not in path]:
            raise NonFiniteError(
                f"By step {step}, the optimizer's state is non-finite, in {listing(paths)}, so those "
                "weights would never move again. Look for a huge value in the data, or clip the "
                "gradient. No checkpoint holds this state."
            )

    return check


def watch_user_state(start: UserState) -> StateCheck:
    """The check of `nk.loop`: no new NaN. An infinity may be meant, except in optax's states."""

    def is_optax(node: object) -> bool:
        return type(node).__module__.startswith("optax.")

    def infinite_moments(tree: object) -> list[str]:
        moments = jax.tree.map(lambda a: a if is_optax(a) else None, tree, is_leaf=is_optax)
        paths = _leaves_where(jnp.isinf, moments) if jax.tree.leaves(moments) else []
        return [path for path in paths if _SKIPPED not in path]

    old_nans, old_infinities = _leaves_where(jnp.isnan, start.tree), infinite_moments(start.tree)

    def check(state: UserState, step: int) -> None:
        if paths := [p for p in _leaves_where(jnp.isnan, state.tree) if p not in old_nans]:
            raise NonFiniteError(
                f"By step {step}, the state holds a NaN in {listing(paths)}. Lower the learning "
                "rate, or look for a NaN in the data. No checkpoint holds this state."
            )
        if paths := [p for p in infinite_moments(state.tree) if p not in old_infinities]:
            raise NonFiniteError(
                f"By step {step}, the optimizer's state is infinite, in {listing(paths)}, so its "
                "weights would never move again. Look for a huge value in the data, or clip the "
                "gradient. No checkpoint holds this state."
            )

    return check


# The causes of a loss that is not finite, as sentences for an error


def nonfinite_arrays(batches: Sequence[Batch]) -> str:
    return "".join(
        f" In this batch, {label} holds a NaN or an infinity."
        for batch in batches
        for label, array in batch.named_arrays()
        if not np.isfinite(array).all()
    )


def causes(objective: Objective, state: ModelState, batches: Sequence[Batch]) -> str:
    """What in these host batches could be one. A label out of range raises."""
    for batch in batches:
        objective.check_labels(state, batch)
    return nonfinite_arrays(batches)


def loss_message(loss: float, when: str, cause: str, state: ModelState, debug: bool) -> str:
    """The error for a training step that failed, with the `cause` that was found in its data."""
    frozen = flat(state.frozen)
    if paths := [path for path, leaf in frozen.items() if np.isnan(to_host(leaf)).any()]:
        cause += f" The frozen weights {listing(paths)} hold a NaN."
    cause = cause or " The learning rate may be too high, or an id out of range."
    what = f"The loss is non-finite ({loss})"
    if np.isfinite(loss):
        what = "The float16 gradient is non-finite at every loss scale"
    return f"{what} {when}.{cause}{'' if debug else _TRY_DEBUG}"


# debug=True: each step is first tried with the range of every layer's values recorded


class _StepRanges(NamedTuple):
    step: Array
    loss: Array
    forward: list[Ranges]  # for each call of the model
    backward: list[Ranges]
    has_bad_gradient: Array


def debugger(
    loss_of: Callable[[ModelState, Batch, StepInfo], tuple[Array, ObjectiveResult]],
    graph: Graph,
    placement: Placement,
) -> Callable[[TrainState, Sequence[Batch], int | None], None]:
    """A function that raises if a step on some batches, so many rows at a time, would fail."""

    @jit
    def record(state: TrainState, batch: Batch, first_row: Array) -> _StepRanges:
        def loss(params: Leaves, probes: list[Ranges] | None) -> tuple[Array, list[Ranges]]:
            def observer(call: int) -> Observer:
                return partial(record_ranges, None if probes is None else probes[call])

            key = jax.random.fold_in(state.key, state.step)
            info = StepInfo(True, key, state.step, first_row, observer)
            value, result = loss_of(state.model_state.replace(params=params), batch, info)
            return value, result.notes

        params = state.model_state.params
        probes = [zero_probes(notes) for notes in jax.eval_shape(loss, params, None)[1]]
        both = jax.value_and_grad(loss, (0, 1), has_aux=True)
        (value, forward), (gradient, backward) = both(params, probes)
        return _StepRanges(state.step, value, forward, backward, nonfinite_flags(gradient))

    def has_bad_gradient(ranges: Ranges) -> bool:
        gradients = [np.asarray(numbers)[..., 3:] for numbers in jax.tree.leaves(ranges)]
        return any(not np.isfinite(a).all() or a[..., 2].any() for a in gradients)

    def check_ranges(ranges: _StepRanges) -> None:
        prefix = f"Step {int(ranges.step) + 1}: "
        is_bad = not np.isfinite(ranges.loss)
        for call in ranges.forward:
            check_forward(graph, call, [is_bad] * 2, prefix)
        if is_bad:
            raise NonFiniteError(
                f"{prefix}The loss is {ranges.loss}, and no layer made it so. Check the targets, "
                "and what the loss function does with the output."
            )
        latest = next(filter(has_bad_gradient, reversed(ranges.backward)), {})
        check_backward(graph, latest, ranges.has_bad_gradient, prefix)

    def try_step(state: TrainState, batches: Sequence[Batch], size: int | None) -> None:
        first_row = 0
        for batch in batches:
            for start in range(0, batch.rows, size or batch.rows):
                part = jax.tree.map(lambda a, at=start: a[at : at + size], batch) if size else batch
                if part.rows == 1 < batch.rows and part.mask is None:
                    part = part.with_mask(np.ones(1, bool))
                placed = to_devices(part, placement.replicated)
                call_on_host(check_ranges, record(state, placed, np.int32(first_row)))
                first_row += part.rows

    return try_step
