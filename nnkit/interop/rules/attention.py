"""Rules for `nn.MultiheadAttention` and `scaled_dot_product_attention`."""

import math
from functools import partial

import numpy as np

from nnkit.graph.nodes import Node
from nnkit.interop.assembly import Leaf, auxiliary
from nnkit.interop.fx_nodes import TranslationError, is_in_place, named_arguments, operator_name
from nnkit.interop.operations import FLOAT, dot_product_attention
from nnkit.interop.proxies import (
    Ints,
    Proxy,
    Value,
    as_array,
    as_leaf,
    as_proxy,
    dtype_of,
    elementwise,
    op,
)
from nnkit.interop.rules.call import Call, rule, with_batch_on
from nnkit.interop.rules.linear import project
from nnkit.interop.rules.shapes import expand
from nnkit.layers.activations import softmax
from nnkit.layers.attention import attention
from nnkit.layers.dropout import dropout

Masks = dict[str, Node]  # the arguments `mask` and `bias` of an attention layer

_PARTS = ("query", "key", "value", "output")
_BY_POSITION = (0, 2, 1, 3)  # PyTorch has the heads before the positions
_BATCH_FIRST = (1, 0, 2)
_FOUR_AXES = (0, 1, 2, 3)


def _as_boolean(mask: Value) -> Value:
    """A constant mask of zeros and minus infinities as True for keep. Any other stays as it is."""
    if mask is None or isinstance(mask, Proxy):
        return mask
    array = as_array(mask)
    is_plain = array.dtype.kind == "f" and np.isin(array, (0, -np.inf)).all()
    return array == 0 if is_plain else array


def _is_causal(mask: Value, queries: int, keys: int) -> bool:
    if not isinstance(mask, np.ndarray) or mask.dtype != bool or queries != keys:
        return False
    return mask.shape[-2:] == (keys, keys) and bool((mask == np.tri(keys, dtype=bool)).all())


def _combine(masks: list[Value], causal: bool, queries: int, keys: int) -> tuple[bool, Masks]:
    """An attention layer's option `causal` and its arguments, for masks that broadcast."""
    masks = [_as_boolean(mask) for mask in masks if mask is not None]
    if causal:
        masks.append(np.tri(queries, keys, dtype=bool))
    rest = [mask for mask in masks if not _is_causal(mask, queries, keys)]
    joined: dict[str, Proxy] = {}
    with auxiliary():
        for mask in rest:
            name, join = ("bias", "add") if dtype_of(mask) == FLOAT else ("mask", "bitwise_and")
            mask = as_proxy(mask, order=_FOUR_AXES)
            joined[name] = elementwise(join, joined[name], mask) if name in joined else mask
        return len(rest) < len(masks), {name: mask.to_node() for name, mask in joined.items()}


def _with_four_axes(call: Call, value: Value, leading: Ints) -> Proxy:
    """As `(batch, heads, rows, columns)`, where `leading` are the query's axes before its rows."""
    shape = (1,) * (len(leading) + 2 - len(value.shape)) + tuple(value.shape)
    if len(leading) == 2:
        return expand(call, value, (leading[0], *shape[1:]))
    x = expand(call, value, (*leading, *shape[-2:]))
    return x.reshape((math.prod(leading[:1]), math.prod(leading[1:]), *shape[-2:]))


@rule("scaled_dot_product_attention")
def _dot_product(call: Call, query: Value, key: Value, value: Value, mask: Value) -> Proxy:
    if call.arguments["dropout_p"]:
        raise TranslationError("that drops weights in eval mode too")
    leading = call.shape[:-2]
    with auxiliary():
        q, k, v = (_with_four_axes(call, x, leading) for x in (query, key, value))
        q = expand(call, q, (q.shape[0], math.prod(leading[1:]), *q.shape[2:]))
        if mask is not None and len(leading) != 2 and mask.ndim > 2:
            mask = _with_four_axes(call, mask, leading)
    causal, masks = _combine([mask], call.arguments["is_causal"], q.shape[2], k.shape[2])
    scale = call.arguments["scale"]
    layer = dot_product_attention(causal=causal, scale=scale, dropout=call.dropout_rate())
    node = layer(*(x.to_node(_BY_POSITION) for x in (q, k, v)), **masks)
    mixed = Proxy(node, _BY_POSITION, (*q.shape[:3], v.shape[3]), FLOAT)
    return mixed.auxiliary_reshape(call.shape)


def _keep_mask(call: Call, name: str) -> Value:
    """A mask argument of `nn.MultiheadAttention` as True for keep, or as a bias."""
    if (node := named_arguments(call.node)[name]) is None:
        return None
    is_filled = operator_name(node) == "masked_fill" and node.args[2] == -math.inf
    if is_filled and is_in_place(node) and operator_name(node.args[0]) == "zeros_like":
        node = node.args[1]  # the module has turned this boolean mask into a bias
    mask = call.values[node]
    if dtype_of(mask) != "bool":
        return mask
    return elementwise("bitwise_not", mask) if isinstance(mask, Proxy) else ~mask


def _projections(weights: list[Value], biases: list[Value]) -> list[dict[str, Leaf]]:
    """The kernel and the bias of each of `_PARTS`. PyTorch may pack the first three into one."""
    given = {"kernel": [as_leaf(weight, (1, 0)) for weight in weights]}
    if any(bias is not None for bias in biases):
        given["bias"] = [as_leaf(bias) for bias in biases]
    projections: list[dict[str, Leaf]] = [{} for _ in _PARTS]
    for name, optional in given.items():
        if len(leaves := [leaf for leaf in optional if leaf]) < len(optional):
            raise TranslationError("whose weights are computed, or that has one bias of two")
        if len(leaves) == 2:
            thirds = zip(np.split(leaves[0].value, 3, axis=-1), _PARTS, strict=False)
            leaves[:1] = [leaves[0]._replace(value=x, layout=part) for x, part in thirds]
        for projection, leaf in zip(projections, leaves, strict=True):
            projection[name] = leaf
    return projections


def _attention_weights(query: Proxy, key: Proxy, causal: bool, masks: Masks) -> Proxy:
    """The softmax of the scores, for queries and keys of `(time, batch, heads, head size)`."""
    queries, batch, heads, size = query.shape
    node = op("einsum", query.to_node(), key.to_node(), equation="qbhd,kbhd->bhqk")
    scores = Proxy(node, _FOUR_AXES, (batch, heads, queries, key.shape[0]), FLOAT)
    scores = elementwise("multiply", scores, size**-0.5)
    if causal:
        scores = elementwise("where", np.tri(queries, dtype=bool), scores, -math.inf)
    node = op("add", scores.node, masks["bias"]) if "bias" in masks else scores.node
    return scores.with_node(softmax()(node, where=masks.get("mask")))


@rule("multi_head_attention")
def _multi_head(call: Call, query: Value, key: Value, value: Value, heads: int) -> Value:
    """One `attention` layer if it can be, and otherwise dense layers around the attention itself."""
    inputs = [with_batch_on(1, x) for x in (query, key, value)]
    (queries, batch, _), keys, causal = query.shape, key.shape[0], call.arguments["causal"]
    with auxiliary():
        padding, mask = _keep_mask(call, "padding"), _keep_mask(call, "mask")
        if padding is not None:
            padding = as_proxy(padding).reshape((batch, 1, 1, keys))
        if mask is not None and mask.ndim == 3:
            mask = as_proxy(mask).reshape((batch, heads, queries, keys))
    causal, masks = _combine([padding, None if causal else mask], causal, queries, keys)
    projections = _projections(call.arguments["weights"], call.arguments["biases"])
    rate = call.dropout_rate()

    if key is value and not call.is_used(1):
        parts = zip(_PARTS, projections, strict=True)
        leaves = {f"{part}_{name}": leaf for part, own in parts for name, leaf in own.items()}
        context = {} if key is query else {"context": inputs[1].to_node(_BATCH_FIRST)}
        layer = attention(heads, use_bias="query_bias" in leaves, causal=causal, dropout=rate)
        node = call.apply(layer, leaves, inputs[0].to_node(_BATCH_FIRST), **masks, **context)
        return [call.result(node, _BATCH_FIRST), None]

    projected = map(partial(project, call), inputs, projections, _PARTS)
    q, k, v = (x.reshape((*x.shape[:2], heads, x.shape[2] // heads)) for x in projected)
    order, weights = (*_BATCH_FIRST, 3), None
    if call.is_used(1):
        weights = _attention_weights(q, k, causal, masks)
        weights = weights.map(dropout(rate)) if rate else weights
        node = op("einsum", weights.node, v.to_node(), equation="bhqk,kbhd->bqhd")
    else:
        layer = dot_product_attention(causal=causal, dropout=rate)
        node = layer(*(x.to_node(order) for x in (q, k, v)), **masks)
    mixed = Proxy(node, order, q.shape, FLOAT).reshape(call.shape)
    return [project(call, mixed, projections[3], _PARTS[3]), weights]
