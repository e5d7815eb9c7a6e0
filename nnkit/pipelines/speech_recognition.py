"""Speech recognition with Whisper, a window of 30 seconds at a time.

Whisper marks each segment of speech with a time token before and after its text. Times count in
ticks of 20 ms, and take the vocabulary's last ids. They tell where the next window starts.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnkit import checks
from nnkit.errors import BadFileError, BadValueError, import_extra, listing
from nnkit.generation.generate import continued
from nnkit.generation.logits_processors import Process
from nnkit.models.hub.repository import JsonObject
from nnkit.pipelines.audio import as_clips
from nnkit.pipelines.base import Answer, Assets, Pipeline
from nnkit.pipelines.batching import ModelInputs
from nnkit.pipelines.generation_config import (
    as_sampling_params,
    read_generation_config,
    sampling_key,
    settings_for,
)
from nnkit.pipelines.token_rules import TokenRules, last_tokens

_FRAMES_PER_TICK = 2  # the encoder's stride
_NGRAM_SIZE_AFTER_LOOP = 4  # the no_repeat_ngram_size for a window in which the model has looped
_CALL_OPTIONS = "sampling_rate language task return_timestamps key truncation progress".split()
_WHISPER_KEYS = """
    language task lang_to_id task_to_id forced_decoder_ids return_timestamps no_timestamps_token_id
    max_initial_timestamp_index is_multilingual
""".split()


class Segment(NamedTuple):
    tokens: list[int]
    start: int  # in ticks
    end: int


class SpeechRecognition(Pipeline):
    task = "automatic-speech-recognition"
    _architectures = ("WhisperForConditionalGeneration",)
    _input_names = ("source", "ids")
    _output_axes = ("batch", "time", "vocabulary")
    _progress_unit = ("s of audio", 120)

    @classmethod
    def _load_assets(cls, assets: Assets) -> None:
        assets.load_tokenizer()
        assets.load_processor("AutoFeatureExtractor", "feature extractor")
        start = {"decoder_start_token_id": assets.config.get("decoder_start_token_id")}
        assets.generation_config = start | read_generation_config(assets, _WHISPER_KEYS)

    def __call__(
        self,
        audio: Any,
        /,
        sampling_rate: int | None = None,
        *,
        language: str | None = None,
        task: str | None = None,
        return_timestamps: bool | None = None,
        key: Array | int | None = None,
        truncation: bool = False,
        progress: bool = True,
        **options: Any,
    ) -> Any:
        """For each clip of any length, `{"text"}`; with `return_timestamps`, also `"chunks"`.

        A clip is a file's path or bytes, `{"raw": array, "sampling_rate": rate}`, `(array, rate)`,
        or an array beside `sampling_rate`. The language is detected unless given, and
        `task="translate"` gives English. `key`, `truncation` and `options` are those of text
        generation.
        """
        settings = settings_for(self._assets.generation_config, options, _CALL_OPTIONS)
        if settings["num_return_sequences"] > 1:
            raise BadValueError("Speech recognition gives one text: give num_return_sequences=1.")
        if settings["stop_strings"]:
            raise BadValueError("Speech recognition has no stop strings: give stop_strings=None.")
        settings["language"] = language or settings.get("language")
        settings["task"] = task or settings.get("task")
        timed = settings.get("return_timestamps", False)
        timed = timed if return_timestamps is None else return_timestamps
        checks.flags(return_timestamps=timed, truncation=truncation)
        key = sampling_key(key)
        rate = self._assets.processor.sampling_rate
        clips, single = as_clips(audio, sampling_rate, rate)
        starts = [0, *itertools.accumulate(map(len, clips))]
        answers: list[Answer] = []
        with self._progress(starts[-1] // rate, progress) as report:

            def report_sample(sample: int) -> None:
                report((starts[len(answers)] + sample) // rate)

            for index, clip in enumerate(clips):
                clip_key = jax.random.fold_in(key, index)
                segments = self._transcribe(
                    clip, settings, timed, truncation, clip_key, report_sample
                )
                answers.append(self._answer(segments, timed, len(clip)))
        return answers[0] if single else answers

    def encode(
        self, audio: Any, /, sampling_rate: int | None = None, *, truncation: bool = False
    ) -> ModelInputs:
        """The model's inputs: a window of each clip as `source`, and the decoder's start as `ids`."""
        extractor = self._assets.processor
        clips = as_clips(audio, sampling_rate, extractor.sampling_rate)[0]
        checks.flags(truncation=truncation)
        long = [index for index, clip in enumerate(clips) if len(clip) > extractor.n_samples]
        if long and not truncation:
            raise BadValueError(
                f"The model reads {extractor.chunk_length} seconds at once, and the clips at the "
                f"places {listing(long)} are longer. Split them, or give truncation=True to keep "
                "only the start of each."
            )
        source = np.zeros((len(clips), extractor.nb_max_frames, extractor.feature_size), np.float32)
        for index, clip in enumerate(clips):
            source[index] = self._features(clip[: extractor.n_samples])
        start = self._assets.generation_config["decoder_start_token_id"]
        return {"source": source, "ids": np.full((len(clips), 1), start, np.int32)}

    def _compile(self) -> None:
        """Decode a silent window in each way that `_transcribe` may: timed or not."""
        settings = settings_for(self._assets.generation_config, {}, _CALL_OPTIONS)
        window = self._features(np.zeros(1, np.float32))
        key = jax.random.fold_in(sampling_key(None), 0)
        for timed in {False, "no_timestamps_token_id" in settings}:
            self._decode_window(window, self._prompt(window, settings, timed), settings, timed, key)

    def _features(self, samples: np.ndarray) -> np.ndarray:
        """The log-mel spectrogram, `(frames, mels)`, padded with silence to at least one window."""
        extractor = self._assets.processor
        samples = np.pad(samples, (0, max(extractor.n_samples - len(samples), 0)))
        table = extractor(
            samples, sampling_rate=extractor.sampling_rate, truncation=False, padding="longest"
        )
        return np.asarray(table["input_features"][0], np.float32).T

    def _transcribe(
        self,
        samples: np.ndarray,
        settings: JsonObject,
        timed: bool,
        truncation: bool,
        key: Array,
        report: Callable[[int], None],
    ) -> list[Segment]:
        """The segments of a whole clip. `report` is told the sample up to which it is done."""
        if not len(samples):
            return []
        extractor = self._assets.processor
        size = extractor.nb_max_frames
        features = self._features(samples)
        timed = timed or len(features) > size  # times tell where the next window starts
        if timed and "no_timestamps_token_id" not in settings:
            raise BadFileError(
                f"Times, and audio over {extractor.chunk_length} seconds, need the "
                f"no_timestamps_token_id that {self._assets.name} lacks in its generation config."
            )
        first = settings.get("no_timestamps_token_id", np.iinfo(np.int32).max) + 1
        prompt = self._prompt(features[:size], settings, timed)
        segments = []
        frame = 0
        while frame < len(features):
            window = features[frame : frame + size]
            ticks = -(-len(window) // _FRAMES_PER_TICK)
            window = np.pad(window, [(0, size - len(window)), (0, 0)])
            window_key = jax.random.fold_in(key, frame)
            tokens, ran_out = self._decode_window(window, prompt, settings, timed, window_key)
            ran_out &= not truncation
            # If the text did not fit: read on by segments, then break a loop, then give up.
            if ran_out and not timed and "no_timestamps_token_id" in settings:
                return self._transcribe(samples, settings, True, truncation, key, report)
            if ran_out and _has_no_segment(tokens, first) and not settings["no_repeat_ngram_size"]:
                stricter = settings | {"no_repeat_ngram_size": _NGRAM_SIZE_AFTER_LOOP}
                tokens, ran_out = self._decode_window(window, prompt, stricter, timed, window_key)
            if ran_out and _has_no_segment(tokens, first):
                seconds = frame * extractor.hop_length / extractor.sampling_rate
                raise BadValueError(
                    f"The text of the audio from {seconds:g} s on fills the decoder's context with "
                    f"{len(tokens)} tokens, and has not ended. Give a lower no_repeat_ngram_size, "
                    "such as 2, or truncation=True to take the text as far as it goes."
                )
            parts, advance = split_segments(tokens, first, ticks, ran_out)
            now = frame // _FRAMES_PER_TICK
            segments += [Segment(text, now + start, now + end) for text, start, end in parts]
            frame += advance * _FRAMES_PER_TICK
            report(min(frame * extractor.hop_length, len(samples)))
        return segments

    def _language_token(self, language: str, settings: JsonObject) -> int:
        """The id for a language's name, its code or its token."""
        whisper = import_extra("transformers.models.whisper.tokenization_whisper", "pipelines")
        tokens = dict(settings["lang_to_id"])
        tokens |= {token.strip("<|>"): value for token, value in tokens.items()}
        codes = whisper.TO_LANGUAGE_CODE.items()
        tokens = {name: tokens[code] for name, code in codes if code in tokens} | tokens
        return tokens[checks.choice("language", str(language).lower(), tokens)]

    def _detect_language(self, window: np.ndarray, settings: JsonObject) -> int:
        start = np.array([[settings["decoder_start_token_id"]]], np.int32)
        (logits,) = self._runner([{"source": window[None], "ids": start}])
        tokens = sorted(settings["lang_to_id"].values())
        return tokens[logits[0, -1, tokens].argmax()]

    def _prompt(self, window: np.ndarray, settings: JsonObject, timed: bool) -> list[int]:
        """The decoder's prompt: its start, the language, the task, and the token for no times."""
        language, task = settings.get("language"), settings.get("task")
        config = self._assets.config
        forced = settings.get("forced_decoder_ids") or config.get("forced_decoder_ids") or ()
        middle = [token for _, token in forced]
        if language or task:
            if not settings.get("lang_to_id") or settings.get("is_multilingual") is False:
                raise BadValueError(
                    f"{self._assets.name} knows one language, and takes no language= or task=."
                )
            tasks = settings.get("task_to_id", {})
            spoken = self._language_token(language, settings) if language else None
            middle = [spoken, tasks[checks.choice("task", task or "transcribe", tasks)]]
        if settings.get("lang_to_id") and middle[:1] in ([], [None]):
            middle[:1] = [self._detect_language(window, settings)]
        untimed = settings.get("no_timestamps_token_id")
        tokens = [settings["decoder_start_token_id"], *middle]
        tokens = [token for token in tokens if token not in (None, untimed)]
        return tokens if timed or untimed is None else [*tokens, untimed]

    def _decode_window(
        self, window: np.ndarray, prompt: list[int], settings: JsonObject, timed: bool, key: Array
    ) -> tuple[list[int], bool]:
        """One window's tokens, and whether the decoder's context ran out before they ended."""
        room = self._assets.config.get("max_target_positions", 448) - len(prompt)
        # transformers' Whisper leaves the prompt out of max_length.
        limits = [settings["max_new_tokens"], settings["max_length"], room]
        count = min(next(limit for limit in limits if limit is not None), room)
        stops = settings["eos_token_id"]
        rules = TokenRules.of(settings, self._assets.config["vocab_size"])
        processor = rules.for_prompts(settings, [prompt], [count])
        process: Process = processor
        if timed:
            first = settings["no_timestamps_token_id"] + 1
            latest_start = settings.get("max_initial_timestamp_index")
            process = _TimestampProcessor(processor, first, min(stops, default=first), latest_start)
        params, inputs = as_sampling_params(settings, key, process), {"source": window[None]}
        (row,) = continued(self.model, self.state, [prompt], count, params, inputs=inputs)
        tokens = row[len(prompt) :].tolist()
        if tokens and tokens[-1] in stops:
            return tokens[:-1], False
        return tokens, count == room

    def _answer(self, segments: list[Segment], timed: bool, samples: int) -> Answer:
        """A clip's result. Times are clipped: the model may name one in the silence that pads it."""
        extractor = self._assets.processor
        tick = _FRAMES_PER_TICK * extractor.hop_length / extractor.sampling_rate
        last = 100 * samples // extractor.sampling_rate / 100
        chunks = [
            {
                "timestamp": tuple(min(round(time * tick, 2), last) for time in times),
                "text": self.tokenizer.decode(tokens, skip_special_tokens=True),
            }
            for tokens, *times in segments
        ]
        text = "".join(chunk["text"] for chunk in chunks)
        return {"text": text, "chunks": chunks} if timed else {"text": text}


def _has_no_segment(tokens: list[int], first: int) -> bool:
    """Whether not even the first segment has its closing time."""
    return sum(token >= first for token in tokens) < 2


def split_segments(
    tokens: list[int], first: int, ticks: int, ran_out: bool = False
) -> tuple[list[Segment], int]:
    """The segments in a window of so many ticks, and the tick at which the next window starts.

    A segment that the window's end broke off is left for the next window, unless it is the first.
    If the decoder `ran_out` of room, what follows the last whole segment has not been heard yet.
    `first` is the id of time 0.
    """
    is_time = [token >= first for token in tokens]
    cuts = [i for i in range(1, len(tokens)) if is_time[i - 1] and is_time[i]]
    is_complete = not cuts or is_time[-2:] == [False, True]
    ends = [*cuts, len(tokens)] if is_complete else cuts
    segments = []
    for begin, end in zip([0, *ends], ends, strict=False):
        part = tokens[begin:end]
        if text := [token for token in part if token < first]:
            opening = max(part[0] - first, 0)
            closing = part[-1] - first if part[-1] >= first else max(ticks, opening)
            segments.append(Segment(text, opening, closing))
    if is_complete:
        return segments, (tokens[-1] - first or ticks) if ran_out and is_time[-1] else ticks
    return segments, (tokens[cuts[-1] - 1] - first) or ticks


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _TimestampProcessor:
    """The `process` of `generate` that keeps the time tokens in pairs and in order."""

    others: TokenRules  # which acts first
    first: int = field(metadata={"static": True})  # the id of time 0
    stop: int = field(metadata={"static": True})  # the ids below it are text
    latest_start: int | None = field(metadata={"static": True})  # in ticks

    def __call__(self, logits: Array, ids: Array, lengths: Array) -> Array:
        logits = self.others(logits, ids, lengths)
        start = self.others.row_lengths(len(logits))[0]
        generated = lengths[:, None] - start
        tokens = jnp.arange(logits.shape[1], dtype=ids.dtype)[None]
        is_time = tokens >= self.first

        ends_in_time = last_tokens(ids, lengths, 2) >= self.first
        after_time = (generated >= 1) & ends_in_time[:, 1:]
        has_opened = after_time & ((generated < 2) | ends_in_time[:, :1])
        has_closed = after_time & ~has_opened
        positions = jnp.arange(ids.shape[1], dtype=lengths.dtype)[None]
        is_new = (positions >= start) & (positions < lengths[:, None])
        latest = jnp.where(is_new, ids, 0).max(1, keepdims=True)

        banned = tokens == self.first - 1  # which says that no times follow
        banned |= has_opened & is_time
        banned |= has_closed & (tokens < self.stop)
        # The next segment may start when the last one ended, but none is empty.
        banned |= is_time & jnp.where(has_closed, tokens < latest, tokens <= latest)
        banned |= (generated == 0) & ~is_time
        if self.latest_start is not None:
            banned |= (generated == 0) & (tokens > self.first + self.latest_start)
        logits = jnp.where(banned, -jnp.inf, logits)

        # A time comes next if all times together are likelier than any other token.
        any_time = jax.nn.logsumexp(logits[:, self.first :], 1, keepdims=True)
        best_other = logits[:, : self.first].max(1, keepdims=True)
        return jnp.where((any_time > best_other) & ~is_time, -jnp.inf, logits)
