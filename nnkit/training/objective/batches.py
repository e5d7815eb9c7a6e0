"""The two forms of a step's batch: matched to a model's inputs and heads, or as the user gave it."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol, TypeVar

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from nnkit.compiler.keys import folded, tag

Marks = Array | np.ndarray  # which rows are no padding
Labelled = list[tuple[str, np.ndarray]]


class Transform(Protocol):
    def __call__(self, batch: Any, key: Array, /) -> object: ...


class Batch(NamedTuple):
    """`targets` and `weights` have an entry for each head. `real` is None if no row is padding."""

    x: dict[str, Any]
    targets: tuple[Any, ...]
    weights: tuple[Any, ...]
    real: Marks | None = None

    @property
    def rows(self) -> int:
        return int(jax.tree.leaves(self)[0].shape[0])

    def marked(self, real: Marks | None) -> "Batch":
        return self._replace(real=real)

    def labelled(self) -> Labelled:
        """Each array, with what an error calls it."""
        arrays = [(f"input {name!r}", array) for name, array in self.x.items()]
        arrays += [("y", array) for array in jax.tree.leaves(self.targets)]
        return arrays + [("weights", array) for array in jax.tree.leaves(self.weights)]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Given:
    """Any pytree of arrays. It is never padded: `real` only marks a last batch of one row."""

    tree: Any
    real: Marks | None = None
    has_rows: bool = field(default=False, metadata={"static": True})  # whether cut from arrays

    @property
    def rows(self) -> int:
        """What it weighs. One from an iterable need have no length, and counts as one row."""
        return int(jax.tree.leaves(self.tree)[0].shape[0]) if self.has_rows else 1

    def marked(self, real: Marks | None) -> "Given":
        return replace(self, real=real)

    def labelled(self) -> Labelled:
        leaves = jax.tree.leaves_with_path(self.tree)
        return [(f"batch{jax.tree_util.keystr(path)}", array) for path, array in leaves]

    def transformed(self, transform: Transform, key: Array, first_row: ArrayLike) -> object:
        """What `transform` makes of it. `first_row` tells the batches of one step apart."""
        return transform(self.tree, folded(key, tag("transform"), first_row))


AnyBatch = Batch | Given
AnyBatchT = TypeVar("AnyBatchT", Batch, Given)
