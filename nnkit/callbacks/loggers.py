"""Callbacks that show the history: as a CSV file, in TensorBoard, or as curves."""

import csv
import itertools
import math
import socket
import struct
import time
from collections.abc import Sequence
from pathlib import Path

from nnkit.callbacks.protocol import Callback, Event, History, Logger, check_writable
from nnkit.display import plots
from nnkit.errors import file_errors, import_extra, listing, warn
from nnkit.paths import StrPath, location
from nnkit.urls import Url, scratch_folder


def _heading(name: str) -> str:
    """A spreadsheet would run a name such as =1+1 as a formula."""
    return f"'{name}" if name.startswith(tuple("=+-@\t\r")) else name


class _JoinedHistory:
    """The scalar logs of all the runs that one logger was given to, one run after the other."""

    def __init__(self) -> None:
        self._all: History = {}

    def start(self, event: Event) -> None:
        event.memory.setdefault("earlier", self._all)  # a resumed run has its own

    @staticmethod
    def epochs_before(event: Event) -> int:
        return max(map(len, event.memory["earlier"].values()), default=0)

    @staticmethod
    def count_before(event: Event) -> int:
        """The steps or epochs of the earlier runs."""
        return max(plots.progress_axis(event.memory["earlier"])[1], default=0)

    def history(self, event: Event) -> History:
        before = self.epochs_before(event)
        joined = {name: list(values) for name, values in event.memory["earlier"].items()}
        own: History = {name: list(values) for name, values in plots.scalars(event.history).items()}
        unit, counts = plots.progress_axis(own)
        if unit == "step":
            offset = self.count_before(event)
            own["step"] = [offset + count for count in counts]
        for name, values in own.items():
            column = joined.setdefault(name, [])
            column += [math.nan] * (before - len(column)) + values
        self._all = joined
        return joined


def _counted(history: History) -> tuple[str, list[int], History]:
    """A history's unit, the count at each row, and its logs."""
    unit, counts = plots.progress_axis(history)
    return unit, counts, {n: a for n, a in history.items() if (n, unit) != ("step", "step")}


class _CsvFile:
    """A CSV file of which only the newest rows are written, unless the columns have changed."""

    def __init__(self, path: Path | Url) -> None:
        self._target = path
        self._path = path if isinstance(path, Path) else scratch_folder(self) / "log.csv"
        self._joined = _JoinedHistory()
        self._names: list[str] = []
        self._last_epoch = 1
        self._last_offset = 0  # where that epoch's row starts

    def start(self, event: Event) -> None:
        self._names = []
        self._joined.start(event)
        if event.is_first_process:
            with file_errors("write", self._path):
                if isinstance(self._target, Path) and self._path.is_file():
                    self._path.open("a").close()
                else:
                    check_writable(self._target)
        self.write(event)

    def write(self, event: Event) -> None:
        unit, counts, columns = _counted(self._joined.history(event))
        names = [unit, *columns]
        if not (event.is_first_process and columns):
            return
        goes_on = names == self._names and self._path.is_file()
        with (
            file_errors("write", self._path),
            self._path.open("r+" if goes_on else "w", newline="", encoding="utf-8") as file,
        ):
            writer = csv.writer(file)
            if goes_on:
                file.seek(self._last_offset)
                file.truncate()
            else:
                writer.writerow(map(_heading, names))
            for epoch in range(self._last_epoch if goes_on else 1, len(counts) + 1):
                self._last_epoch = epoch
                self._last_offset = file.tell()
                row = [
                    values[epoch - 1] if epoch <= len(values) else "" for values in columns.values()
                ]
                writer.writerow([counts[epoch - 1], *row])
        self._names = names
        if isinstance(self._target, Url):
            self._target.upload(self._path)


def csv_logger(path: StrPath) -> Callback:
    """Keep a CSV file with a row for each epoch, also across a resume. It replaces an older file.

    Its first column counts steps or epochs, as the run does. Given to several runs, it goes on
    counting, and keeps the rows of them all.
    """
    file = _CsvFile(location(path))
    return Logger(kind="csv_logger", on_start=file.start, on_epoch=file.write, on_end=file.write)


class _EventFile:
    """A TensorBoard file, written directly: `flush` leaves the queue of tensorboardX's writer full."""

    def __init__(self, folder: Path | Url) -> None:
        self._library = import_extra("tensorboardX", "tensorboard")
        self._target = folder
        self._folder = self._path = folder if isinstance(folder, Path) else scratch_folder(self)
        self._joined = _JoinedHistory()
        self._written: dict[str, tuple[int, float]] = {}  # each log's last epoch and value

    def _append(self, step: int, **content: object) -> None:
        event = self._library.proto.event_pb2.Event(wall_time=time.time(), step=step, **content)
        record = event.SerializeToString()
        with file_errors("write", self._path), self._path.open("ab") as file:
            for part in (struct.pack("<Q", len(record)), record):
                checksum = self._library.record_writer.masked_crc32c(part)
                file.write(part + struct.pack("<I", checksum))

    def start(self, event: Event) -> None:
        self._joined.start(event)
        if not event.is_first_process:
            return
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        name = f"events.out.tfevents.{seconds}.{socket.gethostname()}.{nanoseconds:09d}"
        self._path = self._folder / name
        self._written = {}
        check_writable(self._target / name)
        first = self._joined.count_before(event) + 1
        self._append(first, file_version="brain.Event:2")
        # This hides what a run that was cut short wrote from here on, so its epochs come again.
        self._append(first, session_log={"status": "START"})
        before = self._joined.epochs_before(event)
        self._write(self._joined.history(event), range(before + 1, before + event.epoch + 1))

    def _write(self, history: History, epochs: Sequence[int]) -> None:
        _, counts, columns = _counted(history)
        for epoch, (name, values) in itertools.product(epochs, columns.items()):
            value = values[epoch - 1] if epoch <= len(values) else math.nan
            # `math.nan` itself marks an epoch without a value; another NaN is a value.
            if value is not math.nan and self._written.get(name) != (epoch, value):
                self._written[name] = epoch, value
                self._append(counts[epoch - 1], summary=self._library.summary.scalar(name, value))
        if isinstance(self._target, Url):
            (self._target / self._path.name).upload(self._path)

    def write(self, event: Event) -> None:
        if event.is_first_process and event.epoch:
            epoch = self._joined.epochs_before(event) + event.epoch
            self._write(self._joined.history(event), [epoch])


def tensorboard(directory: StrPath) -> Callback:
    """Write each epoch's scalar logs for TensorBoard. It needs the `tensorboard` extra.

    It counts steps or epochs, as the run does. Given to several runs, it goes on counting.
    """
    file = _EventFile(location(directory))
    return Logger(kind="tensorboard", on_start=file.start, on_epoch=file.write, on_end=file.write)


def live_plot(*names: str, path: StrPath | None = None) -> Callback:
    """Redraw the curves of `run.plot(*names)` as epochs end. It needs the `plot` extra.

    They appear in the notebook's cell or in a window or, given a `path`, in that image file.
    """
    target = None if path is None else location(path)
    view = plots.LiveCurves(target)
    joined = _JoinedHistory()

    def on_start(event: Event) -> None:
        joined.start(event)
        if event.is_first_process:
            view.start()
            if target is not None:
                check_writable(target)

    def draw(event: Event, final: bool = False) -> None:
        curves = joined.history(event)
        if not (event.is_first_process and event.history):
            return
        present = [name for name in names if name in curves]  # a callback may yet add the others
        if final and len(present) < len(names):
            view.draw(curves, [], final)
            warn(
                f"The run did not log all of {listing(names)}, so live_plot drew {listing(curves)}."
            )
        elif present or not names:
            view.draw(curves, present, final)

    return Logger(
        kind="live_plot",
        on_start=on_start,
        on_epoch=draw,
        on_end=lambda event: draw(event, final=True),
        reads=names,
    )
