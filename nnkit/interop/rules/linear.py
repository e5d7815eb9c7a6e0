"""Products, convolutions and embeddings. With a parameter as its weight, each becomes a layer."""

import math
from collections.abc import Sequence

from nnkit.interop.marks import Leaf, UnsupportedError, helping
from nnkit.interop.operations import FLOAT
from nnkit.interop.rules.calls import Call, Value, channels_last, leaf_of, rule, with_batch_on
from nnkit.interop.rules.elementwise import affine, apply, scaled
from nnkit.interop.rules.shapes import indexed
from nnkit.interop.tensors import Tensor, as_tensor, computed
from nnkit.layers.arithmetic import matmul
from nnkit.layers.convolution import conv, conv_transpose
from nnkit.layers.linear import bilinear, dense, embedding
from nnkit.layers.shapes import stop_gradient


def _leaves(kernel: Leaf, bias: Value, units: int) -> dict[str, Leaf]:
    """With the bias, if a layer can hold that too."""
    leaf = leaf_of(bias)
    return {"kernel": kernel} | ({"bias": leaf} if leaf and bias.shape == (units,) else {})


def projected(call: Call, x: Tensor, leaves: dict[str, Leaf], name: str | None = None) -> Tensor:
    """`x` through a dense layer with these leaves."""
    units = leaves["kernel"].value.shape[1]
    shape = (*x.shape[:-1], units)
    if x.unshaped is not None and x.ndim == 2 and x.unshaped.shape[-1:] == x.shape[-1:]:
        x = x.unshaped  # its rows were merged only for this product
    order = x.ending_in(-1)
    layer = dense(units, use_bias="bias" in leaves, name=name)
    node = call.weighted(layer, leaves, x.ordered(order))
    with helping():
        return Tensor(node, order, (*x.shape[:-1], units), FLOAT).reshaped(shape)


def product(call: Call, left: Value, right: Value, bias: Value = None) -> Tensor:
    """`left @ right + bias`."""
    if call.dtype != FLOAT:
        raise UnsupportedError("of integers")
    kernel = leaf_of(right)
    if kernel and right.ndim == 2 and call.can_hold(kernel):
        leaves = _leaves(kernel, bias, right.shape[1])
        return affine(
            projected(call, as_tensor(left), leaves), None, None if "bias" in leaves else bias
        )
    a = as_tensor(left)
    b = as_tensor(right)
    if min(a.ndim, b.ndim) > 1:
        plain = tuple(range(max(a.ndim, b.ndim)))
        a = as_tensor(a, order=plain)
        b = as_tensor(b, order=plain)
    return affine(call.result(matmul(a.plain(), b.plain())), None, bias)


@rule("linear")
def _linear(call: Call, x: Value, weight: Value, bias: Value) -> Tensor:
    matrix = as_tensor(weight)
    return product(call, x, matrix.permuted(range(matrix.ndim)[::-1]), bias)


@rule("matmul mm bmm mv dot")
def _matmul(call: Call, left: Value, right: Value) -> Tensor:
    return product(call, left, right)


@rule("addmm baddbmm")
def _add_product(
    call: Call, bias: Value, left: Value, right: Value, beta: float = 1, alpha: float = 1
) -> Tensor:
    if beta == alpha == 1:
        return product(call, left, right, bias)
    result = scaled(product(call, left, right), alpha)
    return apply("add", result, scaled(bias, beta)) if beta else result


@rule("einsum")
def _einsum(call: Call, equation: str, operands: Sequence[Value]) -> Tensor:
    nodes = [as_tensor(operand, call.dtype).plain() for operand in operands]
    return call.result(computed("einsum", *nodes, equation=equation.replace(" ", "")))


@rule("bilinear")
def _bilinear(call: Call, left: Value, right: Value, weight: Value, bias: Value) -> Tensor:
    kernel = leaf_of(weight, (1, 2, 0))
    if not (kernel and call.can_hold(kernel)):
        raise UnsupportedError("whose weight is computed")
    leaves = _leaves(kernel, bias, weight.shape[0])
    layer = bilinear(weight.shape[0], use_bias="bias" in leaves)
    node = call.weighted(layer, leaves, as_tensor(left).plain(), as_tensor(right).plain())
    return affine(call.result(node), None, None if "bias" in leaves else bias)


@rule("embedding")
def _embedding(
    call: Call, weight: Value, value: Value, padding_id: int, scale_grad_by_freq: bool = False
) -> Tensor:
    ids = as_tensor(value)
    rows = _rows(call, weight, ids, padding_id)
    if not scale_grad_by_freq:
        return rows
    with helping():
        order = (*ids.order, ids.ndim)
        nodes = rows.ordered(order), ids.node
        node = computed("scale_gradient_by_frequency", *nodes, size=weight.shape[0])
    return call.result(node, order)


def _rows(call: Call, weight: Value, ids: Tensor, padding_id: int) -> Tensor:
    table = leaf_of(weight)
    if table and call.can_hold(table):
        layer = embedding(*weight.shape, padding_id=None if padding_id < 0 else padding_id)
        return call.result(call.weighted(layer, {"table": table}, ids.node), (*ids.order, ids.ndim))
    rows = indexed(call, weight, [ids])
    if padding_id < 0:
        return rows
    is_padding = apply("equal", ids.reshaped((*ids.shape, 1)), padding_id, gives="bool")
    return apply("where", is_padding, rows.holding(stop_gradient()(rows.node)), rows)


def per_axis(sizes: Sequence[int], rank: int) -> tuple[int, ...]:
    return tuple(sizes) * (rank // len(sizes))


def _transposed_kernel(weight: Tensor, groups: int) -> Tensor:
    """`(in, out / groups, *size)` as `(out, in / groups, *size)`, the form of a convolution's."""
    inputs, outputs, *size = weight.shape
    if groups == 1:
        return weight.permuted((1, 0, *range(2, weight.ndim)))
    apart = weight.reshaped((groups, inputs // groups, outputs, *size))
    swapped = apart.permuted((0, 2, 1, *range(3, apart.ndim)))
    return swapped.reshaped((groups * outputs, inputs // groups, *size))


def _grouped_leaf(weight: Value, groups: int) -> Leaf | None:
    """`_transposed_kernel` of a parameter, with its axes in a layer's order."""
    if (leaf := leaf_of(weight)) is None:
        return None
    inputs, outputs, *size = weight.shape
    apart = leaf.value.reshape(groups, inputs // groups, outputs, math.prod(size))
    kernel = apart.transpose(3, 1, 0, 2).reshape(*size, inputs // groups, groups * outputs)
    return leaf.reformed(f"transposed in {groups} groups", kernel)


@rule("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution")
def _convolution(
    call: Call,
    value: Value,
    weight: Value,
    bias: Value,
    stride: Sequence[int],
    padding: Sequence[int] | str,
    dilation: Sequence[int] = (1,),
    groups: int = 1,
    output_padding: Sequence[int] = (0,),
    transposed: bool = False,
) -> Tensor:
    rank = len(weight.shape) - 2
    order = channels_last(rank + 2)
    x = with_batch_on(0, value, rank + 2).ordered(order)
    window = {
        "strides": per_axis(stride, rank),
        "padding": padding if isinstance(padding, str) else per_axis(padding, rank),
        "dilation": per_axis(dilation, rank),
        "groups": groups,
    }
    axes = (*range(2, rank + 2), 1, 0)
    kernel = as_tensor(weight)
    leaf = leaf_of(kernel, axes)
    if transposed := transposed or "transpose" in call.name:
        window["output_padding"] = per_axis(output_padding, rank)
        kernel = _transposed_kernel(kernel, groups)
        leaf = leaf_of(kernel, axes) or _grouped_leaf(weight, groups)
    if leaf and call.can_hold(leaf):
        leaves = _leaves(leaf, bias, kernel.shape[0])
        maker = conv_transpose if transposed else conv
        layer = maker(kernel.shape[0], kernel.shape[2:], use_bias="bias" in leaves, **window)  # type: ignore[arg-type]
        node = call.weighted(layer, leaves, x)
        bias = None if "bias" in leaves else bias
    else:
        function = "conv_transpose" if transposed else "conv"
        node = computed(function, x, kernel.ordered(axes), **window)
    return affine(call.result(node, order), None, bias, rank)
