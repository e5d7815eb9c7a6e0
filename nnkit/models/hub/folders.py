"""A checkpoint's folder: the names of its files, and how to replace them all at once.

No system call swaps several files at once. So the new ones are written aside, and then renamed into
place while the folder has no config, without which no library loads it. A failure undoes the
renames. After a kill among them, a complete copy of the new checkpoint stands in for the folder.
"""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path, PurePosixPath

import filelock

from nnkit.errors import BadFileError, FileError, file_errors
from nnkit.storage.container import PARTIAL, flush
from nnkit.urls import Url

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
ADAPTER_CONFIG = "adapter_config.json"  # of peft
ADAPTER_WEIGHTS = "adapter_model.safetensors"
INDEX = "model.safetensors.index.json"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
MODULES = "modules.json"  # of sentence-transformers

# Groups of files, as glob patterns.
TOKENIZER_FILES = """
    tokenizer_config.json tokenizer.json special_tokens_map.json added_tokens.json
    chat_template.jinja additional_chat_templates/*.jinja
""".split()
PROCESSOR_FILES = ["preprocessor_config.json", "processor_config.json"]
VOCABULARY_FILES = """
    vocab.txt vocab.json merges.txt bpe.codes spiece.model sentencepiece.bpe.model tokenizer.model
    tokenizer.model.v* tokenizer.[0-9]*.json tekken.json tiktoken.model normalizer.json
    chat_template.json sentencepiece.model spm.model
""".split()
PREPROCESSING_FILES = TOKENIZER_FILES + PROCESSOR_FILES + VOCABULARY_FILES
SENTENCE_FILES = [MODULES, "config_sentence_transformers.json", "sentence_*_config.json"]
_MODEL_FILES = """
    config.json model.safetensors model.safetensors.index.json model-*-of-*.safetensors
    pytorch_model.bin pytorch_model.bin.index.json pytorch_model-*-of-*.bin adapter_config.json
    adapter_model.bin adapter_model.safetensors
""".split()

_WORK = f"{PARTIAL}checkpoint"  # the subfolder of a save in progress
_COMPLETE = f"{_WORK}/whole"


def parse_modules(text: bytes, source: object) -> list[tuple[str, PurePosixPath]]:
    """The class name and the subfolder of each module in sentence-transformers' modules.json.

    A class of the checkpoint's own keeps its whole import path, so it equals no known name.
    """
    modules = []
    try:
        for entry in json.loads(text):
            kind = entry.get("type", "")
            kind = kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind
            modules.append((kind, PurePosixPath(entry["path"])))
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise BadFileError(f"{MODULES} of {source} is not a list of modules: {error!r}") from None
    return modules


def _is_config(file: Path) -> bool:
    return file in (Path(CONFIG), Path(ADAPTER_CONFIG))


def _has_config(folder: Path) -> bool:
    return (folder / CONFIG).exists() or (folder / ADAPTER_CONFIG).exists()


def readable(folder: Path) -> Path:
    """The folder or, if a save was killed while it swapped the files, that save's complete copy."""
    with file_errors("read", folder):
        was_killed = not _has_config(folder) and _has_config(folder / _COMPLETE)
    return folder / _COMPLETE if was_killed else folder


def replacing(folder: Path | Url) -> AbstractContextManager[Path]:
    """Yield an empty folder to write a checkpoint to, which then replaces the one in `folder`."""
    return _replacing(folder) if isinstance(folder, Path) else _uploading(folder)


@contextmanager
def _uploading(folder: Url) -> Iterator[Path]:
    if folder.glob("*config.json"):
        raise FileError(
            f"{folder} holds a checkpoint, and files at a URL cannot be replaced all at once. "
            "Save to a new URL."
        )
    with file_errors("write", folder), tempfile.TemporaryDirectory(prefix="nnkit-") as draft:
        yield Path(draft)
        for file in sorted(_glob(Path(draft), "**/*"), key=lambda a: a.name.endswith(CONFIG)):
            (folder / file.as_posix()).upload(draft / file)


@contextmanager
def _replacing(folder: Path) -> Iterator[Path]:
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
                _flush_with_permissions(work / "draft", folder)
                (work / "draft").rename(folder / _COMPLETE)
                _swap(folder)
            finally:
                # Where even the undoing failed, the complete copy is the only model there is.
                if _has_config(folder) or not _has_config(work / "old"):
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


def _glob(folder: Path, *patterns: str) -> set[Path]:
    paths = (path for pattern in patterns for path in folder.glob(pattern))
    return {path.relative_to(folder) for path in paths if not path.is_dir()}


def _flush_with_permissions(draft: Path, folder: Path) -> None:
    """Flush each new file, and give it the mode of the one it replaces, or else the new config's."""
    files = sorted(_glob(draft, "**/*"), key=_is_config)
    for file in files:
        flush(draft / file)
        with suppress(OSError):  # some file systems have no permissions
            example = folder / file if (folder / file).is_file() else draft / files[-1]
            shutil.copymode(example, draft / file)


def _outdated(folder: Path, new: Path, old: Path) -> set[Path]:
    """The files in `folder` that a loader would take for part of the `new` checkpoint.

    After a kill, some have been moved to `old` already.
    """
    had_model = (folder / CONFIG).exists() or (old / CONFIG).exists()
    patterns = _MODEL_FILES + ([] if (new / ADAPTER_CONFIG).exists() else SENTENCE_FILES)
    # A tokenizer or settings in a folder without a model were put there for this one.
    for group in (PREPROCESSING_FILES, [GENERATION_CONFIG]):
        if had_model or _glob(new, *group):
            patterns += group
    for checkpoint in (folder, old, new):
        with suppress(OSError, BadFileError):
            for _, path in parse_modules((checkpoint / MODULES).read_bytes(), checkpoint):
                if path.name not in ("", "..") and not (folder / path.name).is_symlink():
                    patterns += [f"{path.name}/{file}" for file in _MODEL_FILES]
    replaced = {file for file in _glob(new, "**/*") if (folder / file).is_file()}
    return _glob(folder, *patterns) | replaced


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy(source, target)
        flush(target)


def _swap(folder: Path) -> None:
    """Move the old files out, the config first, and the new ones in, the config last."""
    new, old = folder / _WORK / "new", folder / _WORK / "old"
    shutil.rmtree(new, ignore_errors=True)
    shutil.copytree(folder / _COMPLETE, new, copy_function=_link_or_copy)
    leaving = sorted(_outdated(folder, new, old), key=lambda file: (not _is_config(file), file))
    coming = sorted(_glob(new, "**/*"), key=lambda file: (_is_config(file), file))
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
            with suppress(OSError):  # only an empty subfolder goes
                (folder / parent).rmdir()
