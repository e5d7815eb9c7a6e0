"""Batches as an iterable gives them, and resuming such an iterable in mid-epoch.

An iterable resumes by its `state_dict`, or its iterator's `get_state`. Without either, the random
generators that it drew from are set back, and the batches already taken are read again and skipped.
"""

import copy
import itertools
import math
import pickle
import random
import sys
from collections import deque
from collections.abc import Iterator, Mapping, Sized
from typing import Any

import jax
import numpy as np

from nnkit.compiler.sharding import shapes_of
from nnkit.compiler.state import ModelState
from nnkit.errors import BadValueError, NNKitError
from nnkit.training.data.batches import (
    Batch,
    Batching,
    BatchStack,
    Position,
    Stacks,
    StreamCursor,
    prefetched,
)
from nnkit.training.data.formats import BatchFormat
from nnkit.training.data.padding import Sizes
from nnkit.training.data.ragged import has_ragged, next_size
from nnkit.training.data.sketches import agree, data_sketches, quick_sketch

RandomStates = dict[str, Any]  # by the generator's name
Pass = tuple[Any, Iterator[object]]  # the iterable's own iterator, and the batches still to come
_TENSOR = "torch.Tensor"


def _to_plain(state: Any) -> object:
    """A copy of a state, in which each of PyTorch's tensors is a tagged NumPy array."""
    if isinstance(state, Mapping):
        return {key: _to_plain(value) for key, value in state.items()}
    if type(state) in (list, tuple):
        return type(state)(map(_to_plain, state))
    if hasattr(state, "detach"):
        return {_TENSOR: np.array(state.detach().cpu().numpy())}
    return copy.copy(state)


def _from_plain(state: Any) -> Any:
    if isinstance(state, dict) and state.keys() == {_TENSOR}:
        return sys.modules["torch"].from_numpy(np.array(state[_TENSOR]))
    if isinstance(state, dict):
        return {key: _from_plain(value) for key, value in state.items()}
    if type(state) in (list, tuple):
        return type(state)(map(_from_plain, state))
    return np.array(state) if isinstance(state, np.ndarray) else state


def _generators(data: object) -> dict[str, Any]:
    """The generators that an iterable may shuffle with: the global ones, and its own attributes."""
    found: dict[str, Any] = {"random": random, "numpy": np.random}
    kinds: tuple[type, ...] = (random.Random, np.random.RandomState, np.random.Generator)
    if torch := sys.modules.get("torch"):
        found["torch"] = torch.default_generator
        kinds += (torch.Generator,)
    own = getattr(data, "__dict__", {})
    return found | {f".{name}": value for name, value in own.items() if type(value) in kinds}


def _random_states(data: object) -> RandomStates:
    def state(one: Any) -> object:
        if isinstance(one, np.random.Generator):
            return one.bit_generator.state
        return one.getstate() if hasattr(one, "getstate") else _to_plain(one.get_state())

    return {name: state(generator) for name, generator in _generators(data).items()}


def _set_random_states(data: object, states: RandomStates) -> None:
    for name, generator in _generators(data).items():
        if name not in states:
            continue
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = states[name]
        elif hasattr(generator, "setstate"):
            generator.setstate(states[name])
        else:
            generator.set_state(_from_plain(states[name]))


def _length(data: object) -> int | None:
    try:
        length = len(data) if isinstance(data, Sized) else None
    except TypeError:  # a PyTorch DataLoader over an IterableDataset
        return None
    return length if length and length < 2**40 else None  # Grain's endless data has a huge one


def _set_epoch(data: object, epoch: int) -> bool:
    """Tell the data, or its sampler, which pass comes next. False if none wants to know."""
    batch_sampler = getattr(data, "batch_sampler", None)
    samplers = [getattr(owner, "sampler", None) for owner in (data, batch_sampler)]
    owners: Any = {id(a): a for a in (data, batch_sampler, *samplers) if hasattr(a, "set_epoch")}
    for owner in owners.values():
        owner.set_epoch(epoch)
    return bool(owners)


def _longest(batch: Batch) -> int:
    return max(len(leaf) if leaf.ndim else 1 for leaf in jax.tree.leaves(batch.data))


class StreamSource:
    """A step takes `accumulate` batches. Sequences are padded to a few sizes, where that is safe."""

    microbatch_size = None  # the batches of a step come apart already

    def __init__(self, format: BatchFormat, data: Any, batching: Batching) -> None:
        self.format = format
        self.batching = batching
        self._data = data
        self._length = _length(data)
        self.steps = self._length and math.ceil(self._length / batching.accumulate)  # in an epoch
        self.is_repeatable = isinstance(data, list | tuple)  # reading it changes nothing
        self._has_state_dict = hasattr(data, "state_dict") and hasattr(data, "load_state_dict")
        # The first batch gives the shapes, and is not lost: the first epoch goes on with it.
        self._counts_epochs = _set_epoch(data, 0)
        before = _random_states(data)
        iterator = iter(data)
        self._first = list(itertools.islice(iterator, 1))
        if not self._first:
            raise BadValueError("The data is empty: it gave no batch.")
        self._opened: Iterator[object] | None = iterator
        self.is_one_shot = iterator is data
        after = _random_states(data)
        self._random_states = {  # of the generators that it draws from, when this pass began
            name: state
            for name, state in before.items()
            if pickle.dumps(state) != pickle.dumps(after.get(name))
        }
        first = format.on_host(self._first[0])
        self.is_ragged, self.first_lengths = has_ragged(first), self._lengths(first)
        self.example = self._whole(self._first[0])
        self._pads: bool | None = None  # not known until batches differ
        self._origin = self._random_states, quick_sketch(self.example)
        self._state_shapes, self._training = ModelState(), False
        self._resumed: StreamCursor | None = None
        self._anyway = False

    def rewind(self) -> None:
        """Undo what reading the first batch drew, so that every pass draws alike."""
        if self._random_states and not self.is_one_shot:
            self._reset(self._random_states)

    def _whole(self, item: object) -> Batch:
        """A batch of plain arrays, which are padded no more than that takes."""
        batch, padder = self.format.on_host(item), self.format.padder
        return padder.pad(batch, padder.longest(batch)) if padder and has_ragged(batch) else batch

    def _lengths(self, batch: Batch) -> Sizes:
        """The longest of a batch's sequences, if the format knows of any."""
        if self.format.padder is None:
            return {}
        try:
            return self.format.padder.longest(batch)
        except BadValueError:  # arrays with free sizes need not be sequences
            if has_ragged(batch):
                raise
            return {}

    @property
    def may_vary(self) -> bool:
        """Whether the first batch looks padded to its longest row, as a collator's is."""
        masks = [self.example.data.x.get(mask) for mask in self.first_lengths]
        if not any(mask is not None and mask[:, -1].any() for mask in masks):
            return False
        if not self.is_repeatable or self.batching.per_host:
            return True
        return any(self._lengths(self.format.on_host(a)) != self.first_lengths for a in self._data)

    def prepare(self, state: ModelState, training: bool, pads: bool | None = None) -> None:
        """Check that all processes get the same data. Each batch is checked as it comes."""
        self._state_shapes, self._training, self._pads = shapes_of(state), training, pads
        if pads is None and (padder := self.format.padder) is not None:
            if self.is_ragged:
                padder.require(state, self.example, training)
            if self.is_ragged or self.may_vary:
                self._pads = self.is_ragged or not padder.refusal(state, self.example, training)
        leaves = map(np.ascontiguousarray, jax.tree.leaves(self.example))
        checksum = sum(int(leaf.view(np.uint8).sum()) for leaf in leaves) % 2**31
        highest, negated_lowest = self.batching.placement.all_max(checksum, -checksum)
        if highest != -negated_lowest:
            raise BadValueError(
                "The processes got different batches. If each reads its own part of them, pass "
                "per_host=True."
            )
        self.format.check_example(state, self.example)

    def stacks(
        self, position: Position, with_cursors: bool = False, most: int | None = None
    ) -> Stacks:
        """The rest of an epoch, a step to a stack. Nothing is read beyond `most` steps."""
        done = position.step * self.batching.accumulate
        cursor, self._resumed = self._resumed, None
        if self._counts_epochs and position.passes and not self.is_one_shot:
            self._opened = None
            _set_epoch(self._data, position.passes)
        opened = self._open_at(cursor or StreamCursor(), done)
        return prefetched(itertools.islice(self._stacks(*opened, done, with_cursors), most))

    def _stacks(
        self, iterator: object, items: Iterator[object], done: int, with_cursors: bool
    ) -> Stacks:
        parts = map(self._to_part, items, itertools.count(done))
        is_empty = done == 0
        reasons = None if done == 0 else set[str]()  # why every batch of a whole pass is empty
        while group := list(itertools.islice(parts, self.batching.accumulate)):
            for part in group if reasons != set() else ():
                found = self.format.why_empty(jax.tree.map(lambda leaf: leaf[0, ...], part))
                reasons = found if reasons is None else reasons & found
            cursor = self._cursor_after(iterator, group[-1]) if with_cursors else None
            sent = [self.batching.placement.put_batch(part, 1) for part in group]
            yield BatchStack(sent, 1, group, cursor)
            is_empty = False
        if is_empty:
            raise BadValueError("The data gave no batch on a later pass: it can be read only once.")
        if reasons:
            raise BadValueError(f"In every batch of the data: {min(reasons)}")

    def _padded(self, batch: Batch) -> Batch:
        """The batch at one of a few sizes, if its sequences differ from the first batch's."""
        padder, lengths, is_ragged = self.format.padder, self._lengths(batch), has_ragged(batch)
        is_like_first = lengths == self.first_lengths and not self.is_ragged
        if padder is None or not (is_ragged or (lengths and not is_like_first)):
            return batch
        if self._pads is None:
            self._pads = not padder.refusal(self._state_shapes, self.example, self._training)
        if is_ragged and not self._pads:
            raise BadValueError(
                "Its rows differ in length, and those of the first batch did not, so nnkit has "
                "not made sure that the model ignores padding. Pad them, or reorder the batches."
            )
        if not self._pads:
            return batch
        first = self.first_lengths
        return padder.pad(batch, {m: next_size(n, first.get(m, n)) for m, n in lengths.items()})

    def _to_part(self, item: object, number: int) -> Batch:
        """A checked batch, stacked alone."""
        try:
            batch = self._padded(self.format.on_host(item))
            rows = _longest(batch)
            self.format.check(self._state_shapes, batch, rows)
            batch = self.format.cast(batch)
        except NNKitError as error:
            raise type(error)(f"In batch {number} of the data: {error}") from None
        if rows == 1 < _longest(self.example):
            batch = batch.with_mask(np.ones(1, bool))
        # A copy, since a loader may fill the same memory with its next batch.
        return jax.tree.map(lambda leaf: np.array(leaf[None]), batch)

    def _open(self) -> Pass:
        iterator, self._opened = self._opened, None
        if iterator is not None:
            return iterator, itertools.chain(self._first, iterator)
        self._random_states = self._random_states_now()
        iterator = iter(self._data)
        return iterator, iterator

    def first_batch(self) -> Batch:
        """The first batch, on the host. It does not advance the data."""
        return jax.tree.map(lambda leaf: leaf[0, ...], self._to_part(self._first[0], 0))

    def short_batch(self) -> None:
        """Nothing is known of later batches."""

    # For checkpoints

    def settings(self) -> dict[str, object]:
        return {"batches": self._length}

    def sketches(self, name: str) -> dict[str, object]:
        """What identifies a list of batches. Other data is known by its first batch."""
        if not self.is_repeatable:
            return {}
        return data_sketches(name, list(map(self._whole, self._data)))

    def _state_dict(self) -> object:
        return _to_plain(self._data.state_dict()) if self._has_state_dict else None

    def _random_states_now(self) -> RandomStates:
        now = _random_states(self._data) if self._random_states else {}
        return {name: now[name] for name in self._random_states}

    def cursor(self) -> StreamCursor:
        """Where the data stands between two passes."""
        return self._cursor(source=self._state_dict(), generators=self._random_states_now())

    def _cursor(self, **fields: Any) -> StreamCursor:
        sizes = self.first_lengths if self._pads else None
        return StreamCursor(**fields, first=self._origin, sizes=sizes)

    def _cursor_after(self, iterator: object, part: Batch) -> StreamCursor:
        if self._has_state_dict:
            return self._cursor(source=self._state_dict())
        if hasattr(iterator, "get_state"):
            return self._cursor(iterator=iterator.get_state())
        return self._cursor(generators=self._random_states, last=part)

    def _reset(self, states: RandomStates) -> None:
        """Have the next pass start anew, from these random states."""
        _set_random_states(self._data, states)
        self._opened = None

    def resume(self, cursor: StreamCursor | None, anyway: bool) -> bool:
        """Have the next pass start at a checkpoint's cursor. False if this is surely other data."""
        self._resumed, self._anyway = cursor, anyway
        if cursor is not None and cursor.sizes and self._pads is not False:
            self.first_lengths = cursor.sizes
        if cursor is None or cursor.first is None or anyway or self.is_one_shot:
            return True
        states, first = cursor.first
        if agree(first, self._origin[1]):
            return True

        def replay() -> list[float]:
            self._reset(states)
            return quick_sketch([self._whole(item) for item in itertools.islice(self._data, 1)])

        # Where two tries from one random state differ, the data has no one first batch.
        replayed = replay()
        return agree(first, replayed) or not agree(replayed, replay())

    def _open_at(self, cursor: StreamCursor, done: int) -> Pass:
        """The pass in which a cursor stands, without the `done` batches behind it."""
        loads = self._has_state_dict and cursor.source is not None
        if loads or (cursor.generators and not self.is_one_shot):
            self._reset(cursor.generators or {})
        if loads:
            self._data.load_state_dict(_from_plain(cursor.source))
        iterator, items = self._open()
        if loads and not done:
            # The state at the end of a pass may stand for that end, and not for the next pass.
            first = list(itertools.islice(items, 1))
            return (iterator, itertools.chain(first, items)) if first else self._open()
        if cursor.iterator is not None and hasattr(iterator, "set_state"):
            iterator.set_state(cursor.iterator)
            return iterator, iterator
        if not loads:
            self._skip(items, done, cursor.last)
        return iterator, items

    def _skip(self, items: Iterator[object], done: int, last: Any) -> None:
        """Pass over `done` batches, and check that the last has the sketch `last`."""
        skipped = deque(itertools.islice(items, done), maxlen=1)
        if last is None or self._anyway:
            return
        # One array that agrees will do: random augmentation may change the others.
        now = quick_sketch([self._to_part(item, done - 1) for item in skipped])
        pairs = [pair for pair in zip(last, now, strict=False) if any(pair)]
        if not skipped or (pairs and not any(agree(*pair) for pair in pairs)):
            raise BadValueError(
                f"Batch {done - 1} of the data is not the one that the checkpoint's run took, so the "
                "rest of this epoch would repeat some examples and miss others. Give the data "
                'state_dict and load_state_dict, or pass resume="anyway" to accept that.'
            )
