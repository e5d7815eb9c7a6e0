"""Every path that nnkit is given passes through `location`."""

import os
import re
from pathlib import Path

from nnkit.errors import BadTypeError, BadValueError
from nnkit.urls import Url

StrPath = str | os.PathLike[str]

# One slash is enough, as `Path("gs://a")` keeps only one. A single letter is a drive of Windows.
_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.:-]+):[/\\]")


def location(path: StrPath | Url) -> Path | Url:
    """A URL, or the absolute path on this machine, with `~` as the home folder."""
    if isinstance(path, Url):
        return path
    try:
        text = os.fsdecode(path)
    except TypeError:
        raise BadTypeError(
            f"A path must be a string or a Path, got {type(path).__name__}."
        ) from None
    text = text.removeprefix("file://")
    if scheme := _SCHEME.match(text):
        if not text.startswith("//", scheme.end() - 1):
            raise BadValueError(
                f"This path looks like a URL that has lost a slash of '{scheme[1]}://', as it does "
                "in a Path. Give a URL as a string."
            )
        return Url(text)
    expanded = os.path.expanduser(text)
    if expanded != text and os.path.exists(text) and not os.path.exists(expanded):
        raise BadValueError(
            f"{text!r} may mean {expanded}, in the home folder, or the one that exists under the "
            f"working folder. Write {expanded!r} or {'./' + text!r}."
        )
    return Path(expanded).absolute()


def local_path(path: StrPath) -> Path:
    """`location`, for where a URL is refused."""
    if isinstance(found := location(path), Url):
        raise BadValueError(f"{found} is a URL, and only a local path will do here.")
    return found
