"""What a layer asks for, and the leaves that hold it in each form."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from jax import Array
from jax.typing import DTypeLike

from nnkit import initializers
from nnkit.errors import BadValueError
from nnkit.graph.pins import Form
from nnkit.initializers import Initializer
from nnkit.weights.int8 import STEP, Int8
from nnkit.weights.low_rank import DOWN, UP, LowRank
from nnkit.weights.weight import Plain, Weight


@dataclass(frozen=True)
class Spec:
    """A leaf that a layer asks for."""

    shape: tuple[int, ...]
    init: Initializer
    is_buffer: bool = False
    dtype: DTypeLike | None = None
    transposed: bool = False  # made by `init` in the reverse shape, then turned


def _only_from_weights(*_: object) -> Array:
    raise BadValueError("int8 leaves come only from models.quantize: pass start=state.")


def adapter_specs(shape: tuple[int, ...], rank: int) -> dict[str, Spec]:
    """The leaves of an adapter, by the ends of their names. Their product starts as zeros."""
    return {
        DOWN: Spec((shape[0], rank), initializers.lecun_uniform()),
        UP: Spec((rank, shape[1]), initializers.zeros()),
    }


def assembled(form: Form, spec: Spec, leaf: Callable[[str, Spec], Array]) -> Weight:
    """The weight, from `leaf(end of its name, spec)` for each of the leaves that hold it."""
    if any(form) and len(spec.shape) != 2:
        raise BadValueError(f"Only a matrix can be adapted or quantized, not shape {spec.shape}.")
    weight: Weight
    if form.int8:
        levels = Spec(spec.shape, _only_from_weights, is_buffer=True, dtype=np.int8)
        steps = leaf(STEP, replace(levels, shape=(1, spec.shape[1]), dtype=None))
        weight = Int8(leaf("", levels), steps, steps.dtype)
    else:
        weight = Plain(leaf("", spec))
    if form.rank:
        down, up = (leaf(*item) for item in adapter_specs(spec.shape, form.rank).items())
        weight = LowRank(weight, down, up, form.alpha / form.rank)
    return weight
