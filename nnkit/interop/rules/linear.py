"""Rules for products, convolutions and embeddings. Each is a layer if its weight is a parameter."""

from collections.abc import Sequence

from nnkit.interop.assembly import Leaf, auxiliary
from nnkit.interop.fx_nodes import TranslationError
from nnkit.interop.operations import FLOAT
from nnkit.interop.proxies import Proxy, Value, as_leaf, as_proxy, elementwise, op
from nnkit.interop.rules.arithmetic import scaled
from nnkit.interop.rules.call import Call, rule, with_batch_on
from nnkit.interop.rules.shapes import take
from nnkit.layers.arithmetic import matmul
from nnkit.layers.convolution import conv, conv_transpose
from nnkit.layers.linear import bilinear, dense, embedding
from nnkit.layers.shapes import stop_gradient


def _leaves(kernel: Leaf, bias: Value, units: int) -> tuple[dict[str, Leaf], Value]:
    """A layer's leaves, and the bias if the layer cannot hold it and it is still to be added."""
    if (leaf := as_leaf(bias)) and bias.shape == (units,):
        return {"kernel": kernel, "bias": leaf}, None
    return {"kernel": kernel}, bias


def project(call: Call, x: Proxy, leaves: dict[str, Leaf], name: str | None = None) -> Proxy:
    """`x` through a dense layer with these leaves."""
    units = leaves["kernel"].value.shape[1]
    shape = (*x.shape[:-1], units)
    if x.before_reshape and x.ndim == 2 and x.before_reshape.shape[-1:] == x.shape[-1:]:
        x = x.before_reshape  # its rows were merged only for this product
    order = x.ending_in(-1)
    node = call.apply(dense(units, use_bias="bias" in leaves, name=name), leaves, x.to_node(order))
    return Proxy(node, order, (*x.shape[:-1], units), FLOAT).auxiliary_reshape(shape)


@rule("matmul mm bmm mv dot")
def _product(call: Call, left: Value, right: Value, bias: Value = None) -> Proxy:
    """`left @ right + bias`."""
    if call.dtype != FLOAT:
        raise TranslationError("of integers")
    if right.ndim == 2 and (kernel := call.holdable(as_leaf(right))):
        leaves, bias = _leaves(kernel, bias, right.shape[1])
        return project(call, as_proxy(left), leaves).affine(shift=bias)
    a, b = as_proxy(left), as_proxy(right)
    if min(a.ndim, b.ndim) > 1:
        a, b = (as_proxy(x, order=tuple(range(max(a.ndim, b.ndim)))) for x in (a, b))
    return call.result(matmul(a.to_node(), b.to_node())).affine(shift=bias)


@rule("linear")
def _linear(call: Call, x: Value, weight: Value, bias: Value) -> Proxy:
    matrix = as_proxy(weight)
    return _product(call, x, matrix.permute(range(matrix.ndim)[::-1]), bias)


@rule("addmm baddbmm")
def _add_product(call: Call, bias: Value, left: Value, right: Value) -> Proxy:
    beta, alpha = call.arguments["beta"], call.arguments["alpha"]
    if beta == alpha == 1:
        return _product(call, left, right, bias)
    result = scaled(_product(call, left, right), alpha)
    return elementwise("add", result, scaled(bias, beta)) if beta else result


@rule("einsum")
def _einsum(call: Call, equation: str, operands: Sequence[Value]) -> Proxy:
    nodes = [as_proxy(operand, call.dtype).to_node() for operand in operands]
    return call.result(op("einsum", *nodes, equation=equation.replace(" ", "")))


@rule("bilinear")
def _bilinear(call: Call, left: Value, right: Value, weight: Value, bias: Value) -> Proxy:
    if not (kernel := call.holdable(as_leaf(weight, (1, 2, 0)))):
        raise TranslationError("whose weight is computed")
    leaves, bias = _leaves(kernel, bias, weight.shape[0])
    layer = bilinear(weight.shape[0], use_bias="bias" in leaves)
    node = call.apply(layer, leaves, as_proxy(left).to_node(), as_proxy(right).to_node())
    return call.result(node).affine(shift=bias)


@rule("embedding")
def _embedding(call: Call, weight: Value, value: Value, padding_id: int) -> Proxy:
    ids = as_proxy(value)
    order = (*ids.order, ids.ndim)
    if table := call.holdable(as_leaf(weight)):
        layer = embedding(*weight.shape, padding_id=None if padding_id < 0 else padding_id)
        rows = call.result(call.apply(layer, {"table": table}, ids.node), order)
    else:
        rows = take(call, weight, [ids])
        if padding_id >= 0:
            is_padding = elementwise("equal", ids.reshape((*ids.shape, 1)), padding_id)
            rows = elementwise("where", is_padding, rows.map(stop_gradient()), rows)
    if not call.arguments["scale_grad_by_freq"]:
        return rows
    with auxiliary():
        nodes = rows.to_node(order), ids.node
        node = op("scale_gradient_by_frequency", *nodes, size=weight.shape[0])
    return call.result(node, order)


def _transposed_kernel(weight: Proxy, groups: int) -> Proxy:
    """`(in, out / groups, *size)` as `(out, in / groups, *size)`, the shape of a convolution's."""
    inputs, outputs, *size = weight.shape
    if groups == 1:
        return weight.permute((1, 0, *range(2, weight.ndim)))
    apart = weight.reshape((groups, inputs // groups, outputs, *size))
    swapped = apart.permute((0, 2, 1, *range(3, apart.ndim)))
    return swapped.reshape((groups * outputs, inputs // groups, *size))


def _grouped_leaf(weight: Value, groups: int) -> Leaf | None:
    """`_transposed_kernel` of a parameter, with its axes in a layer's order."""
    if (leaf := as_leaf(weight)) is None:
        return None
    inputs, outputs, *size = weight.shape
    apart = leaf.value.reshape(groups, inputs // groups, outputs, -1)
    kernel = apart.transpose(3, 1, 0, 2).reshape(*size, inputs // groups, groups * outputs)
    return leaf._replace(value=kernel, layout=f"transposed in {groups} groups")


@rule("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution")
def _convolution(call: Call, value: Value, weight: Value, bias: Value, groups: int = 1) -> Proxy:
    rank = weight.ndim - 2
    x = with_batch_on(0, value, rank + 2)
    order, axes = x.channels_last(), (*range(2, rank + 2), 1, 0)
    node = x.to_node(order)
    strides, padding, dilation = call.per_axis("stride padding dilation", rank)
    window = {"strides": strides, "padding": padding, "dilation": dilation, "groups": groups}
    kernel = as_proxy(weight)
    leaf = as_leaf(kernel, axes)
    if transposed := call.arguments.get("transposed") or "transpose" in call.name:
        (window["output_padding"],) = call.per_axis("output_padding", rank)
        kernel = _transposed_kernel(kernel, groups)
        leaf = as_leaf(kernel, axes) or _grouped_leaf(weight, groups)
    if leaf := call.holdable(leaf):
        leaves, bias = _leaves(leaf, bias, kernel.shape[0])
        builder = conv_transpose if transposed else conv
        layer = builder(kernel.shape[0], kernel.shape[2:], use_bias="bias" in leaves, **window)
        node = call.apply(layer, leaves, node)
    else:
        node = op("conv_transpose" if transposed else "conv", node, kernel.to_node(axes), **window)
    return call.result(node, order).affine(shift=bias, trailing=rank)
