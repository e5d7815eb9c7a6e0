"""The running state of one trace."""

from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypedDict

import jax
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from nnkit.compiler.planning import Plan
from nnkit.compiler.stores import Store
from nnkit.graph.analysis import Step

# Each step's value: an array, tuples and dicts of arrays, or None where an input is absent.
Results = MutableMapping[Step, Any]
Notes = dict[str, Any]  # an observer's arrays, by step


class Arguments(NamedTuple):
    """What a layer is given."""

    args: tuple[Any, ...]
    named: dict[str, object]

    @staticmethod
    def of(step: Step, results: Results) -> "Arguments":
        values = [results[source] for source in step.sources]
        return Arguments(*jax.tree.unflatten(step.node.wiring, values))


Call = Callable[["Frame", Arguments], object]
# The one way to watch or replace a step: `observer(frame, step, arguments, call)` gives its value.
Observer = Callable[["Frame", Step, Arguments, Call], object]


class Settings(TypedDict, total=False):
    """The fields of a `Frame` that the caller of a program may set."""

    key: Array | None
    example_mask: Array | None
    first_row: ArrayLike | None
    observer: Observer | None


class Turn(NamedTuple):
    """Where a repeat that runs as a loop has come to."""

    number: Array
    twins: Mapping[Step, Sequence[Step]]  # what each step of the body stands for in each turn


@dataclass
class Usage:
    """What layers have asked of their context, beyond their leaves."""

    key: bool = False
    example_mask: bool = False
    # Where this is a list, it gets the values of `ctx.add_loss` as they are given.
    losses: list[Array] | None = None


@dataclass(frozen=True)
class Frame:
    """`buffers`, `losses` and `notes` gather what the layers write; the rest is what they read."""

    store: Store
    run: Callable[["Frame", Plan, Results], None]  # the evaluator, for plans within a step
    dtype: DTypeLike
    training: bool
    key: Array | None = None
    example_mask: Array | None = None
    first_row: ArrayLike | None = None  # where this slice starts in its batch
    observer: Observer | None = None
    prefix: str = ""  # what `ctx.call` puts before the names of its layers
    turn: Turn | None = None
    times: tuple[Array, ...] = ()  # the counters of the scans around this point
    is_nested: bool = False  # whether a JAX transformation lies between here and `usage`'s reader
    usage: Usage = field(default_factory=Usage)
    # A scan stacks notes, and a branch that is not taken leaves zeros.
    notes: Notes = field(default_factory=dict)
    buffers: dict[str, Array] = field(default_factory=dict)
    losses: dict[str, Array] = field(default_factory=dict)

    def add_losses(self, losses: Mapping[str, Array]) -> None:
        for name, value in losses.items():
            self.losses[name] = self.losses.get(name, 0) + value
