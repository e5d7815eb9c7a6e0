"""Audio in the forms that users hold it in."""

import numpy as np
import pytest

from nnkit.pipelines.audio import as_clips
from tests.support import (
    close,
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
        ("a.wav", "Read a file with"),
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
