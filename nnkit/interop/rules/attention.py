"""`nn.MultiheadAttention` and `scaled_dot_product_attention`."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nnkit.graph.nodes import Node
from nnkit.interop.dataflow import operator_name
from nnkit.interop.marks import Leaf, UnsupportedError, helping
from nnkit.interop.operations import FLOAT, dot_product_attention
from nnkit.interop.rules.calls import Call, Value, leaf_of, rule, with_batch_on
from nnkit.interop.rules.elementwise import apply, dtype_of
from nnkit.interop.rules.linear import projected
from nnkit.interop.rules.shapes import expanded
from nnkit.interop.tensors import Tensor, array_of, as_tensor, computed
from nnkit.interop.torch_api import FxNode
from nnkit.layers.attention import attention
from nnkit.layers.dropout import dropout
from nnkit.layers.softmax import softmax

_PARTS = ("query", "key", "value", "output")
_BY_POSITION = (0, 2, 1, 3)  # PyTorch has the heads before the positions
_BATCH_FIRST = (1, 0, 2)
_FOUR_AXES = (0, 1, 2, 3)


def _fixed_as_bools(mask: Value) -> Value:
    """A fixed mask of zeros and minus infinities as True for keep."""
    if mask is None or isinstance(mask, Tensor):
        return mask
    array = array_of(mask)
    is_plain = array.dtype.kind == "f" and np.isin(array, (0, -np.inf)).all()
    return array == 0 if is_plain else array


def _is_causal(mask: Value, queries: int, keys: int) -> bool:
    if not isinstance(mask, np.ndarray) or mask.dtype != bool or queries != keys:
        return False
    return mask.shape[-2:] == (keys, keys) and bool((mask == np.tri(keys, dtype=bool)).all())


def _hiding(
    masks: Sequence[Value], causal: bool, queries: int, keys: int
) -> tuple[bool, dict[str, Node]]:
    """The option `causal`, and the arguments `mask` and `bias`, for masks that broadcast."""
    masks = [_fixed_as_bools(mask) for mask in masks if mask is not None]
    if causal:
        masks.append(np.tri(queries, keys, dtype=bool))
    rest = [mask for mask in masks if not _is_causal(mask, queries, keys)]
    joined: dict[str, Tensor] = {}
    with helping():
        for mask in rest:
            name, join = ("bias", "add") if dtype_of(mask) == FLOAT else ("mask", "bitwise_and")
            mask = as_tensor(mask, order=_FOUR_AXES)
            joined[name] = apply(join, joined[name], mask) if name in joined else mask
        return len(rest) < len(masks), {name: mask.plain() for name, mask in joined.items()}


def _with_four_axes(call: Call, value: Value, leading: Sequence[int]) -> Tensor:
    """As `(batch, heads, rows, columns)`, where `leading` are the query's axes before its rows."""
    shape = (1,) * (len(leading) + 2 - len(value.shape)) + tuple(value.shape)
    if len(leading) == 2:
        return expanded(call, value, (leading[0], *shape[1:]))
    x = expanded(call, value, (*leading, *shape[-2:]))
    return x.reshaped((math.prod(leading[:1]), math.prod(leading[1:]), *shape[-2:]))


@rule("scaled_dot_product_attention")
def _dot_product(
    call: Call,
    query: Value,
    key: Value,
    value: Value,
    mask: Value,
    rate: float,
    causal: bool,
    scale: float | None = None,
) -> Tensor:
    if rate:
        raise UnsupportedError("that drops weights in eval mode too")
    leading = call.shape[:-2]
    with helping():
        parts = [_with_four_axes(call, part, leading) for part in (query, key, value)]
        parts[0] = expanded(
            call, parts[0], (*parts[0].shape[:1], math.prod(leading[1:]), *parts[0].shape[2:])
        )
        if mask is not None and len(leading) != 2 and len(mask.shape) > 2:
            mask = _with_four_axes(call, mask, leading)
    causal, hiding = _hiding([mask], causal, query.shape[-2], key.shape[-2])
    layer = dot_product_attention(causal=causal, scale=scale, dropout=call.rate("dropout_p", 0))
    node = layer(*(part.ordered(_BY_POSITION) for part in parts), **hiding)
    with helping():
        mixed = Tensor(node, _BY_POSITION, (*parts[0].shape[:3], value.shape[-1]), FLOAT)
        return mixed.reshaped(call.shape)


def _kept(call: Call, node: FxNode | None) -> Value:
    """A mask of `nn.MultiheadAttention`, where True hides, or which it has made additive."""
    if node is None:
        return None
    is_filled = node.op == "call_function" and operator_name(node) == "masked_fill_"
    if is_filled and node.args[2] == -math.inf and node.args[0].op == "call_function":
        node = node.args[1] if operator_name(node.args[0]) == "zeros_like" else node
    mask = call.values[node]
    if dtype_of(mask) != "bool":
        return mask
    return apply("bitwise_not", mask) if isinstance(mask, Tensor) else ~mask


def _thirds(leaf: Leaf) -> list[Leaf]:
    thirds = np.split(leaf.value, 3, axis=-1)
    return [leaf.reformed(part, third) for part, third in zip(_PARTS, thirds, strict=False)]


def _projections(
    weights: Sequence[Value], in_bias: Value, out_bias: Value
) -> list[dict[str, Leaf]]:
    """The kernel and the bias of each part."""
    given = [leaf_of(weight, (1, 0)) for weight in weights]
    given += [leaf_of(bias) for bias in (in_bias, out_bias) if bias is not None]
    leaves = [leaf for leaf in given if leaf]
    if len(leaves) < len(given) or (in_bias is None) != (out_bias is None):
        raise UnsupportedError("whose weights are computed, or that has one bias of two")
    kernels = leaves[: len(weights)]
    kernels = [*_thirds(kernels[0]), kernels[1]] if len(kernels) == 2 else kernels
    if in_bias is None:
        return [{"kernel": kernel} for kernel in kernels]
    biases = [*_thirds(leaves[-2]), leaves[-1]]
    return [{"kernel": kernel, "bias": bias} for kernel, bias in zip(kernels, biases, strict=True)]


def _mixing_weights(query: Tensor, key: Tensor, causal: bool, hiding: dict[str, Node]) -> Tensor:
    """Of heads that are `(time, batch, heads, head size)`."""
    queries, batch, heads, size = query.shape
    node = computed("einsum", query.plain(), key.plain(), equation="qbhd,kbhd->bhqk")
    scores = Tensor(node, _FOUR_AXES, (batch, heads, queries, key.shape[0]), FLOAT)
    scores = apply("multiply", scores, size**-0.5)
    if causal:
        scores = apply("where", np.tri(queries, dtype=bool), scores, -math.inf)
    node = computed("add", scores.node, hiding["bias"]) if "bias" in hiding else scores.node
    return scores.holding(softmax()(node, where=hiding.get("mask")))


def _in_parts(
    call: Call,
    inputs: Sequence[Tensor],
    projections: Sequence[dict[str, Leaf]],
    heads: int,
    options: dict[str, Any],
    hiding: dict[str, Node],
) -> list[Tensor | None]:
    """With dense layers, where keys and values come from two tensors."""
    split = []
    for x, leaves, name in zip(inputs, projections, _PARTS, strict=False):
        y = projected(call, x, leaves, name)
        split.append(y.reshaped((*y.shape[:2], heads, y.shape[2] // heads)))
    query, key, value = split
    weights = None
    if call.needs(1):
        weights = _mixing_weights(query, key, options["causal"], hiding)
        if options["dropout"]:
            weights = weights.holding(dropout(options["dropout"])(weights.node))
        node = computed("einsum", weights.node, value.plain(), equation="bhqk,kbhd->bqhd")
    else:
        node = dot_product_attention(**options)(*(x.ordered((1, 0, 2, 3)) for x in split), **hiding)
    mixed = Tensor(node, (1, 0, 2, 3), query.shape, FLOAT).reshaped(call.shape)
    return [projected(call, mixed, projections[3], _PARTS[3]), weights]


@rule("multi_head_attention")
def _multi_head(
    call: Call,
    query: Value,
    key: Value,
    value: Value,
    heads: int,
    weights: Sequence[Value],
    in_bias: Value,
    out_bias: Value,
    causal: bool = False,
    dropout_p: float = 0.0,
) -> list[Tensor | None]:
    inputs = [with_batch_on(1, x) for x in (query, key, value)]
    queries, batch, _ = query.shape
    keys = key.shape[0]
    with helping():
        padding, mask = (_kept(call, node) for node in call.node.args[7:9])
        if padding is not None:
            padding = as_tensor(padding).reshaped((batch, 1, 1, keys))
        if mask is not None and len(mask.shape) == 3:
            mask = as_tensor(mask).reshaped((batch, heads, queries, keys))
    causal, hiding = _hiding([padding, None if causal else mask], causal, queries, keys)
    options: dict[str, Any] = {"causal": causal, "dropout": call.rate("dropout_p", dropout_p)}
    projections = _projections(weights, in_bias, out_bias)
    if key is not value or call.needs(1):
        return _in_parts(call, inputs, projections, heads, options, hiding)
    leaves = {
        f"{part}_{name}": leaf
        for part, projection in zip(_PARTS, projections, strict=True)
        for name, leaf in projection.items()
    }
    if key is not query:
        hiding["context"] = inputs[1].ordered(_BATCH_FIRST)
    layer = attention(heads, use_bias=in_bias is not None, **options)
    node = call.weighted(layer, leaves, inputs[0].ordered(_BATCH_FIRST), **hiding)
    return [call.result(node, _BATCH_FIRST), None]
