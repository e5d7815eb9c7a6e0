"""Audio as an input: from what users hold to one channel of floats at a model's sampling rate."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from nnkit import checks
from nnkit.compiler.host import as_array
from nnkit.errors import BadTypeError, BadValueError, import_extra
from nnkit.pipelines.base import as_list, shown

_MAX_CHANNELS = 8
_MAX_PEAK = 8  # a filter may overshoot 1, but not by this much
_FORMS = 'Pass {"raw": array, "sampling_rate": rate}, (array, rate), or sampling_rate=.'


def as_clips(value: object, rate: object, model_rate: int) -> tuple[list[np.ndarray], bool]:
    """The clips at the model's rate, and whether there was a single one. `rate` is the call's."""
    items, single = as_list(value, "an array of samples with its rate", _is_one_clip)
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
    is_array = hasattr(value, "shape") and getattr(value, "dtype", None) != np.dtype(object)
    return is_array or isinstance(value, Mapping | str | bytes)


def _samples_and_rate(clip: Any, rate: object, label: str) -> tuple[object, int]:
    stated = None
    if isinstance(clip, Mapping):
        stated = clip.get("sampling_rate")
        clip = clip.get("raw", clip.get("array"))
    elif _has_rate(clip):
        clip, stated = sorted(clip, key=_is_number)
    if not hasattr(clip, "shape") and not isinstance(clip, tuple | list):
        raise BadTypeError(
            f"{label} must be an array of samples, got {shown(clip)}. Read a file with "
            f"scipy.io.wavfile.read or soundfile.read. {_FORMS}"
        )
    if stated is not None and rate is not None and stated != rate:
        raise BadValueError(f"{label} has the rate {stated}, and the call says {rate}.")
    rate = rate if stated is None else stated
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
