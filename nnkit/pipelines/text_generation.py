"""Text generation and chat, with a decoder or an encoder-decoder.

A call has three steps: `_jobs` turns prompts into tokens and limits, `_sample` has the scheduler
fill in each job's new tokens, and each job's `NewText` turns those into text. Beams take `_search`.
"""

import itertools
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

from nnkit import checks
from nnkit.errors import BadTypeError, BadValueError
from nnkit.generation.generate import continued
from nnkit.generation.logits_processors import Chained, Process, check_process, compiled, penalized
from nnkit.generation.params import MOST_NEW_TOKENS, limited
from nnkit.generation.scheduler import Request, Scheduler, Token, thread_settings
from nnkit.models.hub.repository import JsonObject
from nnkit.pipelines.base import Answer
from nnkit.pipelines.batching import (
    chunks,
    next_power_of_two,
    pad_batch,
)
from nnkit.pipelines.generation_config import (
    as_sampling_params,
    sampling_key,
    settings_for,
)
from nnkit.pipelines.language_model import LanguageModel
from nnkit.pipelines.new_text import NewText, token_text
from nnkit.pipelines.prompts import (
    Prompt,
    as_prompts,
    extended,
    is_continued,
    template_options,
)
from nnkit.pipelines.text import (
    Encoding,
)
from nnkit.pipelines.token_rules import TokenRules

# Where neither the checkpoint nor the call sets a limit:
NEW_TOKENS = 256  # of a plain text, and of the first round of a search
LONGEST_ANSWER = 4096
_ROUND_GROWTH = 4
_CALL_OPTIONS = """
    stream key process logprobs details tools chat_template_kwargs truncation return_full_text
    batch_size progress
""".split()

_penalized = jax.jit(penalized)
_follow_rules = jax.jit(TokenRules.__call__)


@dataclass(eq=False)
class _Job:
    """One text to generate."""

    prompt_index: int
    ids: list[int]  # the decoder's prompt
    source: Encoding | None  # the encoder's input
    max_new_tokens: int
    must_end: bool  # whether it is an error to reach max_new_tokens without a stop
    text: NewText
    cached_tokens: int = 0
    logprobs: list[Answer] = field(default_factory=list)

    @property
    def prompt(self) -> list[int]:
        """The tokens of what the caller gave."""
        return self.ids if self.source is None else self.source["input_ids"]

    def has_ended(self, settings: JsonObject) -> bool:
        """Whether the text came to a stop, rather than to its limit."""
        tokens = self.text.ids
        was_forced = len(tokens) == self.max_new_tokens and settings["forced_eos_token_id"]
        has_stop_token = bool(tokens) and tokens[-1] in settings["eos_token_id"] and not was_forced
        return has_stop_token or self.text.has_stopped


class TextGeneration(LanguageModel):
    task = "text-generation"

    @property
    def _scheduler(self) -> Scheduler:
        def make() -> Scheduler:
            (inputs,) = self._padded_sources({"input_ids": [0]} if self._has_encoder else None, 1)
            return Scheduler(self.model, self.state, self._assets.slots, inputs)

        return self._made_once("_last_scheduler", make, thread_settings(self.state))

    def __call__(
        self,
        prompts: Any,
        /,
        *,
        stream: Callable[[str], object] | None = None,
        key: Array | int | None = None,
        process: Process | None = None,
        logprobs: int | None = None,
        details: bool = False,
        tools: Sequence[Mapping[str, Any] | Callable[..., object]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        truncation: bool = False,
        return_full_text: bool = True,
        batch_size: int | None = None,
        progress: bool = True,
        **options: Any,
    ) -> Any:
        """For each text or chat, `[{"generated_text": ...}]`. Calls from any threads share a batch.

        `options` are keys of generation_config.json, such as `max_new_tokens` and `stop_strings`,
        and win over the checkpoint's. `stream` gets each new piece of text. Samples differ from
        call to call, unless `key` is given. `process` edits the logits, as in `generate`. `tools`
        and `chat_template_kwargs` go to the chat template. A prompt or an answer that does not fit
        the context raises, unless `truncation` allows cutting it.

        `logprobs=n` adds "logprobs", with the `n` likeliest tokens at each step, and `details`
        adds "finish_reason" and "usage".
        """
        checks.flags(truncation=truncation, return_full_text=return_full_text, details=details)
        settings = self._settings(options)
        logprobs = None if logprobs is None else checks.integer("logprobs", logprobs, 0)
        batch_size = None if batch_size is None else checks.integer("batch_size", batch_size)
        items, single = as_prompts(prompts)
        _check_call(stream, process, logprobs, len(items), settings)
        template = template_options(tools, chat_template_kwargs)
        jobs = self._jobs(items, settings, template, truncation, stream)

        # The longest go first, so that the caches get their size once.
        order = sorted(
            (job for job in jobs if job.max_new_tokens), key=lambda job: -len(job.prompt)
        )
        with self._progress(len(order), progress) as report:
            done = itertools.count(1)

            def finish(job: _Job) -> None:
                self._check_end(job, settings)
                report(next(done))

            if settings["num_beams"] > 1:
                self._search(order, settings, process, batch_size, finish)
            else:
                self._sample(order, settings, key, process, logprobs, batch_size, finish)

        answers: list[list[Answer]] = [[] for _ in items]
        for job in jobs:
            text = job.text.finish()
            is_full = return_full_text and not self._has_encoder
            answer: Answer = {
                "generated_text": extended(items[job.prompt_index], text) if is_full else text
            }
            answer |= {} if logprobs is None else {"logprobs": job.logprobs}
            answers[job.prompt_index].append(answer | (_details(job, settings) if details else {}))
        return answers[0] if single else answers

    def warm_up(self, max_length: int | None = None) -> None:
        """Compile now, so that no later call does, whatever its settings and whoever runs beside it.

        That holds for prompts of up to `max_length` tokens, by default the context, as long as a
        prompt and its answer are within 256 more. A new `process`, beams and `score` do compile.
        """
        context = self._context if self._has_encoder else self._decoder_context
        if max_length is None and context is None:
            raise BadValueError(
                f"{self._assets.name} sets no limit to a text's length. Give warm_up the "
                "max_length, in tokens, of the longest prompt that it will read."
            )
        length = limited(
            "max_length", context if max_length is None else max_length, MOST_NEW_TOKENS
        )
        source = {"input_ids": [0]} if self._has_encoder else None
        job = _Job(0, [0], source, 1, False, NewText(self.tokenizer, False))
        edits = {"repetition_penalty": 2.0, "min_length": 1}
        requests = [
            request
            for options in ({"do_sample": False}, {"do_sample": True})
            for request in self._requests(
                [job], settings_for(edits, options, ()), None, None, length
            )
        ]
        self._scheduler.warm_up(length, requests)

    def _settings(self, options: JsonObject) -> JsonObject:
        """Those of a call. A special token is no part of the text, so as a stop string it is an id."""
        settings = settings_for(self._assets.generation_config, options, _CALL_OPTIONS)
        added = self.tokenizer.added_tokens_decoder.items() if settings["stop_strings"] else ()
        stops = [at for at, it in added if it.special and it.content in settings["stop_strings"]]
        return settings | {"eos_token_id": settings["eos_token_id"] + stops}

    def _jobs(
        self,
        prompts: Sequence[Prompt],
        settings: JsonObject,
        template: JsonObject,
        truncation: bool,
        stream: Callable[[str], object] | None,
    ) -> list[_Job]:
        """A job for each text to generate, which is `num_return_sequences` for each prompt."""
        sources: Sequence[Encoding | None] = [None] * len(prompts)
        if self._has_encoder:
            if template:
                raise BadValueError("An encoder-decoder has no chat template to take options.")
            sources = self._sources(prompts, truncation)
            rows = [[self._start_token(settings)]] * len(prompts)
        else:
            room = NEW_TOKENS if settings["max_new_tokens"] is None else settings["max_new_tokens"]
            rows = self._decoder_prompts(prompts, settings, template, room, truncation)
        context, can_end = self._decoder_context, bool(settings["eos_token_id"])
        jobs = []
        for index, (prompt, ids, source) in enumerate(zip(prompts, rows, sources, strict=True)):
            # An answer has an end of its own, which it can fall short of. A plain text has none.
            is_answer = can_end and (self._has_encoder or isinstance(prompt, list))
            wanted = _wanted_tokens(settings, len(ids))
            count = (LONGEST_ANSWER if is_answer else NEW_TOKENS) if wanted is None else wanted
            most = count if context is None else min(count, context - len(ids))
            must_end = not truncation and (is_answer if wanted is None else most < wanted)
            continues = is_continued(prompt) and not self._has_encoder
            for _ in range(settings["num_return_sequences"]):
                text = NewText(self.tokenizer, continues, settings["stop_strings"], stream)
                jobs.append(_Job(index, ids, source, most, must_end, text))
        return jobs

    def _requests(
        self,
        jobs: Sequence[_Job],
        settings: JsonObject,
        key: Array | int | None,
        process: Process | None,
        longest_source: int,
    ) -> Iterator[Request]:
        """The scheduler's request for each job, made when it is needed."""
        base = sampling_key(key) if settings["do_sample"] or key is not None else None
        params = as_sampling_params(settings, base, None)
        vocabulary = self._scheduler.logits.shape[1]
        rules = TokenRules.of(settings, vocabulary) if TokenRules.act(settings) else None
        own = [] if process is None else [compiled(process)]
        seen = Counter[int]()
        for job in jobs:
            edits: list[Callable[..., Array]] = []
            if params.repetition_penalty is not None:
                edits.append(partial(_penalized, penalty=float(params.repetition_penalty)))
            if rules is not None:
                row = rules.for_prompts(settings, [job.ids], [job.max_new_tokens])
                edits.append(partial(_follow_rules, row))
            # A prompt's samples do not depend on what else is in the list, and its copies differ.
            checksum = zlib.crc32(np.array(job.prompt, "<u4").tobytes())
            seen[checksum] += 1
            row_params = params.with_key_folded(checksum, seen[checksum])
            inputs = self._padded_sources(job.source, longest_source)
            yield Request(list(job.ids), job.max_new_tokens, row_params, edits + own, inputs)

    def _sample(
        self,
        jobs: list[_Job],
        settings: JsonObject,
        key: Array | int | None,
        process: Process | None,
        logprobs: int | None,
        batch_size: int | None,
        finish: Callable[[_Job], None],
    ) -> None:
        """Fill in the jobs' new tokens from the running batch, which this thread waits for."""
        running: dict[Request, _Job] = {}

        def requests() -> Iterator[Request]:
            longest = self._context or len(jobs[0].prompt) if self._has_encoder and jobs else 0
            made = self._requests(jobs, settings, key, process, longest)
            for request, job in zip(made, jobs, strict=True):
                request.logprobs, running[request] = logprobs, job
                yield request

        def receive(request: Request, token: Token) -> bool:
            job = running[request]
            if token.logprobs:
                own, *top = (
                    {"token": token_text(self.tokenizer, at), "logprob": value}
                    for at, value in token.logprobs
                )
                job.logprobs.append(own | {"top": top})
            is_over = job.text.add(token.id) or token.is_last
            if is_over:
                had_source = job.source is not None and request.had_inputs
                job.cached_tokens = len(job.prompt) if had_source else request.cached
                finish(running.pop(request))
            return is_over

        slots = self._assets.slots
        self._scheduler.run(requests(), min(batch_size or slots, slots), receive)

    def _search(
        self,
        jobs: list[_Job],
        settings: JsonObject,
        process: Process | None,
        batch_size: int | None,
        finish: Callable[[_Job], None],
    ) -> None:
        """Fill them in by beam search, in rounds of growing limits that keep short ones' caches small."""
        beams, vocabulary = settings["num_beams"], self._scheduler.logits.shape[1]
        size = self._batch_size(
            batch_size, cpu=max(16 // beams, 1), accelerator=max(64 // beams, 1)
        )
        rules = TokenRules.of(settings, vocabulary)
        is_limited = settings["max_new_tokens"] is not None or settings["max_length"] is not None
        limit = MOST_NEW_TOKENS if is_limited else NEW_TOKENS
        while jobs:
            by_count: dict[int, list[_Job]] = {}
            for job in jobs:
                by_count.setdefault(min(job.max_new_tokens, limit), []).append(job)
            jobs, limit = [], _ROUND_GROWTH * limit
            for count, group in by_count.items():
                for batch in chunks(group, size):
                    rows = pad_batch(batch, min(next_power_of_two(len(batch)), size))
                    ids = [job.ids for job in rows]
                    sources = [job.source for job in rows if job.source is not None]
                    inputs = self._source_batch(sources) if sources else None
                    edit = rules.for_prompts(settings, ids, [job.max_new_tokens for job in rows])
                    params = as_sampling_params(settings, None, Chained(edit, process))
                    results = continued(self.model, self.state, ids, count, params, inputs=inputs)
                    for job, row in zip(batch, results, strict=False):
                        job.text.ids = row[len(job.ids) :].tolist()
                        if job.has_ended(settings) or count == job.max_new_tokens:
                            finish(job)
                        else:
                            jobs.append(job)

    def _check_end(self, job: _Job, settings: JsonObject) -> None:
        if job.has_ended(settings) or not job.must_end:
            return
        most, why = job.max_new_tokens, "the most without a max_new_tokens."
        if len(job.ids) + most == self._decoder_context:
            why = f"which fill the context of {self._decoder_context}. Shorten the prompt."
        raise BadValueError(
            f"The text for prompt {job.prompt_index} has not ended after {most} new tokens, {why} "
            f"To take it as far as it goes, give max_new_tokens={most} or truncation=True."
        )


def _details(job: _Job, settings: JsonObject) -> Answer:
    usage = {
        "prompt_tokens": len(job.prompt),
        "cached_tokens": job.cached_tokens,
        "completion_tokens": len(job.text.ids),
    }
    return {"finish_reason": "stop" if job.has_ended(settings) else "length", "usage": usage}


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


def _check_call(
    stream: object, process: object, logprobs: int | None, prompts: int, settings: JsonObject
) -> None:
    if stream is not None and not callable(stream):
        raise BadTypeError(f"stream must be a function of each new piece of text, got {stream!r}.")
    check_process(process)
    if stream is not None and (texts := prompts * settings["num_return_sequences"]) > 1:
        raise BadValueError(f"stream follows one text, and this call makes {texts}.")
    stepwise = {
        "stream": stream,
        "logprobs": logprobs,
        "stop_strings": settings["stop_strings"] or None,
    }
    for name, value in stepwise.items():
        if value is not None and settings["num_beams"] > 1:
            raise BadValueError(
                f"A search with {settings['num_beams']} beams knows its text only at the end. For "
                f"{name}, give num_beams=1; for beams, {name}=None."
            )
