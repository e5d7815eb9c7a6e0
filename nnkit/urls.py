"""Files at a URL, through fsspec. They are read and written as local copies.

A URL may hold credentials. They reach fsspec, and never a message.
"""

import posixpath
import re
import secrets
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from nnkit.errors import FileError, MissingFileError, NoPermissionError, import_extra

# On these, an upload appears all at once, and there are no folders to make.
_OBJECT_STORES = {"s3", "gs", "gcs", "abfs", "az"}
_LOGIN = re.compile(r"(?<=://)([^/@]*:[^@]*(?:@[^/@]*)*|[^/@]+)@")  # a password may hold / and @
_QUERY = re.compile(r"\?.*")


def redacted(url: str) -> str:
    """The URL without its user, password and query."""
    return _QUERY.sub("", _LOGIN.sub("", url))


@dataclass(frozen=True, repr=False, order=True)
class Url:
    """A file or folder, with those of `Path`'s methods that checkpoints need."""

    text: str

    def __str__(self) -> str:
        return redacted(self.text)

    __repr__ = __str__

    def __truediv__(self, name: str) -> "Url":
        path, mark, query = self.text.partition("?")
        return Url(f"{path.rstrip('/')}/{name}{mark}{query}")

    @property
    def name(self) -> str:
        return posixpath.basename(str(self).rstrip("/"))

    def beside(self, name: str) -> "Url":
        path, mark, query = self.text.partition("?")
        return Url(posixpath.dirname(path.rstrip("/")) + mark + query) / name

    def _without_secrets(self, message: str) -> str:
        logins, queries = _LOGIN.findall(self.text), _QUERY.findall(self.text)
        parts = [part for login in logins for part in login.split(":", 1)]
        parts += [pair.partition("=")[2] for query in queries for pair in query.split("&")]
        for part in sorted({*parts, *map(unquote, parts)} - {""}, key=len, reverse=True):
            message = message.replace(part, "***")
        return message

    @contextmanager
    def _using(self, action: str) -> Iterator[tuple[Any, str]]:
        """Yield the file system and the path in it, and turn their errors into nnkit's."""
        fsspec = import_extra("fsspec", "cloud")
        text, options = self.text, {}
        if text.startswith("s3://") and (login := _LOGIN.search(text)):  # s3fs would not look
            key, _, secret = map(unquote, login[1].partition(":"))
            text, options = _LOGIN.sub("", text), {"key": key, "secret": secret}
        try:
            system, path = fsspec.core.url_to_fs(text, **options)
            system.invalidate_cache()
            yield system, path
        except FileExistsError:
            raise FileExistsError(str(self)) from None
        except Exception as error:  # each file system has errors of its own
            kinds: dict[type, type[FileError]] = {
                FileNotFoundError: MissingFileError,
                PermissionError: NoPermissionError,
            }
            cause = self._without_secrets(f"{type(error).__name__}: {error}")
            raise kinds.get(type(error), FileError)(f"Cannot {action} {self}. {cause}") from None

    def files(self) -> list[str]:
        """The paths of all the files below this folder, relative to it."""
        with self._using("list") as (system, path):
            return [posixpath.relpath(file, path) for file in system.find(path)]

    def glob(self, pattern: str) -> list["Url"]:
        """The files and folders directly in this folder whose names match."""
        with suppress(MissingFileError), self._using("list") as (system, path):
            names = [posixpath.basename(a.rstrip("/")) for a in system.ls(path, detail=False)]
            return [self / name for name in names if fnmatchcase(name, pattern)]
        return []

    def remove(self) -> None:
        """Remove a file, or a folder with all in it."""
        with self._using("remove") as (system, path):
            system.rm(path, recursive=True)

    def read_bytes(self) -> bytes:
        with self._using("read") as (system, path):
            return system.cat_file(path)

    def write_bytes(self, content: bytes, overwrite: bool = True) -> None:
        """Without `overwrite`, an existing file raises `FileExistsError`."""
        with self._using("write") as (system, path):
            _make_parent(system, path)
            system.pipe_file(path, content, mode="overwrite" if overwrite else "create")

    def check_writable(self) -> None:
        probe = self.beside(f".nnkit-probe-{secrets.token_hex(8)}")
        probe.write_bytes(b"")
        probe.remove()

    def download(self, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        with self._using("read") as (system, path):
            if system.info(path)["type"] == "directory":
                raise IsADirectoryError("It is a folder.")
            system.get_file(path, str(target))

    def upload(self, source: Path) -> None:
        """Whatever goes wrong, an older file at this URL stays whole."""
        with self._using("write") as (system, path):
            if _is_object_store(system):
                system.put_file(str(source), path)
                return
            _make_parent(system, path)
            draft = f"{path}.{secrets.token_hex(8)}.partial"
            system.put_file(str(source), draft)
            system.mv(draft, path)


def _is_object_store(system: Any) -> bool:
    protocols = [system.protocol] if isinstance(system.protocol, str) else system.protocol
    return not _OBJECT_STORES.isdisjoint(protocols)


def _make_parent(system: Any, path: str) -> None:
    if not _is_object_store(system):  # where it would make a bucket
        system.makedirs(posixpath.dirname(path), exist_ok=True)


def scratch_folder(owner: object) -> Path:
    """A new local folder, which goes when `owner` does."""
    folder = tempfile.mkdtemp(prefix="nnkit-")
    weakref.finalize(owner, shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


@contextmanager
def local_copy(source: Path | Url) -> Iterator[Path]:
    """Yield a path to read: `source` itself, or a download of it."""
    if isinstance(source, Path):
        yield source
        return
    with tempfile.TemporaryDirectory(prefix="nnkit-") as folder:
        source.download(copy := Path(folder, "copy"))
        yield copy


@contextmanager
def uploading(target: Path | Url) -> Iterator[Path]:
    """Yield a path to write: `target` itself, or one that is uploaded after any files beside it."""
    if isinstance(target, Path):
        yield target
        return
    with tempfile.TemporaryDirectory(prefix="nnkit-") as folder:
        draft = Path(folder, target.name)
        yield draft
        for file in sorted(Path(folder).iterdir(), key=lambda file: file == draft):
            target.beside(file.name).upload(file)
