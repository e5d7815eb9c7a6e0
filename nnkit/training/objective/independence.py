"""Whether a user's loss or metric treats examples independently.

Only then may it get a batch in parts, or padded. That takes a proof from its trace. Trials on
made-up rows serve only to refuse a metric, and to tell a regression from a loss of logits.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnkit.compiler.caching import jit
from nnkit.compiler.independence.layers import PROBE_SIZE, has_probe_axis, with_tangents
from nnkit.compiler.independence.proof import is_additive, is_independent
from nnkit.errors import BadValueError
from nnkit.functional.arrays import is_floating
from nnkit.functional.derivatives import forward_mode
from nnkit.losses.custom import LossInputs, align_shapes
from nnkit.training.metrics import Measure

_TRIAL_ROWS = 12
_MOST_TRIAL_VALUES = 1 << 24


def resized(tree: object, axis: int, size: int = PROBE_SIZE) -> Any:
    """The shapes of a tree's arrays, with that size on an axis."""

    def one(leaf: Array) -> jax.ShapeDtypeStruct:
        shape = (*leaf.shape[:axis], size, *leaf.shape[axis + 1 :])
        return jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(leaf.dtype))

    return jax.tree.map(one, tree)


def are_independent(
    measures: Sequence[Measure], arguments: LossInputs, axis: int, training: bool
) -> bool:
    """Whether all their sums may be taken over parts of an axis, whose size here is `PROBE_SIZE`."""
    if any(measure.compares_rows for measure in measures):
        return False
    if arguments.weights is None:  # a metric of sums would make its own, by `len`
        arguments = arguments._replace(weights=jax.ShapeDtypeStruct((PROBE_SIZE,), np.float32))
    users = [measure for measure in measures if not measure.is_built_in]
    with forward_mode():  # nnkit's reverse rules are true derivatives
        return all(_prove(measure, arguments, axis, training) for measure in users)


def _prove(measure: Measure, arguments: LossInputs, axis: int, training: bool) -> bool:
    """An error that matters comes again from the real call, so here it only fails the proof."""

    def align(arguments: LossInputs) -> LossInputs:
        return align_shapes(measure.name, measure.call, arguments, not measure.gives_sums)[0]

    try:
        leaves, structure = jax.tree.flatten(jax.eval_shape(align, arguments))
    except BadValueError:
        return False
    shapes = [leaf for leaf in leaves if has_probe_axis(leaf, axis)]

    def function(*arrays: Array) -> list[Array]:
        """The measure, as a function of those of its arguments that have the axis."""
        given = iter(arrays)
        filled = [
            next(given) if has_probe_axis(a, axis) else jnp.zeros(a.shape, a.dtype) for a in leaves
        ]
        results = measure.call(jax.tree.unflatten(structure, filled))
        return [jnp.asarray(result) for result in jax.tree.leaves(results)]

    for size in (
        PROBE_SIZE,
        1,
    ):  # its values must keep the axis, which at size one `squeeze` would take
        try:
            results = jax.eval_shape(function, *resized(shapes, axis, size))
        except Exception:
            return False
        if not measure.gives_sums and [a.shape[axis : axis + 1] for a in results] != [(size,)]:
            return False
    if measure.gives_sums:
        return is_additive(function, shapes, axis)
    differentiated = training and not measure.is_metric
    traced = with_tangents(function) if differentiated else function
    return is_independent(traced, shapes, axis, differentiated)


def check_metric(metric: Measure, arguments: LossInputs) -> None:
    if _depends_on_batch_size(metric, arguments):
        raise BadValueError(
            f"The metric {metric.name} reduces over the batch axis in a way that does not add up "
            "over batches, so its figure would depend on batch_size. Return a value for each "
            "example alone, or plain sums under nk.metrics.metric. For a maximum, a median or a "
            "rank, use nk.metrics.on_host."
        )


def _depends_on_batch_size(metric: Measure, arguments: LossInputs) -> bool:
    """A plain function of all pairs of rows does so on purpose, as a contrastive loss does."""
    if not metric.gives_sums:
        flow = align_shapes(metric.name, metric.call, arguments, batch_first=True)[1]
        if flow and (flow.has_pairs or flow.uses_pooled):
            return not flow.has_pairs
        if any(arguments.rows in a.shape[1:] for a in jax.tree.leaves(arguments.predictions)):
            return False  # the model may have made the pairs
    is_proved = are_independent([metric], arguments.with_rows(PROBE_SIZE), 0, training=False)
    return not is_proved and _changes_when_split(metric, arguments)


def _trial(measure: Measure, batches: list[LossInputs]) -> list[Any] | None:
    """The sums of host batches, even amid a trace. None if it cannot take them, or has effects."""

    def sums(batches: list[LossInputs]) -> list[object]:
        return [measure.sums(output, output, *rest) for output, *rest in batches]  # type: ignore[arg-type]

    try:
        if jax.make_jaxpr(sums)(batches).effects:
            return None
        with jax.ensure_compile_time_eval():
            return jax.tree.map(lambda leaf: np.asarray(leaf, float), jit(sums)(batches))
    except Exception:  # it works on the real batch, so it needs that size, or such values
        return None


def _changes_when_split(metric: Measure, arguments: LossInputs) -> bool:
    """Whether the sums of a batch are seen to differ from those of its two parts."""
    shapes = arguments.with_rows(_TRIAL_ROWS)
    if sum(leaf.size for leaf in jax.tree.leaves(shapes)) > _MOST_TRIAL_VALUES:
        return False
    random = np.random.default_rng(0)

    def drawn(like: jax.ShapeDtypeStruct) -> np.ndarray:
        """Later rows are larger, so that the parts differ in every statistic."""
        shares = random.uniform(0.2, 1, like.size) * np.linspace(0.4, 0.9, like.size)
        values = shares if is_floating(like.dtype) else shares > 0.4
        return values.astype(like.dtype).reshape(like.shape)

    def part(rows: slice) -> LossInputs:
        def of(leaf: np.ndarray, real: jax.Array) -> np.ndarray:
            return leaf[rows] if real.shape[:1] == (arguments.rows,) else leaf

        return jax.tree.map(of, sample, arguments)

    sample = jax.tree.map(drawn, shapes)
    cut = _TRIAL_ROWS // 3
    sums = _trial(metric, [sample, part(slice(cut)), part(slice(cut, None))])
    return any(
        np.any(abs(whole - first - second) > 0.01 * (abs(first) + abs(second)) + 1e-4)
        for whole, first, second in zip(*map(jax.tree.leaves, sums or ()), strict=True)
    )


def is_regression(loss: Measure, arguments: LossInputs) -> bool:
    """Whether a loss pulls the output toward the targets, and so trains no logits.

    A user's loss does if, for a target of 0, it is less at an output of 0 than at -1.
    """
    if loss.is_built_in:
        return loss.name in ("mse", "mae", "huber", "log_cosh", "poisson", "quantile")
    output, targets, _ = arguments.with_rows(2)
    if not all(isinstance(like, jax.ShapeDtypeStruct) for like in (output, targets)):
        return False

    def rows(first: int, like: Any) -> np.ndarray:
        return np.repeat([first, 1], like.size // 2).astype(like.dtype).reshape(like.shape)

    sums = _trial(loss, [LossInputs(rows(no, output), rows(0, targets), None) for no in (0, -1)])
    return sums is not None and bool(sums[0][0] < sums[1][0])
