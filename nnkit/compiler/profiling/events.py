"""Timing the operations of a compiled program as it runs, with JAX's profiler."""

import tempfile
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax

_END = "end: "  # on CPU, the event of an operation's end, which may be on another thread


class Span(NamedTuple):
    """One run of an operation, in seconds."""

    name: str
    start: float
    end: float


def record(run: Callable[[], object], is_wanted: Callable[[str], object]) -> list[Span]:
    """Every run of the operations whose names are wanted, during `run()`."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    options.enable_hlo_proto = False
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            run()
        data = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    events = []
    for plane in data.planes:
        on_device = plane.name.startswith("/device")  # where an event has its kernel's name
        for event in (event for line in plane.lines for event in line.events):
            name = dict(event.stats).get("hlo_op", event.name) if on_device else event.name
            if is_wanted(name.removeprefix(_END)):
                events.append(Span(name, event.start_ns / 1e9, event.end_ns / 1e9))
    spans: list[Span] = []
    unfinished: dict[str, deque[int]] = defaultdict(deque)
    for event in sorted(events, key=lambda event: event.start):
        if not event.name.startswith(_END):
            unfinished[event.name].append(len(spans))
            spans.append(event)
        elif places := unfinished[event.name.removeprefix(_END)]:
            place = places.popleft()
            spans[place] = spans[place]._replace(end=max(spans[place].end, event.end))
    return spans


def wall_times(spans: list[Span]) -> dict[str, float]:
    """The seconds of each operation. Those that run at once share that time, so none counts twice."""
    edges = [(span.start, 1, span.name) for span in spans]
    edges += [(span.end, -1, span.name) for span in spans]
    seconds: dict[str, float] = defaultdict(float)
    running: Counter[str] = Counter()
    before = 0.0
    for time, change, name in sorted(edges):
        for other, count in running.items():
            seconds[other] += (time - before) * count / max(running.total(), 1)
        running[name] += change
        if not running[name]:
            del running[name]
        before = time
    return seconds
