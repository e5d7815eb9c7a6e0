"""What a user's loss or metric does on a few made-up rows, where no proof tells."""

from typing import Any

import jax
import numpy as np

from nnkit import losses
from nnkit.compiler.caching import jit
from nnkit.compiler.independence.layers import SIZE
from nnkit.errors import BadValueError
from nnkit.functional.arrays import is_floating
from nnkit.losses.alignment import Arguments, aligned
from nnkit.training.objective.measures import Measure
from nnkit.training.objective.proofs import are_apart

_REGRESSIONS = (
    losses.mse,
    losses.mae,
    losses.huber,
    losses.log_cosh,
    losses.poisson,
    losses.quantile,
)
_ROWS = 12
_MOST_VALUES = 1 << 24  # in the rows of a probe


def _sums(measure: Measure, batches: list[Arguments]) -> list[Any] | None:
    """The sums of host batches, even amid a trace. None if it cannot take them, or has effects."""

    def sums(batches: list[Arguments]) -> list[object]:
        return [measure.sums(output, output, *rest) for output, *rest in batches]  # type: ignore[arg-type]

    try:
        if jax.make_jaxpr(sums)(batches).effects:
            return None
        with jax.ensure_compile_time_eval():
            return jax.tree.map(lambda leaf: np.asarray(leaf, float), jit(sums)(batches))
    except Exception:  # it works on the real batch, so it needs that size, or such values
        return None


def _changes_when_split(metric: Measure, arguments: Arguments) -> bool:
    """Whether the sums of a batch are seen to differ from those of its two parts."""
    shapes = arguments.with_rows(_ROWS)
    if sum(leaf.size for leaf in jax.tree.leaves(shapes)) > _MOST_VALUES:
        return False
    random = np.random.default_rng(0)

    def drawn(like: jax.ShapeDtypeStruct) -> np.ndarray:
        """Later rows are larger, so that the parts differ in every statistic."""
        shares = random.uniform(0.2, 1, like.size) * np.linspace(0.4, 0.9, like.size)
        return (
            (shares if is_floating(like.dtype) else shares > 0.4)
            .astype(like.dtype)
            .reshape(like.shape)
        )

    def part(rows: slice) -> Arguments:
        def of(leaf: np.ndarray, real: jax.Array) -> np.ndarray:
            return leaf[rows] if real.shape[:1] == (arguments.rows,) else leaf

        return jax.tree.map(of, sample, arguments)

    sample = jax.tree.map(drawn, shapes)
    sums = _sums(metric, [sample, part(slice(_ROWS // 3)), part(slice(_ROWS // 3, None))])
    return any(
        np.any(abs(whole - first - second) > 0.01 * (abs(first) + abs(second)) + 1e-4)
        for whole, first, second in zip(*map(jax.tree.leaves, sums or ()), strict=True)
    )


def _depends_on_batch_size(metric: Measure, arguments: Arguments) -> bool:
    """A plain function of all pairs of rows does so on purpose, as a contrastive loss does."""
    if not metric.is_tally:
        flow = aligned(metric.name, metric.call, arguments, batch_first=True)[1]
        if flow and (flow.has_pairs or flow.uses_pooled):
            return not flow.has_pairs
        if any(arguments.rows in a.shape[1:] for a in jax.tree.leaves(arguments.predictions)):
            return False  # the model may have made the pairs
    is_proved = are_apart([metric], arguments.with_rows(SIZE), 0, training=False)
    return not is_proved and _changes_when_split(metric, arguments)


def _prefers_zero(loss: Measure, arguments: Arguments) -> bool:
    """Whether, for a target of 0, the loss is less at an output of 0 than at -1."""
    output, targets, _ = arguments.with_rows(2)
    if not isinstance(output, jax.ShapeDtypeStruct) or not isinstance(
        targets, jax.ShapeDtypeStruct
    ):
        return False

    def rows(first: int, like: jax.ShapeDtypeStruct) -> np.ndarray:
        return np.repeat([first, 1], like.size // 2).astype(like.dtype).reshape(like.shape)

    sums = _sums(loss, [Arguments(rows(no, output), rows(0, targets), None) for no in (0, -1)])
    return sums is not None and bool(sums[0][0] < sums[1][0])


class Probes:
    """Answers questions on the measures of one output, each once, from the first batch's shapes."""

    def __init__(self) -> None:
        self._checked = False
        self._is_regression: bool | None = None

    def check_metrics(
        self, metrics: list[Measure], output: object, logits: object, *rest: object
    ) -> None:
        """Raise on a metric of the user's whose figure would depend on the batch size."""
        for metric in () if self._checked else metrics:
            arguments = Arguments(logits if metric.on_logits else output, *rest)
            if not metric.is_ours and _depends_on_batch_size(metric, arguments):
                raise BadValueError(
                    f"The metric {metric.name} reduces over the batch axis in a way that does not "
                    "add up over batches, so its figure would depend on batch_size. Return a value "
                    "for each example alone, or plain sums under nk.metrics.metric. For a maximum, a "
                    "median or a rank, use nk.metrics.on_host."
                )
        self._checked = True

    def is_regression(self, loss: Measure, output: object, targets: object) -> bool:
        """Whether the loss pulls the output toward the targets, and so trains no logits."""
        if loss.is_ours:
            return loss.function in _REGRESSIONS
        if self._is_regression is None:
            self._is_regression = _prefers_zero(loss, Arguments(output, targets, None))
        return self._is_regression
