"""Rules for convolutions and pools. ONNX has the channels before the spatial axes."""

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nnkit.export.onnx.builder import NoRuleError, Shape
from nnkit.export.onnx.translator import Rule, jax_rule, onnx_node
from nnkit.functional.arrays import is_static
from nnkit.functional.windows import PaddingPairs, Window, dilated_sizes


def _attributes(window: Window) -> dict[str, list[int]]:
    return {
        "kernel_shape": [int(size) for size in window.size],
        "strides": [int(stride) for stride in window.strides],
        "dilations": [int(gap) for gap in window.dilation],
        "pads": [int(pair[side]) for side in (0, 1) for pair in window.padding],
    }


def _fits_attribute(padding: PaddingPairs) -> bool:
    """Whether the `pads` attribute can hold this padding."""
    return all(is_static(width) and width >= 0 for pair in padding for width in pair)


def _padded(x: Array, fill: float, padding: PaddingPairs, input_dilation: Sequence[int]) -> Array:
    """`x` with its last axes dilated and padded."""
    widths = [(*pair, step - 1) for pair, step in zip(padding, input_dilation, strict=True)]
    return lax.pad(x, jnp.asarray(fill, x.dtype), [(0, 0, 0)] * (x.ndim - len(widths)) + widths)


def _conv_node(x: Array, kernel: Array, window: Window, groups: int) -> Array:
    shape = (x.shape[0], kernel.shape[0], *window.output(x.shape[2:]))
    return onnx_node("Conv", x, kernel, shape=shape, group=groups, **_attributes(window))


def _conv_transpose_node(
    x: Array, kernel: Array, window: Window, input_dilation: Shape, groups: int
) -> Array:
    """A convolution over a dilated input. ConvTranspose's padding crops, and cannot extend."""
    features, group_in, *size = kernel.shape
    grouped = jnp.flip(kernel, range(2, kernel.ndim)).reshape(groups, -1, group_in, *size)
    kernel = grouped.swapaxes(1, 2).reshape(groups * group_in, -1, *size)
    crops = np.array(window.spans)[:, None] - 1 - np.array(window.padding)
    cropping = tuple(map(tuple, np.maximum(crops, 0).tolist()))
    axes = zip(dilated_sizes(x.shape[2:], input_dilation), window.spans, cropping, strict=True)
    lengths = [length + span - 1 - sum(pair) for length, span, pair in axes]
    attributes = _attributes(Window(window.size, input_dilation, window.dilation, cropping))
    shape = (x.shape[0], features, *lengths)
    y = onnx_node("ConvTranspose", x, kernel, shape=shape, group=groups, **attributes)
    return _padded(y, 0, np.maximum(-crops, 0).tolist(), [1] * len(size))


def _convolution(
    x: Array,
    kernel: Array,
    *,
    window_strides: Shape,
    padding: PaddingPairs,
    lhs_dilation: Shape,
    rhs_dilation: Shape,
    dimension_numbers: lax.ConvDimensionNumbers,
    feature_group_count: int,
    batch_group_count: int,
    **_: Any,
) -> Array:
    if batch_group_count != 1 or x.dtype.kind != "f" or not is_static(*kernel.shape):
        raise NoRuleError("a convolution of integers, of batch groups, or with a free kernel")
    x = x.transpose(dimension_numbers.lhs_spec)
    kernel = kernel.transpose(dimension_numbers.rhs_spec)
    window = Window(kernel.shape[2:], window_strides, rhs_dilation, padding)
    dilates_input = max(lhs_dilation) > 1
    if _fits_attribute(padding) and not dilates_input:
        y = _conv_node(x, kernel, window, feature_group_count)
    elif dilates_input and max(window_strides) == 1 and is_static(*sum(padding, ())):
        y = _conv_transpose_node(x, kernel, window, lhs_dilation, feature_group_count)
    else:
        x = _padded(x, 0, padding, lhs_dilation)
        y = _conv_node(x, kernel, _unpadded(window), feature_group_count)
    return y.transpose(np.argsort(dimension_numbers.out_spec))


def _unpadded(window: Window) -> Window:
    return Window(window.size, window.strides, window.dilation, ((0, 0),) * len(window.size))


def pool_can_pad(window: Window) -> bool:
    """Whether a pool's attribute can hold the window's padding."""
    pairs = zip(window.padding, window.size, strict=True)
    return _fits_attribute(window.padding) and all(max(pair) < size for pair, size in pairs)


def pool_node(op_type: str, x: Array, window: Window, fill: float, **attributes: int) -> Array:
    """One of ONNX's pools over `(batch, *spatial, channels)`."""
    x = jnp.moveaxis(x, -1, 1)
    if not pool_can_pad(window):
        x = _padded(x, fill, window.padding, [1] * len(window.size))
        window = _unpadded(window)
    shape = (*x.shape[:2], *window.output(x.shape[2:]))
    y = onnx_node(op_type, x, shape=shape, **_attributes(window), **attributes)
    return jnp.moveaxis(y, 1, -1)


def _identity_element(reduction: str, x: Array) -> float:
    if reduction == "sum":
        return 0
    if x.dtype.kind == "f":
        return -math.inf if reduction == "max" else math.inf
    return np.iinfo(x.dtype).min if reduction == "max" else np.iinfo(x.dtype).max


def _axis_by_axis(reduction: str, x: Array, window: Window) -> Array:
    """Reduce windows that no ONNX pool has, by slices. `x` is padded already."""
    combine = {"sum": jnp.add, "max": jnp.maximum, "min": jnp.minimum}[reduction]
    reaches = dilated_sizes(window.output(x.shape), window.strides)
    for axis, reach in enumerate(reaches):
        starts = range(0, window.spans[axis], window.dilation[axis])
        cut = partial(lax.slice_in_dim, x, stride=window.strides[axis], axis=axis)
        x = reduce(combine, [cut(start, start + reach) for start in starts])
    return x


def _reduce_window(
    reduction: str,
    x: Array,
    *,
    window_dimensions: Shape,
    window_strides: Shape,
    padding: PaddingPairs,
    base_dilation: Shape,
    window_dilation: Shape,
) -> Array:
    if not is_static(*window_dimensions, *window_strides):
        raise NoRuleError("a window of a free size")
    parts = (window_dimensions, window_strides, window_dilation, padding)
    ends = {tuple(part[end] for part in parts) for end in (0, -1)}
    is_pool = 3 <= x.ndim <= 5 and ends == {(1, 1, 1, (0, 0))} and max(base_dilation) == 1
    if not is_pool or x.dtype.kind != "f" or reduction == "min":
        x = _padded(x, _identity_element(reduction, x), padding, base_dilation)
        return _axis_by_axis(reduction, x, _unpadded(Window(*parts)))
    window = Window(
        window_dimensions[1:-1], window_strides[1:-1], window_dilation[1:-1], padding[1:-1]
    )
    if reduction == "max":
        return pool_node("MaxPool", x, window, -math.inf)
    return pool_node("AveragePool", x, window, 0, count_include_pad=1) * math.prod(window.size)


RULES: dict[str, Rule] = {
    "conv_general_dilated": jax_rule(_convolution),
    "reduce_window_max": jax_rule(partial(_reduce_window, "max")),
    "reduce_window_min": jax_rule(partial(_reduce_window, "min")),
    "reduce_window_sum": jax_rule(partial(_reduce_window, "sum")),
}
