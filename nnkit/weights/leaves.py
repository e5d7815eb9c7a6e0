"""What a layer asks for, and the leaves that hold it in each form."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
from jax import Array
from jax.typing import DTypeLike

from nnkit import initializers
from nnkit.errors import BadValueError
from nnkit.graph.context import Weight
from nnkit.graph.pins import Form
from nnkit.initializers import Initializer
from nnkit.weights.int8 import STEP, Int8, turned
from nnkit.weights.low_rank import DOWN, UP, LowRank
from nnkit.weights.norms import GAIN, SPECTRAL, VECTOR, WEIGHT, spectral_normed, weight_normed
from nnkit.weights.weight import Plain


@dataclass(frozen=True)
class Spec:
    """A leaf that a layer asks for."""

    shape: tuple[int, ...]
    init: Initializer
    is_buffer: bool = False
    dtype: DTypeLike | None = None
    transposed: bool = False  # made by `init` in the reverse shape, then turned
    weight_axes: int = field(default=0, compare=False)  # from `ctx.weight`: 2 for matrices


def _only_from_weights(*_: object) -> Array:
    raise BadValueError("int8 leaves come only from models.quantize: pass start=state.")


def adapter_specs(shape: tuple[int, ...], rank: int) -> dict[str, Spec]:
    """The leaves of an adapter, by the ends of their names. Their product starts as zeros."""
    return {
        DOWN: Spec((*shape[:-1], rank), initializers.lecun_uniform()),
        UP: Spec((rank, shape[-1]), initializers.zeros()),
    }


def assembled(
    form: Form,
    spec: Spec,
    leaf: Callable[[str, Spec], Array],
    update: Callable[[str, Array], None] = lambda end, value: None,
) -> Weight:
    """The weight, from `leaf(end of its name, spec)` for each of the leaves that hold it.

    `update(end of its name, value)` gets what a buffer is to be after a step of training.
    """
    if any(form) and len(spec.shape) < 2:
        raise BadValueError(f"Only a matrix can be adapted or quantized, not shape {spec.shape}.")
    weight: Weight
    if form.int8:
        *stack, rows, columns = turned(spec.shape) if form.turned else spec.shape
        levels = Spec((*stack, rows, columns), _only_from_weights, is_buffer=True, dtype=np.int8)
        shape = (*stack, rows, 1) if form.turned else (*stack, 1, columns)
        steps = leaf(STEP, replace(levels, shape=shape, dtype=None))
        levels = replace(levels, weight_axes=spec.weight_axes)
        weight = Int8(leaf("", levels), steps, steps.dtype, form.activations, form.turned)
    elif form.norm == WEIGHT:
        gain = Spec(spec.shape[-1:], initializers.ones())
        weight = Plain(weight_normed(leaf("", spec), leaf(GAIN, gain)))
    elif form.norm == SPECTRAL:
        start = Spec((math.prod(spec.shape[:-1]),), initializers.normal(1.0), is_buffer=True)
        kernel, vector = spectral_normed(leaf("", spec), leaf(VECTOR, start))
        update(VECTOR, vector)
        weight = Plain(kernel)
    else:
        weight = Plain(leaf("", spec))
    if form.rank:
        down, up = (leaf(*item) for item in adapter_specs(spec.shape, form.rank).items())
        weight = LowRank(weight, down, up, form.alpha / form.rank)
    return weight
