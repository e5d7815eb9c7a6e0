"""Keeping a second run out of a folder, but never the successor of a killed one."""

import errno
import itertools
import secrets
import threading
import time
from contextlib import suppress
from pathlib import Path

import filelock

from nnkit.errors import FileError, MissingFileError
from nnkit.urls import Url

LEASE_SECONDS = 10.0


def _in_use(folder: Path | Url) -> FileError:
    return FileError(f"Another run is using {folder}. Give each run a folder of its own.")


class FolderLock:
    """The lock of a local folder, which it makes."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        lock: filelock.BaseFileLock = filelock.FileLock(folder / ".lock", fallback_to_soft=False)
        try:
            try:
                lock.acquire(timeout=0)
            except OSError as error:
                if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                    raise
                # Without flock, only the renewal of a lease shows that a process elsewhere lives.
                lock = filelock.SoftFileLease(folder / ".lease", lease_duration=LEASE_SECONDS)
                lock.acquire(timeout=1.5 * LEASE_SECONDS)
        except filelock.Timeout:
            raise _in_use(folder) from None
        self._lock = lock

    def is_lost(self) -> bool:
        """Whether this process has stood still for so long that another has taken over."""
        return getattr(self._lock, "compromise", None) is not None

    def release(self) -> None:
        self._lock.release()


class UrlLease:
    """A file that a live run keeps changing. Changes are watched, so no clocks need agree."""

    def __init__(self, folder: Url) -> None:
        self._file = folder / ".lease"
        self._token = secrets.token_hex(16).encode()
        try:
            self._file.write_bytes(self._token, overwrite=False)
        except FileExistsError:
            self._take_over(folder)
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._renew, daemon=True)
        self._renewer.start()

    def _read(self) -> bytes:
        with suppress(MissingFileError):
            return self._file.read_bytes()
        return b""

    def _take_over(self, folder: Url) -> None:
        first, deadline = self._read(), time.monotonic() + LEASE_SECONDS
        while (now := self._read()) and time.monotonic() < deadline:
            if now != first:
                raise _in_use(folder)
            time.sleep(LEASE_SECONDS / 20)
        self._file.write_bytes(self._token)
        time.sleep(LEASE_SECONDS / 10)  # of two successors, the later one wins
        if self.is_lost():
            raise _in_use(folder)

    def _renew(self) -> None:
        for count in itertools.count():
            if self._released.wait(LEASE_SECONDS / 5):
                return
            with suppress(FileError):  # the next checkpoint will report it
                if self.is_lost():
                    return
                self._file.write_bytes(b"%s %d" % (self._token, count))

    def is_lost(self) -> bool:
        """Whether this process has stood still for so long that another has taken over."""
        return not self._file.read_bytes().startswith(self._token)

    def release(self) -> None:
        self._released.set()
        self._renewer.join()
        with suppress(FileError):  # then it lapses
            if not self.is_lost():
                self._file.remove()


def lock_folder(folder: Path | Url) -> FolderLock | UrlLease:
    return FolderLock(folder) if isinstance(folder, Path) else UrlLease(folder)
