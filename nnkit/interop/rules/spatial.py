"""Pooling, padding and resizing."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nnkit.graph.nodes import Layer
from nnkit.interop.marks import UnsupportedError, helping
from nnkit.interop.rules.calls import Call, Value, channels_last, rule
from nnkit.interop.rules.linear import per_axis
from nnkit.interop.rules.shapes import sliced
from nnkit.interop.tensors import Order, Tensor, as_tensor, is_batched
from nnkit.layers import pooling
from nnkit.layers.shapes import pad, pixel_shuffle, reshape, resize

_PAD_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def _in_every_rank(names: str) -> str:
    return " ".join(f"{name}{rank}d" for name in names.split() for rank in (1, 2, 3))


def _spatially(call: Call, layer: Layer, value: Value, rank: int, shape: Any = None) -> Tensor:
    """A layer over the last `rank` axes, which treats all others alike."""
    x = as_tensor(value)
    shape = shape or call.shape
    if any(map(is_batched, x.shape[-rank:])):
        raise UnsupportedError("across the batch")
    if x.ndim == rank + 1:  # as PyTorch allows: no batch, or no channels
        with helping():
            x = x.reshaped((x.shape[0], 1, *x.shape[1:]))
        y = _spatially(call, layer, x, rank, (shape[0], 1, *shape[1:]))
        with helping():
            return y.reshaped(shape)
    order = channels_last(x.ndim)
    return Tensor(layer(x.ordered(order)), order, tuple(shape), x.dtype)


def _rank(call: Call) -> int:
    return int(call.name[-2])


@rule(_in_every_rank("max_pool"))
def _max_pool(
    call: Call,
    x: Value,
    size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool,
) -> Tensor:
    rank = _rank(call)
    layer = pooling.max_pool(
        per_axis(size, rank),
        strides=per_axis(stride or size, rank),
        padding=per_axis(padding, rank),
        dilation=per_axis(dilation, rank),
        ceil_mode=ceil_mode,
    )
    return _spatially(call, layer, x, rank)


@rule(_in_every_rank("avg_pool"))
def _avg_pool(
    call: Call,
    x: Value,
    size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    ceil_mode: bool,
    counts_padding: bool,
    divisor_override: int | None = None,
) -> Tensor:
    if divisor_override:
        raise UnsupportedError("with divisor_override")
    rank = _rank(call)
    window = per_axis(size, rank)
    strides = per_axis(stride or size, rank)
    widths = per_axis(padding, rank)
    if not (counts_padding and any(widths)):
        layer = pooling.avg_pool(window, strides=strides, padding=widths, ceil_mode=ceil_mode)
        return _spatially(call, layer, x, rank)
    # Zeros that count. A last window that would start among them is left out.
    lengths = np.add(x.shape[-rank:], 2 * np.array(widths))
    reached = (np.array(call.shape[-rank:]) - 1) * strides + window
    after = (widths - np.maximum(lengths - reached, 0)).clip(0).tolist()
    padded_shape = (*x.shape[:-rank], *(np.add(x.shape[-rank:], widths) + after).tolist())
    padded = _spatially(call, pad(tuple(zip(widths, after, strict=True))), x, rank, padded_shape)
    overhangs = bool((reached > lengths).any())
    pooled = _spatially(
        call, pooling.avg_pool(window, strides=strides, ceil_mode=overhangs), padded, rank
    )
    if overhangs and rank > 1:  # another axis may have gained a window
        pooled = pooled.holding(pooled.node[(slice(None), *map(slice, call.shape[-rank:]))])
    return pooled


@rule(_in_every_rank("adaptive_avg_pool adaptive_max_pool"))
def _adaptive_pool(call: Call, x: Tensor) -> Value:
    rank = _rank(call)
    size = call.shape[-rank:]
    if "max" in call.name:
        if call.needs(1):
            raise UnsupportedError("with return_indices=True")
        return [_spatially(call, pooling.adaptive_max_pool(size), x, rank), None]
    if set(size) != {1} or x.ndim != rank + 2:
        return _spatially(call, pooling.adaptive_avg_pool(size), x, rank)
    order = channels_last(x.ndim)
    means = Tensor(pooling.global_avg_pool()(x.ordered(order)), (0, 1), x.shape[:2], x.dtype)
    with helping():
        node = reshape((*size, x.shape[1]))(means.node)
    return Tensor(node, order, call.shape, x.dtype, unshaped=means)


@rule("pixel_shuffle")
def _pixel_shuffle(call: Call, x: Tensor, factor: int) -> Tensor:
    if x.ndim != 4:
        raise UnsupportedError
    return _spatially(call, pixel_shuffle(factor), x, 2)


@rule("upsample_nearest1d upsample_nearest2d upsample_nearest3d")
@rule("upsample_nearest_exact1d upsample_nearest_exact2d upsample_nearest_exact3d")
@rule("upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d")
@rule("upsample_bilinear2d_aa upsample_bicubic2d_aa")
def _resize(
    call: Call,
    x: Value,
    align_corners: bool = False,
    scale_factors: Sequence[float] | None = None,
) -> Tensor:
    """Where `resize` samples in other places than PyTorch, the decomposition serves."""
    size = call.shape[2:]
    factors = np.divide(size, x.shape[2:])
    antialias = call.name.endswith("aa")
    method = next(name for name in ("nearest", "linear", "cubic") if name in call.name)
    if (
        call.node.target._overloadname != "vec"
        or (
            scale_factors and not align_corners and not np.allclose(factors, scale_factors, 1e-9, 0)
        )
        or (method == "nearest" and "exact" not in call.name and (factors % 1).any())
        or (method == "cubic" and not (antialias or align_corners))
    ):
        raise UnsupportedError
    layer = resize(size, method=method, antialias=antialias, align_corners=align_corners)
    return _spatially(call, layer, x, len(size))


def _padded(x: Tensor, pairs: dict[int, tuple[int, int]], **options: Any) -> Tensor:
    """`pad` leaves a node's first and last axes alone, so those must be others."""
    if any(is_batched(x.shape[axis]) for axis in pairs):
        raise UnsupportedError("of the batch")
    shape = tuple(size + sum(pairs.get(axis, ())) for axis, size in enumerate(x.shape))
    inner = x.order[1:-1]
    order: Order = x.order
    if not set(pairs) <= set(inner):
        others = [axis for axis in x.order if axis not in pairs]
        if len(others) < 2:
            with helping():
                x = x.reshaped((*x.shape, 1))
            y = _padded(x, pairs, **options)
            with helping():
                return y.reshaped(shape)
        order = (*others[:-1], *sorted(pairs), others[-1])
    layer = pad(tuple(pairs.get(axis, (0, 0)) for axis in order[1:-1]), **options)
    return Tensor(layer(x.ordered(order)), order, shape, x.dtype)


@rule("pad constant_pad_nd")
def _pad(
    call: Call, x: Tensor, widths: Sequence[int], mode: str = "constant", value: float | None = None
) -> Tensor:
    pairs = {}
    for number, (before, after) in enumerate(zip(widths[::2], widths[1::2], strict=True)):
        axis = x.ndim - 1 - number
        x = sliced(x, axis, slice(max(-before, 0), after if after < 0 else None))
        if before > 0 or after > 0:
            pairs[axis] = max(before, 0), max(after, 0)
    return _padded(x, pairs, mode=_PAD_MODES[mode], value=float(value or 0)) if pairs else x
