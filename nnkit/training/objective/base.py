"""An objective: from a model's state and a batch to sums, and from sums to the loss and the logs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from nnkit import checks
from nnkit.callbacks.protocol import Logs
from nnkit.compiler.frames import Notes, Observer
from nnkit.compiler.keys import derive_key, stable_hash
from nnkit.compiler.programs import Program
from nnkit.compiler.shapes import Specs, leaf_specs
from nnkit.compiler.state import Leaves, ModelState
from nnkit.errors import BadTypeError, BadValueError, listing, suggestion
from nnkit.functional.arrays import describe, lenient
from nnkit.metrics.base import OnHost, mean
from nnkit.training.arguments import checked_function
from nnkit.training.data.batches import Batch
from nnkit.training.data.formats import BatchFormat
from nnkit.training.objective.heads import OutputKey, nothing_counts
from nnkit.training.sums import EXTRA_LOGS, LAYER_LOSSES, SCHEDULED, Counts, Sums, total_and_count

Schedule = Callable[[Array], ArrayLike]
LossWeight = float | Schedule
Transform = Callable[[Any, Array], object]
Calls = dict[str, tuple[Any, ...]]  # each a function and its arguments


class ObjectiveOptions(NamedTuple):
    """The arguments of `fit` that say what is computed of a batch, and the platform."""

    loss: object = None
    objective: object = None
    metrics: object = ()
    loss_weights: object = None
    transform: object = None
    precision: str | None = None
    optimize: bool = True
    platform: str = "cpu"
    remat: Any = False


class StepInfo(NamedTuple):
    """What an objective is told beside the state and the batch."""

    training: bool
    key: Array
    step: Array  # how many came before
    first_row: ArrayLike | None = None  # where a microbatch starts in its step's batch
    observer: Callable[[int], Observer] | None = None  # of `debug=`, for the nth call of the model


class ObjectiveResult(NamedTuple):
    sums: Sums
    buffers: Leaves  # with the new running statistics
    notes: list[Notes]  # of the observer of each call
    outputs: Mapping[int, object] = {}  # those that metrics on the host need, by head


class Objective(ABC):
    """A model with what is asked of it. `loss_outputs` are the keys of the outputs with a loss."""

    program: Program
    losses: Mapping[str, LossWeight]  # the weights of its own losses, by their names in the sums
    step_logs: Mapping[str, str]  # "learning_rate" or "gradient_norm", by the name of its log
    host_metrics: Mapping[str, tuple[int, OnHost]] = {}  # by log name, each with its head
    # `transform=`, if it must come before a step's batch is split: of a batch, a key and its first row.
    preprocess: Callable[[Batch, Array, ArrayLike], Batch] | None = None

    def __init__(self, options: ObjectiveOptions, loss_outputs: Collection[OutputKey] = ()) -> None:
        self.options = options
        if options.transform is not None:
            self._transform = checked_function("transform", options.transform, "batch", "key")
        given = options.loss_weights
        given = dict(enumerate(given)) if isinstance(given, tuple | list) else given
        if not isinstance(given, Mapping | None):
            raise BadTypeError(
                f"loss_weights must be a dict, by output or by a layer's loss; got {given!r}."
            )
        self.loss_weights: dict[Any, LossWeight] = {
            name: weight if callable(weight) else checks.number("A loss weight", weight)
            for name, weight in (given or {}).items()
        }
        self._loss_outputs = list(loss_outputs)
        # A name that is no output's is taken for a layer's, which only a trace can confirm.
        self.layer_weights = {n: a for n, a in self.loss_weights.items() if n not in loss_outputs}
        self.check_weight_names([name for name in self.layer_weights if isinstance(name, str)])

    @abstractmethod
    def __call__(self, state: ModelState, batch: Batch, info: StepInfo) -> ObjectiveResult:
        """Run the model on a batch, and sum its losses and metrics."""

    @abstractmethod
    def counts(self, state: ModelState, batch: Batch) -> Counts:
        """The counts of the batch's losses, without running the model."""

    @abstractmethod
    def formats(self) -> tuple[BatchFormat, BatchFormat]:
        """New formats for one run: that of its training data, and that of data to evaluate on."""

    @abstractmethod
    def identity(self, sums: Sums) -> tuple[list[str], list[LossWeight]]:
        """For a checkpoint: the names of what is measured, and the weight of each head."""

    @abstractmethod
    def user_code(self, state: ModelState, batch: Batch, key: Array, step: Array) -> Calls:
        """For a checkpoint: the user's functions to trace, by what an error calls them."""

    def leaf_specs(self, x: object, start: ModelState | None) -> Specs:
        """The leaves that the model needs for inputs like `x`."""
        return leaf_specs(self.program, x)

    def microbatch_size(self, state: ModelState, batch: Batch) -> int:
        """How many rows are quickest to take at a time on CPU, where that changes no result."""
        return batch.rows

    def check_labels(self, state: ModelState, batch: Batch) -> None:  # noqa: B027
        """Raise on a label of a host batch that is out of range."""

    def loss(self, sums: Sums, counts: Counts | None = None) -> Any:
        """The total loss; with `counts`, this microbatch's share in that of the whole batch."""
        shares = []
        for name, weight, pair, counted_as in self._terms(sums):
            total, count = sums[SCHEDULED][name] if callable(weight) else pair
            if counts is not None:
                count = counts[counted_as].astype(total.dtype)
            share = mean((total, count))
            shares.append(share if callable(weight) else weight * share)
        return sum(shares)

    def logs(self, sums: Sums) -> dict[str, Array]:
        total = {"loss": self.loss(sums)} if self.losses or sums[LAYER_LOSSES] else {}
        means = sums[LAYER_LOSSES] | sums.get(EXTRA_LOGS, {})
        return total | self._head_logs(sums) | {name: mean(pair) for name, pair in means.items()}

    def _head_logs(self, sums: Sums) -> dict[str, Array]:
        return {}

    def host_logs(self, sums: Sums) -> Logs:
        """Floats, and NumPy arrays where a metric gives more than one number."""
        return {
            name: np.asarray(a) if np.ndim(a) else float(a) for name, a in self.logs(sums).items()
        }

    def epoch_logs(self, sums: Sums) -> Logs:
        """The same for a whole data set, in which something must count toward each loss."""
        for name in self.losses:
            if sums[name][1] == 0:
                raise BadValueError(nothing_counts(name))
        return self.host_logs(sums)

    def always_finite(self, sums: Sums) -> Sequence[object]:
        """The sums that are finite for any good model and data. A user's metric may divide by 0."""
        return [pair for _, _, pair, _ in self._terms(sums)]

    def check_weight_names(self, layer_losses: Collection[str]) -> None:
        for name in self.layer_weights:
            if name not in layer_losses:
                raise BadValueError(
                    f"loss_weights names {name!r}, which is not an output with a loss, nor a loss "
                    f"that a layer adds. {suggestion(name, [*self._loss_outputs, *layer_losses])}"
                )

    def _terms(self, sums: Sums) -> Iterator[tuple[str, LossWeight, Any, str]]:
        """Each term of the loss: its name, its weight, its sums, and its key in `Counts`."""
        for name, weight in self.losses.items():
            yield name, weight, sums[name], name
        for name, pair in sums[LAYER_LOSSES].items():
            yield name, self.layer_weights.get(name, 1.0), pair, LAYER_LOSSES

    def _with_layer_losses(
        self, sums: Sums, added: Mapping[str, Array], rows: Array, info: StepInfo
    ) -> Sums:
        """The sums, with the losses that layers `added` for these rows, and with the schedules."""
        names: list[str] = [*sums, *sums.get(EXTRA_LOGS, ()), *self.host_metrics]
        if taken := added.keys() & {"loss", *names}:
            raise BadValueError(f"A layer's loss and another log are both named {listing(taken)}.")
        if taken := self.step_logs.keys() & {"loss", *names, *added}:
            raise BadValueError(f"Two logs would be named {listing(taken)}.")
        if info.training:  # a layer may add nothing in inference
            self.check_weight_names(added)
        sums = sums | {LAYER_LOSSES: {name: total_and_count(a, rows) for name, a in added.items()}}
        scheduled = {
            name: (weight_at(name, weight, info.step).astype(total.dtype) * total, count)
            for name, weight, (total, count), _ in self._terms(sums)
            if callable(weight)
        }
        return sums | {SCHEDULED: scheduled} if scheduled else sums

    def _transformed(self, batch: Batch, key: Array, first_row: ArrayLike) -> object:
        """What `transform=` makes of a batch. `first_row` tells the batches of one step apart."""
        return self._transform(batch.data, derive_key(key, stable_hash("transform"), first_row))


def weight_at(name: str, schedule: Schedule, step: Array) -> Array:
    with lenient():
        value = schedule(step)
    if jnp.shape(value):
        raise BadValueError(
            f"The schedule of {name!r} must give one number, got {describe(value)}."
        )
    return jnp.asarray(value)
