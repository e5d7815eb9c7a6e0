"""Text generation and chat, with a decoder or an encoder-decoder.

A call has three steps: `_requests` turns prompts into tokens and limits, `_generate` fills in each
request's new tokens, and `decode_new_tokens` turns those into text.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
from jax import Array

from nnkit import checks
from nnkit.compiler.independence.layers import dependents
from nnkit.errors import BadFileError, BadTypeError, BadValueError
from nnkit.generation.generate import continued
from nnkit.models.hub.repository import JsonObject
from nnkit.pipelines.base import Answer, Assets, Tokenizer, as_list, shown
from nnkit.pipelines.batching import ModelInputs, chunks, next_power_of_two, pad_batch
from nnkit.pipelines.generation_config import (
    LogitsProcessor,
    as_sampling_params,
    read_generation_config,
    sampling_key,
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


@dataclass
class _Request:
    """One text to generate. It runs in rounds of growing limits, to keep a short one's cache small."""

    prompt_index: int
    ids: list[int]  # the decoder's prompt
    source: Encoding | None  # the encoder's input
    max_new_tokens: int
    must_end: bool  # whether it is an error to reach max_new_tokens without a stop token
    round_limit: int  # the most new tokens by the end of this round
    is_chat: bool
    new_tokens: list[int] = field(default_factory=list)


@dataclass
class TextStreamer:
    """Takes the tokens of one row, and passes on each piece of text once it cannot change."""

    tokenizer: Tokenizer
    receive: Callable[[str], object]
    continues: bool  # as in `decode_new_tokens`
    ids: list[int] = field(default_factory=list)
    sent: int = 0  # characters

    def __call__(self, tokens: np.ndarray) -> None:
        self.ids.append(int(tokens[0]))
        text = decode_new_tokens(self.tokenizer, self.ids, self.continues)
        text = text.rstrip("\ufffd")  # a character of which not all bytes have come
        if self.tokenizer.clean_up_tokenization_spaces:  # which joins "do n ' t" only at its end
            text = text.rsplit(" ", 3)[0]
        self.send(text)

    def send(self, text: str) -> None:
        """Pass on what is new in the text so far."""
        if len(text) > self.sent:
            self.receive(text[self.sent :])
            self.sent = len(text)


class TextGeneration(TextPipeline):
    task = "text-generation"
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

        self._generate(requests, settings, key, streamer, batch_size, progress)

        answers: list[list[Answer]] = [[] for _ in items]
        is_full = return_full_text and not self._has_encoder
        for request in requests:
            index = request.prompt_index
            text = decode_new_tokens(self.tokenizer, request.new_tokens, continues[index])
            if streamer:
                streamer.send(text)
            result = _extended(items[index], text) if is_full else text
            answers[index].append({"generated_text": result})
        return answers[0] if single else answers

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
        context, can_end = self._decoder_context, bool(settings["eos_token_id"])
        requests = []
        for index, (prompt, ids, source) in enumerate(zip(prompts, rows, sources, strict=True)):
            # An answer has an end of its own, which it can fall short of. A plain text has none.
            is_chat = isinstance(prompt, list)
            is_answer = can_end and (self._has_encoder or is_chat)
            wanted = _wanted_tokens(settings, len(ids))
            count = (LONGEST_ANSWER if is_answer else NEW_TOKENS) if wanted is None else wanted
            most = count if context is None else min(count, context - len(ids))
            must_end = not truncation and (is_answer if wanted is None else most < wanted)
            round_limit = min(most, NEW_TOKENS) if wanted is None else most
            for _ in range(settings["num_return_sequences"]):
                requests.append(_Request(index, ids, source, most, must_end, round_limit, is_chat))
        return requests

    def _generate(
        self,
        requests: list[_Request],
        settings: JsonObject,
        key: Array | int | None,
        streamer: TextStreamer | None,
        batch_size: int | None,
        progress: bool,
    ) -> None:
        """Fill in each request's `new_tokens`. This alone decides what runs together, and when."""
        beams = settings["num_beams"]
        size = self._batch_size(
            batch_size, cpu=max(16 // beams, 1), accelerator=max(64 // beams, 1)
        )
        keys: Iterator[Array | None] = itertools.repeat(None)
        if settings["do_sample"] or key is not None:  # making a key compiles too
            keys = map(partial(jax.random.fold_in, sampling_key(key)), itertools.count())
        batches, done = _batches(requests, size), 0
        with self._progress(len(requests), progress) as report:
            while batches:
                unfinished = []
                for batch in batches:
                    rows = pad_batch(batch, min(next_power_of_two(len(batch)), size))
                    results = self._run_round(rows, settings, next(keys), streamer)
                    for request, tokens in zip(batch, results, strict=False):
                        request.new_tokens = tokens
                        if self._start_next_round(request, settings):
                            unfinished.append(request)
                        else:
                            done += 1
                    report(done)
                batches = _batches(unfinished, size)

    def _run_round(
        self,
        batch: list[_Request],
        settings: JsonObject,
        key: Array | None,
        streamer: TextStreamer | None,
    ) -> list[list[int]]:
        """All new tokens so far, after one round of requests that have the same limit."""
        inputs = None
        if sources := [request.source for request in batch if request.source is not None]:
            longest = max(len(source["input_ids"]) for source in sources)
            length = max(next_power_of_two(longest), _MIN_SOURCE_LENGTH)
            inputs = self._collate_sources(sources, min(length, self._context or length))
        prompts = [request.ids for request in batch]
        processor = LogitsProcessor.of(settings, prompts, [r.max_new_tokens for r in batch])
        params = as_sampling_params(settings, key, processor)
        ids = [request.ids + request.new_tokens for request in batch]
        count = batch[0].round_limit - len(batch[0].new_tokens)
        grows = batch[0].is_chat and len(batch) == params.beams == 1
        rows = continued(
            self.model, self.state, ids, count, params, inputs=inputs, stream=streamer, grows=grows
        )
        return [row[len(prompt) :].tolist() for row, prompt in zip(rows, prompts, strict=True)]

    def _start_next_round(self, request: _Request, settings: JsonObject) -> bool:
        """Raise the request's limit and return True, unless its text is finished."""
        tokens, limit, most = request.new_tokens, request.round_limit, request.max_new_tokens
        was_forced = len(tokens) == most and settings["forced_eos_token_id"]
        has_stopped = tokens and tokens[-1] in settings["eos_token_id"] and not was_forced
        if has_stopped or not tokens or len(tokens) < limit:
            return False
        if limit < most:
            request.round_limit = min(_ROUND_GROWTH * limit, most)
            request.new_tokens = tokens if settings["num_beams"] == 1 else []  # beams start again
            return True
        if not request.must_end:
            return False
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


def _batches(requests: list[_Request], size: int) -> list[list[_Request]]:
    """Batches of one round limit and of similar lengths."""
    by_limit = defaultdict(list)
    for request in sorted(
        requests, key=lambda r: -len(r.source["input_ids"] if r.source else r.ids)
    ):
        by_limit[request.round_limit].append(request)
    return [batch for group in by_limit.values() for batch in chunks(group, size)]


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
