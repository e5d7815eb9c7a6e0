"""Continuous batching: requests from any threads share one batch, and join and leave between steps.

A thread of the scheduler's own runs the model for as long as there are requests. Callers only wait
for their tokens, so nothing that one of them does, be it slow or interrupted, holds up another.
"""

import itertools
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from queue import SimpleQueue
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from nnkit.compiler.state import ModelState
from nnkit.generation.decoding import PREFILL_CHUNK, Inputs, decoder_of
from nnkit.generation.params import SamplingParams
from nnkit.generation.sampling import NAN, Sequences, choose, no_token_error
from nnkit.generation.slots import SHORT_CHUNK, Slot, Slots, common_length, shapes_of
from nnkit.graph.nodes import Model

ROOM = 256  # new tokens that a cache has room for when it is made

_choose = jax.jit(choose)
# The settings of JAX that a thread can have for itself, and that change what a model computes.
_THREAD_SETTINGS: list[Any] = [jax.enable_x64, jax.default_matmul_precision, jax.default_device]


def thread_settings(state: ModelState) -> list[object]:
    """The caller's values of those. A state in float64 is computed in it, from any thread."""
    is_wide = any(leaf.dtype == np.float64 for leaf in jax.tree.leaves(state))
    return [is_wide or jax.enable_x64.value, *(setting.value for setting in _THREAD_SETTINGS[1:])]


class Token(NamedTuple):
    id: int
    is_last: bool
    logprobs: list[tuple[int, float]]  # if asked for: its own, then those of the likeliest ids


@dataclass(eq=False)
class Request:
    """One text to continue."""

    ids: list[int]  # the prompt, to which the scheduler adds
    max_new_tokens: int
    params: SamplingParams  # of which the scheduler follows those that choose and stop
    # Compiled forms of `process`, which edit the logits in this order.
    edits: Sequence[Callable[..., Array]] = ()
    # The model's other inputs, padded to each length that would do, the shortest first.
    inputs: Sequence[Inputs] = ({},)
    logprobs: int | None = None  # of how many of the likeliest tokens

    # Set by the scheduler:
    generated: int = 0
    cached: int = 0  # tokens of the prompt that it did not have to read
    had_inputs: bool = False  # whether the same holds for the other inputs
    is_over: bool = False
    events: SimpleQueue[tuple["Request", Token | BaseException]] = field(
        default_factory=SimpleQueue
    )


class Scheduler:
    """Runs the requests for one model and state, up to `slots` at a time."""

    def __init__(self, model: Model, state: ModelState, slots: int, inputs: Inputs) -> None:
        self._settings = thread_settings(state)
        with self._callers_settings():
            decoder, state = decoder_of(model, state, inputs)
            self._slots = Slots(decoder, state, slots, inputs)
        self.logits = self._slots.logits
        self._decoder = decoder
        self._waiting: deque[Request] = deque()
        self._running: dict[Slot, Request] = {}
        self._clock = itertools.count(1)
        self._lock = threading.Lock()  # for `_is_driven`, and for adding to `_waiting`
        self._driver = threading.Lock()  # held by the thread that runs the model
        self._is_driven = False

    @contextmanager
    def _callers_settings(self) -> Iterator[None]:
        with ExitStack() as stack:
            for setting, value in zip(_THREAD_SETTINGS, self._settings, strict=True):
                if setting.value != value:
                    stack.enter_context(setting(value))
            yield

    def run(
        self, requests: Iterable[Request], at_once: int, receive: Callable[[Request, Token], bool]
    ) -> None:
        """Call `receive` in this thread with each new token. It returns True to end that request.

        No more than `at_once` of the requests are in line, so other callers get their turns.
        """
        events: SimpleQueue[tuple[Request, Token | BaseException]] = SimpleQueue()
        rest, active = iter(requests), set[Request]()
        try:
            while True:
                if new := list(itertools.islice(rest, at_once - len(active))):
                    active.update(new)
                    self._submit(new, events)
                if not active:
                    return
                request, event = events.get()
                if request not in active:
                    continue
                if isinstance(event, BaseException):
                    raise event
                if receive(request, event) or event.is_last:
                    request.is_over = True
                    active.remove(request)
        finally:
            for request in active:
                request.is_over = True

    def _submit(self, requests: list[Request], events: SimpleQueue[Any]) -> None:
        specs, name = self._decoder.stream.program.inputs, self._decoder.ids
        for request in requests:
            specs.check_ids({**request.inputs[0], name: np.array([request.ids])})
            request.events = events
        with self._lock:
            self._waiting.extend(requests)
            if not self._is_driven:
                threading.Thread(target=self._drive, name="nnkit scheduler", daemon=False).start()

    def warm_up(self, length: int, requests: Sequence[Request]) -> None:
        """Compile for prompts up to `length`, and for the inputs and settings of these requests."""
        with self._driver, self._callers_settings():
            every_inputs = requests[0].inputs
            self._slots.reserve(length + ROOM, every_inputs[-1], exact=True)
            logits = self._slots.warm_up(every_inputs)
            for request in requests:
                jax.block_until_ready(self._next_token(request, logits))

    def _drive(self) -> None:
        with self._driver, self._callers_settings():
            while self._has_work():
                self._admit()
                self._prefill()
                self._decode()

    def _has_work(self) -> bool:
        self._running = {slot: it for slot, it in self._running.items() if not it.is_over}
        with self._lock:
            self._is_driven = bool(self._waiting or self._running)
            return self._is_driven

    @contextmanager
    def _on_behalf_of(self, *requests: Request) -> Iterator[None]:
        """An exception within ends these requests, and goes to their callers."""
        try:
            yield
        except BaseException as error:
            for request in requests:
                request.is_over = True
                request.events.put((request, error))

    def _make_room(self, request: Request) -> None:
        if len(request.ids) > self._slots.capacity:
            room = min(request.max_new_tokens - request.generated, ROOM)
            self._slots.reserve(len(request.ids) + room, request.inputs[0])

    def _admit(self) -> None:
        """Give the free slots to those who have waited longest."""
        while self._waiting and len(self._running) < len(self._slots.all):
            request = self._waiting[0]
            if not request.is_over and self._is_being_read(request.ids):
                return
            self._waiting.popleft()
            if request.is_over:
                continue
            with self._on_behalf_of(request):
                self._make_room(request)
                # Only rows whose inputs have the same shapes can share a step.
                running = {shapes_of(slot.inputs) for slot in self._running}
                joining = [inputs for inputs in request.inputs if shapes_of(inputs) in running]
                free = [slot for slot in self._slots.all if slot not in self._running]
                inputs = joining[-1] if joining else request.inputs[0]
                slot, request.had_inputs = self._slots.take(free, request.ids, inputs)
                request.cached, slot.last_used = len(slot.tokens), next(self._clock)
                self._running[slot] = request

    def _is_being_read(self, ids: list[int]) -> bool:
        """Whether a slot is about to read much of this prompt, which can then be copied from it."""
        return any(
            common_length(request.ids[:-1], ids) - len(slot.tokens) > SHORT_CHUNK
            for slot, request in self._running.items()
        )

    def _prefill(self) -> None:
        """Read the joining prompts in turns, for as long as one full chunk takes."""
        for request in self._running.values():
            with self._on_behalf_of(request):
                self._make_room(request)
        for slot, request in self._running.items():
            with self._on_behalf_of(request):
                self._slots.lengthen(slot)
        budget = PREFILL_CHUNK
        while reading := [slot for slot in self._running if self._unread(slot)]:
            slot = min(reading, key=lambda slot: slot.last_used)
            unread = self._unread(slot)
            if (budget := budget - self._slots.chunk_size(len(unread))) < 0:
                return
            slot.last_used = next(self._clock)
            with self._on_behalf_of(self._running[slot]):
                self._slots.prefill(slot, unread, self._expected_rows)

    def _unread(self, slot: Slot) -> list[int]:
        """What a slot has to read before it can decode, which reads the last token."""
        request = self._running[slot]
        return [] if request.is_over else request.ids[len(slot.tokens) : -1]

    @property
    def _expected_rows(self) -> int:
        return min(len(self._running) + len(self._waiting), len(self._slots.all))

    def _decode(self) -> None:
        """One new token for each row that has read its prompt."""
        batches = defaultdict(list)
        for slot, request in self._running.items():
            if not (request.is_over or self._unread(slot)):
                batches[shapes_of(slot.inputs)].append(slot)
        for slots in batches.values():
            requests = [self._running[slot] for slot in slots]
            with self._on_behalf_of(*requests):
                last = [request.ids[-1] for request in requests]
                rows = self._slots.decode(slots, last, self._expected_rows)
                chosen = {}
                for request, logits in zip(requests, rows, strict=True):
                    with self._on_behalf_of(request):
                        chosen[request] = self._next_token(request, logits)
                for slot, request, logits in zip(slots, requests, rows, strict=True):
                    slot.last_used = next(self._clock)
                    if request in chosen:
                        with self._on_behalf_of(request):
                            self._emit(slot, request, chosen[request].item(), logits)

    def _next_token(self, request: Request, logits: Array) -> Array:
        if request.edits:
            ids, lengths = Sequences.of([np.array(request.ids)], self._slots.capacity)
            for edit in request.edits:
                logits = edit(logits, ids, lengths)
        params = replace(request.params, stops=None, repetition_penalty=None, process=None)  # type: ignore[arg-type]
        return _choose(logits, params, np.int32(request.generated))

    def _emit(self, slot: Slot, request: Request, token: int, logits: Array) -> None:
        request.generated += 1
        if token == NAN:
            slot.clear()
            raise no_token_error(request.generated, bool(request.edits))
        request.ids.append(token)
        is_last = token in request.params.stops or request.generated == request.max_new_tokens
        logprobs = [] if request.logprobs is None else _logprobs(logits, token, request.logprobs)
        request.is_over |= is_last
        request.events.put((request, Token(token, is_last, logprobs)))


def _logprobs(logits: Array, token: int, count: int) -> list[tuple[int, float]]:
    """The token's log-probability and the highest ones. On the host, no `count` has to compile."""
    row = np.asarray(logits)[0]
    row = row - row.max()
    row -= np.log(np.exp(row).sum())
    top = np.argpartition(-row, min(count, len(row) - 1))[:count].tolist()
    return [(at, float(row[at])) for at in [token, *sorted(top, key=lambda at: (-row[at], at))]]
