"""The errors nnkit raises. Each is an `NNKitError` and the fitting built-in exception."""

import difflib
import importlib
import os
import sys
import traceback
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType


class NNKitError(Exception):
    """The base class of every error that nnkit raises."""


class BadValueError(NNKitError, ValueError):
    """An option, shape, name or value is wrong."""


class BadTypeError(NNKitError, TypeError):
    """An argument is of the wrong type, missing or unknown."""


class BadIndexError(BadValueError, IndexError):
    """An index, id or label is out of range."""


class NonFiniteError(BadValueError, FloatingPointError):
    """A computation made a NaN or an infinity."""


class OutOfMemoryError(BadValueError, MemoryError):
    """An array is larger than a device's memory."""


class BadFileError(NNKitError, ValueError):
    """A file is too new, past a limit or not what was asked for."""


class DamagedFileError(BadFileError):
    """A file is truncated or altered."""


class ForeignFileError(BadFileError):
    """A file is intact, but another library wrote it, or it holds what nnkit does not read."""


class FileError(NNKitError, OSError):
    """A file could not be read or written."""


class MissingFileError(FileError, FileNotFoundError):
    """A file or folder does not exist."""


class NoPermissionError(FileError, PermissionError):
    """A file may not be read or written."""


class UnknownNameError(NNKitError, AttributeError):
    """A module or a model has no such attribute."""


class MissingExtraError(NNKitError, ImportError):
    """An optional dependency is not installed."""


def warn(message: str) -> None:
    """Report slowness, or something that was put right, at the line that first entered nnkit.

    What would leave a result wrong, or lose work, raises instead.
    """
    package = os.path.dirname(__file__) + os.sep
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe())]
    outermost = max(depth for depth, file in enumerate(files) if file.startswith(package))
    warnings.warn(message, stacklevel=outermost + 2)


@contextmanager
def file_errors(action: str, path: object) -> Iterator[None]:
    """Turn the operating system's errors into nnkit's, keeping their number and kind."""
    try:
        yield
    except FileError:
        raise
    except OSError as error:
        kind = FileError
        if isinstance(error, FileNotFoundError):
            kind = MissingFileError
        elif isinstance(error, PermissionError):
            kind = NoPermissionError
        message = f"Cannot {action} {path}: {error.strerror or error}"
        arguments = (message,) if error.errno is None else (error.errno, message)
        raise kind(*arguments) from error


def listing(items: Iterable[object], limit: int = 12) -> str:
    """Quote the first few items, for an error message."""
    quoted = [repr(item) for item in items]
    rest = f" and {len(quoted) - limit} more" if len(quoted) > limit else ""
    return (", ".join(quoted[:limit]) or "none") + rest


def suggestion(given: object, known: Iterable[object]) -> str:
    """The end of an error message: the choice that is closest to `given`, then all of them."""
    choices = list(known)
    close = difflib.get_close_matches(str(given), [str(choice) for choice in choices], n=1)
    guess = f"Did you mean {close[0]!r}? " if close else ""
    return f"{guess}Choose from: {listing(choices, limit=30)}."


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra holds it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"This needs {module}, which is in nnkit's {extra!r} extra. "
            f'In a checkout of nnkit, run: pip install ".[{extra}]"'
        ) from error
