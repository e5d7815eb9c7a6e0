"""A `Frame`: all that the evaluator hands from layer to layer during one trace."""

from collections import ChainMap
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypedDict

import jax
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from nnkit.compiler.chunks import Caches, Chunk, Write
from nnkit.compiler.planning import Plan
from nnkit.compiler.stores import Store
from nnkit.graph.graph import Step

# Each step's value: an array, tuples and dicts of arrays, or None where an input is absent.
Results = MutableMapping[Step, Any]
Notes = dict[str, Any]  # the arrays that an observer collects, by step


class Arguments(NamedTuple):
    """What a layer's forward function gets after `ctx`."""

    args: tuple[Any, ...]
    named: dict[str, Any]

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


class LoopIteration(NamedTuple):
    """The current iteration of a repeat that runs as a loop."""

    number: Array
    steps: Mapping[Step, Sequence[Step]]  # what each step of the body stands for in each iteration


@dataclass
class Usage:
    """What layers have asked of their `ctx`, beyond their leaves."""

    key: bool = False
    example_mask: bool = False
    # Where this is a list, it gets the values of `ctx.add_loss` as they are given.
    losses: list[Array] | None = None
    time_mask: bool = False
    max_length: bool = False
    caches: Caches = field(default_factory=dict)  # their initial values
    updated: set[str] = field(default_factory=set)


class Effects(NamedTuple):
    """What layers have written to a frame, as a pytree that a JAX transformation can return."""

    buffers: dict[str, Array]
    losses: dict[str, Array]
    notes: Notes  # a scan stacks them, and a branch that is not taken leaves zeros
    writes: dict[str, Write]  # to caches


@dataclass(frozen=True)
class Frame:
    """The last four fields gather what the layers write; the rest is what they read."""

    store: Store
    run: Callable[["Frame", Plan, Results], None]  # the evaluator, for plans within a step
    dtype: DTypeLike
    training: bool
    key: Array | None = None
    example_mask: Array | None = None
    first_row: ArrayLike | None = None  # where this microbatch starts in its batch
    observer: Observer | None = None
    chunk: Chunk | None = None  # in a stream
    stacks_weights: bool = True  # whether a loop copies its iterations' weights into one array
    prefix: str = ""  # what `ctx.call` puts before the names of its layers' weights
    caller: str = ""  # the same for their caches, of which each call has its own
    iteration: LoopIteration | None = None
    times: tuple[Array, ...] = ()  # the counters of the scans around this point
    is_nested: bool = False  # whether a JAX transformation lies between here and `usage`'s reader
    usage: Usage = field(default_factory=Usage)
    buffers: dict[str, Array] = field(default_factory=dict)
    losses: dict[str, Array] = field(default_factory=dict)
    notes: Notes = field(default_factory=dict)
    writes: dict[str, Write] = field(default_factory=dict)

    def add_losses(self, losses: Mapping[str, Array]) -> None:
        for name, value in losses.items():
            self.losses[name] = self.losses.get(name, 0) + value

    def nested(self, buffers: Mapping[str, Array]) -> "Frame":
        """A frame for the inside of a JAX transformation, whose `effects` that must return."""
        return replace(self, buffers=dict(buffers), losses={}, notes={}, writes={}, is_nested=True)

    @property
    def effects(self) -> Effects:
        return Effects(self.buffers, self.losses, self.notes, self.writes)

    def absorb(self, effects: Effects) -> None:
        self.buffers.update(effects.buffers)
        self.add_losses(effects.losses)
        self.notes.update(effects.notes)
        self.writes.update(effects.writes)

    def evaluate(self, body: Plan, known: Results) -> Results:
        """The values of the steps of `body`, beside those that are `known`."""
        results = ChainMap({}, known)
        self.run(self, body, results)
        return results

    def without_chunk(self) -> "Frame":
        """The frame for what is not part of a stream, though it runs in one."""
        return self if self.chunk is None else replace(self, chunk=None, observer=None)
