"""Normalizations. A layer holds the scale and the shift where they are parameters."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from nnkit.graph.nodes import Layer
from nnkit.interop.marks import Leaf, UnsupportedError, marked
from nnkit.interop.rules.calls import Call, Value, channels_last, leaf_of, rule, with_batch_on
from nnkit.interop.rules.elementwise import affine, apply
from nnkit.interop.rules.reductions import reduce, variance
from nnkit.interop.tensors import Order, Tensor, as_tensor, to_numpy
from nnkit.interop.torch_api import torch
from nnkit.interop.training_layers import singular_value
from nnkit.layers.normalization import batch_norm, group_norm, instance_norm, layer_norm, rms_norm

_LEAST_EPSILON = 1e-30  # for PyTorch's 0


def _normalized(
    call: Call,
    maker: Callable[..., Layer],
    x: Tensor,
    order: Order,
    affine_parts: Mapping[str, Value],
    epsilon: float,
    trailing: int,
    statistics: Mapping[str, Leaf] | None = None,
) -> Tensor:
    candidates = {name: leaf_of(value) for name, value in affine_parts.items()}
    leaves = {name: leaf for name, leaf in candidates.items() if leaf and call.can_hold(leaf)}
    if affine_parts["scale"] is not None and "scale" not in leaves:
        leaves = {}  # the shift must come after the scale
    uses = {f"use_{name}": name in leaves for name in affine_parts}
    layer = maker(epsilon=max(epsilon, _LEAST_EPSILON), **uses)
    node = call.weighted(layer, {**leaves, **(statistics or {})}, x.ordered(order))
    rest = {name: value for name, value in affine_parts.items() if name not in leaves}
    return affine(call.result(node, order), rest.get("scale"), rest.get("bias"), trailing)


def _over_last(
    call: Call, maker: Callable[..., Layer], value: Value, count: int, eps: float, **parts: Value
) -> Tensor:
    x = as_tensor(value)
    axes = tuple(range(-count, 0))
    maker = partial(maker, axis=axes if count > 1 else -1)
    return _normalized(call, maker, x, x.ending_in(*axes), parts, eps, 0)


@rule("layer_norm")
def _layer_norm(
    call: Call, x: Value, shape: Sequence[int], scale: Value, bias: Value, eps: float
) -> Tensor:
    return _over_last(call, layer_norm, x, len(shape), eps, scale=scale, bias=bias)


@rule("rms_norm")
def _rms_norm(
    call: Call, x: Value, shape: Sequence[int], scale: Value, eps: float | None
) -> Tensor:
    eps = float(np.finfo(np.float32).eps) if eps is None else eps
    return _over_last(call, rms_norm, x, len(shape), eps, scale=scale)


def _by_channel(
    call: Call,
    maker: Callable[..., Layer],
    x: Tensor,
    scale: Value,
    bias: Value,
    eps: float,
    statistics: Mapping[str, Leaf] | None = None,
) -> Tensor:
    parts = {"scale": scale, "bias": bias}
    return _normalized(call, maker, x, channels_last(x.ndim), parts, eps, x.ndim - 2, statistics)


@rule("group_norm")
def _group_norm(call: Call, x: Value, groups: int, scale: Value, bias: Value, eps: float) -> Tensor:
    return _by_channel(call, partial(group_norm, groups), with_batch_on(0, x), scale, bias, eps)


@rule("instance_norm")
def _instance_norm(
    call: Call, x: Value, scale: Value, bias: Value, use_input_stats: bool = True, eps: float = 0
) -> Tensor:
    if not use_input_stats:
        raise UnsupportedError("with track_running_stats=True")
    return _by_channel(call, instance_norm, with_batch_on(0, x), scale, bias, eps)


def _buffers(**vectors: Value) -> dict[str, Leaf]:
    return {name: Leaf(to_numpy(x), id(x), (0,), "buffers") for name, x in vectors.items()}


@rule("batch_norm")
def _batch_norm(
    call: Call,
    value: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    var: Value,
    by_batch: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    x = as_tensor(value)
    if by_batch:  # in eval mode too, so it keeps no statistics
        axes = [axis for axis in range(x.ndim) if axis != 1]
        centered = apply("subtract", x, reduce("mean", x, axes, keep=True))
        gain = apply("rsqrt", apply("add", variance(x, axes, True, 0), eps))
        return affine(apply("multiply", centered, gain), scale, bias, x.ndim - 2)
    if not (torch.is_tensor(mean) and torch.is_tensor(var)):
        raise UnsupportedError("whose statistics are computed")
    statistics = _buffers(mean=mean, var=var)
    decay: float | None = round(1 - (call.training or {}).get("momentum", momentum), 12)
    if momentum < 0:  # the stand-in for None
        decay = None
        statistics["count"] = Leaf(np.array(-1 - momentum, np.float32), (id(mean),), (), "buffers")
    maker = partial(batch_norm, decay=decay)
    with marked(in_inference=not call.is_on):
        return _by_channel(call, maker, with_batch_on(0, x), scale, bias, eps, statistics)


@rule("singular_value")
def _singular_value(
    call: Call, matrix: Value, left: Value, right: Value, iterations: int, eps: float
) -> Tensor:
    vectors = _buffers(left=left, right=right)
    with marked(in_inference=not call.is_on):
        layer = singular_value(iterations, eps)
        return call.result(call.weighted(layer, vectors, as_tensor(matrix).plain()))
