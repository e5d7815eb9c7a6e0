"""What a pipeline of a language model does beside generating: tokens, scores and training examples."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from nnkit import checks
from nnkit.compiler.independence.layers import dependents
from nnkit.errors import BadFileError, BadTypeError, BadValueError
from nnkit.generation.scheduler import thread_settings
from nnkit.models.hub.repository import JsonObject
from nnkit.pipelines.base import Assets
from nnkit.pipelines.batching import (
    BatchRunner,
    ModelInputs,
    bucket_by_length,
    next_power_of_two,
)
from nnkit.pipelines.examples import as_examples, assistant_mask
from nnkit.pipelines.generation_config import (
    read_generation_config,
    token_ids,
)
from nnkit.pipelines.likelihood import log_likelihoods, scoring_model
from nnkit.pipelines.prompts import (
    Prompt,
    as_prompts,
    prompt_ids,
    template_options,
    text_ids,
)
from nnkit.pipelines.text import (
    Encoding,
    TextPipeline,
    as_texts,
    context_length,
    rows_to_truncate,
    tokenize,
)

_MIN_SOURCE_LENGTH = 32


class LanguageModel(TextPipeline):
    """A decoder or an encoder-decoder. `TextGeneration` adds the call."""

    _architectures = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
    _output_axes = ("batch", "time", "vocabulary")
    _progress_unit = ("texts", 16)

    @classmethod
    def _load_assets(cls, assets: Assets) -> None:
        assets.load_tokenizer()
        assets.generation_config = read_generation_config(assets)

    @property
    def _has_encoder(self) -> bool:
        return "source" in self._graph.inputs

    @property
    def _input_names(self) -> tuple[str, ...]:
        return ("source", "source_mask", "ids") if self._has_encoder else ("ids",)

    @cached_property
    def _decoder_context(self) -> int | None:
        positions = self._assets.config.get("max_position_embeddings")
        return context_length(dependents(self._graph, {"ids"}), positions)

    def score(self, texts: Any, /, *, batch_size: int | None = None) -> Any:
        """The log-likelihood of each text or chat: the sum over its tokens after the first.

        An encoder-decoder takes a list of `(source, target)`, and sums over the whole target.
        """
        sources: list[Encoding] = []
        if self._has_encoder:
            pairs, single = as_texts(texts, pairs=True)
            if any(isinstance(pair, str) for pair in pairs):
                raise BadTypeError("An encoder-decoder scores a list of (source, target) pairs.")
            sources = self._sources([pair[0] for pair in pairs], False)
            start = self._start_token(self._assets.generation_config)
            rows = [[start, *text_ids(self.tokenizer, pair[1], {})] for pair in pairs]
        else:
            items, single = as_prompts(texts)
            rows = [text_ids(self.tokenizer, item, {}) for item in items]
        self._check_lengths(rows, "Split or shorten it.")

        def other_inputs(indices: list[int]) -> ModelInputs:
            return self._source_batch([sources[index] for index in indices]) if sources else {}

        def make() -> BatchRunner:
            return BatchRunner(scoring_model(self._graph), self.state)

        runner, lengths = (
            self._made_once("_last_scorer", make, thread_settings(self.state)),
            [len(row) - 1 for row in rows],
        )
        tokens = self._batch_size(None, *self._batch_tokens)
        most = (
            tokens // self._source_length(max(len(s["input_ids"]) for s in sources))
            if sources
            else tokens
        )
        most = max(most, 1) if batch_size is None else checks.integer("batch_size", batch_size)
        price = tokens * runner.price(sum(lengths) / tokens)
        buckets = bucket_by_length(lengths, self._decoder_context, tokens, most, price)
        totals = log_likelihoods(runner, rows, buckets, other_inputs)
        return float(totals[0]) if single else totals

    def examples(
        self,
        conversations: Any,
        /,
        *,
        tools: Sequence[Mapping[str, Any] | Callable[..., object]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        truncation: bool = False,
    ) -> tuple[list[np.ndarray], list[np.ndarray], list[np.ndarray]]:
        """Texts or chats as `(x, y, weights)` for `fit`, in rows of unequal length.

        `y` holds each next token. Its weight is 1 in a text and in the assistant's turns of a chat,
        and 0 elsewhere. An example past the context raises, unless `truncation` keeps its start.
        """
        checks.flags(truncation=truncation)
        if self._has_encoder:
            raise BadValueError(
                "examples is for decoders. Give an encoder-decoder the sources of encode, with the "
                "targets' tokens as ids and as targets, one step apart."
            )
        rows, masks, limit = [], [], self._decoder_context if truncation else None
        for index, (example, own_tools) in enumerate(as_examples(conversations)):
            options = template_options(
                tools if own_tools is None else own_tools, chat_template_kwargs
            )
            rows.append(text_ids(self.tokenizer, example, options)[:limit])
            mask = np.ones(len(rows[-1]), bool)
            if not isinstance(example, str):
                mask = assistant_mask(self.tokenizer, example, options, f"Chat {index}")[:limit]
                if not mask[1:].any():
                    raise BadValueError(
                        f"Chat {index} has no token of the assistant's among its {len(mask)} tokens"
                        f"{' that fit the context' * truncation}. Drop the chat."
                    )
            masks.append(mask[1:].astype(np.float32))
        self._check_lengths(rows, "Shorten it, or give truncation=True to keep its start.")
        arrays = [np.array(row, np.int32) for row in rows]
        return [row[:-1] for row in arrays], [row[1:].copy() for row in arrays], masks

    def _check_lengths(self, rows: list[list[int]], remedy: str) -> None:
        """Raise unless each row has a token to predict, and fits the context."""
        context = self._decoder_context
        for index, row in enumerate(rows):
            if len(row) < 2:
                raise BadValueError(
                    f"Text {index} has fewer than two tokens, and the model predicts only those "
                    "after the first. Put tokenizer.bos_token before it, or drop it."
                )
            if context is not None and len(row) > context:
                raise BadValueError(
                    f"Text {index} has {len(row)} tokens, and the context holds {context}. {remedy}"
                )

    def encode(self, prompts: Any, /, *, truncation: bool = False) -> ModelInputs:
        """The model's inputs, padded at the end. An encoder-decoder's `ids` hold its start alone."""
        items, settings = as_prompts(prompts)[0], self._assets.generation_config
        if not self._has_encoder:
            rows = self._decoder_prompts(items, settings, {}, 0, truncation)
            return self._collate([{"input_ids": ids} for ids in rows])
        starts = np.full((len(items), 1), self._start_token(settings), np.int32)
        return self._collate_sources(self._sources(items, truncation)) | {"ids": starts}

    def _start_token(self, settings: JsonObject) -> int:
        """The token from which a decoder starts without a prompt."""
        names = ["decoder_start_token_id"] * self._has_encoder + ["bos_token_id"]
        for name, values in itertools.product(names, [settings, self._assets.config]):
            if values.get(name) is not None:
                if len(tokens := set(token_ids(name, values[name]))) != 1:
                    raise BadValueError(f"{name} must be one token, got {values[name]!r}.")
                return tokens.pop()
        if self._has_encoder:
            raise BadFileError(f"{self._assets.name} has no decoder_start_token_id.")
        raise BadValueError("A prompt is empty, and this model has no token to start a text with.")

    def _sources(self, prompts: Sequence[Prompt], truncation: bool) -> list[Encoding]:
        texts = [prompt for prompt in prompts if isinstance(prompt, str)]
        if len(texts) < len(prompts):
            raise BadValueError("An encoder-decoder takes no chat. Pass its prompt as a string.")
        return tokenize(self.tokenizer, texts, self._context, truncation)

    def _collate_sources(self, rows: Sequence[Encoding], length: int | None = None) -> ModelInputs:
        inputs = self._collate(rows, length)
        return {"source": inputs["ids"], "source_mask": inputs["mask"]}

    def _source_length(self, tokens: int) -> int:
        length = max(next_power_of_two(tokens), _MIN_SOURCE_LENGTH)
        return min(length, self._context or length)

    def _source_batch(self, rows: Sequence[Encoding]) -> ModelInputs:
        """An encoder's inputs, padded to one of few sizes."""
        longest = max(len(row["input_ids"]) for row in rows)
        return self._collate_sources(rows, self._source_length(longest))

    def _padded_sources(self, source: Encoding | None, longest: int) -> list[ModelInputs]:
        """An encoder's inputs in each size from its own to that of the `longest` source."""
        if source is None:
            return [{}]
        own = len(source["input_ids"])
        sizes = {self._source_length(min(own << n, max(own, longest))) for n in range(32)}
        return [self._collate_sources([source], size) for size in sorted(sizes)]

    def _decoder_prompts(
        self,
        prompts: Sequence[Prompt],
        settings: JsonObject,
        template: JsonObject,
        room: int,
        truncation: bool,
    ) -> list[list[int]]:
        """The prompts' ids. `truncation` cuts one that fills the context, to leave `room` after it."""
        rows = [
            prompt_ids(self.tokenizer, prompt, template) or [self._start_token(settings)]
            for prompt in prompts
        ]
        if (context := self._decoder_context) is None:
            return rows
        kept = context - min(room, context // 2)
        for index in rows_to_truncate(rows, context - min(room, 1), truncation, "end"):
            ids = rows[index]
            bos = ids[:1] if ids[0] == self.tokenizer.bos_token_id else []
            rows[index] = bos + ids[len(ids) - kept + len(bos) :]
        return rows
