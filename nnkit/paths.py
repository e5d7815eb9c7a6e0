"""Every path that nnkit is given passes through `local_path`."""

import os
import re
from pathlib import Path

from nnkit.errors import BadTypeError, BadValueError

StrPath = str | os.PathLike[str]

# One slash is enough, as `Path("gs://a")` keeps only one. A single letter is a drive of Windows.
_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.:-]+):[/\\]")


def local_path(path: StrPath) -> Path:
    """The absolute path on this machine, with `~` as the home folder. A URL is refused."""
    try:
        text = os.fsdecode(path)
    except TypeError:
        raise BadTypeError(
            f"A path must be a string or a Path, got {type(path).__name__}."
        ) from None
    if scheme := _SCHEME.match(text):
        raise BadValueError(
            f"nnkit reads and writes only local paths, and {text!r} has the scheme "
            f"'{scheme[1]}://'. Mount that storage, or use a local path and copy the files."
        )
    expanded = os.path.expanduser(text)
    if expanded != text and os.path.exists(text) and not os.path.exists(expanded):
        raise BadValueError(
            f"{text!r} may mean {expanded}, in the home folder, or the one that exists under the "
            f"working folder. Write {expanded!r} or {'./' + text!r}."
        )
    return Path(expanded).absolute()
