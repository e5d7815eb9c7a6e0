"""Whisper's time tokens: the rules that keep them in order, and the segments that they mark.

Every id from `first` on is a time. A segment is a time, its text, and a later time.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from nnkit.pipelines.constraints import Constraints, last_tokens


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TimedConstraints:
    others: Constraints
    first: int = field(metadata={"static": True})
    stop: int = field(metadata={"static": True})  # the ids below it are text
    latest_start: int | None = field(metadata={"static": True})  # in ticks

    def __call__(self, logits: Array, ids: Array, lengths: Array) -> Array:
        logits = self.others(logits, ids, lengths)
        start = self.others.for_rows(self.others.starts, len(logits))
        made = lengths[:, None] - start
        tokens = jnp.arange(logits.shape[1], dtype=ids.dtype)[None]
        is_time = tokens >= self.first

        ends_in_time = last_tokens(ids, lengths, 2) >= self.first
        after_time = (made >= 1) & ends_in_time[:, 1:]
        has_opened = after_time & ((made < 2) | ends_in_time[:, :1])
        has_closed = after_time & ~has_opened
        places = jnp.arange(ids.shape[1], dtype=lengths.dtype)[None]
        is_new = (places >= start) & (places < lengths[:, None])
        latest = jnp.where(is_new, ids, 0).max(1, keepdims=True)

        banned = tokens == self.first - 1  # which says that no times follow
        banned |= has_opened & is_time
        banned |= has_closed & (tokens < self.stop)
        # The next segment may start when the last one ended, but none is empty.
        banned |= is_time & jnp.where(has_closed, tokens < latest, tokens <= latest)
        banned |= (made == 0) & ~is_time
        if self.latest_start is not None:
            banned |= (made == 0) & (tokens > self.first + self.latest_start)
        logits = jnp.where(banned, -jnp.inf, logits)

        any_time = jax.nn.logsumexp(logits[:, self.first :], 1, keepdims=True)
        best_other = logits[:, : self.first].max(1, keepdims=True)
        return jnp.where((any_time > best_other) & ~is_time, -jnp.inf, logits)


class Segment(NamedTuple):
    """Its times are in ticks from the start of its window."""

    tokens: list[int]
    start: int
    end: int


def is_open(tokens: list[int], first: int) -> bool:
    """Whether not even the first segment has its closing time."""
    return sum(token >= first for token in tokens) < 2


def segments_of(
    tokens: list[int], first: int, ticks: int, ran_out: bool = False
) -> tuple[list[Segment], int]:
    """The segments in a window of so many ticks, and the tick at which the next window starts.

    A segment that the window's end broke off is left for the next window, unless it is the first.
    If the decoder `ran_out` of room, what follows the last whole segment has not been heard yet.
    """
    is_time = [token >= first for token in tokens]
    cuts = [place for place in range(1, len(tokens)) if is_time[place - 1] and is_time[place]]
    is_complete = not cuts or is_time[-2:] == [False, True]
    ends = [*cuts, len(tokens)] if is_complete else cuts
    segments = []
    for begin, end in zip([0, *ends], ends, strict=False):
        part = tokens[begin:end]
        if text := [token for token in part if token < first]:
            opening = max(part[0] - first, 0)
            closing = part[-1] - first if part[-1] >= first else max(ticks, opening)
            segments.append(Segment(text, opening, closing))
    if is_complete:
        return segments, (tokens[-1] - first or ticks) if ran_out and is_time[-1] else ticks
    return segments, (tokens[cuts[-1] - 1] - first) or ticks
