"""The functions that declare themselves standard operations, each as ONNX's own.

A form takes the arguments of its kernel. Where it does not apply, the definition is translated.
"""

import math
from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnkit.export.onnx.builder import is_fixed
from nnkit.export.onnx.rules.nodes import node, nodes
from nnkit.export.onnx.rules.windows import holds_padding, pooled, window_maxima
from nnkit.export.onnx.tensors import Tensor
from nnkit.export.onnx.translator import Operation, Rule, Translator
from nnkit.functional.arrays import wide
from nnkit.functional.kernels.forms import Form
from nnkit.functional.kernels.recurrence import Arrays, Cell
from nnkit.functional.kernels.standard import Mark, Standard
from nnkit.functional.moments import Axes, Standardizing
from nnkit.functional.recurrent import GRU_CELL, LSTM_CELL, RNN_CELLS
from nnkit.functional.windows import Window

Optionals = Sequence[Array | None]

# For each cell: the operation, where it has each of its gates from, and its attributes.
_CELLS: dict[Cell, tuple[str, list[int], dict[str, object]]] = {
    RNN_CELLS["tanh"]: ("RNN", [0], {}),
    RNN_CELLS["relu"]: ("RNN", [0], {"activations": ["Relu"]}),
    GRU_CELL: ("GRU", [1, 0, 2], {"linear_before_reset": 1}),
    LSTM_CELL: ("LSTM", [0, 3, 1, 2], {}),
}


def _softmax(axes: Axes, x: Array) -> Array:
    """ONNX's gives NaN for a row with `+inf`, or with nothing but `-inf`."""
    (axis,) = axes
    x = wide(x)
    kept = [1 if place == axis % x.ndim else size for place, size in enumerate(x.shape)]
    is_filled = node("ReduceMax", x, (axis,), shape=kept) != -jnp.inf
    floor = jnp.where(is_filled, -jnp.inf, 0).astype(x.dtype)
    tame = jnp.minimum(jnp.maximum(x, floor), np.finfo(x.dtype).max)
    return node("Softmax", tame, axis=axis) * is_filled.astype(x.dtype)


def _layer_norm(options: Standardizing, x: Array, scale: Array, bias: Array) -> Array:
    last = range(x.ndim - len(options.axes), x.ndim)
    axes = sorted(options.axes)
    x, scale, bias = (jnp.moveaxis(array, axes, last) for array in (wide(x), scale, bias))
    scale, bias = (array.reshape(x.shape[last[0] :]) for array in (scale, bias))
    y = node("LayerNormalization", x, scale, bias, axis=-len(axes), epsilon=options.epsilon)
    return jnp.moveaxis(y, last, axes)


def _group_norm(options: tuple[int, float], x: Array, scale: Array, bias: Array) -> Array:
    groups, epsilon = options
    x = jnp.moveaxis(wide(x), -1, 1)
    if groups == x.shape[1] and x.ndim > 2:
        y = node("InstanceNormalization", x, scale.ravel(), bias.ravel(), epsilon=epsilon)
        return jnp.moveaxis(y, 1, -1)
    grouped = x.reshape(x.shape[0], groups, math.prod(x.shape[1:]) // groups)
    neutral = jnp.ones(groups, x.dtype), jnp.zeros(groups, x.dtype)
    y = node("InstanceNormalization", grouped, *neutral, epsilon=epsilon)
    return jnp.moveaxis(y.reshape(x.shape), 1, -1) * scale + bias


def _batch_norm(
    epsilon: float, x: Array, mean: Array, var: Array, scale: Array, bias: Array
) -> Array:
    vectors = [array.ravel() for array in (scale, bias, mean, var)]
    y = node("BatchNormalization", jnp.moveaxis(wide(x), -1, 1), *vectors, epsilon=epsilon)
    return jnp.moveaxis(y, 1, -1)


def _recurrence(
    options: tuple[Cell, int],
    x: Array,
    input_weights: Optionals,
    recurrent_weights: Optionals,
    mask: None,
    initial: Optionals,
) -> tuple[Array, Arrays]:
    cell, gates = options
    operation, order, attributes = _CELLS[cell]
    input_kernel, input_bias = [*input_weights, None][:2]
    recurrent_kernel, recurrent_bias = recurrent_weights
    assert input_kernel is not None and recurrent_kernel is not None
    units = recurrent_kernel.shape[0]

    def by_gate(weight: Array | None) -> Array:
        weight = jnp.zeros(gates * units) if weight is None else weight
        parts = weight.T.reshape(gates, units, *weight.shape[:-1])
        return parts[np.array(order)].reshape(1, *weight.shape[::-1]).astype(x.dtype)

    biases = jnp.concatenate([by_gate(input_bias), by_gate(recurrent_bias)], axis=1)
    states = [None if part is None else part[None].astype(x.dtype) for part in initial]
    inputs = [x.swapaxes(0, 1), by_gate(input_kernel), by_gate(recurrent_kernel), biases, None]
    batch, steps, _ = x.shape
    shapes = [(steps, 1, batch, units)] + [(1, batch, units)] * len(states)
    results = [jax.ShapeDtypeStruct(shape, x.dtype) for shape in shapes]
    outputs, *final = nodes(operation, inputs + states, results, hidden_size=units, **attributes)
    return outputs.squeeze(1).swapaxes(0, 1), tuple(part.squeeze(0) for part in final)


def _is_whole_recurrence(
    options: tuple[Cell, int], x: Array, _: object, __: object, mask: object, initial: object
) -> bool:
    """ONNX's operations know lengths, but no masks."""
    return options[0] in _CELLS and mask is None and x.dtype != np.float64


def _mean_pool(options: tuple[Window, bool], x: Array) -> Array:
    return pooled("AveragePool", x, options[0], 0, count_include_pad=0)


def _gelu(approximation: str, _: None, x: Array) -> Array:
    return node("Gelu", x, approximate=approximation)


def _is_narrow(_: object, x: Array, *others: object) -> bool:
    """Runtimes lack some operations in float64."""
    return x.dtype != np.float64


_FORMS: dict[Standard, Form[object]] = {
    Standard.BATCH_NORM: Form(_batch_norm, lambda _, x, *rest: x.ndim > 1),
    Standard.GELU: Form(partial(_gelu, "none")),
    Standard.GROUP_NORM: Form(_group_norm, _is_narrow),
    Standard.LAYER_NORM: Form(
        _layer_norm,
        lambda options, x, *rest: (
            options.centered and _is_narrow(None, x) and is_fixed(*rest[0].shape)
        ),
    ),
    Standard.MAX_POOL: Form(lambda window, x: window_maxima(x, window), lambda _, x: x.ndim <= 5),
    Standard.RECURRENCE: Form(_recurrence, _is_whole_recurrence),
    Standard.SOFTMAX: Form(_softmax, lambda axes, _: len(axes) == 1),
    Standard.SUM_POOL: Form(
        _mean_pool, lambda options, x: options[1] and holds_padding(options[0]) and x.ndim <= 5
    ),
    Standard.TANH_GELU: Form(partial(_gelu, "tanh"), _is_narrow),
}


def _standard(translator: Translator, operation: Operation) -> list[Tensor]:
    mark: Mark = operation.params["mark"]
    form = _FORMS[mark.standard]

    def run(*operands: Array) -> object:
        arrays = jax.tree.unflatten(mark.structure, operands)
        return form.run(mark.options, *arrays)

    if form.applies(mark.options, *jax.tree.unflatten(mark.structure, mark.definition.in_avals)):
        return translator.call(run, operation.operands)
    return translator.run(mark.definition, operation.operands)


RULES: dict[str, Rule] = {"standard_operation": _standard}
