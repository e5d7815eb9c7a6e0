"""What a pipeline reads beside the weights: settings, labels, and transformers' preparers."""

import logging
from collections.abc import Collection
from functools import cached_property
from types import ModuleType
from typing import Any

from nnkit.errors import BadFileError, MissingFileError, import_extra
from nnkit.models.hub import layout
from nnkit.models.hub.blueprint import Blueprint
from nnkit.models.hub.repository import Repository

Json = dict[str, Any]


def _transformers() -> ModuleType:
    """The library, imported without its notice that PyTorch is absent."""

    def is_news(record: logging.LogRecord) -> bool:
        return "PyTorch was not found" not in record.getMessage()

    logger = logging.getLogger("transformers")
    logger.addFilter(is_news)
    try:
        return import_extra("transformers", "pipelines")
    finally:
        logger.removeFilter(is_news)


class Checkpoint:
    """Each file of settings is read once, so a pipeline outlives its folder and its connection."""

    def __init__(self, repository: Repository) -> None:
        self.repository = repository
        self.name = repository.name
        self.config: Json = {**repository.json(layout.CONFIG)}
        blueprint = Blueprint.of(repository)
        self.architecture = blueprint.name
        self.bare_head = blueprint.bare().architecture.head
        self.tokenizer_options: Json = {}  # which its sentence-transformers files may set
        self._classes = blueprint.config.classes(blueprint.family.classes)
        self._present: dict[str, bool] = {}
        self._objects: dict[str, Json] = {}

    def has(self, file: str) -> bool:
        """Whether there is such a file. It raises if only the hub could say, and is out of reach."""
        if file not in self._present:
            self._present[file] = self.repository.has(file)
        return self._present[file]

    def optional(self, file: str) -> Json:
        """The object in a file, which is empty if there is no such file."""
        if file not in self._objects:
            self._objects[file] = self.repository.json(file) if self.has(file) else {}
        return dict(self._objects[file])

    @cached_property
    def labels(self) -> tuple[str, ...]:
        names = self.config.get("id2label") or {}
        return tuple(names.get(str(place), f"LABEL_{place}") for place in range(self._classes))

    def _fetch(self, patterns: Collection[str], needed: Collection[str] = ()) -> None:
        """transformers takes a file that it cannot download for one that does not exist."""
        for file in self.repository.matching(patterns, needed=needed):
            self.repository.fetch(file)

    def _preparer(self, loader: str, noun: str, **options: object) -> Any:
        auto_class = getattr(_transformers(), loader)
        try:
            return auto_class.from_pretrained(
                self.name if self.repository.on_hub else str(self.repository.folder),
                revision=self.repository.revision,
                trust_remote_code=False,
                **options,
            )
        except Exception as error:  # transformers and tokenizers raise all kinds, bare ones too
            raise BadFileError(
                f"Cannot load the {noun} of {self.name}. A pipeline needs its files beside the "
                f"weights, and runs no code that a checkpoint brings. transformers says: {error}"
            ) from error

    @cached_property
    def tokenizer(self) -> Any:
        self._fetch(layout.TOKENIZER, needed=[layout.TOKENIZER_CONFIG])
        tokenizer = self._preparer("AutoTokenizer", "tokenizer", **self.tokenizer_options)
        if not self.repository.glob("tokenizer.json"):
            self._fetch(tokenizer.vocab_files_names.values())
        # Where the files are missing, transformers makes a tokenizer of special tokens alone.
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
            raise MissingFileError(
                f"{self.name} has no tokenizer. Save one there with tokenizer.save_pretrained."
            )
        return tokenizer

    @cached_property
    def image_processor(self) -> Any:
        import_extra("PIL", "pipelines")
        self._fetch(layout.PREPROCESSOR)
        return self._preparer("AutoImageProcessor", "image processor", backend="pil")

    @cached_property
    def feature_extractor(self) -> Any:
        self._fetch(layout.PREPROCESSOR)
        return self._preparer("AutoFeatureExtractor", "feature extractor")
