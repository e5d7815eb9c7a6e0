"""Sentence embedding and reranking, as a checkpoint's sentence-transformers files define them."""

from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

import numpy as np

from nnkit import checks
from nnkit.errors import BadFileError, BadValueError, import_extra
from nnkit.graph.nodes import Model
from nnkit.models.hub.sentence_transformers import (
    SentenceConfig,
    embedding_model,
    read_embedder,
    read_reranker,
    unsupported,
    with_module_weights,
)
from nnkit.pipelines.base import Assets, Pipeline, output_shape, shown
from nnkit.pipelines.batching import ModelInputs
from nnkit.pipelines.classification import ScoreFunction, score_function, sigmoid
from nnkit.pipelines.text import (
    Encoding,
    Text,
    TextPipeline,
    apply_chat_template,
    as_string,
    as_texts,
    context_length,
    tokenize,
)

_ACTIVATIONS: dict[str, ScoreFunction] = {
    "Identity": np.asarray,
    "Sigmoid": sigmoid,
    "Tanh": np.tanh,
}
# A chat template that holds one of these reads a message's content as a list of parts.
_SIGNS_OF_PARTS = ("content[0]", ".type", "'type'", '"type"', "message.content[")


class _SentencePipeline(TextPipeline):
    """The base class of the tasks that tokenize as sentence-transformers does."""

    @property
    def _config(self) -> SentenceConfig:
        return self._assets.sentence_config

    @property
    def _context(self) -> int | None:
        if self._config.max_length is None:
            return super()._context
        return context_length(self._graph.steps, self._config.max_length)

    def _classifier_for(self, model: Model) -> type[Pipeline]:
        config = self._config
        if config.default_prompt or not config.add_special_tokens or _uses_chat(self._assets):
            raise BadValueError(
                f"{config.source} puts a prompt or a template around each text, and a "
                "classifier reads it plain, so it would not get what `encode` gave in training. "
                "Save the new model with save_pretrained, make a pipeline of that folder, and "
                "train with its encode."
            )
        return super()._classifier_for(model)

    def _with_prompt(self, texts: Sequence[Text], prompt: str, truncation: bool) -> list[Encoding]:
        """Tokenize the texts after a prompt: as a prefix, or as the system message of a chat."""
        tokenizer, context = self.tokenizer, self._context
        if not _uses_chat(self._assets):
            texts = [prompt + t if isinstance(t, str) else (prompt + t[0], t[1]) for t in texts]
            special = self._config.add_special_tokens
            return tokenize(tokenizer, texts, context, truncation, add_special_tokens=special)

        def as_chats(texts: Sequence[Text], context: int | None) -> list[Encoding]:
            chats = [_as_chat(self._assets, text, prompt) for text in texts]
            return tokenize(tokenizer, chats, context, truncation, add_special_tokens=False)

        rows = as_chats(texts, context)
        if full := [row["input_ids"] for row in rows if len(row["input_ids"]) == context]:
            # A truncated chat gets the template's last tokens back, since pooling may read them.
            # They are what the chats of two different texts end with alike.
            probes = [t if isinstance(texts[0], str) else (t, t) for t in ("0", "1 2 3 4")]
            first, second = (row["input_ids"][::-1] for row in as_chats(probes, None))
            common = takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))
            suffix = [token for token, _ in common][:context][::-1]
            for ids in full:
                ids[len(ids) - len(suffix) :] = suffix
        return rows

    def _outputs(
        self, rows: Sequence[Encoding], batch_size: int | None, progress: bool
    ) -> np.ndarray:
        """The outputs as one array, which has their width even without a row."""
        if outputs := self._predict(rows, lambda _, output: output, batch_size, progress):
            return np.stack(outputs)
        return np.zeros((0, output_shape(self._graph)[1]), np.float32)


class SentenceEmbedding(_SentencePipeline):
    task = "sentence-embedding"
    _architectures = ("Model",)
    _output_axes = ("batch", "width")

    @classmethod
    def _load_assets(cls, assets: Assets) -> None:
        _apply_config(assets, read_embedder(assets.repository, assets.architecture))

    def __post_init__(self) -> None:
        if isinstance(self.model, Mapping) and "hidden" in self.model:  # a bare encoder
            object.__setattr__(self, "model", embedding_model(self._config, self.model))
            object.__setattr__(self, "state", with_module_weights(self._config, self.state))
        super().__post_init__()

    def _tokenize(
        self, texts: object, truncation: bool, prompt: str | None = None, name: str | None = None
    ) -> tuple[list[Encoding], bool]:
        config = self._config
        if prompt is not None and name is not None:
            raise BadValueError("Give prompt= or prompt_name=, not both.")
        if name is not None:
            prompt = config.prompts[checks.choice("prompt_name", name, config.prompts)]
        prompt = config.default_prompt if prompt is None else as_string(prompt, "prompt")
        items, single = as_texts(texts, pairs=False)
        rows = self._with_prompt(items, prompt, truncation)
        if prompt and "prompt_length" in self._graph.inputs and not _uses_chat(self._assets):
            # The pooling skips the prompt's tokens, which do not include a closing special token.
            ids = self._with_prompt([""], prompt, truncation)[0]["input_ids"]
            skipped = len(ids) - (ids[-1] in self.tokenizer.all_special_ids)
            rows = [row | {"prompt": ids[:skipped]} for row in rows]
        return rows, single

    def _collate(self, rows: Sequence[Encoding], length: int | None = None) -> ModelInputs:
        inputs = super()._collate(rows, length)
        if rows and "prompt" in rows[0]:
            inputs["prompt_length"] = np.array([len(row["prompt"]) for row in rows], np.int32)
        return inputs

    def _example_rows(self) -> list[Encoding]:
        (row,) = super()._example_rows()
        return [row, row | {"prompt": []}] if "prompt_length" in self._graph.inputs else [row]

    def encode(
        self,
        texts: Any,
        /,
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        truncation: bool = True,
    ) -> ModelInputs:
        """The model's inputs for `fit` or `predict`. For the embeddings, call the pipeline."""
        return self._collate(self._tokenize(texts, truncation, prompt, prompt_name)[0])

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
        rows, single = self._tokenize(texts, truncation, prompt, prompt_name)
        vectors = self._outputs(rows, batch_size, progress)[:, : self._config.truncate_dim]
        return vectors[0] if single else vectors


class Reranking(_SentencePipeline):
    task = "reranking"
    _architectures = ("ForSequenceClassification",)
    _output_axes = ("batch", "scores")

    @classmethod
    def _load_assets(cls, assets: Assets) -> None:
        _apply_config(assets, read_reranker(assets.repository))
        pairs = [("a", "b"), ("c", "b"), ("a", "c")]
        if _uses_chat(assets) and len({_as_chat(assets, pair, "") for pair in pairs}) < len(pairs):
            raise BadFileError(
                f"The chat template of {assets.name} leaves out a message with the role 'query' or "
                "'document', and a reranker's pairs go through it. Save the tokenizer with a "
                "template that has both, or with none."
            )

    def _tokenize(self, texts: object, truncation: bool) -> tuple[list[Encoding], bool]:
        parts = texts if isinstance(texts, tuple | list) else ()
        is_one_pair = [isinstance(part, str) for part in parts] == [True, True]
        pairs, single = as_texts([texts] if is_one_pair else texts, pairs=True)
        for index, pair in enumerate(pairs):
            if isinstance(pair, str):
                raise BadValueError(
                    f"Reranking takes (query, passage) pairs, and item {index} is {shown(pair)}. "
                    "Pass [(query, passage) for passage in passages]."
                )
        rows = self._with_prompt(pairs, self._config.default_prompt, truncation)
        return rows, single or is_one_pair

    def encode(self, pairs: Any, /, *, truncation: bool = True) -> ModelInputs:
        """The model's inputs for `fit` or `predict`. For the scores, call the pipeline."""
        return self._collate(self._tokenize(pairs, truncation)[0])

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
        rows, single = self._tokenize(pairs, truncation)
        scores = self._outputs(rows, batch_size, progress)
        classes = scores.shape[1]
        stored = self._config.activation if self._has_stored_head(classes) else None
        activation = _ACTIVATIONS[stored or ("Sigmoid" if classes == 1 else "Identity")]
        scores = score_function(self._graph, activation)(scores[:, 0] if classes == 1 else scores)
        return scores[0] if single else scores


def _apply_config(assets: Assets, config: SentenceConfig) -> None:
    """Load the tokenizer, and change it and the model's config as sentence-transformers does."""
    assets.sentence_config = config
    assets.config |= config.config_changes
    assets.load_tokenizer(**config.tokenizer_options)
    if not config.lower_case:
        return
    if not assets.tokenizer.is_fast:
        raise unsupported(assets.name, "do_lower_case with a tokenizer that has no tokenizer.json")
    # As a normalizer, lowercasing leaves special tokens as they are.
    normalizers = import_extra("tokenizers.normalizers", "pipelines")
    backend = assets.tokenizer.backend_tokenizer
    others = [] if backend.normalizer is None else [backend.normalizer]
    backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *others])


def _uses_chat(assets: Assets) -> bool:
    return assets.sentence_config.chat_format is not None and bool(assets.tokenizer.chat_template)


def _as_chat(assets: Assets, text: Text, prompt: str) -> str:
    """A text or a pair inside the chat template, with the roles that sentence-transformers gives."""
    config, template = assets.sentence_config, assets.tokenizer.chat_template
    has_parts = config.chat_format == "structured" or (
        config.chat_format == "auto"
        and (not isinstance(template, str) or any(sign in template for sign in _SIGNS_OF_PARTS))
    )
    contents = {"system": prompt} if prompt else {}
    contents |= {"user": text} if isinstance(text, str) else {"query": text[0], "document": text[1]}
    chat = [
        {"role": role, "content": [{"type": "text", "text": content}] if has_parts else content}
        for role, content in contents.items()
    ]
    return apply_chat_template(assets.tokenizer, chat, **config.template_options)
