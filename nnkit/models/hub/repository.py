"""The files of a checkpoint, in a folder or on the Hugging Face hub."""

import json
from pathlib import Path, PurePath

from nnkit.errors import (
    BadFileError,
    BadValueError,
    FileError,
    MissingFileError,
    file_errors,
    import_extra,
)
from nnkit.paths import StrPath, local_path

_WHOLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"


def _may_be_on_the_hub(name: StrPath) -> bool:
    return isinstance(name, str) and not name.startswith((".", "/", "~")) and name.count("/") <= 1


class Repository:
    """A folder, if there is one of that name, and otherwise a model on the hub."""

    def __init__(
        self, name_or_folder: StrPath, revision: str | None, subfolder: StrPath | None = None
    ) -> None:
        path = local_path(name_or_folder)
        self.name = str(name_or_folder)
        self.revision = revision
        self.subfolder = PurePath(subfolder or "")
        with file_errors("read", path):
            self.folder = path if self.name and path.is_dir() else None
        if self.folder is None and not _may_be_on_the_hub(name_or_folder):
            raise MissingFileError(f"There is no folder {path}.")
        if self.folder is not None and revision is not None:
            raise BadValueError(f"revision= applies to a model on the hub, and {path} is a folder.")

    def fetch(self, file: str) -> Path:
        """Where one of the files is on this machine."""
        file = (self.subfolder / file).as_posix()
        if self.folder is None:
            return self._download(file)
        if not (self.folder / file).is_file():
            raise MissingFileError(f"{self.name} has no {file}.")
        return self.folder / file

    def _download(self, file: str) -> Path:
        hub = import_extra("huggingface_hub", "hub")
        try:
            return Path(hub.hf_hub_download(self.name, file, revision=self.revision))
        except hub.errors.HFValidationError as error:
            raise BadValueError(
                f"{self.name!r} is neither a folder nor a name on the hub, such as "
                f"'openai-community/gpt2'. {error}"
            ) from None
        except hub.errors.RemoteEntryNotFoundError:
            raise MissingFileError(f"{self.name} has no {file}.") from None
        except hub.errors.LocalEntryNotFoundError as error:
            raise MissingFileError(
                f"{file} of {self.name} is not in the cache, and the hub is out of reach. "
                "Check the connection and HF_HUB_OFFLINE."
            ) from error
        except Exception as error:  # the hub's and its HTTP client's errors share no other base
            raise FileError(f"Cannot download {file} of {self.name}: {error}") from error

    def json(self, file: str) -> dict[str, object]:
        path = self.fetch(file)
        with file_errors("read", path):
            text = path.read_bytes()
        try:
            return dict(json.loads(text))
        except (ValueError, TypeError) as error:
            raise BadFileError(f"{path} is not a JSON object: {error}") from None

    def weight_files(self) -> list[Path]:
        """The one file of weights, or else the shards that an index lists."""
        try:
            return [self.fetch(_WHOLE)]
        except MissingFileError as error:
            reason = str(error)
        try:
            shard_of = self.json(_INDEX).get("weight_map")
        except MissingFileError:
            raise MissingFileError(
                f"{reason} nnkit does not read pickled weights such as pytorch_model.bin, which "
                "can run code: convert them to safetensors."
            ) from None
        if not isinstance(shard_of, dict):
            raise BadFileError(f"{_INDEX} of {self.name} has no weight_map.")
        shards = {Path(str(shard)).name for shard in shard_of.values()}
        return [self.fetch(shard) for shard in sorted(shards)]
