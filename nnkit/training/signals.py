"""Catching Ctrl-C and SIGTERM, so that a run can finish its step."""

import signal
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import FrameType
from typing import Self

Handler = Callable[[int, FrameType | None], object]


class Terminated(SystemExit):
    """Ends the process after SIGTERM, with the usual status. `run` is what had been reached."""

    def __init__(self, run: object) -> None:
        super().__init__(128 + signal.SIGTERM)
        self.run = run


class Signals(ExitStack):
    """While it is entered, signals are only noted. A second Ctrl-C interrupts at once."""

    def __init__(self) -> None:
        super().__init__()
        self.received = 0  # the number of the first signal
        self.forced = False  # whether the run was cut off at any point, by a second Ctrl-C
        self._errors: list[Exception] = []

    def _note(self, number: int, _: FrameType | None) -> None:
        if self.received and number == signal.SIGINT:
            self.forced = True
            raise KeyboardInterrupt
        self.received = self.received or number

    def _defer_errors(self, handler: Handler, number: int, frame: FrameType | None) -> None:
        try:
            handler(number, frame)
        except Exception as error:
            self._errors.append(error)

    def _install(self, number: int, handler: Handler) -> None:
        before = signal.signal(number, handler)
        self.callback(signal.signal, number, signal.SIG_DFL if before is None else before)

    def __enter__(self) -> Self:
        if threading.current_thread() is not threading.main_thread():
            return self
        for number in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(number) != signal.SIG_IGN:
                self._install(number, self._note)
        # When a worker dies, PyTorch's handler raises wherever the main thread happens to be.
        if hasattr(signal, "SIGCHLD") and callable(handler := signal.getsignal(signal.SIGCHLD)):
            self._install(signal.SIGCHLD, partial(self._defer_errors, handler))
        return self

    def raise_deferred(self) -> None:
        """Raise the error of a loader's dead worker, unless the signal to the run killed it."""
        if self._errors and not self.received:
            raise self._errors.pop(0)
