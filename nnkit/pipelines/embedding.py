"""Sentence embedding and reranking, as a checkpoint's sentence-transformers files define them."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from nnkit import checks
from nnkit.compiler.state import ModelState
from nnkit.errors import BadValueError, listing
from nnkit.graph.nodes import Model
from nnkit.models.hub.checkpoint import Checkpoint
from nnkit.models.hub.pooling import modules_of, with_pooling
from nnkit.models.hub.sentence_config import (
    EMBEDDER,
    RERANKER,
    SentenceConfig,
    apply_to,
    model_settings,
    refusal,
    sentence_config,
)
from nnkit.pipelines.base import Pipeline, output_shape, with_known_options
from nnkit.pipelines.items import Text, as_string, as_texts, shown
from nnkit.pipelines.runner import Inputs
from nnkit.pipelines.scores import Scoring, gives_probabilities, sigmoid
from nnkit.pipelines.sentence_chats import chat_rows, check_takes_pairs, uses_template
from nnkit.pipelines.text import TextPipeline, context_of
from nnkit.pipelines.tokens import Row, tokenized

_ACTIVATIONS: dict[str, Scoring] = {"Identity": np.asarray, "Sigmoid": sigmoid, "Tanh": np.tanh}


def reranker_activation(checkpoint: Checkpoint) -> str | None:
    """The class that a cross-encoder's files name for its scores. Other checkpoints name none."""
    config = checkpoint.config
    return (
        (model_settings(checkpoint, RERANKER) or {}).get("activation_fn")
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
    )


def _stored_activation(checkpoint: Checkpoint) -> Scoring | None:
    if (path := reranker_activation(checkpoint)) is None:
        return None
    name = str(path).rpartition(".")[2]
    if name not in _ACTIVATIONS or not path.startswith("torch."):
        raise refusal(checkpoint, f"the activation_fn {path!r}")
    return _ACTIVATIONS[name]


class _SentencePipeline(TextPipeline):
    _kind: ClassVar[str]  # the name of sentence-transformers' class

    @classmethod
    def _prepare(cls, checkpoint: Checkpoint) -> SentenceConfig:
        config = sentence_config(checkpoint, cls._kind)
        apply_to(checkpoint, config)
        return config

    @cached_property
    def _config(self) -> SentenceConfig:
        return sentence_config(self._checkpoint, self._kind)

    @property
    def _context(self) -> int | None:
        if self._config.max_length is None:
            return super()._context
        return context_of(self._graph.steps, self._config.max_length)

    def _classifier(self, model: Model) -> type[Pipeline]:
        config = self._config
        is_changed = config.default_prompt or not config.add_special_tokens
        if is_changed or uses_template(self.tokenizer, config):
            raise BadValueError(
                f"{self._checkpoint.name} puts a prompt or a template around each text, and a "
                "classifier reads it plain, so it would not get what `encode` gave in training. "
                "Save the new model with save_pretrained, make a pipeline of that folder, and "
                "train with its encode."
            )
        return super()._classifier(model)

    def _rows(self, texts: Sequence[Text], prompt: str, truncation: bool) -> list[Row]:
        if uses_template(self.tokenizer, self._config):
            return chat_rows(self.tokenizer, self._config, texts, prompt, self._context, truncation)
        return tokenized(
            self.tokenizer,
            [prompt + t if isinstance(t, str) else (prompt + t[0], t[1]) for t in texts],
            self._context,
            truncation,
            add_special_tokens=self._config.add_special_tokens,
        )

    def _prompt(self, prompt: str | None, name: str | None) -> str:
        if prompt is not None and name is not None:
            raise BadValueError("Give prompt= or prompt_name=, not both.")
        if prompt is not None:
            return as_string(prompt, "prompt")
        if name is not None:
            return self._config.prompts[checks.choice("prompt_name", name, self._config.prompts)]
        return self._config.default_prompt

    def _table(self, rows: Sequence[Row], batch_size: int | None, progress: bool) -> np.ndarray:
        """The outputs as one array, which has their width even without a row."""
        if outputs := self._outputs(rows, batch_size, progress):
            return np.stack(outputs)
        return np.zeros((0, output_shape(self._graph)[1]), np.float32)


class SentenceEmbedding(_SentencePipeline):
    task = "sentence-embedding"
    _heads = ("Model",)
    _output_axes = ("batch", "width")
    _kind = EMBEDDER

    @classmethod
    def _of(cls, checkpoint: Checkpoint, model: Model, state: ModelState) -> Pipeline:
        if isinstance(model, Mapping) and "hidden" in model:
            model, state = with_pooling(checkpoint, dict(model), state)
        return cls(checkpoint, model, state, None)

    def _prompted(
        self, texts: object, prompt: str | None, name: str | None, truncation: bool
    ) -> tuple[list[Row], bool]:
        prompt = self._prompt(prompt, name)
        items, single = as_texts(texts, pairs=False)
        rows = self._rows(items, prompt, truncation)
        is_chat = uses_template(self.tokenizer, self._config)
        if prompt and "prompt_length" in self._graph.inputs and not is_chat:
            ids = self._rows([""], prompt, truncation)[0]["input_ids"]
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
        self,
        texts: Any,
        /,
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        truncation: bool = True,
    ) -> Inputs:
        """The model's inputs for `fit` or `predict`. For the embeddings, call the pipeline."""
        return self._inputs(self._prompted(texts, prompt, prompt_name, truncation)[0])

    @with_known_options
    def __call__(
        self,
        texts: Any,
        /,
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        truncation: bool = True,
        batch_size: int | None = None,
        progress: bool = True,
    ) -> np.ndarray:
        """An array `(texts, width)`, or one vector for one text.

        `prompt` goes before each text; `prompt_name` picks one of the checkpoint's. A long text
        is cut where the checkpoint says, or raises with `truncation=False`.
        """
        rows, single = self._prompted(texts, prompt, prompt_name, truncation)
        vectors = self._table(rows, batch_size, progress)[:, : self._config.truncate_dim]
        return vectors[0] if single else vectors


class Reranking(_SentencePipeline):
    task = "reranking"
    _heads = ("ForSequenceClassification",)
    _output_axes = ("batch", "scores")
    _kind = RERANKER

    @classmethod
    def _prepare(cls, checkpoint: Checkpoint) -> SentenceConfig:
        config = super()._prepare(checkpoint)
        if model_settings(checkpoint, RERANKER) is not None:
            roles = [module.role for module in modules_of(checkpoint)]
            if roles != ["Transformer"]:
                raise refusal(checkpoint, f"the modules {listing(roles)}")
        if config.output != ("logits",):
            raise refusal(checkpoint, f"the method_output_name {listing(config.output)}")
        if uses_template(checkpoint.tokenizer, config):
            check_takes_pairs(checkpoint.tokenizer, config, checkpoint.name)
        _stored_activation(checkpoint)
        return config

    def _tokenized(self, texts: object, truncation: bool) -> tuple[list[Row], bool]:
        parts = texts if isinstance(texts, tuple | list) else ()
        is_one_pair = [isinstance(part, str) for part in parts] == [True, True]
        pairs, single = as_texts([texts] if is_one_pair else texts, pairs=True)
        for place, pair in enumerate(pairs):
            if isinstance(pair, str):
                raise BadValueError(
                    f"Reranking takes (query, passage) pairs, and item {place} is {shown(pair)}. "
                    "Pass [(query, passage) for passage in passages]."
                )
        return self._rows(pairs, self._prompt(None, None), truncation), single or is_one_pair

    @with_known_options
    def encode(self, pairs: Any, /, *, truncation: bool = True) -> Inputs:
        """The model's inputs for `fit` or `predict`. For the scores, call the pipeline."""
        return self._inputs(self._tokenized(pairs, truncation)[0])

    @with_known_options
    def __call__(
        self,
        pairs: Any,
        /,
        *,
        truncation: bool = True,
        batch_size: int | None = None,
        progress: bool = True,
    ) -> np.ndarray:
        """A score for each `(query, passage)`, or a row of them if the model has several classes."""
        rows, single = self._tokenized(pairs, truncation)
        scores = self._table(rows, batch_size, progress)
        classes = scores.shape[1]
        if not gives_probabilities(self._graph):
            stored = _stored_activation(self._checkpoint) if self._is_stored_head(classes) else None
            scores = (stored or (sigmoid if classes == 1 else np.asarray))(scores)
        scores = scores[:, 0] if classes == 1 else scores
        return scores[0] if single else scores
