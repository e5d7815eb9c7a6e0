"""Data as a sequence of blocks: the batches of many steps, stacked for one compiled call."""

import itertools
from collections.abc import Generator, Iterable, Iterator, Mapping, Sized
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from nnkit.compiler.state import ModelState
from nnkit.errors import BadTypeError, BadValueError, NNKitError
from nnkit.training.data import batches
from nnkit.training.objective.supervised import Batch, Objective
from nnkit.training.placement import Placement, to_host

T = TypeVar("T")
_BLOCK_BYTES = 1 << 24


class Block(NamedTuple):
    """`steps` steps. Each part has a first axis of at least that size; a step takes from all."""

    parts: list[Batch]
    steps: int
    host: list[Batch]  # the same on the host, to name the cause of a failure
    cursor: Any = None  # a stream's own state after this block

    def batches(self, step: int) -> list[Batch]:
        """What one step takes, on the host."""
        return [jax.tree.map(lambda a: a[step], part) for part in self.host]


@dataclass
class Position:
    """A place in the data: the epochs done, and the steps done in the next."""

    epoch: int = 0
    step: int = 0
    cursor: Any = None


def prefetched(items: Iterator[T]) -> Generator[T, None, None]:
    """The items, each made in another thread while the one before it is in use."""
    x64, device = jax.enable_x64.value, jax.default_device.value

    def fetch() -> T | None:
        with jax.enable_x64(x64), jax.default_device(device):
            return next(items, None)

    with ThreadPoolExecutor(1) as pool:
        item = fetch()
        while item is not None:
            following = pool.submit(fetch)
            yield item
            item = following.result()


def _on_host(batch: Batch) -> Batch:
    return jax.tree.map(to_host, batch)


class Arrays:
    """Data that is all there, in memory or mapped. A step takes `size * group` rows."""

    def __init__(
        self,
        objective: Objective,
        placement: Placement,
        data: Any,
        size: int,
        group: int,
        seed: int | None,
    ) -> None:
        self.objective, self.placement, self.seed = objective, placement, seed
        self.data = _on_host(batches.gather(objective, *data))
        self.slice_size = size if group > 1 else None
        self.size = min(size * group, self.data.rows)
        self.steps: int | None = -(-self.data.rows // self.size)
        self.identity = {"rows": self.data.rows, "batch_size": size, "shuffle": seed is not None}
        self.example = objective.program.inputs.stand_ins(self.data.x, min(size, self.size))
        self._pad = False

    def prepare(self, state: ModelState, can_pad: Any) -> None:
        """Check all the data. `can_pad(x)` tells whether padding cannot change a result."""
        batches.check(self.objective, state, self.data, next(iter(self.example.values())).shape[0])
        self._pad = bool(self.data.rows % self.size) and can_pad(self.example)

    def _block(self, order: np.ndarray, size: int, capacity: int) -> Block:
        """The rows of `order`, `size` to a step, in a block that has room for `capacity` steps."""
        starts = np.arange(capacity)[:, None] * size
        counts = np.clip(len(order) - starts, 1, size)
        # Padding repeats rows of its own batch, so it is as sound as they are.
        places = np.minimum(starts + np.arange(size) % counts, len(order) - 1)
        part = jax.tree.map(lambda a: a[order[places]], self.data)
        if self._pad or size == 1 < self.size:
            part = part._replace(real=np.arange(size) < counts)
        part = batches.narrow(self.objective, part)
        return Block([self.placement.send(part, 1)], -(-len(order) // size), [part])

    def _blocks(self, position: Position) -> Iterator[Block]:
        rows = self.data.rows
        order = np.arange(rows)
        if self.seed is not None:
            # The one generator whose stream NumPy promises never to change.
            order = np.random.RandomState([self.seed % 2**32, position.epoch]).permutation(rows)
        even = rows if self._pad else rows - rows % self.size
        steps = -(-even // self.size)
        step_bytes = sum(leaf[:1].nbytes for leaf in jax.tree.leaves(self.data)) * self.size
        capacity = -(-steps // -(-steps * max(step_bytes, 1) // _BLOCK_BYTES))
        for start in range(position.step * self.size, even, capacity * self.size):
            yield self._block(
                order[start : min(start + capacity * self.size, even)], self.size, capacity
            )
        if even < rows and position.step <= steps:
            yield self._block(order[even:], rows - even, 1)

    def blocks(self, position: Position, _resumable: bool = False) -> Generator[Block, None, None]:
        return prefetched(self._blocks(position))


class Stream:
    """Batches as an iterable gives them, `group` to a step."""

    slice_size = None

    def __init__(
        self, objective: Objective, placement: Placement, data: Iterable[Any], group: int
    ) -> None:
        self.objective, self.placement, self.data, self.group = objective, placement, data, group
        try:
            length = len(data) if isinstance(data, Sized) else None
        except TypeError:  # a PyTorch DataLoader over an IterableDataset
            length = None
        self.steps = length and -(-length // group)
        self.identity = {"batches": length}
        # The first batch gives the shapes, and is then not lost: its iterator is the first epoch's.
        iterator = iter(data)
        first = list(itertools.islice(iterator, 1))
        if not first:
            raise BadValueError("The data is empty: it gave no batch.")
        self._opened: tuple[Iterator[Any], list[Any]] | None = (iterator, first)
        batch = self._gather(first[0])
        self.example, self._usual_rows = objective.program.inputs.stand_ins(batch.x), batch.rows
        self._digest = (
            sum(int(np.ascontiguousarray(a).view(np.uint8).sum()) for a in jax.tree.leaves(batch))
            % 2**31
        )

    def _gather(self, item: Any) -> Batch:
        if not isinstance(item, tuple | list) or len(item) not in (2, 3):
            raise BadTypeError(
                f"Each batch must be (x, y) or (x, y, weights), got {type(item).__name__}. "
                "Whole arrays go in a tuple, as (x, y), not in a list."
            )
        return _on_host(batches.gather(self.objective, *item))

    def prepare(self, state: ModelState, _can_pad: Any) -> None:
        self._shapes = jax.eval_shape(lambda: state)
        high, low = self.placement.anyone(self._digest, -self._digest)
        if high != -low:
            raise BadValueError(
                "Every process must get the same whole batches; nnkit gives each its share."
            )

    def _part(self, item: Any, number: int) -> Batch:
        try:
            batch = self._gather(item)
            batches.check(self.objective, self._shapes, batch, batch.rows)
            batch = batches.narrow(self.objective, batch)
        except NNKitError as error:
            raise type(error)(f"In batch {number} of the data: {error}") from None
        if batch.rows == 1 < self._usual_rows:
            batch = batch._replace(real=np.ones(1, bool))  # which batch norm can get through
        # A copy, since a loader may fill the same memory with its next batch.
        return jax.tree.map(lambda a: np.array(a[None]), batch)

    def _blocks(
        self, iterator: Any, items: Iterator[Any], first: int, resumable: bool
    ) -> Iterator[Block]:
        parts = map(self._part, items, itertools.count(first))
        empty = first == 0
        while group := list(itertools.islice(parts, self.group)):
            cursor = iterator.get_state() if resumable and hasattr(iterator, "get_state") else None
            yield Block([self.placement.send(part, 1) for part in group], 1, group, cursor)
            empty = False
        if empty:
            raise BadValueError("The data gave no batch on a later pass: it can be read only once.")

    def blocks(self, position: Position, resumable: bool = False) -> Generator[Block, None, None]:
        (iterator, taken), self._opened = self._opened or (iter(self.data), []), None
        done = position.step * self.group
        items: Iterator[Any] = itertools.islice(itertools.chain(taken, iterator), done, None)
        if position.cursor is not None and hasattr(iterator, "set_state"):
            iterator.set_state(position.cursor)
            items = iterator
        return prefetched(self._blocks(iterator, items, done, resumable))


Source = Arrays | Stream


def _is_batch(item: Any) -> bool:
    return (
        isinstance(item, tuple)
        and len(item) in (2, 3)
        and (isinstance(item[0], Mapping) or getattr(item[0], "ndim", 0) > 0)
    )


def source(
    objective: Objective,
    placement: Placement,
    data: Any,
    passes: int,
    size: int,
    group: int = 1,
    seed: int | None = None,
) -> Source:
    """The source for data that will be read `passes` times, shuffled by `seed` if it is arrays."""
    if isinstance(data, tuple) and not all(map(_is_batch, data)):
        if len(data) not in (2, 3):
            raise BadTypeError(
                f"Data must be (x, y) or (x, y, weights), got a tuple of {len(data)}."
            )
        return Arrays(objective, placement, data, size, group, seed)
    if (
        hasattr(data, "shape")
        or isinstance(data, Mapping | str)
        or not (isinstance(data, Iterable) or hasattr(data, "__getitem__"))
    ):
        raise BadTypeError(
            f"Data must be (x, y), (x, y, weights) or an iterable of such batches, got {type(data).__name__}."
        )
    if passes > 1 and isinstance(data, Iterator):
        raise BadValueError(
            f"The data is a one-shot {type(data).__name__}, which the first of {passes} epochs would "
            "use up. Pass a list of batches, or an object whose __iter__ starts again."
        )
    return Stream(objective, placement, data, group)
