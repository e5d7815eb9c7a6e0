"""Rules for pooling, padding and resizing."""

from typing import Any

import numpy as np

from nnkit.graph.nodes import Layer
from nnkit.interop.assembly import auxiliary
from nnkit.interop.fx_nodes import TranslationError, is_batched
from nnkit.interop.proxies import Ints, Proxy, Shape, Value, as_proxy
from nnkit.interop.rules.call import Call, rule
from nnkit.interop.rules.shapes import slice_axis
from nnkit.layers import pooling
from nnkit.layers.shapes import pad, pixel_shuffle, reshape, resize

_PAD_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def _in_every_rank(names: str) -> str:
    return " ".join(f"{name}{rank}d" for name in names.split() for rank in (1, 2, 3))


def _spatial(layer: Layer, value: Value, rank: int, shape: Shape) -> Proxy:
    """Apply a layer to the last `rank` axes, with a result of this shape."""
    x = as_proxy(value)
    if any(map(is_batched, x.shape[-rank:])):
        raise TranslationError("across the batch")
    if x.ndim == rank + 1:  # as PyTorch allows: no batch, or no channels
        x = x.auxiliary_reshape((x.shape[0], 1, *x.shape[1:]))
        return _spatial(layer, x, rank, (shape[0], 1, *shape[1:])).auxiliary_reshape(shape)
    order = x.channels_last()
    return Proxy(layer(x.to_node(order)), order, shape, x.dtype)


@rule(_in_every_rank("max_pool"))
def _max_pool(call: Call, x: Value, ceil_mode: bool = False) -> Proxy:
    rank = int(call.name[-2])
    window, strides, padding, dilation = call.per_axis("kernel_size stride padding dilation", rank)
    layer = pooling.max_pool(
        window, strides=strides or window, padding=padding, dilation=dilation, ceil_mode=ceil_mode
    )
    return _spatial(layer, x, rank, call.shape)


@rule(_in_every_rank("avg_pool"))
def _avg_pool(call: Call, x: Value, ceil_mode: bool = False) -> Proxy:
    if call.arguments.get("divisor_override"):
        raise TranslationError("with divisor_override")
    rank = int(call.name[-2])
    window, strides, widths = call.per_axis("kernel_size stride padding", rank)
    strides = strides or window
    if not (call.arguments["count_include_pad"] and any(widths)):
        layer = pooling.avg_pool(window, strides=strides, padding=widths, ceil_mode=ceil_mode)
        return _spatial(layer, x, rank, call.shape)
    # The padding counts, so it is a layer of its own. A last window that would start in it is left out.
    lengths = np.add(x.shape[-rank:], 2 * np.array(widths))
    reached = (np.array(call.shape[-rank:]) - 1) * strides + window
    after = (widths - np.maximum(lengths - reached, 0)).clip(0).tolist()
    padded_shape = (*x.shape[:-rank], *(np.add(x.shape[-rank:], widths) + after).tolist())
    padded = _spatial(pad(tuple(zip(widths, after, strict=True))), x, rank, padded_shape)
    overhangs = bool((reached > lengths).any())
    layer = pooling.avg_pool(window, strides=strides, ceil_mode=overhangs)
    pooled = _spatial(layer, padded, rank, call.shape)
    if overhangs and rank > 1:  # another axis may have gained a window
        pooled = pooled.with_node(pooled.node[(slice(None), *map(slice, call.shape[-rank:]))])
    return pooled


@rule(_in_every_rank("adaptive_avg_pool adaptive_max_pool"))
def _adaptive_pool(call: Call, x: Proxy) -> Value:
    rank = int(call.name[-2])
    size = call.shape[-rank:]
    if "max" in call.name:
        if call.is_used(1):
            raise TranslationError("with return_indices=True")
        return [_spatial(pooling.adaptive_max_pool(size), x, rank, call.shape), None]
    if set(size) != {1} or x.ndim != rank + 2:
        return _spatial(pooling.adaptive_avg_pool(size), x, rank, call.shape)
    order = x.channels_last()
    means = Proxy(pooling.global_avg_pool()(x.to_node(order)), (0, 1), x.shape[:2], x.dtype)
    with auxiliary():
        node = reshape((*size, x.shape[1]))(means.node)
    return Proxy(node, order, call.shape, x.dtype, before_reshape=means)


@rule("pixel_shuffle")
def _pixel_shuffle(call: Call, x: Proxy, factor: int) -> Proxy:
    if x.ndim != 4:
        raise TranslationError
    return _spatial(pixel_shuffle(factor), x, 2, call.shape)


@rule("upsample_nearest1d upsample_nearest2d upsample_nearest3d")
@rule("upsample_nearest_exact1d upsample_nearest_exact2d upsample_nearest_exact3d")
@rule("upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d")
@rule("upsample_bilinear2d_aa upsample_bicubic2d_aa")
def _resize(call: Call, x: Value, align_corners: bool = False) -> Proxy:
    """Where `resize` would sample in other places than PyTorch, the decomposition serves."""
    size, given = call.shape[2:], call.arguments.get("scale_factors")
    factors = np.divide(size, x.shape[2:])
    antialias = call.name.endswith("aa")
    method = next(name for name in ("nearest", "linear", "cubic") if name in call.name)
    if (
        "scale_factors" not in call.arguments  # an overload with a factor for each axis
        or (given and not align_corners and not np.allclose(factors, given, 1e-9, 0))
        or (method == "nearest" and "exact" not in call.name and (factors % 1).any())
        or (method == "cubic" and not (antialias or align_corners))
    ):
        raise TranslationError
    layer = resize(size, method=method, antialias=antialias, align_corners=align_corners)
    return _spatial(layer, x, len(size), call.shape)


def _padded(x: Proxy, pairs: dict[int, tuple[int, int]], **options: Any) -> Proxy:
    """Pad these axes. They go in the middle of the node, since `pad` skips its first and last."""
    if any(is_batched(x.shape[axis]) for axis in pairs):
        raise TranslationError("of the batch")
    shape = tuple(size + sum(pairs.get(axis, ())) for axis, size in enumerate(x.shape))
    order = x.order
    if not set(pairs) <= set(order[1:-1]):
        others = [axis for axis in order if axis not in pairs]
        if len(others) < 2:
            x = x.auxiliary_reshape((*x.shape, 1))
            return _padded(x, pairs, **options).auxiliary_reshape(shape)
        order = (*others[:-1], *sorted(pairs), others[-1])
    layer = pad(tuple(pairs.get(axis, (0, 0)) for axis in order[1:-1]), **options)
    return Proxy(layer(x.to_node(order)), order, shape, x.dtype)


@rule("pad constant_pad_nd")
def _pad(call: Call, x: Proxy, widths: Ints, mode: str = "constant", value: Value = None) -> Proxy:
    pairs = {}
    for number, (before, after) in enumerate(zip(widths[::2], widths[1::2], strict=True)):
        axis = x.ndim - 1 - number
        x = slice_axis(x, axis, slice(max(-before, 0), after if after < 0 else None))
        if before > 0 or after > 0:
            pairs[axis] = max(before, 0), max(after, 0)
    return _padded(x, pairs, mode=_PAD_MODES[mode], value=float(value or 0)) if pairs else x
