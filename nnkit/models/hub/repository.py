"""The files of a checkpoint, in a folder, at a URL, or at one commit on the Hugging Face hub."""

import json
import os
from collections.abc import Collection
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

from nnkit.errors import (
    BadFileError,
    BadValueError,
    FileError,
    ForeignFileError,
    MissingFileError,
    file_errors,
    import_extra,
)
from nnkit.models.hub.folders import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    INDEX,
    WEIGHTS,
    readable,
)
from nnkit.paths import StrPath, location
from nnkit.urls import Url, scratch_folder

JsonObject = dict[str, Any]

_PICKLED = (
    "nnkit does not read pickled weights such as pytorch_model.bin, which can run code: convert "
    "them to safetensors."
)
_USE_ORIGINAL = "Use the checkpoint that it was made from, with config.json and safetensors."
_OTHER_FORMATS = {
    "*.gguf": f"nnkit does not read the GGUF format. {_USE_ORIGINAL}",
    "adapter_model.bin": _PICKLED,
    ADAPTER_CONFIG: "It holds a peft adapter, which needs its base and adapter_model.safetensors.",
    "model_index.json": "It is a pipeline of the library diffusers. subfolder= picks one part.",
    "open_clip_config.json": "It is a checkpoint of the library open_clip. Use nk.from_torch.",
    **dict.fromkeys(["pytorch_model*.bin", "*.pt", "*.pth", "*.ckpt"], _PICKLED),
    "*.onnx": f"nnkit does not read the ONNX format. {_USE_ORIGINAL}",
}


def _format_advice(files: Collection[str]) -> str:
    """What to tell the user, if these files are in a format that nnkit does not read."""
    for pattern, advice in _OTHER_FORMATS.items():
        if any(fnmatchcase(file, pattern) for file in files):
            return advice
    return ""


def may_be_on_the_hub(name: StrPath) -> bool:
    return isinstance(name, str) and not name.startswith((".", "/", "~")) and name.count("/") <= 1


class Repository:
    """A folder, if there is one of that name, and otherwise a model or adapter on the hub.

    On the hub, `revision` is the commit that the config came from. All other files come from it.
    """

    def __init__(
        self, name_or_folder: StrPath, revision: str | None, subfolder: StrPath | None = None
    ) -> None:
        path = location(name_or_folder)
        self._url = path if isinstance(path, Url) else None
        self.name = str(self._url or name_or_folder)
        self.revision = revision
        self._subfolder = PurePosixPath(Path(subfolder or "").as_posix())
        self._listing: Collection[str] | None = None  # the hub's files, if it has ever listed them
        self._absent: set[str] = set()  # without a listing: the files that were asked for in vain
        with file_errors("read", path):
            is_folder = isinstance(path, Url) or (bool(self.name) and path.is_dir())
        self.on_hub = not is_folder
        # What opens it again, from any working folder.
        self.location = (
            str(path / str(self._subfolder) if subfolder else path) if is_folder else self.name
        )
        if is_folder or isinstance(path, Url):
            if revision is not None:
                raise BadValueError(
                    f"revision= applies to a model on the hub, and {path} is a folder."
                )
            if isinstance(path, Url):
                self._listing, self.folder = path.files(), scratch_folder(self) / self._subfolder
            else:
                self.folder = readable(path / self._subfolder)
            if not (self.has(CONFIG) or self.has(ADAPTER_CONFIG)):
                raise self._missing(CONFIG, self.glob("*"))
        elif path.suffix == ".gguf" or (path.suffix and os.path.isfile(path)):
            advice = _format_advice([path.name]) or "Give the folder that holds it and config.json."
            raise ForeignFileError(f"{self.name} is one file, and no checkpoint's folder. {advice}")
        elif may_be_on_the_hub(name_or_folder):
            self._pin_commit()
        else:
            raise MissingFileError(f"There is no folder {path}.")

    def _pin_commit(self) -> None:
        """Settle on a commit, and learn which files it has."""
        hub = import_extra("huggingface_hub", "hub")
        if (config := self._download_config()) is None:
            files = []
            with suppress(Exception):
                files = hub.list_repo_files(self.name, revision=self.revision)
            raise self._missing(CONFIG, files)
        self.folder = config.parent
        self.revision = config.parents[len(self._subfolder.parts)].name

        class Silent(hub.utils.tqdm):  # type: ignore[name-defined, misc]
            def __init__(self, *args: object, **options: object) -> None:
                super().__init__(*args, **options | {"disable": True})

        # A snapshot leaves the list of files in the cache, which then knows offline what is absent.
        with suppress(Exception):  # without the list, `has` asks for each file
            hub.snapshot_download(
                self.name,
                revision=self.revision,
                allow_patterns=self._path(config.name),
                tqdm_class=Silent,
            )
            tree = hub.get_cached_repo_tree(self.name, revision=self.revision)
            self._listing = {file.path for file in tree}

    def _download_config(self) -> Path | None:
        """The config of a model, or else that of an adapter."""
        try:
            return self._download(CONFIG) or self._download(ADAPTER_CONFIG)
        except MissingFileError:  # offline, the cache may not know that an adapter has no CONFIG
            with suppress(MissingFileError):
                if config := self._download(ADAPTER_CONFIG):
                    return config
            raise

    @property
    def is_adapter(self) -> bool:
        """Whether it holds a peft adapter, and no model's weights."""
        return bool(self.glob(ADAPTER_CONFIG)) and not (self.glob(WEIGHTS) or self.glob(INDEX))

    def _path(self, file: str) -> str:
        return str(self._subfolder / file)

    def _missing(self, file: str, files: Collection[str]) -> MissingFileError:
        message = f"{self.name} has no {self._path(file)}. {_format_advice(files)}"
        return MissingFileError(message.strip())

    def glob(self, pattern: str) -> list[str]:
        """The files that match, of those that are here or that the hub has listed."""
        with file_errors("read", self.folder):
            here = filter(Path.is_file, self.folder.glob(pattern))
            files = {path.relative_to(self.folder).as_posix() for path in here}
        for path in map(PurePosixPath, self._listing or ()):
            same_depth = len(path.parts) == len((self._subfolder / pattern).parts)
            if same_depth and fnmatchcase(str(path), self._path(pattern)):
                files.add(str(path.relative_to(self._subfolder)))
        return sorted(files)

    def has(self, file: str) -> bool:
        """Whether there is such a file. It raises if only the hub could say, and is out of reach."""
        with file_errors("read", self.folder / file):
            if (self.folder / file).is_file():
                return True
        if self._listing is not None or not self.on_hub:
            return self._path(file) in (self._listing or ())
        hub = import_extra("huggingface_hub", "hub")
        # The hub's cache also remembers absent files, so that this works offline.
        cached = hub.try_to_load_from_cache(self.name, self._path(file), revision=self.revision)
        if file in self._absent or cached is not None or self._download(file) is None:
            self._absent.add(file)
        return file not in self._absent

    def fetch(self, file: str) -> Path:
        """The local path of a file, which is downloaded if need be."""
        path = self.folder / file
        if not (self.has(file) and (path.is_file() or self._download(file))):
            raise self._missing(
                file, self.glob("adapter_*") if file in (CONFIG, ADAPTER_WEIGHTS) else ()
            )
        return path

    def _download(self, file: str) -> Path | None:
        """A file in the hub's cache, or None if the hub says that there is no such file."""
        if self._url is not None:
            (self._url / self._path(file)).download(self.folder / file)
            return self.folder / file
        hub = import_extra("huggingface_hub", "hub")
        file = self._path(file)
        try:
            return Path(hub.hf_hub_download(self.name, file, revision=self.revision))
        except hub.errors.HFValidationError as error:
            raise BadValueError(
                f"{self.name!r} is neither a folder nor a name on the hub, such as "
                f"'openai-community/gpt2'. {error}"
            ) from None
        except hub.errors.RemoteEntryNotFoundError:
            return None
        except hub.errors.LocalEntryNotFoundError as error:
            answer = getattr(error.__cause__, "response", None)
            if answer is not None and answer.status_code == 404:  # a mirror's way to say so
                return None
            why = "is out of reach" if answer is None else f"answers {answer.status_code}"
            raise MissingFileError(
                f"{file} of {self.name} is not in the cache, and the hub {why}. Check the "
                "connection and HF_HUB_OFFLINE. If the model has no such file, load it once while "
                "connected, or give the path of its snapshot in the cache in place of its name."
            ) from error
        except Exception as error:  # the hub's and its HTTP client's errors share no other base
            raise FileError(f"Cannot download {file} of {self.name}: {error}") from error

    def read(self, file: str) -> bytes:
        path = self.fetch(file)
        with file_errors("read", path):
            return path.read_bytes()

    def json(self, file: str) -> JsonObject:
        text = self.read(file)
        try:
            return dict(json.loads(text))
        except (ValueError, TypeError) as error:
            raise BadFileError(f"{self.folder / file} is not a JSON object: {error}") from None

    def optional_json(self, file: str) -> JsonObject:
        return self.json(file) if self.has(file) else {}

    def matching(self, patterns: Collection[str], *, needed: Collection[str] = ()) -> list[str]:
        """The files that match a pattern. It raises if it cannot tell whether a `needed` one exists."""
        if self._listing is None:
            with suppress(MissingFileError):  # the cache holds all that can be had
                for pattern in patterns:
                    if "*" not in pattern:
                        self.has(pattern)
        for file in needed:
            self.has(file)
        return [file for pattern in patterns for file in self.glob(pattern)]

    def fetch_all(self, patterns: Collection[str], *, needed: Collection[str] = ()) -> None:
        for file in self.matching(patterns, needed=needed):
            self.fetch(file)

    def weight_files(self) -> list[Path]:
        """The one file of weights, or else the shards that an index lists."""
        if self.glob(ADAPTER_CONFIG):
            raise ForeignFileError(
                f"{self.name} holds a peft adapter beside its weights, which may or may not have "
                "it merged in. Move the adapter_* files to a folder of their own, and give that as "
                "adapter= if it is to be applied."
            )
        if self.glob(WEIGHTS) or (not self.glob(INDEX) and self.has(WEIGHTS)):
            return [self.fetch(WEIGHTS)]
        if not self.has(INDEX):
            raise self._missing(WEIGHTS, self.glob("*") + self.glob("onnx/*"))
        shard_of = self.json(INDEX).get("weight_map")
        if not isinstance(shard_of, dict):
            raise BadFileError(f"{INDEX} of {self.name} has no weight_map.")
        shards = {Path(str(shard)).name for shard in shard_of.values()}
        return [self.fetch(shard) for shard in sorted(shards)]
