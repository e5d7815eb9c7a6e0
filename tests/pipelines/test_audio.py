"""Audio in the forms that users hold it in."""

import io
import sys

import numpy as np
import pandas as pd
import pytest
import scipy.io.wavfile
import soundfile

from nnkit.pipelines.audio import as_clips
from tests.support import (
    close,
    normal,
    refused,
)


def tone(rate):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate // 4) / rate)


def test_audio_as_users_hold_it():
    stereo = np.stack([1.5 * tone(44100), 0.5 * tone(44100)])
    forms = [
        {"raw": tone(16000), "sampling_rate": 16000},
        {"array": tone(8000).tolist(), "sampling_rate": 8000.0, "path": "a.wav"},
        (stereo, 44100),
        (np.int64(44100), (stereo.T * 32768).astype(np.int16)),
        [(tone(48000) * 128 + 128.5).astype(np.uint8), 48000],
    ]
    for form in forms:
        (clip,), single = as_clips(form, None, 16000)
        assert single and clip.dtype == np.float32
        close(clip[100:-100], tone(16000)[100:-100], 0.01)
    assert len(as_clips(forms, None, 16000)[0]) == len(forms)
    assert len(as_clips([tone(8000), tone(8000)[:5]], 8000, 16000)[0]) == 2


@pytest.mark.parametrize(
    ("audio", "message"),
    [
        (tone(8000), "needs its sampling rate"),
        ([None], "must be a file's path or bytes, or an array"),
        ({"audio": "a.wav"}, "must be a file's path or bytes, or an array"),
        ((np.array([np.nan]), 8000), "holds a NaN"),
        ((tone(8000) * 32768, 8000), "peaks at 16384"),
        ((np.ones((20, 30)), 8000), "several clips as a list"),
        ((tone(8000), 16), "sampling_rate must be"),
        (([1, 2, 3], 8000), "tells no scale"),
    ],
)
def test_what_is_no_audio(audio, message):
    with refused(message, Exception):
        as_clips(audio, None, 16000)


@pytest.fixture
def wav(tmp_path):
    stereo = np.stack([1.5 * tone(44100), 0.5 * tone(44100)], 1)
    scipy.io.wavfile.write(tmp_path / "a.wav", 44100, (stereo * 32768).astype(np.int16))
    return tmp_path / "a.wav"


def test_a_file_as_users_hold_it(wav):
    data = wav.read_bytes()
    ones = [wav, str(wav), data, bytearray(data), io.BytesIO(data), (wav, 44100)]
    ones += [{"path": "gone.wav", "bytes": data}, {"path": str(wav), "bytes": None}]
    lists = [[wav, data], (data, wav), np.array([str(wav)] * 2), pd.Series([str(wav)] * 2)]
    for forms, count in [(ones, 1), (lists, 2)]:
        for form in forms:
            clips, single = as_clips(form, None, 16000)
            assert single == (count == 1)
            close(np.stack(clips)[:, 100:-100], [tone(16000)[100:-100]] * count, 0.01)


@pytest.mark.parametrize("suffix", ["flac", "ogg", "mp3"])
def test_compressed_files(suffix, tmp_path):
    samples = np.tile(tone(16000), 20)
    soundfile.write(tmp_path / f"a.{suffix}", samples, 16000)
    (clip,), _ = as_clips(tmp_path / f"a.{suffix}", None, 16000)
    close(clip[2000:-2000], samples[2000:-2000], 0.05)


@pytest.mark.parametrize("kind", ["MP3", "OGG", "WAV", "FLAC"])
def test_audio_that_the_header_does_not_tell_of(kind):
    file = io.BytesIO()
    soundfile.write(file, 0.1 * normal(80000), 16000, format=kind)
    data = bytearray(file.getvalue())
    if kind == "WAV":  # as a recorder leaves it that was never closed
        data[40:44] = bytes(4)
    elif kind == "FLAC":  # as an encoder writes it to a pipe
        data[22:26] = bytes(4)
    else:
        data *= 2
    with refused("gives no length" if kind == "FLAC" else "would leave those unread"):
        as_clips(data, None, 16000)


@pytest.mark.parametrize("frames", [0, 1])
def test_a_file_with_more_channels_than_samples(frames, tmp_path):
    scipy.io.wavfile.write(tmp_path / "a.wav", 16000, np.float32([[0.25, 0.75]])[:frames])
    close(as_clips(tmp_path / "a.wav", None, 16000)[0][0], [0.5] * frames)


def test_a_file_that_cannot_be_read(wav, tmp_path, monkeypatch):
    (tmp_path / "notes.wav").write_text("These are notes.")
    with refused(r"Clip 1 \(.*notes.wav\) is damaged, or is no audio"):
        as_clips([wav, tmp_path / "notes.wav"], None, 16000)
    for data in (b"", wav.read_bytes()[:20], bytes(4000)):
        with refused("Clip 0 is damaged, or is no audio"):
            as_clips(data, None, 16000)
    with refused("Cannot read .*gone.wav", FileNotFoundError):
        as_clips(tmp_path / "gone.wav", None, 16000)
    with refused("is a URL, and only a local path"):
        as_clips("memory://a.wav", None, 16000)
    with refused("has the rate 44100, and the call says 16000"):
        as_clips(wav, 16000, 16000)
    with wav.open() as text, refused("Open it with 'rb'", TypeError):
        as_clips(text, None, 16000)
    monkeypatch.setitem(sys.modules, "soundfile", None)
    with refused("needs soundfile.*'pipelines' extra", ImportError):
        as_clips(wav, None, 16000)
