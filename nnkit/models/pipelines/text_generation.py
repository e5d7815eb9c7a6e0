"""Text generation and chat, with a decoder or an encoder-decoder."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from nnkit import checks
from nnkit.compiler.independence.layers import dependents
from nnkit.compiler.keys import as_key
from nnkit.errors import BadFileError, BadTypeError, BadValueError, listing, warn
from nnkit.models.generation.generate import continued
from nnkit.models.pipelines.batches import chunks, filled, most_rows, power_of_two
from nnkit.models.pipelines.checkpoint import Json
from nnkit.models.pipelines.constraints import Constraints, token_ids
from nnkit.models.pipelines.prompts import (
    Prompt,
    TextStream,
    as_prompts,
    goes_on,
    new_text,
    prompt_tokens,
    with_new_text,
)
from nnkit.models.pipelines.runner import Inputs
from nnkit.models.pipelines.settings import rules_of, settings_for, stored_settings
from nnkit.models.pipelines.tally import tally
from nnkit.models.pipelines.text import TextPipeline, context_of
from nnkit.models.pipelines.tokens import Row, tokenized, warn_of_cuts

NEW_TOKENS = 256  # unless the checkpoint or the call sets a limit
_LONG_LIST = 16
_SHORTEST_SOURCE = 32
_CALL_OPTIONS = ("stream", "key", "return_full_text", "batch_size", "progress")


class _Job(NamedTuple):
    ids: list[int]  # the decoder's
    source: Row | None
    limit: int  # the most new tokens
    is_limit_ours: bool  # whether an end at that limit is one that nobody asked for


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
                    return token_ids(name, values[name]).tolist()[:1]
        if self._has_source:
            raise BadFileError(f"{self._checkpoint.name} has no decoder_start_token_id.")
        raise BadValueError("A prompt is empty, and this model has no token to start a text with.")

    def _sources(self, prompts: Sequence[Prompt]) -> list[Row]:
        texts = [prompt for prompt in prompts if isinstance(prompt, str)]
        if len(texts) < len(prompts):
            raise BadValueError("An encoder-decoder takes no chat. Pass its prompt as a string.")
        return tokenized(self.tokenizer, texts, self._context)

    def _within_context(
        self, prompts: Sequence[Prompt], settings: Json, room: int
    ) -> list[list[int]]:
        """A decoder's prompts. One that fills the context loses its start, to leave this room."""
        context = self._decoder_context
        rows = [
            prompt_tokens(self.tokenizer, prompt) or self._start(settings) for prompt in prompts
        ]
        if context is None:
            return rows
        longest = context - min(room, 1)
        too_long = {place: len(ids) for place, ids in enumerate(rows) if len(ids) > longest}
        kept = context - min(room, context // 2)
        for place in too_long:
            ids = rows[place]
            head = ids[:1] if ids[0] == self.tokenizer.bos_token_id else []
            rows[place] = head + ids[len(ids) - kept + len(head) :]
        warn_of_cuts(too_long, context, f"only its last {kept} tokens are read")
        return rows

    def _source_inputs(self, rows: Sequence[Row], length: int | None = None) -> Inputs:
        inputs = self._inputs(rows, length)
        return {"source": inputs["ids"], "source_mask": inputs["mask"]}

    def encode(self, prompts: Any, /) -> Inputs:
        """The model's inputs, padded at the end. An encoder-decoder's `ids` hold its start alone."""
        items = as_prompts(prompts)[0]
        if not self._has_source:
            rows = self._within_context(items, self._stored, room=0)
            return self._inputs([{"input_ids": ids} for ids in rows])
        starts = np.full((len(items), 1), self._start(self._stored), np.int32)
        return self._source_inputs(self._sources(items)) | {"ids": starts}

    def _jobs(self, prompts: Sequence[Prompt], settings: Json) -> list[_Job]:
        sources: Sequence[Row | None] = [None] * len(prompts)
        if self._has_source:
            sources = self._sources(prompts)
            rows = [self._start(settings)] * len(prompts)
        else:
            rows = self._within_context(prompts, settings, settings["max_new_tokens"] or NEW_TOKENS)
        jobs = []
        for prompt, ids, source in zip(prompts, rows, sources, strict=True):
            wanted = wanted_count(settings, len(ids))
            count = NEW_TOKENS if wanted is None else wanted
            room = count if self._decoder_context is None else self._decoder_context - len(ids)
            # A plain text has no end of its own to fall short of.
            is_answer = self._has_source or not isinstance(prompt, str)
            is_limit_ours = room < count or (wanted is None and is_answer)
            jobs.append(_Job(ids, source, min(count, room), is_limit_ours))
        return jobs

    def _new_tokens(
        self, jobs: Sequence[_Job], settings: Json, key: Array, stream: TextStream | None
    ) -> list[list[int]]:
        """For jobs of one limit."""
        inputs = None
        if sources := [job.source for job in jobs if job.source is not None]:
            longest = max(len(source["input_ids"]) for source in sources)
            length = max(power_of_two(longest), _SHORTEST_SOURCE)
            inputs = self._source_inputs(sources, min(length, self._context or length))
        prompts = [job.ids for job in jobs]
        limit = jobs[0].limit
        rules = rules_of(settings, key, Constraints.of(settings, prompts, limit))
        rows = continued(
            self.model, self.state, prompts, limit, rules, inputs=inputs, stream=stream
        )
        return [row[len(prompt) :].tolist() for row, prompt in zip(rows, prompts, strict=True)]

    def __call__(
        self,
        prompts: Any,
        /,
        *,
        stream: Callable[[str], object] | None = None,
        key: Array | int = 0,
        return_full_text: bool = True,
        batch_size: int | None = None,
        progress: bool = True,
        **options: Any,
    ) -> Any:
        """For each text or chat, `[{"generated_text": ...}]`.

        `options` are keys of generation_config.json, such as `max_new_tokens`, and win over the
        checkpoint's. `stream` gets each new piece of text. Sampling draws from `key`.
        """
        checks.flags(return_full_text=return_full_text)
        settings = settings_for(self._stored, options, _CALL_OPTIONS)
        copies = settings["num_return_sequences"]
        items, single = as_prompts(prompts)
        jobs = [job for job in self._jobs(items, settings) for _ in range(copies)]
        follows = [goes_on(item) and not self._has_source for item in items]
        pieces = None
        if stream is not None and jobs:
            _check_stream(stream, len(jobs), settings)
            pieces = TextStream(self.tokenizer, stream, follows[0])

        size = most_rows(batch_size, *(max(rows // settings["num_beams"], 1) for rows in (16, 64)))
        new: dict[int, list[int]] = {}
        with tally(self.task, len(jobs), "texts", long=_LONG_LIST, progress=progress) as reach:
            for number, places in enumerate(_batches(jobs, size)):
                rows = filled(places, min(power_of_two(len(places)), size))
                batch_key = jax.random.fold_in(as_key(key), number)
                tokens = self._new_tokens([jobs[row] for row in rows], settings, batch_key, pieces)
                new.update(zip(places, tokens, strict=False))
                reach(len(new))
        _warn_of_early_ends(jobs, new, settings)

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


def _batches(jobs: Sequence[_Job], size: int) -> list[list[int]]:
    """The places of jobs with one limit and like lengths."""

    def length(place: int) -> int:
        job = jobs[place]
        return len(job.ids if job.source is None else job.source["input_ids"])

    by_limit = defaultdict(list)
    for place in sorted(range(len(jobs)), key=length, reverse=True):
        by_limit[jobs[place].limit].append(place)
    return [batch for places in by_limit.values() for batch in chunks(places, size)]


def _warn_of_early_ends(jobs: Sequence[_Job], new: dict[int, list[int]], settings: Json) -> None:
    stops = token_ids("eos_token_id", settings["eos_token_id"])
    forces_end = settings["forced_eos_token_id"] is not None
    early = {
        row // settings["num_return_sequences"]: job.limit
        for row, job in enumerate(jobs)
        if job.is_limit_ours and len(new[row]) == job.limit
        if forces_end or new[row][-1] not in stops
    }
    if early:
        warn(
            f"The text for the prompts at the places {listing(early)} was cut short, after "
            f"{min(early.values())} new tokens: the context is full, or the default of "
            f"max_new_tokens={NEW_TOKENS} was reached. Shorten the prompt, or give max_new_tokens."
        )
