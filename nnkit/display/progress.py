"""The progress of a run: a live bar in a terminal or notebook, and one line an epoch everywhere."""

import time
from collections.abc import Mapping

import numpy as np
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from nnkit.display.notebook import CellOutput
from nnkit.display.tables import printable

_REFRESH_SECONDS = 0.1


def _figures(logs: Mapping[str, float]) -> str:
    """The scalar logs as one line."""
    parts = []
    for name, value in logs.items():
        if np.ndim(value) == 0:
            is_extreme = 0 < abs(value) < 1e-3 or abs(value) >= 1e6
            parts.append(f"{printable(name)} {value:{'.1e' if is_extreme else '.4f'}}")
    return "  ".join(parts)


class Progress:
    """The lines and the bar of one run. It shows nothing unless `visible`.

    `steps` are those of an epoch or, without `epochs`, of the whole run, which is then counted in steps.
    """

    def __init__(self, epochs: int | None, steps: int | None, visible: bool) -> None:
        self._epochs = epochs
        self._steps = steps
        self._console = Console(highlight=False, markup=False, emoji=False) if visible else None
        self._live: Live | None = None
        self._cell = CellOutput()
        self._lines: list[Text] = []
        self._began = time.perf_counter()
        self._drawn = 0.0

    @property
    def due(self) -> bool:
        """Whether there is a bar, and it is time to draw it again."""
        console = self._console
        if console is None or not (console.is_jupyter or console.is_interactive):
            return False
        return time.perf_counter() - self._drawn > _REFRESH_SECONDS

    def _label(self, epoch: int) -> str:
        if self._epochs is None:
            return "step"
        return f"epoch {epoch:>{len(str(self._epochs))}}/{self._epochs}"

    def _show_in_cell(self, *bar: RenderableType) -> None:
        view = Table.grid()
        view.add_row(Group(*self._lines, *bar))
        self._cell.show(view)

    def step(self, epoch: int, step: int, logs: Mapping[str, float]) -> None:
        """Draw the bar. Call it only when it is `due`."""
        assert self._console is not None
        self._drawn = time.perf_counter()
        bar = Table.grid(padding=(0, 2))
        count = f"{step}/{self._steps}" if self._steps else f"{'step ' * bool(self._epochs)}{step}"
        figures = Text(f"{count}  {_figures(logs)}", no_wrap=True, overflow="ellipsis")
        label = Text(self._label(epoch), no_wrap=True)
        bar.add_row(label, ProgressBar(self._steps, step, width=20), figures)
        if self._console.is_jupyter:
            self._show_in_cell(bar)
            return
        if self._live is None:
            self._live = Live(console=self._console, auto_refresh=False, transient=True)
            self._live.start()
        self._live.update(bar, refresh=True)

    def epoch(self, epoch: int, steps: int, logs: Mapping[str, float]) -> None:
        """Print an epoch's line. `steps` are counted as in the bar."""
        now, label = time.perf_counter(), self._label(epoch)
        if self._epochs is not None:
            self._steps = steps  # the length of the next bar
        elif self._steps:
            label += f" {steps:>{len(str(self._steps))}}/{self._steps}"
        else:
            label += f" {steps}"
        self.say(f"{label}  {now - self._began:5.1f}s  {_figures(logs)}")
        self._began = now

    def say(self, line: str) -> None:
        """Print a line that stays, above the bar."""
        if self._console is None:
            return
        if not self._console.is_jupyter:
            self._console.print(line, soft_wrap=True)
            return
        self._lines.append(Text(line))
        if self.due:
            self._drawn = time.perf_counter()
            self._show_in_cell()

    def close(self) -> None:
        if self._live is not None:
            self._live.stop()
        if self._lines or self._cell.is_shown:
            self._show_in_cell()
