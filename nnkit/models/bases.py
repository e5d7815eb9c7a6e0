"""Telling whether adapters are put on the base that they were trained on, in whatever precision.

Each frozen weight is known by a few of its values and by a weighted sum of all. A sample is the
base64 of float32 numbers: how far rounding may have moved a value, relative to itself and in all;
how far it may have moved the sum; the sum; and the values.
"""

import base64
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from nnkit.storage import migrations
from nnkit.weights.int4 import MAX_ERROR, ROW_STEP, Int4, stored_int4
from nnkit.weights.quantized import STEP

_VALUES = 8
_DEVIATIONS = 5  # how far the sum may stray, in standard deviations of the largest roundings


def _rounding(values: np.ndarray) -> tuple[float, float]:
    """The relative and absolute error of floats like these, which may have been narrower once."""
    with np.errstate(over="ignore"):
        for dtype, errors in ((jnp.bfloat16, (2**-8, 2**-24)), (np.float16, (2**-11, 2**-24))):
            if np.array_equal(values.astype(dtype).astype(np.float32), values):
                return errors
    return 1e-5, 1e-9


def _with_steps(leaf: Array | Int4, step: Array | None) -> tuple[np.ndarray, np.ndarray]:
    """A weight's values, and steps of which rounding has moved each by at most half."""
    if isinstance(leaf, Int4):
        weight = np.nan_to_num(leaf.astype(np.float32).dense(), posinf=0, neginf=0)
        steps = 2 * MAX_ERROR * np.abs(np.asarray(leaf.steps, np.float32))
        steps = steps.repeat(weight.size // steps.size, -2)
        return weight, steps.mT if leaf.is_transposed else steps
    weight = np.nan_to_num(np.array(leaf, np.float32, ndmin=1), copy=False, posinf=0, neginf=0)
    steps = np.zeros((), np.float32) if step is None else np.asarray(step).astype(np.float32)
    if step is not None:
        weight *= steps
        if steps.shape[-1] == 1:  # stored as its transpose
            weight, steps = weight.mT, steps.mT
    return weight, steps


def _sample(leaf: Array | Int4, step: Array | None) -> str:
    weight, steps = _with_steps(leaf, step)
    places = np.random.RandomState(0).randint(weight.size, size=_VALUES)
    values = weight.flat[places]
    # What was quantized may have been in half precision before.
    relative, absolute = (2**-7, 2**-24) if steps.ndim else _rounding(values)
    margin = absolute + np.broadcast_to(steps, weight.shape).flat[places].max() / 2
    rows = weight.reshape(-1, weight.shape[-1])
    down, across = (np.cos(np.arange(size) ** 1.5).astype(np.float32) for size in rows.shape)
    spread = relative * np.linalg.norm(rows) + (absolute + steps.max() / 2) * np.sqrt(rows.size)
    numbers = [relative, margin, _DEVIATIONS * spread, down @ (rows @ across), *values]
    return base64.b64encode(np.nan_to_num(np.array(numbers, "<f4")).tobytes()).decode()


def samples(base: Mapping[str, Array]) -> dict[str, str]:
    """Those of each weight, whether it is floats or quantized levels with their steps."""
    quantized = [path for path, leaf in base.items() if leaf.dtype in (np.int8, np.uint32)]
    steps = {path + end for path in quantized for end in (STEP, ROW_STEP)}
    return {
        path: _sample(
            stored_int4(base, path) or leaf, base.get(path + STEP) if path + STEP in steps else None
        )
        for path, leaf in base.items()
        if path not in steps and leaf.size
    }


def _bounds(sample: str) -> tuple[np.ndarray, np.ndarray]:
    """A sample's sum and values, and the margin of each."""
    relative, margin, spread, *numbers = np.frombuffer(base64.b64decode(sample), "<f4").tolist()
    return np.array(numbers), np.array([spread, *(relative * abs(a) + margin for a in numbers[1:])])


def _agree(saved: str, given: str) -> bool:
    (first, first_margins), (second, second_margins) = _bounds(saved), _bounds(given)
    return bool(np.all(abs(first - second) <= first_margins + second_margins))


def differences(description: Mapping[str, Any], base: Mapping[str, Array]) -> list[str]:
    """The frozen leaves of a file of adapters that this base does not have."""
    if "samples" not in description:
        return migrations.changed_base(description, base)
    saved, given = description["samples"], samples(base)
    return [path for path in saved if path not in given or not _agree(saved[path], given[path])]
