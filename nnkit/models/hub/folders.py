"""Replacing the checkpoint in a folder as a whole, while the folder's other files stay.

No system call swaps several files at once. So the new ones are written aside, and then renamed into
place while the folder has no config, without which no library loads it. A failure undoes the
renames. After a kill among them, a whole copy of the new checkpoint stands in for the folder.
"""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from nnkit.errors import file_errors
from nnkit.models.hub import layout
from nnkit.models.hub.layout import CONFIG
from nnkit.storage.container import PARTIAL, flush

_WORK = f"{PARTIAL}checkpoint"
_WHOLE = f"{_WORK}/whole"


def readable(folder: Path) -> Path:
    """The folder or, if a save was killed while it swapped the files, that save's whole copy."""
    with file_errors("read", folder):
        was_killed = not (folder / CONFIG).exists() and (folder / _WHOLE / CONFIG).exists()
    return folder / _WHOLE if was_killed else folder


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Gives an empty folder to write a checkpoint to, which then replaces the one in `folder`."""
    work = folder / _WORK
    with file_errors("write", folder):
        folder.mkdir(parents=True, exist_ok=True)
        with _locked(folder):
            try:
                if readable(folder) != folder:
                    _swap(folder)
                shutil.rmtree(work, ignore_errors=True)
                (work / "draft").mkdir(parents=True)
                yield work / "draft"
                _settle(work / "draft", folder)
                (work / "draft").rename(folder / _WHOLE)
                _swap(folder)
            finally:
                # Where even the undoing failed, the whole copy is the only model there is.
                if (folder / CONFIG).exists() or not (work / "old" / CONFIG).exists():
                    shutil.rmtree(work, ignore_errors=True)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Let saves into one folder take turns."""
    file = folder / f"{PARTIAL}lock"
    with filelock.FileLock(file):
        try:
            yield
        finally:
            with suppress(OSError):
                file.unlink()


def _matching(folder: Path, *patterns: str) -> set[Path]:
    paths = (path for pattern in patterns for path in folder.glob(pattern))
    return {path.relative_to(folder) for path in paths if not path.is_dir()}


def _settle(draft: Path, folder: Path) -> None:
    """Give each file the permissions of the one that it replaces, or of any new file, and flush."""
    any_new_file = draft / CONFIG
    for file in sorted(_matching(draft, "**/*"), key=lambda file: file == Path(CONFIG)):
        flush(draft / file)
        with suppress(OSError):  # some file systems have no permissions
            shutil.copymode(
                folder / file if (folder / file).is_file() else any_new_file, draft / file
            )


def _outdated(folder: Path, new: Path, old: Path) -> set[Path]:
    """The files that a loader would take for part of the checkpoint that replaces them.

    After a kill, some are in `old` already.
    """
    had_model = (folder / CONFIG).exists() or (old / CONFIG).exists()
    patterns = [CONFIG, *layout.ALL_WEIGHTS, *layout.SENTENCE_SETTINGS]
    # A tokenizer or settings in a folder without a model were put there for this one.
    for group in (layout.PREPROCESSING, [layout.GENERATION]):
        if had_model or _matching(new, *group):
            patterns += group
    for checkpoint in (folder, old, new):
        with suppress(OSError, ValueError, TypeError, KeyError):
            modules = json.loads((checkpoint / layout.MODULES).read_bytes())
            for name in {Path(module["path"]).name for module in modules} - {"", ".."}:
                if not (folder / name).is_symlink():
                    patterns += [f"{name}/{file}" for file in (CONFIG, *layout.ALL_WEIGHTS)]
    replaced = {file for file in _matching(new, "**/*") if (folder / file).is_file()}
    return _matching(folder, *patterns) | replaced


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy(source, target)
        flush(target)


def _swap(folder: Path) -> None:
    """Move the old files out, the config first, and the new ones in, the config last."""
    whole, new, old = folder / _WHOLE, folder / _WORK / "new", folder / _WORK / "old"
    shutil.rmtree(new, ignore_errors=True)
    shutil.copytree(whole, new, copy_function=_link)
    leaving = sorted(_outdated(folder, new, old), key=lambda file: (file != Path(CONFIG), file))
    coming = sorted(_matching(new, "**/*"), key=lambda file: (file == Path(CONFIG), file))
    moves = [(folder / file, old / file) for file in leaving]
    moves += [(new / file, folder / file) for file in coming]
    begun = []
    try:
        for source, target in moves:
            target.parent.mkdir(parents=True, exist_ok=True)
            begun.append((source, target))
            source.replace(target)
        flush(folder)
    except BaseException:
        for source, target in reversed(begun):
            if not os.path.lexists(source):
                target.replace(source)
        raise
    finally:
        for parent in {file.parent for file in leaving + coming} - {Path()}:
            with suppress(OSError):  # unless it is empty
                (folder / parent).rmdir()
