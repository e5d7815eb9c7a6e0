"""What the loop runs: a step, and whatever else its client knows of the state."""

from typing import Any, Generic

import jax

from nnkit.callbacks.protocol import Logs, LogShapes
from nnkit.errors import BadValueError
from nnkit.metrics.protocol import mean
from nnkit.storage.values import EXTRA
from nnkit.training.data.blocks import Block
from nnkit.training.data.formats import BatchT
from nnkit.training.placement import Placement, plain, typed_like
from nnkit.training.run.steps import Outcome, Span, StateT, Steps
from nnkit.training.run.totals import Sums, Totals

Tensors = dict[str, jax.Array]
Record = dict[str, Any]  # JSON


def numbered(tree: object) -> Tensors:
    """The leaves of a pytree, by their names in a checkpoint."""
    leaves = jax.tree.leaves(tree)
    return {f"{EXTRA}run/{number}": plain(leaf) for number, leaf in enumerate(leaves)}


def unnumbered(tensors: Tensors, example: StateT) -> StateT:
    """The inverse of `numbered`, for a tree like `example`."""
    leaves, structure = jax.tree.flatten(example)
    pairs = zip(leaves, numbered(example), strict=True)
    return jax.tree.unflatten(structure, [typed_like(leaf, tensors[name]) for leaf, name in pairs])


class Task(Generic[StateT, BatchT]):
    """The defaults suit a step whose logs are pairs of a sum and a count."""

    model: object = None  # for callbacks
    most_steps = 1 << 20  # in one call

    def __init__(self, steps: Steps[StateT, BatchT], placement: Placement) -> None:
        self.steps = steps
        self.placement = placement

    # Steps and their logs

    def advance(
        self, state: StateT, totals: Totals, block: Block[BatchT], span: Span
    ) -> Outcome[StateT]:
        return self.steps.advance(state, totals, block.parts[0], span)

    def logs(self, sums: Sums) -> Logs:
        """What the host sums of some steps mean."""
        return {name: float(mean(pair)) for name, pair in sums.items()}

    def epoch_logs(self, state: StateT, sums: Sums) -> Logs:
        """The logs at the end of an epoch, which may include a validation."""
        return self.logs(sums)

    def rehearse(self, state: StateT, sums: Sums, thorough: bool) -> LogShapes | None:
        """Raise now what `epoch_logs` would raise, and give the shapes of its logs, if known.

        `sums` are shapes. Unless `thorough`, no more than a batch of any data may be read.
        """
        return dict.fromkeys(sums, ())

    # Values that are not finite

    def failure(self, block: Block[BatchT], outcome: Outcome[StateT], when: str) -> Exception:
        """The error for a step that was not sound."""
        raise NotImplementedError

    def check(self, state: StateT, step: int) -> None:
        """Raise if the state is not fit to be validated, saved or returned."""

    # What callbacks see

    def shown(self, state: StateT) -> object:
        """The part of the state that users call the state."""
        return state

    def with_shown(self, state: StateT, shown: object) -> StateT:
        raise NotImplementedError

    def train_state(self, state: StateT) -> object:
        """What callbacks get as the `train_state`."""
        return None

    def lr_scale(self, state: StateT) -> float:
        raise BadValueError("This run has no lr_scale: its step sets the learning rate itself.")

    def with_lr_scale(self, state: StateT, scale: float) -> StateT:
        raise BadValueError("This run has no lr_scale: its step sets the learning rate itself.")

    # Checkpoints

    def pack(self, state: StateT) -> tuple[Tensors, Record]:
        """The state's tensors, and its entries in a checkpoint's description."""
        raise NotImplementedError

    def unpack(self, tensors: Tensors, description: Record, fresh: StateT) -> StateT:
        """The inverse of `pack`. The tensors are placed like those of `fresh` already."""
        raise NotImplementedError
