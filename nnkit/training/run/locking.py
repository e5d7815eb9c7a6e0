"""Keeping a second run out of a folder of checkpoints, but never the successor of a killed one."""

import errno
from pathlib import Path

import filelock

from nnkit.errors import FileError

LEASE_SECONDS = 10.0
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


def _acquired(folder: Path) -> filelock.BaseFileLock:
    lock: filelock.BaseFileLock = filelock.FileLock(folder / ".lock", fallback_to_soft=False)
    try:
        lock.acquire(timeout=0)
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
        # Nothing tells whether a process on another machine lives, but for its renewing a lease.
        lock = filelock.SoftFileLease(folder / ".lease", lease_duration=LEASE_SECONDS)
        lock.acquire(timeout=1.5 * LEASE_SECONDS)
    return lock


class FolderLock:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        try:
            self._lock = _acquired(folder)
        except filelock.Timeout:
            raise FileError(
                f"Another run is using {folder}. Give each run a folder of its own."
            ) from None

    def check(self) -> None:
        """Raise if this process stood still for so long that another has taken its lease."""
        if getattr(self._lock, "compromise", None) is not None:
            raise FileError(
                f"Another run has taken over {self._folder}, so this one may not write."
            )

    def close(self) -> None:
        self._lock.release()
