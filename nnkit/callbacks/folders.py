"""Making sure, before the first step, that a callback will be able to write its file."""

import tempfile
from pathlib import Path

from nnkit.errors import FileError, file_errors


def make_room(path: Path) -> None:
    """Make the folder of `path`, and raise if a file cannot be put there."""
    if path.is_dir():
        raise FileError(f"Cannot write {path}, which is a folder. Give the name of a file.")
    with file_errors("write", path):
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
