"""Blocks: the batches of many steps, stacked for one compiled call."""

from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import jax
from jax.typing import ArrayLike

from nnkit.training.data.cursors import Cursor
from nnkit.training.data.formats import BatchT

T = TypeVar("T")


class Block(NamedTuple, Generic[BatchT]):
    """`steps` steps. Each part has a first axis of at least that size; a step takes from all."""

    parts: list[BatchT]
    steps: int
    host: list[BatchT]  # the same on the host, to name the cause of a failure
    cursor: Cursor | None = None  # where a stream stands after this block

    def batches(self, step: int) -> list[BatchT]:
        """What one step takes, on the host."""
        return jax.tree.map(lambda leaf: leaf[step, ...], self.host)


@dataclass(frozen=True)
class Position:
    """A place in the data: the epochs done, and the steps done in the next."""

    epoch: int = 0
    step: int = 0
    cursor: Cursor | None = None


def pick(part: BatchT, index: ArrayLike) -> BatchT:
    """One step's batch, in compiled code."""
    return jax.tree.map(lambda a: jax.lax.dynamic_index_in_dim(a, index, keepdims=False), part)


def prefetched(items: Iterator[T]) -> Generator[T, None, None]:
    """The items, each made in another thread while the one before it is in use."""
    x64 = jax.enable_x64.value
    device = jax.default_device.value

    def fetch() -> T | None:
        with jax.enable_x64(x64), jax.default_device(device):
            return next(items, None)

    with ThreadPoolExecutor(1) as pool:
        item = fetch()
        while item is not None:
            following = pool.submit(fetch)
            yield item
            item = following.result()
