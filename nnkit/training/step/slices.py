"""Cutting a step's batch into equal parts, and `transform=` on each of its batches."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from nnkit.compiler.caching import jit
from nnkit.errors import NNKitError
from nnkit.functional.arrays import describe
from nnkit.training.objective.batches import AnyBatch, Batch, Given
from nnkit.training.objective.functions import checked_function


class Slices(NamedTuple):
    """Equal parts of a step's batch, stacked, and the row of that batch at which each starts."""

    batches: Any
    first_rows: ArrayLike

    @property
    def rows(self) -> int:
        """Those of each part."""
        part = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[1:], a.dtype), self.batches)
        return part.rows

    def first(self) -> "Slices":
        return jax.tree.map(lambda a: a[0], self)


def sliced(batch: AnyBatch, size: int) -> list[Slices]:
    """The slices of `size` rows, and then the rest, if there is any."""
    count, rest = divmod(batch.rows, size)
    even = jax.tree.map(lambda a: a[: count * size].reshape(count, size, *a.shape[1:]), batch)
    stacks = [Slices(even, jnp.arange(count, dtype=jnp.int32) * size)]
    if rest:
        last = jax.tree.map(lambda a: a[None, -rest:], batch)
        if rest == 1 and last.real is None:
            last = last.marked(jnp.ones((1, 1), bool))
        stacks.append(Slices(last, jnp.full(1, count * size, jnp.int32)))
    return stacks


class Transformer:
    """Makes a supervised batch of what the user's function returns, by `gather`."""

    def __init__(self, function: object, gather: Callable[[object], Batch]) -> None:
        self._function = checked_function("transform", function, "batch", "key")
        self._gather = gather
        self.compiled = jit(self.one)

    def one(self, given: Given, key: Array, first_row: ArrayLike = 0) -> Batch:
        item = given.transformed(self._function, key, first_row)
        try:
            batch = jax.tree.map(jnp.asarray, self._gather(item))
        except NNKitError as error:
            raise type(error)(f"The transform returned {describe(item)}. {error}") from None
        is_lone = given.real is not None and batch.rows == 1
        return batch.marked(jnp.ones(1, bool)) if is_lone else batch

    def __call__(self, given: Given, key: Array, size: int | None) -> tuple[Batch, int | None]:
        """A step's batch, transformed `size` rows at a time, and how many rows each such became."""
        if size is None or size >= given.rows:
            return self.one(given, key), None

        def one(piece: Slices) -> Batch:
            return self.one(piece.batches, key, piece.first_rows).marked(None)

        def joined(*stacks: Array) -> Array:
            return jnp.concatenate([jax.lax.collapse(stack, 0, 2) for stack in stacks])

        stacks = [jax.lax.map(one, stack) for stack in sliced(given, size)]
        return jax.tree.map(joined, *stacks), Slices(stacks[0], 0).rows
