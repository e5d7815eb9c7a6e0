"""The interface of weights: what a layer gets from `ctx.weight`, and how a state stores it.

`nnkit/weights/` has the implementations. A graph records the format of each weight that is not plain.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

from jax import Array
from jax.typing import DTypeLike

from nnkit.initializers import Initializer


@runtime_checkable
class Weight(Protocol):
    """A weight matrix `W`: plain, quantized, normalized or with a LoRA adapter. It is a pytree.

    Prefer `matmul` and `rows`, which work on the weight as it is stored.
    """

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of `W`."""

    def matmul(self, x: Array, bias: Array | None = None) -> Array:
        """`x @ W + bias` over the last axis."""

    def rows(self, ids: Array) -> Array:
        """`W[ids]`, as an embedding looks them up."""

    def dense(self) -> Array:
        """`W` as one array, which all but a plain weight have to compute."""

    def transposed(self) -> "Weight":
        """`W.T`, without a copy."""

    def astype(self, dtype: DTypeLike) -> "Weight":
        """The weight that computes in this dtype."""


@dataclass(frozen=True)
class LeafSpec:
    """A leaf of the state, as a layer or a format asks for it."""

    shape: tuple[int, ...]
    init: Initializer
    is_buffer: bool = False
    dtype: DTypeLike | None = None
    transposed: bool = False  # made by `init` in the reverse shape, then transposed
    weight_axes: int = field(default=0, compare=False)  # from `ctx.weight`: 2 for matrices


# Both name a leaf by what follows the weight's path: "" for the main one, or a format's suffix.
ReadLeaf = Callable[[str, LeafSpec], Array]
UpdateLeaf = Callable[[str, Array], None]  # sets a buffer in training


class WeightFormat(Protocol):
    """How a weight is stored. Formats are frozen dataclasses, and so compare and hash by value."""

    @property
    def suffixes(self) -> tuple[str, ...]:
        """Those of the leaves that it needs beside the main one."""

    def load(self, spec: LeafSpec, read: ReadLeaf, update: UpdateLeaf) -> Weight:
        """The weight that a layer has asked for as `spec`, from its leaves."""
