"""A batch, a stack of batches for one compiled call, and a position in the data."""

from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from nnkit.compiler.sharding import Placement, Tree, to_host

NamedArrays = list[tuple[str, np.ndarray]]


class Batching(NamedTuple):
    """The arguments of `fit` that say how data is read. Only arrays are cut and shuffled."""

    placement: Placement
    batch_size: int
    seed: int
    epochs: int = 1
    shuffle: bool = False
    accumulate: int = 1
    per_host: bool = False  # whether the data is this process's part of each batch


class Examples(NamedTuple):
    """The data of a batch under `loss=`. `targets` and `weights` have an entry for each head."""

    x: dict[str, Any]
    targets: tuple[Any, ...]
    weights: tuple[Any, ...]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Batch:
    """What one step takes. `data` is `Examples`, or any pytree of arrays as the user gave it.

    `mask` is False for rows of padding. A last batch of one row has a mask too, without which
    batch norm would refuse it. `has_rows` says that all arrays have one length.
    """

    data: Any
    mask: Array | np.ndarray | None = None
    has_rows: bool = field(default=True, metadata={"static": True})

    @property
    def rows(self) -> int:
        """Its weight in a mean. A batch whose arrays need have no one length counts as one row."""
        return row_count(self.data) if self.has_rows else 1

    def with_mask(self, mask: Array | np.ndarray | None) -> "Batch":
        return Batch(self.data, mask, self.has_rows)

    def named_arrays(self) -> NamedArrays:
        """Each array, with what an error calls it."""
        if not isinstance(self.data, Examples):
            leaves = jax.tree.leaves_with_path(self.data)
            return [(f"batch{jax.tree_util.keystr(path)}", array) for path, array in leaves]
        arrays = [(f"input {name!r}", array) for name, array in self.data.x.items()]
        arrays += [("y", array) for array in jax.tree.leaves(self.data.targets)]
        return arrays + [("weights", array) for array in jax.tree.leaves(self.data.weights)]


def row_count(tree: object) -> int:
    return int(jax.tree.leaves(tree)[0].shape[0])


def pick(stacked: Tree, index: ArrayLike) -> Tree:
    """In compiled code, one of the batches that are stacked on the first axis."""
    return jax.tree.map(lambda a: jax.lax.dynamic_index_in_dim(a, index, keepdims=False), stacked)


class StreamCursor(NamedTuple):
    """Where an iterable of batches stands. Checkpoints hold the names of these fields."""

    iterator: object = None  # what the iterator's `get_state` gave, as in Grain
    source: object = None  # what the iterable's `state_dict` gave
    generators: dict[str, Any] | None = None  # the random states when this pass began
    last: Batch | list[float] | None = None  # the latest batch or, in a checkpoint, its sketch
    # The random states when the run began, and a sketch of its first batch.
    first: tuple[dict[str, Any], list[float]] | None = None
    sizes: dict[str, int] | None = None  # the lengths of that batch, if later ones are padded


@dataclass(frozen=True)
class Position:
    """A place in the data: the passes over it that are done, and the steps done in the next."""

    passes: int = 0
    step: int = 0
    cursor: StreamCursor | None = None


class BatchStack(NamedTuple):
    """The batches of `steps` steps, stacked on a new first axis, which may have room to spare.

    There is one part, unless a step accumulates batches of an iterable: those may differ in shape.
    """

    parts: list[Batch]
    steps: int
    on_host: list[Batch]  # the same parts, in which to look for the cause of a failure
    cursor: StreamCursor | None = None  # where an iterable stands after them

    def host_batches(self, index: int) -> list[Batch]:
        """What one of the steps takes."""
        return jax.tree.map(lambda leaf: to_host(leaf)[index, ...], self.on_host)


Stacks = Generator[BatchStack, None, None]


def prefetched(stacks: Iterator[BatchStack]) -> Stacks:
    """The stacks, each made in another thread while the one before it is in use."""
    x64 = jax.enable_x64.value
    device = jax.default_device.value

    def fetch() -> BatchStack | None:
        with jax.enable_x64(x64), jax.default_device(device):
            return next(stacks, None)

    with ThreadPoolExecutor(1) as pool:
        stack = fetch()
        while stack is not None:
            following = pool.submit(fetch)
            yield stack
            stack = following.result()
