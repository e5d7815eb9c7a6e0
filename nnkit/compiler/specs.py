"""What a layer asks for, and the leaves that hold it where it is not stored as it is seen."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jax import Array

from nnkit import initializers
from nnkit.errors import BadValueError
from nnkit.graph.analysis import Form
from nnkit.initializers import Initializer

DOWN, UP, STEP = "_lora_down", "_lora_up", "_step"  # end the names of a weight's further leaves


@dataclass(frozen=True)
class Spec:
    """A leaf that a layer asks for."""

    shape: tuple[int, ...]
    init: Initializer
    is_buffer: bool
    dtype: Any = None
    transposed: bool = False  # made by `init` in the reverse shape, then turned


def _only_from_weights(*_: Any) -> Array:
    raise BadValueError("int8 leaves come only from models.quantize: pass start=state.")


def adapter(form: Form, down: Array, up: Array) -> Array:
    return (form.alpha / form.rank) * (down @ up.astype(down.dtype))


def assembled(form: Form, spec: Spec, leaf: Callable[[str, Spec], Array]) -> Array:
    """The weight, from `leaf(suffix, spec)` for each of the leaves that hold it."""
    if len(spec.shape) != 2:
        raise BadValueError(f"Only a matrix can be adapted or quantized, not shape {spec.shape}.")
    (rows, columns), plain = spec.shape, replace(spec, transposed=False)
    if form.int8:
        fixed = replace(plain, init=_only_from_weights, is_buffer=True)
        steps = leaf(STEP, replace(fixed, shape=(1, columns)))
        weight = leaf("", replace(fixed, dtype=np.int8)).astype(steps.dtype) * steps
    else:
        weight = leaf("", spec)
    if not form.rank:
        return weight
    down = leaf(DOWN, replace(plain, shape=(rows, form.rank), init=initializers.lecun_uniform()))
    up = leaf(UP, replace(plain, shape=(form.rank, columns), init=initializers.zeros()))
    return weight.astype(down.dtype) + adapter(form, down, up)
