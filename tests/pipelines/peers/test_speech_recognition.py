"""Speech recognition gives the texts of transformers."""

import shutil
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest
import scipy.io.wavfile
import scipy.signal
import transformers

from nnkit import models
from tests.pipelines.peers.tiny import edit, saved
from tests.support import close, no_compilation, normal, refused


def whisper_folder(folder):
    """A Whisper with windows of one second."""
    names = "endoftext startoftranscript en de translate transcribe startofprev notimestamps"
    specials = [f"<|{name}|>" for name in names.split()]
    times = [f"<|{tick * 0.02:.2f}|>" for tick in range(51)]
    vocabulary = {token: place for place, token in enumerate([*"abcdefghij", *specials, *times])}
    tokenizer = transformers.WhisperTokenizer(vocabulary, [], extra_special_tokens=specials[1:])
    ids = {name: vocabulary[token] for name, token in zip(names.split(), specials, strict=True)}
    sizes = {"d_model": 16, "num_mel_bins": 8, "max_source_positions": 50}
    for half in ("encoder", "decoder"):
        sizes |= {f"{half}_layers": 1, f"{half}_attention_heads": 2, f"{half}_ffn_dim": 24}
    tokens = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], ids["endoftext"])
    tokens |= {"decoder_start_token_id": ids["startoftranscript"], "begin_suppress_tokens": None}
    saved(folder, "WhisperForConditionalGeneration", tokenizer, 0.7, **sizes, **tokens)
    transformers.WhisperFeatureExtractor(feature_size=8, chunk_length=1).save_pretrained(folder)
    edit(
        folder / "generation_config.json",
        _from_model_config=False,
        lang_to_id={"<|en|>": ids["en"], "<|de|>": ids["de"]},
        task_to_id={name: ids[name] for name in ("translate", "transcribe")},
        forced_decoder_ids=[[1, None], [2, ids["transcribe"]]],
        is_multilingual=True,
        no_timestamps_token_id=ids["notimestamps"],
        max_initial_timestamp_index=5,
        suppress_tokens=list(range(ids["startoftranscript"], ids["notimestamps"])),
        begin_suppress_tokens=[ids["endoftext"]],
        max_new_tokens=10,
    )
    return folder


@pytest.fixture(scope="module")
def listeners(tmp_path_factory):
    """Ours and theirs."""
    folder = whisper_folder(tmp_path_factory.mktemp("whisper"))
    return models.pipeline(folder), transformers.AutoModelForSpeechSeq2Seq.from_pretrained(folder)


@pytest.mark.parametrize(
    ("seconds", "call"),
    [
        pytest.param(0.6, {}, marks=pytest.mark.sweep),
        pytest.param(0.6, {"language": "german", "task": "translate"}, marks=pytest.mark.sweep),
        pytest.param(1, {"return_timestamps": True}, marks=pytest.mark.sweep),
        pytest.param(4.3, {"return_timestamps": True}, marks=pytest.mark.slow),
        pytest.param(2.5, {"return_timestamps": True, "num_beams": 3}, marks=pytest.mark.sweep),
    ],
)
def test_speech_follows_whispers_generate(seconds, call, listeners, tmp_path):
    ours, peer = listeners
    if not call.get("return_timestamps"):  # Left free, these random weights write only times.
        folder = shutil.copytree(peer.name_or_path, tmp_path / "letters")
        no_letters = range(peer.config.decoder_start_token_id, peer.config.vocab_size)
        edit(folder / "generation_config.json", suppress_tokens=list(no_letters))
        ours, peer = models.pipeline(folder), type(peer).from_pretrained(folder)
    extractor = transformers.AutoFeatureExtractor.from_pretrained(peer.name_or_path)
    whole = {"truncation": False, "padding": "longest"} if seconds > 1 else {}
    for seed in range(3):
        samples = normal(int(16000 * seconds), seed=seed) * 0.1**seed
        table = extractor(samples, sampling_rate=16000, return_tensors="pt", **whole)
        (tokens,) = peer.generate(table["input_features"], **call).tolist()
        text = "".join("abcdefghij"[token] for token in tokens if token < 10)
        assert ours((samples, 16000), **call)["text"] == text != ""


def test_no_time_lies_past_the_end_of_a_clip(listeners):
    for seconds in (0.013, 0.3, 1.11):
        samples = normal(int(16000 * seconds))
        chunks = listeners[0]((samples, 16000), return_timestamps=True)["chunks"]
        times = [time for chunk in chunks for time in chunk["timestamp"]]
        assert times and min(times) >= 0 and max(times) <= seconds


def test_audio_past_the_window_is_encoded_only_if_it_may_be_cut(listeners):
    ours, samples = listeners[0], normal(20000)
    with refused("reads 1 seconds at once.*truncation=True"):
        ours.encode(samples, 16000)
    close(ours.encode(samples, 16000, truncation=True), ours.encode(samples[:16000], 16000))


@pytest.mark.sweep
def test_speech_that_fills_the_decoders_context(listeners):
    ours, peer = listeners
    clip = normal(16000), 16000
    first = peer.generation_config.no_timestamps_token_id + 1
    endless = {"max_new_tokens": None, "min_new_tokens": 999}
    # No segment can close, since only the time 0 is left.
    unclosed = endless | {"suppress_tokens": [*range(11, first), *range(first + 1, first + 51)]}
    with refused("from 0 s on fills the decoder's context"):
        ours(clip, **unclosed)
    assert len(ours(clip, truncation=True, **unclosed)["text"]) > 0
    assert ours(clip, **endless)["text"] == ours(clip, return_timestamps=True, **endless)["text"]


@pytest.mark.sweep
def test_samples_of_speech_differ_unless_a_key_is_given(listeners):
    def sample(**key):
        return listeners[0]((normal(64000), 16000), temperature=9.0, return_timestamps=True, **key)

    assert sample() != sample() and sample(key=1) == sample(key=1)


def test_speech_from_a_file(listeners, tmp_path):
    samples = (normal(12000) * 3000).astype(np.int16)
    scipy.io.wavfile.write(tmp_path / "a.wav", 8000, samples)
    close(
        listeners[0].encode(tmp_path / "a.wav", truncation=True),
        listeners[0].encode(samples, 8000, truncation=True),
    )


@pytest.mark.sweep
def test_no_speech_compiles_after_warm_up(tmp_path):
    jax.clear_caches()
    edit(whisper_folder(tmp_path) / "generation_config.json", max_new_tokens=None)
    ours = models.pipeline(tmp_path)
    ours.warm_up()
    with no_compilation():
        ours([(normal(count), 16000) for count in (0, 900, 16000, 50000)])
        ours((normal(900), 8000), return_timestamps=True, language="de", task="translate")
        ours((normal(900), 8000), return_timestamps=True, no_repeat_ngram_size=4)


def speech(repeats):
    """Two sentences from the synthesizer eSpeak NG, with pauses, at 16 kHz."""
    rate, samples = scipy.io.wavfile.read(Path(__file__).with_name("speech.wav"))
    floats = scipy.signal.resample_poly((samples - 128.0) / 128, 16000, rate).astype(np.float32)
    return np.tile(np.pad(floats, (0, 40000)), repeats), (rate, samples)


@pytest.mark.download
@pytest.mark.parametrize(
    ("repeats", "call"),
    [
        (1, {"num_beams": 1}),
        (1, {"num_beams": 5, "language": "en"}),
        (7, {"num_beams": 1, "return_timestamps": True}),
    ],
)
@pytest.mark.sweep
def test_real_speech(repeats, call):
    name = "openai/whisper-tiny"
    samples, as_read = speech(repeats)
    with warnings.catch_warnings(action="ignore"):
        theirs = transformers.pipeline("automatic-speech-recognition", name)(samples, **call)
    ours = models.pipeline(name)
    assert "go to the park" in theirs["text"]
    assert ours({"raw": samples, "sampling_rate": 16000}, **call) == theirs
    assert "go to the park" in ours(as_read, **call)["text"]
    assert ours(Path(__file__).with_name("speech.wav"), **call) == ours(as_read, **call)


@pytest.mark.download
@pytest.mark.sweep
def test_speech_after_a_window_in_which_the_model_loops():
    tone = 0.5 * np.sin(2 * np.pi * 440 * np.arange(30 * 16000) / 16000)
    samples = np.concatenate([tone, speech(1)[0]])
    ours = models.pipeline("openai/whisper-tiny")
    ours.warm_up()
    with no_compilation():
        text = ours((samples, 16000), language="en")["text"]
        assert "go to the park" in ours(speech(1)[1])["text"]
    assert "go to the park" in text and len(text) < 400
