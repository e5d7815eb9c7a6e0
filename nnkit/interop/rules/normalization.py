"""Rules for normalizations. A layer holds the scale and the shift where they are parameters."""

from collections.abc import Callable
from functools import partial

import numpy as np

from nnkit.graph.nodes import Layer
from nnkit.interop.assembly import Leaf, origin
from nnkit.interop.fx_nodes import TranslationError
from nnkit.interop.operations import singular_value
from nnkit.interop.proxies import Ints, Proxy, Value, as_leaf, as_proxy, elementwise, to_numpy
from nnkit.interop.rules.call import Call, rule, with_batch_on
from nnkit.interop.rules.reductions import reduce, variance
from nnkit.interop.torch_api import torch
from nnkit.layers.normalization import batch_norm, group_norm, instance_norm, layer_norm, rms_norm

Builder = Callable[..., Layer]

_LEAST_EPSILON = 1e-30  # for PyTorch's 0


def _normalize(call: Call, builder: Builder, x: Proxy, axes: Ints, **buffers: Leaf) -> Proxy:
    """Apply a norm whose scale and shift lie along these axes: the last ones, or the channels."""
    names = {"weight": "scale", "bias": "bias"}
    given = {names[name]: value for name, value in call.arguments.items() if name in names}
    leaves = {name: leaf for name in given if (leaf := call.holdable(as_leaf(given[name])))}
    if given["scale"] is not None and "scale" not in leaves:
        leaves = {}  # the shift must come after the scale
    eps = call.arguments["eps"]
    epsilon = float(np.finfo(np.float32).eps) if eps is None else max(eps, _LEAST_EPSILON)
    layer = builder(epsilon=epsilon, **{f"use_{name}": name in leaves for name in given})
    order = x.ending_in(*axes) if axes[0] < 0 else x.channels_last()
    node = call.apply(layer, leaves | buffers, x.to_node(order))
    rest = {name: value for name, value in given.items() if name not in leaves}
    trailing = x.ndim - 1 - axes[-1] % x.ndim
    return call.result(node, order).affine(rest.get("scale"), rest.get("bias"), trailing)


def _buffers(**vectors: Value) -> dict[str, Leaf]:
    return {name: Leaf(to_numpy(x), id(x), (0,), "buffers") for name, x in vectors.items()}


@rule("layer_norm rms_norm")
def _layer_norm(call: Call, value: Value, shape: Ints) -> Proxy:
    axes = tuple(range(-len(shape), 0))
    builder = layer_norm if call.name == "layer_norm" else rms_norm
    return _normalize(call, partial(builder, axis=axes if axes[1:] else -1), as_proxy(value), axes)


@rule("group_norm")
def _group_norm(call: Call, x: Value, groups: int) -> Proxy:
    return _normalize(call, partial(group_norm, groups), with_batch_on(0, x), [1])


@rule("instance_norm")
def _instance_norm(call: Call, x: Value, use_input_stats: bool = True) -> Proxy:
    if not use_input_stats:
        raise TranslationError("with track_running_stats=True")
    return _normalize(call, instance_norm, with_batch_on(0, x), [1])


@rule("batch_norm")
def _batch_norm(call: Call, x: Value, scale: Value, bias: Value, mean: Value, var: Value) -> Proxy:
    x = as_proxy(x)
    if call.arguments["training"]:  # in eval mode too, so it keeps no statistics
        axes = [axis for axis in range(x.ndim) if axis != 1]
        centered = elementwise("subtract", x, reduce("mean", x, axes, keep=True))
        spread = elementwise("add", variance(x, axes, True, 0), call.arguments["eps"])
        normalized = elementwise("multiply", centered, elementwise("rsqrt", spread))
        return normalized.affine(scale, bias, x.ndim - 2)
    if not (torch.is_tensor(mean) and torch.is_tensor(var)):
        raise TranslationError("whose statistics are computed")
    buffers = _buffers(mean=mean, var=var)
    decay: float | None = round(1 - call.in_training("momentum"), 12)
    if (momentum := call.arguments["momentum"]) < 0:  # `custom_ops` gives this for None
        decay = None
        buffers["count"] = Leaf(np.array(-1 - momentum, np.float32), (id(mean),), (), "buffers")
    with origin(in_inference=not call.trains):
        builder = partial(batch_norm, decay=decay)
        return _normalize(call, builder, with_batch_on(0, x), [1], **buffers)


@rule("singular_value")
def _singular_value(call: Call, matrix: Value, left: Value, right: Value) -> Proxy:
    layer = singular_value(call.arguments["iterations"], call.arguments["eps"])
    with origin(in_inference=not call.trains):
        node = call.apply(layer, _buffers(left=left, right=right), as_proxy(matrix).to_node())
    return call.result(node)
