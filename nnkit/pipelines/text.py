"""Text as an input: from what users hold to strings, to tokens, and to padded batches."""

import functools
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

import numpy as np

from nnkit import checks
from nnkit.errors import BadFileError, BadTypeError, BadValueError, import_extra, listing
from nnkit.graph.graph import Step
from nnkit.pipelines.base import Assets, Pipeline, Tokenizer, as_list, shown
from nnkit.pipelines.batching import (
    BatchShape,
    Bucket,
    ModelInputs,
    ModelOutputs,
    bucket_by_length,
    bucket_by_shape,
    pad_batch,
    warm_up_shapes,
)

T = TypeVar("T")
Text = str | tuple[str, str]
Chat = list[dict[str, Any]]
Encoding = dict[str, list[Any]]  # what a tokenizer gives for one text, such as "input_ids"

WORD_START = "\u2581"  # SentencePiece's mark of a space
_PAIR_KEYS = ("text", "text_pair")
_NO_LIMIT = 1 << 30  # a tokenizer without a limit gives a huge number
_TOKENIZER_LOCK = threading.Lock()  # each call of a tokenizer sets its truncation in place


class TextPipeline(Pipeline):
    """The base class of the tasks that read text."""

    _classifier_tasks = ("text-classification", "token-classification")
    _progress_unit = ("texts", 200)
    _batch_tokens: ClassVar[tuple[int, int]] = (1024, 16384)  # on CPU, and on an accelerator
    _needs_offsets: ClassVar[bool] = False  # whether its answers are places in a text

    @classmethod
    def _load_assets(cls, assets: Assets) -> None:
        assets.load_tokenizer()
        if cls._needs_offsets and not assets.tokenizer.is_fast:
            raise BadFileError(
                f"The tokenizer of {assets.name} does not tell where each token stands in the "
                f"text, which the task {cls.task!r} needs. Use one that has a tokenizer.json."
            )

    @property
    def _input_names(self) -> tuple[str, ...]:
        return ("ids", "mask")

    @property
    def _context(self) -> int | None:
        """The most tokens that the model reads at once."""
        positions = self._assets.config.get("max_position_embeddings")
        return context_length(self._graph.steps, self.tokenizer.model_max_length, positions)

    def _tokenize(self, texts: object, truncation: bool) -> tuple[list[Encoding], bool]:
        """The encodings, and whether there was a single text."""
        items, single = as_texts(texts, pairs=False)
        return tokenize(self.tokenizer, items, self._context, truncation), single

    def _collate(self, rows: Sequence[Encoding], length: int | None = None) -> ModelInputs:
        """The model's inputs, padded at the end to `length` or else to the longest row."""
        lengths = np.array([len(row["input_ids"]) for row in rows], int)
        mask = np.arange(length or lengths.max(initial=0)) < lengths[:, None]

        def padded(key: str, padding: int) -> np.ndarray:
            values = np.full(mask.shape, padding, np.int32)
            values[mask] = [value for row in rows for value in row[key]]
            return values

        inputs = {"ids": padded("input_ids", self.tokenizer.pad_token_id or 0), "mask": mask}
        if "types" in self._graph.inputs and all("token_type_ids" in row for row in rows):
            inputs["types"] = padded("token_type_ids", 0)
        return inputs

    def encode(self, texts: Any, /, *, truncation: bool = False) -> ModelInputs:
        """The model's inputs for `fit` or `predict`, padded at the end to the longest text."""
        return self._collate(self._tokenize(texts, truncation)[0])

    def warm_up(self, max_length: int | None = None) -> None:
        context = self._context
        limits = [context, None if max_length is None else checks.integer("max_length", max_length)]
        if not any(limits):
            raise BadValueError(
                f"{self._assets.name} sets no limit to a text's length. Give warm_up the "
                "max_length, in tokens, of the longest text that it will read."
            )
        tokens = self._batch_size(None, *self._batch_tokens)
        shapes = warm_up_shapes(min(filter(None, limits)), context, tokens)
        self._runner.compile(
            self._collate([row] * rows, length)
            for row in self._example_rows()
            for rows, length in sorted(shapes)
        )
        self._warm_shapes.update(shapes)

    def _example_rows(self) -> list[Encoding]:
        """A row of one token for each set of inputs that a call may give the model."""
        return [{key: [0] for key in run_tokenizer(self.tokenizer, [""])[0]}]

    @functools.cached_property
    def _warm_shapes(self) -> set[BatchShape]:
        """The shapes that `warm_up` has compiled."""
        return set()

    def _buckets(self, lengths: list[int], batch_size: int | None) -> list[Bucket]:
        """The batches for rows of these lengths, in the shapes of `warm_up` if they hold all."""
        tokens, warm = self._batch_size(None, *self._batch_tokens), sorted(self._warm_shapes)
        longest = max(lengths, default=0)
        if batch_size is None and any(length >= longest for _, length in warm):
            return bucket_by_shape(lengths, warm, tokens)
        max_rows = tokens if batch_size is None else checks.integer("batch_size", batch_size)
        price = tokens * self._runner.price(sum(lengths) / tokens)
        return bucket_by_length(lengths, self._context, tokens, max_rows, price)

    def _predict(
        self,
        rows: Sequence[Encoding],
        postprocess: Callable[[int, ModelOutputs], T],
        batch_size: int | None,
        progress: bool,
    ) -> list[T]:
        """Run the model on the rows, and give `postprocess(index, output)` for each."""
        buckets = self._buckets([len(row["input_ids"]) for row in rows], batch_size)
        inputs = (
            self._collate([rows[index] for index in pad_batch(indices, count)], length)
            for indices, count, length in buckets
        )
        return self._run_batches([b.indices for b in buckets], inputs, postprocess, progress)


def context_length(steps: Iterable[Step], *limits: int | None) -> int | None:
    """The most tokens that these steps of a graph and all the limits allow."""
    every = [*limits, *(step.traits.max_length for step in steps)]
    return min((int(limit) for limit in every if limit and 0 < limit < _NO_LIMIT), default=None)


def as_string(value: object, label: str) -> str:
    if not isinstance(value, str):
        advice = "Decode it." if isinstance(value, bytes) else "Convert, fill in or drop it."
        raise BadTypeError(f"{label} must be a string, got {shown(value)}. {advice}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise BadValueError(
            f"{label} is not valid Unicode, as when a file is read in the wrong encoding: {error}."
        ) from None
    return str(value)


def _as_text(item: object, label: str, pairs: bool) -> Text:
    if isinstance(item, Mapping) and set(item) in ({"text"}, set(_PAIR_KEYS)):
        item = item["text"] if item.get("text_pair") is None else [item[key] for key in _PAIR_KEYS]
    if isinstance(item, np.ndarray):
        item = item.tolist()
    if not isinstance(item, tuple | list):
        return as_string(item, label)
    if len(item) == 1:
        return as_string(item[0], label)
    if not pairs or len(item) != 2:
        wanted = "a string or a pair of them" if pairs else "one string"
        raise BadTypeError(f"{label} must be {wanted}, got {shown(item)}.")
    return as_string(item[0], label), as_string(item[1], f"The second part of {label.lower()}")


def _is_one_text(value: object) -> bool:
    return isinstance(value, str) or (
        isinstance(value, Mapping) and isinstance(value.get("text"), str)
    )


def as_texts(value: object, *, pairs: bool) -> tuple[list[Text], bool]:
    """The texts, of which some may be `pairs`, and whether there was a single one."""
    items, single = as_list(value, "a text", _is_one_text)
    return [_as_text(item, f"Text {index}", pairs) for index, item in enumerate(items)], single


def as_strings(value: object, noun: str) -> tuple[list[str], bool]:
    """`as_texts` without pairs. An error calls each text by the `noun`."""
    items, single = as_list(value, f"a {noun.lower()}", _is_one_text)
    return [str(_as_text(item, f"{noun} {i}", False)) for i, item in enumerate(items)], single


def apply_chat_template(tokenizer: Tokenizer, chat: Chat, /, **options: object) -> str:
    jinja = import_extra("jinja2", "pipelines")
    try:
        text = tokenizer.apply_chat_template(chat, tokenize=False, **options)
    except (jinja.TemplateError, TypeError, ValueError) as error:
        raise BadValueError(f"The checkpoint's template refuses this chat: {error}") from error
    return as_string(text, "A chat")


def run_tokenizer(tokenizer: Tokenizer, texts: Sequence[Text], **options: object) -> list[Encoding]:
    """An encoding for each text or pair, without any check. Safe under threads."""
    rows: dict[int, Encoding] = {}
    for kind in (str, tuple):  # one call takes either texts or pairs
        if batch := {index: text for index, text in enumerate(texts) if isinstance(text, kind)}:
            with _TOKENIZER_LOCK:
                table = tokenizer(
                    list(batch.values()), return_attention_mask=False, verbose=False, **options
                )
            for position, index in enumerate(batch):
                rows[index] = {key: column[position] for key, column in table.items()}
                if "offset_mapping" in table:
                    rows[index]["word_ids"] = table.word_ids(position)
                    rows[index]["sequence_ids"] = table.sequence_ids(position)
    return [rows[index] for index in range(len(texts))]


def rows_to_truncate(
    rows: Sequence[list[int]], limit: int, truncation: bool, kept: str
) -> list[int]:
    """The indices of the rows with more than `limit` tokens. Without `truncation`, any raises."""
    checks.flags(truncation=truncation)
    indices = [index for index, ids in enumerate(rows) if len(ids) > limit]
    if indices and not truncation:
        raise BadValueError(
            f"Text past the context of {limit} tokens would go unread, at these places in the list: "
            f"{listing(indices)}. The longest has {max(map(len, rows))} tokens. Split or shorten "
            f"each, or give truncation=True to read only its {kept}."
        )
    return indices


def tokenize(
    tokenizer: Tokenizer,
    texts: Sequence[Text],
    context: int | None,
    truncation: bool = False,
    **options: object,
) -> list[Encoding]:
    """An encoding for each text. One longer than the context raises, or `truncation` cuts it."""
    rows = run_tokenizer(tokenizer, texts, **options)
    ids = [row["input_ids"] for row in rows]
    if [] in ids:
        index = ids.index([])
        raise BadValueError(
            f"Text {index} is {shown(texts[index])}, of which this model's tokenizer makes no "
            "token, so the model has nothing to read. Fill it in or drop it."
        )
    if context is None:
        return rows
    kept = "end" if tokenizer.truncation_side == "left" else "start"
    indices = rows_to_truncate(ids, context, truncation, kept)
    options |= {"truncation": "longest_first", "max_length": context}
    truncated = run_tokenizer(tokenizer, [texts[index] for index in indices], **options)
    for index, row in zip(indices, truncated, strict=True):
        rows[index] = row
    return rows
