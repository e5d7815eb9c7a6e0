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
from nnkit.paths import StrPath, local_path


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

    def history(self, event: Event) -> History:
        before = self.epochs_before(event)
        joined = {name: list(values) for name, values in event.memory["earlier"].items()}
        for name, values in plots.scalars(event.history).items():
            column = joined.setdefault(name, [])
            column += [math.nan] * (before - len(column)) + list(values)
        self._all = joined
        return joined


class _CsvFile:
    """A CSV file of which only the newest rows are written, unless the columns have changed."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._joined = _JoinedHistory()
        self._names: list[str] = []
        self._last_epoch = 1
        self._last_offset = 0  # where that epoch's row starts

    def start(self, event: Event) -> None:
        self._names = []
        self._joined.start(event)
        if event.is_first_process:
            with file_errors("write", self._path):
                if self._path.is_file():
                    self._path.open("a").close()
                else:
                    check_writable(self._path)
        self.write(event)

    def write(self, event: Event) -> None:
        columns = self._joined.history(event)
        epochs = self._joined.epochs_before(event) + event.epoch
        if not (event.is_first_process and columns):
            return
        goes_on = list(columns) == self._names and self._path.is_file()
        with (
            file_errors("write", self._path),
            self._path.open("r+" if goes_on else "w", newline="", encoding="utf-8") as file,
        ):
            writer = csv.writer(file)
            if goes_on:
                file.seek(self._last_offset)
                file.truncate()
            else:
                writer.writerow(["epoch", *map(_heading, columns)])
            for epoch in range(self._last_epoch if goes_on else 1, epochs + 1):
                self._last_epoch = epoch
                self._last_offset = file.tell()
                row = [
                    values[epoch - 1] if epoch <= len(values) else "" for values in columns.values()
                ]
                writer.writerow([epoch, *row])
        self._names = list(columns)


def csv_logger(path: StrPath) -> Callback:
    """Keep a CSV file with a row for each epoch, also across a resume. It replaces an older file.

    Given to several runs, it goes on counting epochs, and keeps the rows of them all.
    """
    file = _CsvFile(local_path(path))
    return Logger(kind="csv_logger", on_start=file.start, on_epoch=file.write, on_end=file.write)


class _EventFile:
    """A TensorBoard file, written directly: `flush` leaves the queue of tensorboardX's writer full."""

    def __init__(self, folder: Path) -> None:
        self._library = import_extra("tensorboardX", "tensorboard")
        self._folder = folder
        self._path = folder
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
        check_writable(self._path)
        first = self._joined.epochs_before(event) + 1
        self._append(first, file_version="brain.Event:2")
        # This hides what a run that was cut short wrote from here on, so its epochs come again.
        self._append(first, session_log={"status": "START"})
        self._write(self._joined.history(event), range(first, first + event.epoch))

    def _write(self, columns: History, epochs: Sequence[int]) -> None:
        for epoch, (name, values) in itertools.product(epochs, columns.items()):
            value = values[epoch - 1] if epoch <= len(values) else math.nan
            # `math.nan` itself marks an epoch without a value; another NaN is a value.
            if value is not math.nan and self._written.get(name) != (epoch, value):
                self._written[name] = epoch, value
                self._append(epoch, summary=self._library.summary.scalar(name, value))

    def write(self, event: Event) -> None:
        if event.is_first_process and event.epoch:
            epoch = self._joined.epochs_before(event) + event.epoch
            self._write(self._joined.history(event), [epoch])


def tensorboard(directory: StrPath) -> Callback:
    """Write each epoch's scalar logs for TensorBoard. It needs the `tensorboard` extra.

    Given to several runs, it goes on counting epochs.
    """
    file = _EventFile(local_path(directory))
    return Logger(kind="tensorboard", on_start=file.start, on_epoch=file.write, on_end=file.write)


def live_plot(*names: str, path: StrPath | None = None) -> Callback:
    """Redraw the curves of `run.plot(*names)` as epochs end. It needs the `plot` extra.

    They appear in the notebook's cell or in a window or, given a `path`, in that image file.
    """
    target = None if path is None else local_path(path)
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
