"""The progress of a long list, on standard error."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console

from nnkit import checks
from nnkit.display.progress import Progress

_SECONDS_BETWEEN_LINES = 10


class _Tally(Progress):
    """A live bar in a terminal or notebook. A log gets a line now and then."""

    def __init__(self, task: str, total: int, noun: str) -> None:
        super().__init__(1, total, visible=False)
        self._console = console = Console(stderr=True, highlight=False, markup=False, emoji=False)
        self._is_log = not (console.is_jupyter or console.is_interactive)
        self._task = task
        self._total = total
        self._noun = noun
        self._said = self._began

    def _label(self, epoch: int) -> str:
        return self._task

    def reach(self, done: int) -> None:
        now = time.perf_counter()
        is_late = self._is_log and now - self._said > _SECONDS_BETWEEN_LINES
        if is_late or done == self._total:
            self._said = now
            figures = f"{done}/{self._total} {self._noun}  {now - self._began:.1f}s"
            self.say(f"{self._task}  {figures}")
        elif self.due:
            self.step(1, done, {})


@contextmanager
def tally(
    task: str, total: int, noun: str, *, long: int, progress: bool
) -> Iterator[Callable[[int], None]]:
    """A function that is told how many are done. Fewer than `long` in all show nothing."""
    checks.flags(progress=progress)
    if not progress or total < long:
        yield lambda done: None
        return
    shown = _Tally(task, total, noun)
    try:
        shown.reach(0)
        yield shown.reach
    finally:
        shown.close()
