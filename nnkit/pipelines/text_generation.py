"""Text generation and chat, with a decoder or an encoder-decoder.

A call has three steps: `_requests` turns prompts into tokens and limits, `_generate` makes each
request's new tokens, and `decode_new_tokens` turns those into text.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from nnkit import checks
from nnkit.compiler.independence.layers import dependents
from nnkit.errors import BadFileError, BadTypeError, BadValueError
from nnkit.generation.generate import continued
from nnkit.models.hub.repository import JsonObject, Repository
from nnkit.pipelines.base import Answer, Assets, Tokenizer, as_list, shown, with_known_options
from nnkit.pipelines.batching import (
    ModelInputs,
    batch_size_or,
    chunks,
    next_power_of_two,
    pad_batch,
    progress_bar,
)
from nnkit.pipelines.generation_config import (
    LogitsProcessor,
    read_generation_config,
    sampling_key,
    sampling_params,
    settings_for,
    token_ids,
)
from nnkit.pipelines.text import (
    WORD_START,
    Chat,
    Encoding,
    TextPipeline,
    apply_chat_template,
    as_string,
    context_length,
    rows_to_truncate,
    run_tokenizer,
    tokenize,
)

Prompt = str | Chat

# Where neither the checkpoint nor the call sets a limit:
NEW_TOKENS = 256  # of a plain text, and of an answer's first round
LONGEST_ANSWER = 4096
_ROUND_GROWTH = 4
_MIN_SOURCE_LENGTH = 32
_CALL_OPTIONS = ("stream", "key", "truncation", "return_full_text", "batch_size", "progress")


class _Request(NamedTuple):
    """One text to generate. It runs in rounds of growing limits, to keep a short one's cache small."""

    prompt_index: int
    ids: list[int]  # the decoder's prompt
    source: Encoding | None  # the encoder's input
    max_new_tokens: int
    must_end: bool  # whether it is an error to reach max_new_tokens without a stop token
    round_limit: int  # the most new tokens by the end of this round
    generated: list[int]  # in earlier rounds


class TextGeneration(TextPipeline):
    task = "text-generation"
    _architectures = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
    _output_axes = ("batch", "time", "vocabulary")
    _progress_unit = ("texts", 16)

    @classmethod
    def _load_assets(cls, repository: Repository, assets: Assets) -> Assets:
        assets = super()._load_assets(repository, assets)
        return replace(assets, generation_config=read_generation_config(repository))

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

    def __call__(
        self,
        prompts: Any,
        /,
        *,
        stream: Callable[[str], object] | None = None,
        key: Array | int | None = None,
        truncation: bool = False,
        return_full_text: bool = True,
        batch_size: int | None = None,
        progress: bool = True,
        **options: Any,
    ) -> Any:
        """For each text or chat, `[{"generated_text": ...}]`.

        `options` are keys of generation_config.json, such as `max_new_tokens`, and win over the
        checkpoint's. `stream` gets each new piece of text. Samples differ from call to call, unless
        `key` is given. A prompt or an answer that does not fit the context raises, unless
        `truncation` allows cutting it.
        """
        checks.flags(truncation=truncation, return_full_text=return_full_text)
        settings = settings_for(self._assets.generation_config, options, _CALL_OPTIONS)
        items, single = _as_prompts(prompts)
        requests = self._requests(items, settings, truncation)
        continues = [_is_continued(item) and not self._has_encoder for item in items]
        streamer = None
        if stream is not None and requests:
            _check_stream(stream, len(requests), settings)
            streamer = TextStreamer(self.tokenizer, stream, continues[0])

        new_tokens = self._generate(requests, settings, key, streamer, batch_size, progress)

        answers: list[list[Answer]] = [[] for _ in items]
        for (index, *_), tokens in zip(requests, new_tokens, strict=True):
            text = decode_new_tokens(self.tokenizer, tokens, continues[index])
            if streamer:
                streamer.send(text)
            is_full = return_full_text and not self._has_encoder
            answers[index].append(
                {"generated_text": _extended(items[index], text) if is_full else text}
            )
        return answers[0] if single else answers

    @with_known_options
    def encode(self, prompts: Any, /, *, truncation: bool = False) -> ModelInputs:
        """The model's inputs, padded at the end. An encoder-decoder's `ids` hold its start alone."""
        items, settings = _as_prompts(prompts)[0], self._assets.generation_config
        if not self._has_encoder:
            rows = self._decoder_prompts(items, settings, 0, truncation)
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

    def _decoder_prompts(
        self, prompts: Sequence[Prompt], settings: JsonObject, room: int, truncation: bool
    ) -> list[list[int]]:
        """The prompts' ids. `truncation` cuts one that fills the context, to leave `room` after it."""
        rows = [_prompt_ids(self.tokenizer, p) or [self._start_token(settings)] for p in prompts]
        if (context := self._decoder_context) is None:
            return rows
        kept = context - min(room, context // 2)
        for index in rows_to_truncate(rows, context - min(room, 1), truncation, "end"):
            ids = rows[index]
            bos = ids[:1] if ids[0] == self.tokenizer.bos_token_id else []
            rows[index] = bos + ids[len(ids) - kept + len(bos) :]
        return rows

    def _requests(
        self, prompts: Sequence[Prompt], settings: JsonObject, truncation: bool
    ) -> list[_Request]:
        """A request for each text to generate, which is `num_return_sequences` for each prompt."""
        sources: Sequence[Encoding | None] = [None] * len(prompts)
        if self._has_encoder:
            sources = self._sources(prompts, truncation)
            rows = [[self._start_token(settings)]] * len(prompts)
        else:
            room = NEW_TOKENS if settings["max_new_tokens"] is None else settings["max_new_tokens"]
            rows = self._decoder_prompts(prompts, settings, room, truncation)
        context = self._decoder_context
        requests = []
        for index, (prompt, ids, source) in enumerate(zip(prompts, rows, sources, strict=True)):
            # An answer has an end of its own, which it can fall short of. A plain text has none.
            is_answer = bool(settings["eos_token_id"]) and (
                self._has_encoder or isinstance(prompt, list)
            )
            wanted = _wanted_tokens(settings, len(ids))
            count = (LONGEST_ANSWER if is_answer else NEW_TOKENS) if wanted is None else wanted
            most = count if context is None else min(count, context - len(ids))
            must_end = not truncation and (is_answer if wanted is None else most < wanted)
            round_limit = min(most, NEW_TOKENS) if wanted is None else most
            request = _Request(index, ids, source, most, must_end, round_limit, [])
            requests += [request] * settings["num_return_sequences"]
        return requests

    def _generate(
        self,
        requests: Sequence[_Request],
        settings: JsonObject,
        key: Array | int | None,
        streamer: "TextStreamer | None",
        batch_size: int | None,
        progress: bool,
    ) -> list[list[int]]:
        """The new tokens of each request. This alone decides what runs together, and when."""
        default_size = max((16 if self._on_cpu else 64) // settings["num_beams"], 1)
        size = batch_size_or(default_size, batch_size)
        keys = map(partial(jax.random.fold_in, sampling_key(key)), itertools.count())
        pending = dict(enumerate(requests))
        done: dict[int, list[int]] = {}
        with progress_bar(self.task, len(requests), *self._progress_unit, progress) as report:
            while pending:
                for indices in _batches(pending, size):
                    batch = [pending.pop(index) for index in indices]
                    batch = pad_batch(batch, min(next_power_of_two(len(batch)), size))
                    rows = self._run_round(batch, settings, next(keys), streamer)
                    for index, request, tokens in zip(indices, batch, rows, strict=False):
                        if rest := self._next_round(request, tokens, settings):
                            pending[index] = rest
                        else:
                            done[index] = tokens
                    report(len(done))
        return [done[index] for index in range(len(requests))]

    def _run_round(
        self,
        batch: list[_Request],
        settings: JsonObject,
        key: Array,
        streamer: "TextStreamer | None",
    ) -> list[list[int]]:
        """All new tokens so far, after one round of requests that have the same limit."""
        inputs = None
        if sources := [request.source for request in batch if request.source is not None]:
            longest = max(len(source["input_ids"]) for source in sources)
            length = max(next_power_of_two(longest), _MIN_SOURCE_LENGTH)
            inputs = self._collate_sources(sources, min(length, self._context or length))
        prompts = [request.ids for request in batch]
        processor = LogitsProcessor.of(settings, prompts, [r.max_new_tokens for r in batch])
        params = sampling_params(settings, key, processor)
        ids = [request.ids + request.generated for request in batch]
        count = batch[0].round_limit - len(batch[0].generated)
        rows = continued(self.model, self.state, ids, count, params, inputs=inputs, stream=streamer)
        return [row[len(prompt) :].tolist() for row, prompt in zip(rows, prompts, strict=True)]

    def _next_round(
        self, request: _Request, tokens: list[int], settings: JsonObject
    ) -> _Request | None:
        """The request's next round after these new tokens, or None if it is finished."""
        limit, most = request.round_limit, request.max_new_tokens
        if len(tokens) < limit or not tokens:
            return None
        was_forced = len(tokens) == most and settings["forced_eos_token_id"]
        if tokens[-1] in settings["eos_token_id"] and not was_forced:
            return None
        if limit < most:
            generated = tokens if settings["num_beams"] == 1 else []  # beam search starts again
            return request._replace(
                generated=generated, round_limit=min(_ROUND_GROWTH * limit, most)
            )
        if not request.must_end:
            return None
        why = "the most without a max_new_tokens."
        if len(request.ids) + most == self._decoder_context:
            why = f"which fill the context of {self._decoder_context}. Shorten the prompt."
        raise BadValueError(
            f"The text for prompt {request.prompt_index} has not ended after {most} new tokens, {why} "
            f"To take it as far as it goes, give max_new_tokens={most} or truncation=True."
        )


def _wanted_tokens(settings: JsonObject, length: int) -> int | None:
    """The new tokens that the settings ask for, after a prompt of that length."""
    if settings["max_new_tokens"] is not None or settings["max_length"] is None:
        return settings["max_new_tokens"]
    if settings["max_length"] <= length:
        raise BadValueError(
            f"max_length={settings['max_length']} counts the prompt too, which has {length} "
            "tokens. Give max_new_tokens instead."
        )
    return settings["max_length"] - length


def _batches(requests: Mapping[int, _Request], size: int) -> list[list[int]]:
    """The requests' indices, in batches of one round limit and of similar lengths."""

    def length(index: int) -> int:
        request = requests[index]
        return len(request.ids if request.source is None else request.source["input_ids"])

    by_limit = defaultdict(list)
    for index in sorted(requests, key=length, reverse=True):
        by_limit[requests[index].round_limit].append(index)
    return [batch for indices in by_limit.values() for batch in chunks(indices, size)]


def _as_prompt(item: object, label: str) -> Prompt:
    if not isinstance(item, tuple | list | np.ndarray):
        return as_string(item, label)
    messages = [dict(message) for message in item if isinstance(message, Mapping)]
    is_whole = all({"role", "content"} <= message.keys() for message in messages)
    if not messages or len(messages) < len(item) or not is_whole:
        raise BadTypeError(
            f'{label} must be a string, or a chat: a list of dicts with "role" and "content". '
            f"Got {shown(item)}."
        )
    return messages


def _as_prompts(value: object) -> tuple[list[Prompt], bool]:
    """The texts or chats, and whether there was a single one."""
    items, single = as_list(value, "a text, a chat", lambda value: isinstance(value, str))
    if items and isinstance(items[0], Mapping):
        items, single = [items], True
    return [_as_prompt(item, f"Prompt {index}") for index, item in enumerate(items)], single


def _is_continued(prompt: Prompt) -> bool:
    """Whether new text continues the prompt, rather than answering it in a new message."""
    return isinstance(prompt, str) or prompt[-1]["role"] == "assistant"


def _prompt_ids(tokenizer: Tokenizer, prompt: Prompt) -> list[int]:
    if isinstance(prompt, str):
        return run_tokenizer(tokenizer, [prompt])[0]["input_ids"]
    if not tokenizer.chat_template:
        raise BadValueError("This checkpoint has no chat template. Pass its prompt as a string.")
    continues = _is_continued(prompt)
    text = apply_chat_template(
        tokenizer, prompt, add_generation_prompt=not continues, continue_final_message=continues
    )
    return run_tokenizer(tokenizer, [text], add_special_tokens=False)[0]["input_ids"]


def _extended(prompt: Prompt, text: str) -> Prompt:
    """The text or chat with the new text at its end."""
    if isinstance(prompt, str):
        return prompt + text
    if _is_continued(prompt):
        return [*prompt[:-1], prompt[-1] | {"content": prompt[-1]["content"] + text}]
    return [*prompt, {"role": "assistant", "content": text}]


def decode_new_tokens(tokenizer: Tokenizer, ids: Sequence[int], continues: bool) -> str:
    """The new text. If it `continues` a text, it keeps the leading spaces that SentencePiece drops."""
    text = tokenizer.decode(ids, skip_special_tokens=True)
    if not continues:
        return text
    tokens = tokenizer.convert_ids_to_tokens(ids, skip_special_tokens=True)
    pieces = "".join(filter(None, tokens)).replace("<0x20>", WORD_START)  # a space as a byte
    spaces = len(pieces) - len(pieces.lstrip(WORD_START))
    return " " * spaces + text.lstrip(" ") if spaces else text


def _check_stream(stream: object, texts: int, settings: JsonObject) -> None:
    if not callable(stream):
        raise BadTypeError(f"stream must be a function of each new piece of text, got {stream!r}.")
    if texts > 1:
        raise BadValueError(f"stream follows one text, and this call makes {texts}.")
    if settings["num_beams"] > 1:
        raise BadValueError(
            f"A search with {settings['num_beams']} beams knows its text only at the end. To "
            "stream, give num_beams=1."
        )


class TextStreamer:
    """Takes the tokens of one row, and passes on each piece of text once it cannot change."""

    def __init__(
        self, tokenizer: Tokenizer, receive: Callable[[str], object], continues: bool
    ) -> None:
        self._tokenizer = tokenizer
        self._receive = receive
        self._continues = continues
        self._ids: list[int] = []
        self._sent = 0

    def __call__(self, tokens: np.ndarray) -> None:
        self._ids.append(int(tokens[0]))
        text = decode_new_tokens(self._tokenizer, self._ids, self._continues)
        text = text.rstrip("\ufffd")  # a character of which not all bytes have come
        if self._tokenizer.clean_up_tokenization_spaces:  # which joins "do n ' t" only at its end
            text = text.rsplit(" ", 3)[0]
        self.send(text)

    def send(self, text: str) -> None:
        """Pass on what is new in the text so far."""
        if len(text) > self._sent:
            self._receive(text[self._sent :])
            self._sent = len(text)
