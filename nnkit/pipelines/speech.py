"""Speech recognition with Whisper, a window of 30 seconds at a time."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax import Array

from nnkit import checks
from nnkit.errors import BadFileError, BadValueError, import_extra, listing
from nnkit.generation.generate import continued
from nnkit.models.hub.checkpoint import Checkpoint, Json
from nnkit.pipelines.audio import as_clips
from nnkit.pipelines.base import Pipeline
from nnkit.pipelines.constraints import Constraints, token_ids
from nnkit.pipelines.runner import Inputs
from nnkit.pipelines.scores import Answer
from nnkit.pipelines.settings import rules_of, sampling_key, settings_for, stored_settings
from nnkit.pipelines.tally import tally
from nnkit.pipelines.timestamps import Segment, TimedConstraints, is_open, segments_of

_FRAMES_IN_A_TICK = 2  # the encoder's stride
_LONG_SECONDS = 120
_LOOP_BREAKING = 4  # the no_repeat_ngram_size for a window in which the model has looped
_CALL_OPTIONS = "sampling_rate language task return_timestamps key truncation progress".split()
_WHISPER_KEYS = """
    language task lang_to_id task_to_id forced_decoder_ids return_timestamps no_timestamps_token_id
    max_initial_timestamp_index is_multilingual
""".split()


class SpeechRecognition(Pipeline):
    task = "automatic-speech-recognition"
    _heads = ("WhisperForConditionalGeneration",)
    _output_axes = ("batch", "time", "vocabulary")

    @classmethod
    def _prepare(cls, checkpoint: Checkpoint) -> object:
        return checkpoint.tokenizer, checkpoint.feature_extractor, stored_settings(checkpoint)

    @property
    def tokenizer(self) -> Any:
        """The checkpoint's tokenizer, from transformers."""
        return self._checkpoint.tokenizer

    def _needed_inputs(self) -> tuple[str, ...]:
        return ("source", "ids")

    @cached_property
    def _stored(self) -> Json:
        start = {"decoder_start_token_id": self._checkpoint.config.get("decoder_start_token_id")}
        return start | stored_settings(self._checkpoint, _WHISPER_KEYS)

    def _features(self, samples: np.ndarray) -> np.ndarray:
        """`(frames, mels)`, of at least one window."""
        extractor = self._checkpoint.feature_extractor
        samples = np.pad(samples, (0, max(extractor.n_samples - len(samples), 0)))
        table = extractor(
            samples, sampling_rate=extractor.sampling_rate, truncation=False, padding="longest"
        )
        return np.asarray(table["input_features"][0], np.float32).T

    def encode(
        self, audio: Any, /, sampling_rate: int | None = None, *, truncation: bool = False
    ) -> Inputs:
        """The model's inputs: a window of each clip as `source`, and the decoder's start as `ids`."""
        extractor = self._checkpoint.feature_extractor
        clips = as_clips(audio, sampling_rate, extractor.sampling_rate)[0]
        checks.flags(truncation=truncation)
        long = [place for place, clip in enumerate(clips) if len(clip) > extractor.n_samples]
        if long and not truncation:
            raise BadValueError(
                f"The model reads {extractor.chunk_length} seconds at once, and the clips at the "
                f"places {listing(long)} are longer. Split them, or give truncation=True to keep "
                "only the start of each."
            )
        source = np.zeros((len(clips), extractor.nb_max_frames, extractor.feature_size), np.float32)
        for place, clip in enumerate(clips):
            source[place] = self._features(clip[: extractor.n_samples])
        starts = np.full((len(clips), 1), self._stored["decoder_start_token_id"], np.int32)
        return {"source": source, "ids": starts}

    def _language_token(self, language: str, settings: Json) -> int:
        """From a name, a code or the token itself."""
        whisper = import_extra("transformers.models.whisper.tokenization_whisper", "pipelines")
        tokens = dict(settings["lang_to_id"])
        tokens |= {token.strip("<|>"): value for token, value in tokens.items()}
        codes = whisper.TO_LANGUAGE_CODE.items()
        tokens = {name: tokens[code] for name, code in codes if code in tokens} | tokens
        return tokens[checks.choice("language", str(language).lower(), tokens)]

    def _detected(self, window: np.ndarray, settings: Json) -> int:
        start = np.array([[settings["decoder_start_token_id"]]], np.int32)
        (logits,) = self._runner([{"source": window[None], "ids": start}])
        tokens = sorted(settings["lang_to_id"].values())
        return tokens[logits[0, -1, tokens].argmax()]

    def _prompt(self, window: np.ndarray, settings: Json, timed: bool) -> list[int]:
        """The start, the language, the task, and the token that turns times off."""
        language, task = settings.get("language"), settings.get("task")
        config = self._checkpoint.config
        forced = settings.get("forced_decoder_ids") or config.get("forced_decoder_ids") or ()
        middle = [token for _, token in forced]
        if language or task:
            if not settings.get("lang_to_id") or settings.get("is_multilingual") is False:
                raise BadValueError(
                    f"{self._checkpoint.name} knows one language, and takes no language= or task=."
                )
            tasks = settings.get("task_to_id", {})
            spoken = self._language_token(language, settings) if language else None
            middle = [spoken, tasks[checks.choice("task", task or "transcribe", tasks)]]
        if settings.get("lang_to_id") and middle[:1] in ([], [None]):
            middle[:1] = [self._detected(window, settings)]
        untimed = settings.get("no_timestamps_token_id")
        tokens = [settings["decoder_start_token_id"], *middle]
        tokens = [token for token in tokens if token not in (None, untimed)]
        return tokens if timed or untimed is None else [*tokens, untimed]

    def _count(self, settings: Json, prompt: list[int]) -> tuple[int, bool]:
        """The most new tokens of a window, and whether it is the context that limits them."""
        room = self._checkpoint.config.get("max_target_positions", 448) - len(prompt)
        # transformers' Whisper leaves the prompt out of max_length.
        limits = [settings["max_new_tokens"], settings["max_length"], room]
        wanted = next(limit for limit in limits if limit is not None)
        return min(wanted, room), wanted >= room

    def _window_tokens(
        self, window: np.ndarray, prompt: list[int], settings: Json, timed: bool, key: Array
    ) -> tuple[list[int], bool]:
        """The tokens, and whether the decoder's context ran out before they ended."""
        count, fills_context = self._count(settings, prompt)
        stops = token_ids("eos_token_id", settings["eos_token_id"]).tolist()
        constraints = Constraints.of(settings, [prompt], [count])
        process: Callable[[Array, Array, Array], Array] = constraints
        if timed:
            first = settings["no_timestamps_token_id"] + 1
            latest_start = settings.get("max_initial_timestamp_index")
            process = TimedConstraints(constraints, first, min(stops, default=first), latest_start)
        rules = rules_of(settings, key, process)
        inputs = {"source": window[None]}
        (row,) = continued(self.model, self.state, [prompt], count, rules, inputs=inputs)
        tokens = row[len(prompt) :].tolist()
        if tokens and tokens[-1] in stops:
            return tokens[:-1], False
        return tokens, fills_context

    def _segments(
        self,
        samples: np.ndarray,
        settings: Json,
        timed: bool,
        truncation: bool,
        key: Array,
        reached: Callable[[int], None],
    ) -> list[Segment]:
        """Those of a whole clip. `reached` is told the sample up to which it is done."""
        extractor = self._checkpoint.feature_extractor
        size = extractor.nb_max_frames
        features = self._features(samples)
        timed = timed or len(features) > size  # times tell where the next window starts
        if timed and "no_timestamps_token_id" not in settings:
            raise BadFileError(
                f"Times, and audio over {extractor.chunk_length} seconds, need the "
                f"no_timestamps_token_id that {self._checkpoint.name} lacks in its generation config."
            )
        first = settings.get("no_timestamps_token_id", np.iinfo(np.int32).max) + 1
        prompt = self._prompt(features[:size], settings, timed)
        segments = []
        frame = 0
        while frame < len(features):
            window = features[frame : frame + size]
            ticks = -(-len(window) // _FRAMES_IN_A_TICK)
            window = np.pad(window, [(0, size - len(window)), (0, 0)])
            window_key = jax.random.fold_in(key, frame)
            tokens, ran_out = self._window_tokens(window, prompt, settings, timed, window_key)
            ran_out &= not truncation
            if ran_out and not timed and "no_timestamps_token_id" in settings:
                return self._segments(samples, settings, True, truncation, key, reached)
            if ran_out and is_open(tokens, first) and not settings["no_repeat_ngram_size"]:
                stricter = settings | {"no_repeat_ngram_size": _LOOP_BREAKING}
                tokens, ran_out = self._window_tokens(window, prompt, stricter, timed, window_key)
            if ran_out and is_open(tokens, first):
                seconds = frame * extractor.hop_length / extractor.sampling_rate
                raise BadValueError(
                    f"The text of the audio from {seconds:g} s on fills the decoder's context with "
                    f"{len(tokens)} tokens, and has not ended. Give a lower no_repeat_ngram_size, "
                    "such as 2, or truncation=True to take the text as far as it goes."
                )
            parts, advance = segments_of(tokens, first, ticks, ran_out)
            now = frame // _FRAMES_IN_A_TICK
            segments += [Segment(text, now + start, now + end) for text, start, end in parts]
            frame += advance * _FRAMES_IN_A_TICK
            reached(min(frame * extractor.hop_length, len(samples)))
        return segments

    def _answer(self, segments: list[Segment], timed: bool, samples: int) -> Answer:
        """The model also hears the silence that pads a window, and may name a time within it."""
        extractor = self._checkpoint.feature_extractor
        tick = _FRAMES_IN_A_TICK * extractor.hop_length / extractor.sampling_rate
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

        A clip is `{"raw": array, "sampling_rate": rate}`, `(array, rate)`, or an array beside
        `sampling_rate`. The language is detected unless given, and `task="translate"` gives
        English. `key`, `truncation` and `options` are those of text generation.
        """
        settings = settings_for(self._stored, options, _CALL_OPTIONS)
        if settings["num_return_sequences"] > 1:
            raise BadValueError("Speech recognition gives one text: give num_return_sequences=1.")
        settings["language"] = language or settings.get("language")
        settings["task"] = task or settings.get("task")
        timed = settings.get("return_timestamps", False)
        timed = timed if return_timestamps is None else return_timestamps
        checks.flags(return_timestamps=timed, truncation=truncation)
        key = sampling_key(key)
        rate = self._checkpoint.feature_extractor.sampling_rate
        clips, single = as_clips(audio, sampling_rate, rate)
        starts = np.cumsum([0, *map(len, clips)]).tolist()
        answers: list[Answer] = []
        seconds = starts[-1] // rate
        with tally(
            self.task, seconds, "s of audio", long=_LONG_SECONDS, progress=progress
        ) as reach:
            for clip, start in zip(clips, starts, strict=False):

                def reached(sample: int, start: int = start) -> None:
                    reach((start + sample) // rate)

                clip_key = jax.random.fold_in(key, len(answers))
                segments = []
                if len(clip):
                    segments = self._segments(clip, settings, timed, truncation, clip_key, reached)
                answers.append(self._answer(segments, timed, len(clip)))
        return answers[0] if single else answers
