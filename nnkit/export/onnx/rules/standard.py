"""The functions of `nnkit.functional` that ONNX has as one operator, where JAX traces many.

They are recognized by their kernels, and not by their layers. So the softmax inside attention
becomes ONNX's own too, and so does a norm inside a user's layer.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_batching import custom_vmap
from jax.extend.core import jaxpr_as_fun

from nnkit.export.onnx.rules.convolution import pool_can_pad, pool_node
from nnkit.export.onnx.translator import WITH_RULE, jax_rule, onnx_node, onnx_nodes
from nnkit.functional.activations import EXACT_GELU, SOFTMAX, TANH_GELU
from nnkit.functional.arrays import Arrays, Axes, is_static, wide
from nnkit.functional.kernels.normalization import NormOptions
from nnkit.functional.kernels.recurrent import RecurrentCell
from nnkit.functional.kernels.variants import Kernel, KernelVariant
from nnkit.functional.normalization import BATCH_NORM, GROUP_NORM, LAYER_NORM
from nnkit.functional.pooling import WINDOW_MAXIMA, WINDOW_SUMS
from nnkit.functional.recurrent import GRU_CELL, LSTM_CELL, RECURRENCE, RNN_CELLS

# For each cell: the operator, the index of each of its gates among ours, and its attributes.
_CELLS: dict[RecurrentCell, tuple[str, list[int], dict[str, object]]] = {
    RNN_CELLS["tanh"]: ("RNN", [0], {}),
    RNN_CELLS["relu"]: ("RNN", [0], {"activations": ["Relu"]}),
    GRU_CELL: ("GRU", [1, 0, 2], {"linear_before_reset": 1}),
    LSTM_CELL: ("LSTM", [0, 3, 1, 2], {}),
}


def _softmax(axes: Axes, x: Array) -> Array:
    """Softmax with guards: ONNX's gives NaN for a row with `+inf`, or with nothing but `-inf`."""
    (axis,) = axes
    x = wide(x)
    kept = tuple(1 if index == axis % x.ndim else size for index, size in enumerate(x.shape))
    has_logits = onnx_node("ReduceMax", x, (axis,), shape=kept) != -jnp.inf
    floor = jnp.where(has_logits, -jnp.inf, 0).astype(x.dtype)
    clipped = jnp.minimum(jnp.maximum(x, floor), np.finfo(x.dtype).max)
    return onnx_node("Softmax", clipped, axis=axis) * has_logits.astype(x.dtype)


def _layer_norm(options: NormOptions, x: Array, scale: Array, bias: Array) -> Array:
    last = range(x.ndim - len(options.axes), x.ndim)
    axes = sorted(options.axes)
    x, scale, bias = (jnp.moveaxis(array, axes, last) for array in (wide(x), scale, bias))
    scale, bias = (array.reshape(x.shape[last[0] :]) for array in (scale, bias))
    y = onnx_node("LayerNormalization", x, scale, bias, axis=-len(axes), epsilon=options.epsilon)
    return jnp.moveaxis(y, last, axes)


def _group_norm(options: tuple[int, float], x: Array, scale: Array, bias: Array) -> Array:
    groups, epsilon = options
    x = jnp.moveaxis(wide(x), -1, 1)
    if groups == x.shape[1] and x.ndim > 2:
        y = onnx_node("InstanceNormalization", x, scale.ravel(), bias.ravel(), epsilon=epsilon)
        return jnp.moveaxis(y, 1, -1)
    grouped = x.reshape(x.shape[0], groups, math.prod(x.shape[1:]) // groups)
    neutral = jnp.ones(groups, x.dtype), jnp.zeros(groups, x.dtype)
    y = onnx_node("InstanceNormalization", grouped, *neutral, epsilon=epsilon)
    return jnp.moveaxis(y.reshape(x.shape), 1, -1) * scale + bias


def _batch_norm(
    epsilon: float, x: Array, mean: Array, var: Array, scale: Array, bias: Array
) -> Array:
    vectors = [array.ravel() for array in (scale, bias, mean, var)]
    y = onnx_node("BatchNormalization", jnp.moveaxis(wide(x), -1, 1), *vectors, epsilon=epsilon)
    return jnp.moveaxis(y, 1, -1)


def _recurrence(
    cell: RecurrentCell,
    x: Array,
    input_weights: Sequence[Array | None],
    recurrent_weights: Sequence[Array | None],
    mask: None,
    initial: Sequence[Array | None],
) -> tuple[Array, Arrays]:
    op_type, order, attributes = _CELLS[cell]
    input_kernel, input_bias = [*input_weights, None][:2]
    recurrent_kernel, recurrent_bias = recurrent_weights
    assert recurrent_kernel is not None
    units = recurrent_kernel.shape[0]

    def by_gate(weight: Array | None) -> Array:
        weight = jnp.zeros(cell.gates * units) if weight is None else weight
        parts = weight.T.reshape(cell.gates, units, *weight.shape[:-1])
        return parts[np.array(order)].reshape(1, *weight.shape[::-1]).astype(x.dtype)

    biases = jnp.concatenate([by_gate(input_bias), by_gate(recurrent_bias)], axis=1)
    states = [None if part is None else part[None].astype(x.dtype) for part in initial]
    inputs = [x.swapaxes(0, 1), by_gate(input_kernel), by_gate(recurrent_kernel), biases, None]
    batch, steps, _ = x.shape
    shapes = [(steps, 1, batch, units)] + [(1, batch, units)] * len(states)
    results = [jax.ShapeDtypeStruct(shape, x.dtype) for shape in shapes]
    outputs, *final = onnx_nodes(op_type, inputs + states, results, hidden_size=units, **attributes)
    return outputs.squeeze(1).swapaxes(0, 1), tuple(part.squeeze(0) for part in final)


def _not_float64(_: object, x: Array, *others: object) -> bool:
    """Runtimes lack some operators in float64."""
    return x.dtype != np.float64


def _is_layer_norm(options: NormOptions, x: Array, scale: Array, bias: Array) -> bool:
    return options.centered and _not_float64(options, x) and is_static(*scale.shape)


def _is_plain_recurrence(cell: RecurrentCell, x: Array, *others: object) -> bool:
    """ONNX's recurrent operators know lengths, but no masks."""
    _, _, mask, _ = others
    return cell in _CELLS and mask is None and _not_float64(cell, x)


_ONNX_VARIANTS: dict[Kernel[Any], KernelVariant[object]] = {
    BATCH_NORM: KernelVariant(_batch_norm, lambda _, x, *others: x.ndim > 1),
    EXACT_GELU: KernelVariant(lambda _, x: onnx_node("Gelu", x, approximate="none")),
    GROUP_NORM: KernelVariant(_group_norm, _not_float64),
    LAYER_NORM: KernelVariant(_layer_norm, _is_layer_norm),
    RECURRENCE: KernelVariant(_recurrence, _is_plain_recurrence),
    SOFTMAX: KernelVariant(_softmax, lambda axes, _: len(axes) == 1),
    TANH_GELU: KernelVariant(lambda _, x: onnx_node("Gelu", x, approximate="tanh"), _not_float64),
    WINDOW_MAXIMA: KernelVariant(
        lambda window, x: pool_node("MaxPool", x, window, -math.inf), lambda _, x: x.ndim <= 5
    ),
    WINDOW_SUMS: KernelVariant(  # whose options are the window, and whether to average
        lambda options, x: pool_node("AveragePool", x, options[0], 0, count_include_pad=0),
        lambda options, x: options[1] and pool_can_pad(options[0]) and x.ndim <= 5,
    ),
}


def trace_kernel(kernel: Kernel[Any], options: object, *arrays: object) -> object:
    """Trace a kernel for ONNX: as one equation if a variant here applies, and else as its definition.

    Under `vmap` or a derivative, the call is no longer what the operator computes, and so falls
    back to its definition too.
    """
    reference = partial(kernel.reference, options)
    variant = _ONNX_VARIANTS.get(kernel)
    if variant is None or not variant.applies(options, *arrays):
        return reference(*arrays)
    jaxpr, shapes = jax.make_jaxpr(reference, return_shape=True)(*arrays)
    definition = jaxpr_as_fun(jaxpr)
    leaves, structure = jax.tree.flatten(arrays)

    def as_operator(*leaves: Array, **_: object) -> object:
        return variant.run(options, *jax.tree.unflatten(structure, leaves))

    @custom_vmap
    def marked(*leaves: Array) -> list[Array]:
        types = tuple(jaxpr.out_avals)
        return WITH_RULE.bind(*leaves, rule=jax_rule(as_operator), types=types, impl=definition)

    @marked.def_vmap
    def mapped(_: int, batched: Sequence[bool], *leaves: Array) -> tuple[list[Array], list[bool]]:
        results = jax.vmap(definition, [0 if flag else None for flag in batched])(*leaves)
        return results, [True] * len(results)

    call = jax.custom_jvp(lambda *leaves: marked(*leaves))
    call.defjvp(partial(jax.jvp, definition))
    return jax.tree.unflatten(jax.tree.structure(shapes), call(*leaves))
