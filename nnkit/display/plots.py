"""Training curves and confusion matrices, by matplotlib."""

import math
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, cast

import numpy as np
from numpy.typing import ArrayLike
from rich.console import Console

from nnkit import checks
from nnkit.display.notebook import CellOutput
from nnkit.display.tables import printable
from nnkit.errors import BadValueError, import_extra, suggestion
from nnkit.storage.container import atomically
from nnkit.urls import Url

if TYPE_CHECKING:
    from matplotlib.figure import Figure

History = Mapping[str, Sequence[float | np.ndarray]]
_COLUMNS = 3
_MOST_NUMBERED = 20  # a confusion matrix of more classes shows no counts


def _pyplot() -> ModuleType:
    return import_extra("matplotlib.pyplot", "plot")


def _figure() -> "Figure":
    """A figure of pyplot's that a cell shows once, even as its last value."""
    figure = _pyplot().figure(layout="constrained")

    def show() -> None:
        del figure._ipython_display_
        CellOutput().show(figure)
        _pyplot().close(figure)

    figure._ipython_display_ = show
    return figure


def scalars(history: History) -> dict[str, Sequence[float]]:
    """The columns of a history that hold one number for each epoch."""
    kept = {name: values for name, values in history.items() if values and not np.ndim(values[0])}
    return cast(dict[str, Sequence[float]], kept)


def progress_axis(history: History) -> tuple[str, list[int]]:
    """The unit in which a history counts, "step" or "epoch", and the count at each of its rows."""
    steps = {row: a for row, a in enumerate(history.get("step", ())) if isinstance(a, int)}
    counts = [0]
    for row in range(max(map(len, history.values()), default=0)):
        counts.append(steps.get(row, counts[-1] + 1))
    return "step" if steps else "epoch", counts[1:]


def curves(history: History, names: Sequence[str], figure: "Figure | None" = None) -> "Figure":
    """Draw a panel for each of `names`, by default all, with its training and validation curves."""
    unit, counts = progress_axis(history)
    logs = {
        name: values for name, values in scalars(history).items() if name != unit or unit == "epoch"
    }
    names = names or [name for name in logs if not (name.startswith("val_") and name[4:] in logs)]
    if not names:
        raise BadValueError("There is nothing to plot: no epoch has ended.")
    for name in names:
        if name not in logs:
            raise BadValueError(f"There is no curve {name!r}. {suggestion(name, logs)}")
    figure = figure or _figure()
    figure.clear()
    rows = math.ceil(len(names) / _COLUMNS)
    columns = min(len(names), _COLUMNS)
    figure.set_size_inches(4 * columns, 2.8 * rows)
    for place, name in enumerate(names, start=1):
        axes = figure.add_subplot(rows, columns, place)
        for label, values in (("training", logs[name]), ("validation", logs.get(f"val_{name}"))):
            if values:
                style = ".-" if len(values) < 40 else "-"
                axes.plot(counts[: len(values)], values, style, label=label)
        if len(axes.lines) > 1:
            axes.legend(frameon=False)
        axes.set_title(printable(name), parse_math=False)
        axes.set_xlabel(unit)
        axes.locator_params("x", integer=True, min_n_ticks=1)
        axes.spines[["top", "right"]].set_visible(False)
    return figure


class LiveCurves:
    """Curves that are redrawn during a run, in a file, a cell or a window, in at most a fifth of its time."""

    def __init__(self, path: Path | Url | None) -> None:
        _pyplot()  # raises now if the extra is missing
        self._path = path
        self._format = (path and Path(path.name).suffix[1:].lower()) or "png"

    def start(self) -> None:
        """Begin a new figure, or raise if it could not be shown."""
        self._figure: Figure = _pyplot().figure(layout="constrained")
        self._cell = CellOutput() if self._path is None and Console().is_jupyter else None
        self._due = 0.0
        canvas = self._figure.canvas
        wants_window = self._path is None and self._cell is None
        if not (wants_window and canvas.required_interactive_framework):
            _pyplot().close(self._figure)
            if wants_window:
                raise BadValueError("There is no window for the live plot: give it a path=.")
        checks.choice("image format", self._format, canvas.get_supported_filetypes())

    def draw(self, history: History, names: Sequence[str], final: bool) -> None:
        began = time.perf_counter()
        if began < self._due and not final:
            return
        curves(history, names, self._figure)
        if self._path is not None:
            with atomically(self._path) as draft:
                self._figure.savefig(draft, format=self._format)
        elif self._cell is not None:
            self._cell.show(self._figure)
        else:
            _pyplot().pause(0.001)
        self._due = began + 5 * (time.perf_counter() - began)


def plot_confusion_matrix(matrix: ArrayLike, labels: Sequence[object] | None = None) -> "Figure":
    """Draw the counts of `metrics.confusion_matrix`. It needs the `plot` extra.

    A cell's colour is its share of its true class, and `labels` names the classes.

    >>> figure = nk.plot_confusion_matrix([[8, 2], [1, 9]], ["cat", "dog"])
    >>> figure.savefig("confusion.png")
    """
    counts = np.asarray(matrix, np.float64)
    if counts.ndim != 2 or counts.shape[0] != counts.shape[1] or not counts.size:
        raise BadValueError(f"A confusion matrix is square, got shape {counts.shape}.")
    classes = len(counts)
    if labels is not None and len(labels) != classes:
        raise BadValueError(f"There are {classes} classes, but {len(labels)} labels.")
    figure = _figure()
    totals = counts.sum(1, keepdims=True)
    side = min(2.5 + 0.35 * classes, 10)
    figure.set_size_inches(side, side)
    axes = figure.add_subplot()
    shares = counts / np.where(totals == 0, 1, totals)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    axes.set(xlabel="predicted", ylabel="true")
    if labels is not None or classes <= _MOST_NUMBERED:
        texts = [printable(str(label)) for label in (range(classes) if labels is None else labels)]
        axes.set_xticks(range(classes), texts, parse_math=False)
        if max(map(len, texts)) > 3:
            for label in axes.get_xticklabels():
                label.set(rotation=45, ha="right", rotation_mode="anchor")
        axes.set_yticks(range(classes), texts, parse_math=False)
    for row, column in np.argwhere(counts) if classes <= _MOST_NUMBERED else ():
        color = "white" if shares[row, column] > 0.5 else "black"
        count = f"{counts[row, column]:g}"
        axes.text(column, row, count, ha="center", va="center", color=color, size=9)
    return figure
