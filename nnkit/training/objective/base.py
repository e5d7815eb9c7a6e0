"""What a step minimizes: from a batch to sums, and from sums to the loss and the logs."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic, NamedTuple

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from nnkit.compiler.frames import Notes, Observer
from nnkit.compiler.independence.rows import Survey
from nnkit.compiler.programs import Program
from nnkit.compiler.shapes import Specs, leaf_specs
from nnkit.compiler.state import Leaves, ModelState
from nnkit.errors import BadValueError, listing
from nnkit.metrics.host import OnHost
from nnkit.metrics.protocol import mean
from nnkit.training.objective.batches import AnyBatchT
from nnkit.training.objective.loss_weights import LossWeight, LossWeights, weight_at

Sums = dict[str, Any]  # by log name, but for these groups, each a dict by name:
ADDED = ""  # the losses of layers
SCHEDULED = " scheduled"  # losses times their weights at each step, where those change
FIGURES = " figures"  # means that are only logged
RECUTS = " recuts"  # what would change in yes-or-no metrics with the cut at 0.5
Counts = Mapping[str, Array]  # what each mean of a step's whole batch divides by
Pair = tuple[Array, Array]


class Scoring(NamedTuple):
    """The options that say what is computed of a batch."""

    loss: object
    metrics: object
    loss_weights: object
    precision: object
    optimize: bool
    objective: object = None
    transform: object = None


class Moment(NamedTuple):
    """When and how a batch is run."""

    training: bool
    key: Array
    step: Array  # how many came before
    first_row: ArrayLike | None = None  # where it starts, if it is a part of a step's batch
    observer: Callable[[int], Observer] | None = None  # for each call of the model, by its number


class Scored(NamedTuple):
    sums: Sums
    buffers: Leaves  # with the new statistics
    notes: list[Notes]  # of the observer of each call
    outputs: Mapping[int, object] = {}  # those that metrics on the host need, by head


class _Term(NamedTuple):
    name: str
    weight: LossWeight
    pair: Pair
    counted_as: str


class Objective(Generic[AnyBatchT]):
    """A model with what is asked of it. It keeps none of the lists and dicts of its options."""

    program: Program
    weights: LossWeights
    step_logs: Mapping[str, str]  # by log name, what is asked of the optimizer's step
    host_metrics: Mapping[str, tuple[int, OnHost]] = {}  # by log name, each with its head
    _losses: Mapping[str, LossWeight]  # those beside the layers', by their names in the sums

    def run(self, state: ModelState, batch: AnyBatchT, moment: Moment) -> Scored:
        raise NotImplementedError

    def counts(self, state: ModelState, batch: AnyBatchT) -> Counts:
        raise NotImplementedError

    def leaf_specs(self, x: object, start: ModelState | None) -> Specs:
        return leaf_specs(self.program, x)

    def slice_size(
        self, state: ModelState, batch: AnyBatchT, choose: Callable[[Survey], int]
    ) -> int:
        """How many rows a training step takes at a time: all, or if it may, what `choose` says."""
        return batch.rows

    def check_labels(self, state: ModelState, batch: AnyBatchT) -> None:
        """Raise on a label of a host batch that is out of range."""

    def check_counted(self, sums: Sums) -> None:
        """Raise where the host sums of a whole data set hold a loss in which nothing counted."""

    def always_finite(self, sums: Sums) -> list[object]:
        """The sums that are finite for any sound model and data. A user's metric may divide by 0."""
        return [term.pair for term in self._terms(sums)]

    def _terms(self, sums: Sums) -> Iterator[_Term]:
        for name, weight in self._losses.items():
            yield _Term(name, weight, sums[name], name)
        for name, pair in sums[ADDED].items():
            yield _Term(name, self.weights.of_layers.get(name, 1.0), pair, ADDED)

    def _completed(
        self, sums: Sums, added: Mapping[str, Array], rows: Array, moment: Moment
    ) -> Sums:
        """The sums, with the losses that layers `added` for these rows, and with the schedules."""
        names: list[str] = [*sums, *sums.get(FIGURES, ()), *self.host_metrics]
        if taken := added.keys() & {"loss", *names}:
            raise BadValueError(f"A layer's loss and another log are both named {listing(taken)}.")
        if taken := self.step_logs.keys() & {"loss", *names, *added}:
            raise BadValueError(f"Two logs would be named {listing(taken)}.")
        if moment.training:  # a layer may add nothing in inference
            self.weights.check_names(added)
        sums = sums | {ADDED: {name: weighed(value, rows) for name, value in added.items()}}
        scheduled = {}
        for name, weight, (total, count), _ in self._terms(sums):
            if callable(weight):
                factor = weight_at(name, weight, moment.step).astype(total.dtype)
                scheduled[name] = (factor * total, count)
        return sums | {SCHEDULED: scheduled} if scheduled else sums

    def loss(self, sums: Sums, counts: Counts | None = None) -> Any:
        """The total loss; with `counts`, this part's share in that of a larger batch."""
        shares = []
        for name, weight, pair, counted_as in self._terms(sums):
            total, count = sums[SCHEDULED][name] if callable(weight) else pair
            if counts is not None:
                count = counts[counted_as].astype(total.dtype)
            share = mean((total, count))
            shares.append(share if callable(weight) else weight * share)
        return sum(shares)

    def _measured(self, sums: Sums) -> dict[str, Array]:
        """The logs of the outputs' losses and metrics."""
        return {}

    def logs(self, sums: Sums) -> dict[str, Array]:
        total = {"loss": self.loss(sums)} if self._losses or sums[ADDED] else {}
        means = sums[ADDED] | sums.get(FIGURES, {})
        return total | self._measured(sums) | {name: mean(pair) for name, pair in means.items()}

    def host_logs(self, sums: Sums) -> dict[str, Any]:
        return {name: host_figure(value) for name, value in self.logs(sums).items()}


def weighed(value: Array, rows: Array) -> Pair:
    """The total and the count of a mean over `rows` rows."""
    count = rows.astype(value.dtype)
    return value * count, count


def host_figure(value: Any) -> float | np.ndarray:
    """A Python float, or a NumPy array where a metric gives more than one number."""
    return np.asarray(value) if np.ndim(value) else float(value)
