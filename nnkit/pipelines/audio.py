"""Audio as an input: from what users hold to one channel of floats at a model's sampling rate."""

import io
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from nnkit import checks
from nnkit.compiler.host import as_array
from nnkit.errors import BadFileError, BadTypeError, BadValueError, file_errors, import_extra
from nnkit.pipelines.base import as_list, read_file, shown

_MAX_CHANNELS = 8
_MAX_TAGS = 2048  # bytes that may follow a file's audio
_MAX_PEAK = 8  # a filter may overshoot 1, but not by this much
_KEYS = ("raw", "array", "bytes", "path")  # of a dict, as transformers and datasets name them
_FORMS = 'Pass {"raw": array, "sampling_rate": rate}, (array, rate), or sampling_rate=.'


def as_clips(value: object, rate: object, model_rate: int) -> tuple[list[np.ndarray], bool]:
    """The clips at the model's rate, and whether there was a single one. `rate` is the call's."""
    items, single = as_list(value, "an audio file, or samples with their rate,", _is_one_clip)
    return [_as_clip(item, rate, model_rate, f"Clip {i}") for i, item in enumerate(items)], single


def _as_clip(item: object, rate: object, model_rate: int, label: str) -> np.ndarray:
    values, clip_rate = _samples_and_rate(item, rate, label)
    samples = _as_floats(np.asarray(as_array(label, values)), label)
    if samples.ndim == 2 and 0 < min(samples.shape) <= _MAX_CHANNELS:
        samples = samples.mean(int(np.argmin(samples.shape)))
    if samples.ndim != 1:
        raise BadValueError(
            f"{label} must have the shape (samples,), or one more axis of up to {_MAX_CHANNELS} "
            f"channels; got {samples.shape}. Pass several clips as a list."
        )
    if clip_rate == model_rate or not samples.size:
        return samples
    signal = import_extra("scipy.signal", "pipelines")  # which JAX needs too
    return signal.resample_poly(samples, model_rate, clip_rate).astype(np.float32)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float | np.number)


def _has_rate(value: object) -> bool:
    """Whether the value is `(array, rate)` or `(rate, array)`."""
    return isinstance(value, tuple | list) and sorted(map(_is_number, value[:3])) == [False, True]


def _is_one_clip(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return _has_rate(value) or (len(value) > 0 and _is_number(value[0]))
    is_column = getattr(getattr(value, "dtype", None), "kind", None) in ("O", "U", "T")
    is_array = hasattr(value, "shape") and not is_column
    return is_array or isinstance(value, Mapping) or _is_file(value)


def _is_file(value: object) -> bool:
    return isinstance(value, str | os.PathLike | bytes | bytearray | io.IOBase)


def _read(file: Any, label: str) -> tuple[np.ndarray, int]:
    """The mean of the channels of a file, and its rate. `file` is a path, bytes or an open file."""
    soundfile = import_extra("soundfile", "pipelines")
    if isinstance(file, str | os.PathLike):
        file, label = read_file(file, label)
    elif isinstance(file, io.TextIOBase):
        raise BadTypeError(f"{label} is a file that is open for text. Open it with 'rb'.")
    elif isinstance(file, io.IOBase):
        with file_errors("read", label):
            file = file.read()
    stream = io.BytesIO(file)
    try:
        with soundfile.SoundFile(stream) as sound:
            # All at once: soundfile seeks between two reads, which garbles an MP3.
            samples = sound.read(sound.frames, "float32", always_2d=True)
            unread, may_stop_early = len(file) - stream.tell(), sound.format in ("MP3", "OGG")
    except (soundfile.LibsndfileError, ValueError, MemoryError) as error:
        reason = getattr(error, "error_string", "Its header gives no length that could be read.")
        raise BadFileError(
            f"{label} is damaged, or is no audio that soundfile reads. {reason} It reads WAV, "
            "FLAC, Ogg and MP3, among others. Convert M4A, WebM or a video to one of them, and "
            "pass samples without a header as an array."
        ) from None
    if unread > _MAX_TAGS and (may_stop_early or not len(samples)):
        raise BadFileError(
            f"{label} goes on for {unread:,} bytes past the {len(samples) / sound.samplerate:.1f} "
            "seconds that its header tells of, as a stream or files that were joined do. soundfile "
            "would leave those unread. Convert it first, as with `ffmpeg -i FILE out.wav`."
        )
    return samples.mean(1), sound.samplerate


def _samples_and_rate(clip: Any, rate: object, label: str) -> tuple[object, int]:
    stated = None
    if isinstance(clip, Mapping):
        stated = clip.get("sampling_rate")
        clip = next((clip[key] for key in _KEYS if clip.get(key) is not None), clip)
    elif _has_rate(clip):
        clip, stated = sorted(clip, key=_is_number)
    rates = [stated, rate]
    if _is_file(clip):
        clip, stored = _read(clip, label)
        rates.insert(0, stored)
    elif not hasattr(clip, "shape") and not isinstance(clip, tuple | list):
        raise BadTypeError(
            f"{label} must be a file's path or bytes, or an array of samples; got {shown(clip)}."
        )
    rate, *others = [given for given in rates if given is not None] or [None]
    for other in others:
        if other != rate:
            raise BadValueError(f"{label} has the rate {rate}, and the call says {other}.")
    if rate is None:
        raise BadValueError(f"{label} needs its sampling rate. {_FORMS}")
    if not (hertz := checks.number("sampling_rate", rate, 1000, ends="[)")).is_integer():
        raise BadValueError(f"sampling_rate must be a whole number of hertz, got {rate}.")
    return clip, int(hertz)


def _as_floats(samples: np.ndarray, label: str) -> np.ndarray:
    """Samples from -1 to 1. Integers are PCM, which spans its dtype's range."""
    if samples.dtype.kind in "iu":
        if samples.dtype.itemsize > 4 and samples.any():
            raise BadValueError(
                f"{label} holds {samples.dtype}, which tells no scale. Pass int16, or floats from "
                "-1 to 1."
            )
        limits = np.iinfo(samples.dtype)
        half = (float(limits.max) - float(limits.min) + 1) / 2
        return ((samples - (limits.min + half)) / half).astype(np.float32)
    samples = samples.astype(np.float32)
    if not np.isfinite(samples).all():
        raise BadValueError(f"{label} holds a NaN or an infinity.")
    if (peak := np.abs(samples).max(initial=0)) > _MAX_PEAK:
        raise BadValueError(
            f"{label} peaks at {peak:g}, and the model expects floats from -1 to 1. Divide it by "
            "its full scale, such as 32768, or pass the integers that it was read as."
        )
    return samples
