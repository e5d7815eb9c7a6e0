"""Text generation and chat, with a decoder or an encoder-decoder."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from nnkit import checks
from nnkit.compiler.independence.layers import dependents
from nnkit.errors import BadFileError, BadTypeError, BadValueError
from nnkit.generation.generate import continued
from nnkit.models.hub.checkpoint import Checkpoint, Json
from nnkit.pipelines.base import with_known_options
from nnkit.pipelines.batches import chunks, filled, most_rows, power_of_two
from nnkit.pipelines.constraints import Constraints, token_ids
from nnkit.pipelines.prompts import (
    Prompt,
    TextStream,
    as_prompts,
    goes_on,
    new_text,
    prompt_tokens,
    with_new_text,
)
from nnkit.pipelines.runner import Inputs
from nnkit.pipelines.settings import rules_of, sampling_key, settings_for, stored_settings
from nnkit.pipelines.tally import tally
from nnkit.pipelines.text import TextPipeline, context_of
from nnkit.pipelines.tokens import Row, tokenized, too_long

# Where neither the checkpoint nor the call sets a limit:
NEW_TOKENS = 256  # of a plain text, and of an answer's first round
LONGEST_ANSWER = 4096
_GROWTH = 4  # of an answer's limit, from one round to the next
_LONG_LIST = 16
_SHORTEST_SOURCE = 32
_CALL_OPTIONS = ("stream", "key", "truncation", "return_full_text", "batch_size", "progress")


class _Job(NamedTuple):
    """One text to write. It gets rounds with higher limits, so that a short one has a small cache."""

    ids: list[int]  # the decoder's prompt
    source: Row | None
    made: list[int]  # the new tokens of earlier rounds
    limit: int  # the most new tokens after this round
    most: int  # and after the last
    must_end: bool  # whether to reach `most` is to be cut short


def wanted_count(settings: Json, length: int) -> int | None:
    """The new tokens that the settings ask for, after a prompt of that length."""
    if settings["max_new_tokens"] is not None or settings["max_length"] is None:
        return settings["max_new_tokens"]
    if settings["max_length"] <= length:
        raise BadValueError(
            f"max_length={settings['max_length']} counts the prompt too, which has {length} "
            "tokens. Give max_new_tokens instead."
        )
    return settings["max_length"] - length


class TextGeneration(TextPipeline):
    task = "text-generation"
    _heads = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
    _output_axes = ("batch", "time", "vocabulary")

    @classmethod
    def _prepare(cls, checkpoint: Checkpoint) -> object:
        return checkpoint.tokenizer, stored_settings(checkpoint)

    @property
    def _has_source(self) -> bool:
        return "source" in self._graph.inputs

    def _needed_inputs(self) -> tuple[str, ...]:
        return ("source", "source_mask", "ids") if self._has_source else ("ids",)

    @cached_property
    def _stored(self) -> Json:
        return stored_settings(self._checkpoint)

    @cached_property
    def _decoder_context(self) -> int | None:
        positions = self._checkpoint.config.get("max_position_embeddings")
        return context_of(dependents(self._graph, {"ids"}), positions)

    def _start(self, settings: Json) -> list[int]:
        """The token from which a decoder starts without a prompt."""
        names = ["decoder_start_token_id"] * self._has_source + ["bos_token_id"]
        for name in names:
            for values in (settings, self._checkpoint.config):
                if values.get(name) is not None:
                    if len(tokens := set(token_ids(name, values[name]).tolist())) != 1:
                        raise BadValueError(f"{name} must be one token, got {values[name]!r}.")
                    return list(tokens)
        if self._has_source:
            raise BadFileError(f"{self._checkpoint.name} has no decoder_start_token_id.")
        raise BadValueError("A prompt is empty, and this model has no token to start a text with.")

    def _sources(self, prompts: Sequence[Prompt], truncation: bool) -> list[Row]:
        texts = [prompt for prompt in prompts if isinstance(prompt, str)]
        if len(texts) < len(prompts):
            raise BadValueError("An encoder-decoder takes no chat. Pass its prompt as a string.")
        return tokenized(self.tokenizer, texts, self._context, truncation)

    def _within_context(
        self, prompts: Sequence[Prompt], settings: Json, room: int, truncation: bool
    ) -> list[list[int]]:
        """A decoder's prompts. With `truncation`, one that fills the context gives up this room."""
        context = self._decoder_context
        rows = [
            prompt_tokens(self.tokenizer, prompt) or self._start(settings) for prompt in prompts
        ]
        if context is None:
            return rows
        kept = context - min(room, context // 2)
        for place in too_long(rows, context - min(room, 1), truncation, "end"):
            ids = rows[place]
            head = ids[:1] if ids[0] == self.tokenizer.bos_token_id else []
            rows[place] = head + ids[len(ids) - kept + len(head) :]
        return rows

    def _source_inputs(self, rows: Sequence[Row], length: int | None = None) -> Inputs:
        inputs = self._inputs(rows, length)
        return {"source": inputs["ids"], "source_mask": inputs["mask"]}

    @with_known_options
    def encode(self, prompts: Any, /, *, truncation: bool = False) -> Inputs:
        """The model's inputs, padded at the end. An encoder-decoder's `ids` hold its start alone."""
        items = as_prompts(prompts)[0]
        if not self._has_source:
            rows = self._within_context(items, self._stored, 0, truncation)
            return self._inputs([{"input_ids": ids} for ids in rows])
        starts = np.full((len(items), 1), self._start(self._stored), np.int32)
        return self._source_inputs(self._sources(items, truncation)) | {"ids": starts}

    def _jobs(self, prompts: Sequence[Prompt], settings: Json, truncation: bool) -> list[_Job]:
        sources: Sequence[Row | None] = [None] * len(prompts)
        if self._has_source:
            sources = self._sources(prompts, truncation)
            rows = [self._start(settings)] * len(prompts)
        else:
            room = NEW_TOKENS if settings["max_new_tokens"] is None else settings["max_new_tokens"]
            rows = self._within_context(prompts, settings, room, truncation)
        context = self._decoder_context
        can_end = token_ids("eos_token_id", settings["eos_token_id"]).size > 0
        jobs = []
        for prompt, ids, source in zip(prompts, rows, sources, strict=True):
            # A plain text has no end of its own to fall short of.
            is_answer = can_end and (self._has_source or not isinstance(prompt, str))
            wanted = wanted_count(settings, len(ids))
            count = (LONGEST_ANSWER if is_answer else NEW_TOKENS) if wanted is None else wanted
            most = count if context is None else min(count, context - len(ids))
            must_end = not truncation and (is_answer if wanted is None else most < wanted)
            limit = min(most, NEW_TOKENS) if wanted is None else most
            jobs.append(_Job(ids, source, [], limit, most, must_end))
        return jobs

    def _new_tokens(
        self, jobs: Sequence[_Job], settings: Json, key: Array, stream: TextStream | None
    ) -> list[list[int]]:
        """All new tokens so far, after one round of jobs that have one limit."""
        inputs = None
        if sources := [job.source for job in jobs if job.source is not None]:
            longest = max(len(source["input_ids"]) for source in sources)
            length = max(power_of_two(longest), _SHORTEST_SOURCE)
            inputs = self._source_inputs(sources, min(length, self._context or length))
        constraints = Constraints.of(
            settings, [job.ids for job in jobs], [job.most for job in jobs]
        )
        rows = continued(
            self.model,
            self.state,
            [job.ids + job.made for job in jobs],
            jobs[0].limit - len(jobs[0].made),
            rules_of(settings, key, constraints),
            inputs=inputs,
            stream=stream,
        )
        return [row[len(job.ids) :].tolist() for row, job in zip(rows, jobs, strict=True)]

    def _next_round(self, job: _Job, tokens: list[int], settings: Json, place: int) -> _Job | None:
        """What is left of a job that has come to these tokens."""
        stops = token_ids("eos_token_id", settings["eos_token_id"])
        is_forced = len(tokens) == job.most and settings["forced_eos_token_id"] is not None
        if len(tokens) < job.limit or not tokens or (tokens[-1] in stops and not is_forced):
            return None
        if job.limit < job.most:
            made = tokens if settings["num_beams"] == 1 else []  # a search starts again
            return job._replace(made=made, limit=min(_GROWTH * job.limit, job.most))
        if job.must_end:
            is_full = len(job.ids) + job.most == self._decoder_context
            raise BadValueError(
                f"The text for prompt {place} has not ended after {job.most} new tokens, "
                + (f"which fill the context of {self._decoder_context}. " if is_full else "")
                + ("Shorten the prompt. " if is_full else "the most without a max_new_tokens. ")
                + f"To take it as far as it goes, give max_new_tokens={job.most} or truncation=True."
            )
        return None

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
        settings = settings_for(self._stored, options, _CALL_OPTIONS)
        copies = settings["num_return_sequences"]
        items, single = as_prompts(prompts)
        jobs = [job for job in self._jobs(items, settings, truncation) for _ in range(copies)]
        follows = [goes_on(item) and not self._has_source for item in items]
        pieces = None
        if stream is not None and jobs:
            _check_stream(stream, len(jobs), settings)
            pieces = TextStream(self.tokenizer, stream, follows[0])

        size = most_rows(batch_size, *(max(rows // settings["num_beams"], 1) for rows in (16, 64)))
        new: dict[int, list[int]] = {}
        pending = dict(enumerate(jobs))
        keys = map(partial(jax.random.fold_in, sampling_key(key)), itertools.count())
        with tally(self.task, len(jobs), "texts", long=_LONG_LIST, progress=progress) as reach:
            while pending:
                for places in _batches(pending, size):
                    rows = filled(places, min(power_of_two(len(places)), size))
                    batch = [pending[row] for row in rows]
                    made = self._new_tokens(batch, settings, next(keys), pieces)
                    for row, tokens in zip(places, made, strict=False):
                        if rest := self._next_round(
                            pending.pop(row), tokens, settings, row // copies
                        ):
                            pending[row] = rest
                        else:
                            new[row] = tokens
                    reach(len(new))

        answers: list[list[Json]] = [[] for _ in items]
        for row in range(len(jobs)):
            place = row // copies
            text = new_text(self.tokenizer, new[row], follows[place])
            if pieces:
                pieces.send(text)
            is_whole = return_full_text and not self._has_source
            whole = with_new_text(items[place], text) if is_whole else text
            answers[place].append({"generated_text": whole})
        return answers[0] if single else answers


def _check_stream(stream: object, texts: int, settings: Json) -> None:
    if not callable(stream):
        raise BadTypeError(f"stream must be a function of each new piece of text, got {stream!r}.")
    if texts > 1:
        raise BadValueError(f"stream follows one text, and this call makes {texts}.")
    if settings["num_beams"] > 1:
        raise BadValueError(
            f"A search with {settings['num_beams']} beams knows its text only at the end. To "
            "stream, give num_beams=1."
        )


def _batches(jobs: Mapping[int, _Job], size: int) -> list[list[int]]:
    """The places of jobs with one limit and like lengths."""

    def length(place: int) -> int:
        job = jobs[place]
        return len(job.ids if job.source is None else job.source["input_ids"])

    by_limit = defaultdict(list)
    for place in sorted(jobs, key=length, reverse=True):
        by_limit[jobs[place].limit].append(place)
    return [batch for places in by_limit.values() for batch in chunks(places, size)]
