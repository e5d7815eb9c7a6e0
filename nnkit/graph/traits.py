"""What a layer declares about itself. The rest of nnkit asks these, and never a layer's kind."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from typing import NamedTuple

from jax import Array

from nnkit.graph.context import Forward
from nnkit.graph.kinds import Definition


class Role(Enum):
    """Who gives a step its value. All but `LAYER` are given theirs by the evaluator."""

    LAYER = auto()
    INPUT = auto()
    SCAN_ITEM = auto()
    SCAN_CARRY = auto()
    SCAN_END = auto()
    COND_END = auto()


class Values(IntEnum):
    """What a layer does with the values that it is given. Each level implies those below it."""

    CHANGED = 0
    BLENDED = 1  # averaged, dropped or chosen among: probabilities stay probabilities
    PICKED = 2  # some of them come out unchanged
    MOVED = 3  # all of them do, in other places
    UNTOUCHED = 4


class Squash(NamedTuple):
    """The function that turns a layer's logits into probabilities, or their logarithms."""

    name: str  # as in `nnkit.functional`
    direct: bool  # whether it can be left out to give the logits, with the classes last
    option: str | None = None  # which holds it; None where it is the whole layer
    logarithm: Definition | None = None  # takes the layer's place where it has a mask


class Affine(NamedTuple):
    """`(x - center) * gain + shift`, with one value of each for a channel."""

    center: Array
    gain: Array
    shift: Array


class Projection(NamedTuple):
    """A product with `units` columns that a loss can take over. `forward` gives its factors."""

    units: int
    forward: Forward


@dataclass(frozen=True, kw_only=True)
class Traits:
    role: Role = Role.LAYER

    # Its arguments.
    ids: int | None = None  # the first holds ids below this number
    wide: bool = False  # an input that is the first stays in at least float32, at any precision
    masks: tuple[str, ...] = ()  # these named ones hold bools
    takes_absent: bool = False  # it runs even where an absent input has made one None
    broadcasts: int | None = None  # they broadcast, apart from this many last axes

    # Its result.
    values: Values = Values.CHANGED
    first_passed: int = 0  # the first positional argument that `values` speaks of
    squash: Squash | None = None
    only_casts: bool = False  # so a model is the same with and without it, as far as a resume cares

    # Its axes. None leaves the answer to a proof from the traced forward function.
    rowwise: bool | None = None  # no row affects another, but through buffers
    positionwise: bool | None = None  # it treats each place on axis 1 alike and alone
    draws_by_row: bool = False  # a slice of a batch draws the random numbers that the whole would
    masks_losses: bool = False  # the losses that it adds mix rows, but only those of `example_mask`
    batch_free: bool = (
        False  # it reads no value and not the batch's size, and gives one row for all
    )
    counts_positions: bool = False  # padding at the start of a sequence changes its result
    max_length: int | None = None  # the most positions that it takes

    # Its weights.
    linear_in: str | None = None  # this kernel, whose last axis is the output's, beside `use_bias`
    affine: Callable[[Mapping[str, Array]], Affine] | None = None  # all it is in inference
    projection: Projection | None = None


@dataclass(frozen=True)
class Declared:
    """What a definition returns to give its forward function traits."""

    forward: Forward
    traits: Traits
    # Options that can be spelled in several ways, in the one way that is compared and saved.
    plain_options: Mapping[str, object] = field(default_factory=dict)

    def __call__(self, *args: object, **named: object) -> object:
        return self.forward(*args, **named)
