"""Sentence embedding and reranking, as a checkpoint's sentence-transformers files define them."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from nnkit import checks
from nnkit.compiler.state import ModelState
from nnkit.errors import BadFileError, BadValueError, listing, warn
from nnkit.graph.nodes import Model
from nnkit.models.pipelines.base import Pipeline, output_shape, with_known_options
from nnkit.models.pipelines.checkpoint import Checkpoint, Json
from nnkit.models.pipelines.items import Text, as_string, as_texts, shown
from nnkit.models.pipelines.pooling import with_pooling
from nnkit.models.pipelines.runner import Inputs
from nnkit.models.pipelines.scores import Scoring, gives_probabilities, sigmoid
from nnkit.models.pipelines.text import TextPipeline
from nnkit.models.pipelines.tokens import Row, tokenized

_MODEL_SETTINGS = "config_sentence_transformers.json"
_NOT_FOLLOWED = ("processing_kwargs", "query_length", "document_length")
_ACTIVATIONS: dict[str, Scoring] = {"Identity": np.asarray, "Sigmoid": sigmoid, "Tanh": np.tanh}


def reranker_activation(checkpoint: Checkpoint) -> str | None:
    """The class that a cross-encoder's files name for its scores. Other checkpoints name none."""
    config = checkpoint.config
    return (
        checkpoint.optional(_MODEL_SETTINGS).get("activation_fn")
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
    )


class _SentencePipeline(TextPipeline):
    @cached_property
    def _settings(self) -> Json:
        text_settings = self._checkpoint.optional("sentence_bert_config.json")
        ignored = [key for key in _NOT_FOLLOWED if text_settings.get(key)]
        if "message" in (text_settings.get("modality_config") or {}):
            ignored.append("modality_config")  # which puts each text through a chat template
        if ignored:
            warn(
                f"{self._checkpoint.name} prepares its texts with {listing(ignored)}, which nnkit "
                "does not follow. Its results may differ from sentence-transformers'."
            )
        return text_settings | self._checkpoint.optional(_MODEL_SETTINGS)

    def _text_limit(self) -> int | None:
        return self._settings.get("max_seq_length") or super()._text_limit()

    def _rows(self, texts: Sequence[Text], prompt: str) -> list[Row]:
        case = str.lower if self._settings.get("do_lower_case") else str

        def prepared(text: Text) -> Text:
            if isinstance(text, str):
                return case(prompt + text)
            return case(prompt + text[0]), case(text[1])

        return tokenized(self.tokenizer, list(map(prepared, texts)), self._context)

    def _prompt(self, prompt: str | None, name: str | None) -> str:
        prompts = self._settings.get("prompts") or {}
        if prompt is not None and name is not None:
            raise BadValueError("Give prompt= or prompt_name=, not both.")
        if prompt is not None:
            return as_string(prompt, "prompt")
        if name is not None:
            checks.choice("prompt_name", name, prompts)
        return prompts.get(name or self._settings.get("default_prompt_name")) or ""

    def _table(self, rows: Sequence[Row], batch_size: int | None, progress: bool) -> np.ndarray:
        """The outputs as one array, which has their width even without a row."""
        if outputs := self._outputs(rows, batch_size, progress):
            return np.stack(outputs)
        return np.zeros((0, output_shape(self._graph)[1]), np.float32)


class SentenceEmbedding(_SentencePipeline):
    task = "sentence-embedding"
    _heads = ("Model",)
    _output_axes = ("batch", "width")

    @classmethod
    def _of(cls, checkpoint: Checkpoint, model: Model, state: ModelState) -> Pipeline:
        if isinstance(model, Mapping) and "hidden" in model:
            model, state = with_pooling(checkpoint, dict(model), state)
        return cls(checkpoint, model, state, None)

    def _prompted(
        self, texts: object, prompt: str | None, name: str | None
    ) -> tuple[list[Row], bool]:
        prompt = self._prompt(prompt, name)
        items, single = as_texts(texts, pairs=False)
        rows = self._rows(items, prompt)
        if prompt and "prompt_length" in self._graph.inputs:
            ids = self._rows([""], prompt)[0]["input_ids"]
            skipped = len(ids) - (ids[-1] in self.tokenizer.all_special_ids)
            rows = [row | {"prompt": ids[:skipped]} for row in rows]
        return rows, single

    def _inputs(self, rows: Sequence[Row], length: int | None = None) -> Inputs:
        inputs = super()._inputs(rows, length)
        if rows and "prompt" in rows[0]:
            inputs["prompt_length"] = np.array([len(row["prompt"]) for row in rows], np.int32)
        return inputs

    @with_known_options
    def encode(
        self, texts: Any, /, *, prompt: str | None = None, prompt_name: str | None = None
    ) -> Inputs:
        """The model's inputs for `fit` or `predict`. For the embeddings, call the pipeline."""
        return self._inputs(self._prompted(texts, prompt, prompt_name)[0])

    @with_known_options
    def __call__(
        self,
        texts: Any,
        /,
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        batch_size: int | None = None,
        progress: bool = True,
    ) -> np.ndarray:
        """An array `(texts, width)`, or one vector for one text.

        `prompt` goes before each text; `prompt_name` picks one of the checkpoint's.
        """
        rows, single = self._prompted(texts, prompt, prompt_name)
        vectors = self._table(rows, batch_size, progress)[:, : self._settings.get("truncate_dim")]
        return vectors[0] if single else vectors


class Reranking(_SentencePipeline):
    task = "reranking"
    _heads = ("ForSequenceClassification",)
    _output_axes = ("batch", "scores")

    def _tokenized(self, texts: object, **options: object) -> tuple[list[Row], bool]:
        parts = texts if isinstance(texts, tuple | list) else ()
        is_one_pair = [isinstance(part, str) for part in parts] == [True, True]
        pairs, single = as_texts([texts] if is_one_pair else texts, pairs=True)
        for place, pair in enumerate(pairs):
            if isinstance(pair, str):
                raise BadValueError(
                    f"Reranking takes (query, passage) pairs, and item {place} is {shown(pair)}. "
                    "Pass [(query, passage) for passage in passages]."
                )
        return self._rows(pairs, self._prompt(None, None)), single or is_one_pair

    @cached_property
    def _activation(self) -> Scoring | None:
        path = reranker_activation(self._checkpoint)
        if gives_probabilities(self._graph):
            return np.asarray
        if path is None:
            return None
        if (name := path.rpartition(".")[2]) not in _ACTIVATIONS:
            raise BadFileError(
                f"{self._checkpoint.name} scores with {path}, which nnkit does not implement."
            )
        return _ACTIVATIONS[name]

    @with_known_options
    def __call__(
        self, pairs: Any, /, *, batch_size: int | None = None, progress: bool = True
    ) -> np.ndarray:
        """A score for each `(query, passage)`, or a row of them if the model has several classes."""
        activation = self._activation
        rows, single = self._tokenized(pairs)
        scores = self._table(rows, batch_size, progress)
        if scores.shape[1] == 1:
            scores = (activation or sigmoid)(scores[:, 0])
        elif activation:
            scores = activation(scores)
        return scores[0] if single else scores
