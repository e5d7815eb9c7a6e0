"""Rules for operators along axes: sums, extremes and sorting."""

import math

from nnkit.graph.nodes import Node
from nnkit.interop.fx_nodes import TranslationError, is_batched
from nnkit.interop.operations import FLOAT
from nnkit.interop.proxies import Ints, Proxy, Value, elementwise, op
from nnkit.interop.rules.call import Call, rule
from nnkit.interop.rules.shapes import slice_axis
from nnkit.layers import reductions
from nnkit.layers.shapes import stop_gradient

Axes = int | Ints | None

_LAYERS = {"sum": reductions.sum, "mean": reductions.mean, "amax": reductions.max}
_FUNCTIONS = {"amax": "max", "amin": "min"}


def _axes(x: Proxy, axes: Axes) -> list[int]:
    listed = [axes] if isinstance(axes, int) else axes or range(x.ndim)
    return sorted(axis % x.ndim for axis in listed) if x.ndim else []


def _node_axes(x: Proxy, axes: Axes) -> tuple[int, ...]:
    return tuple(sorted(map(x.node_axis, _axes(x, axes))))


def _reduced(x: Proxy, node: Node, axes: Axes, keep: bool, dtype: str | None = None) -> Proxy:
    """The proxy of a `node` that holds `x` reduced over `axes`."""
    gone = _axes(x, axes)
    kept = [axis for axis in range(x.ndim) if keep or axis not in gone]
    order = tuple(kept.index(axis) for axis in x.order if axis in kept)
    shape = tuple(1 if axis in gone else x.shape[axis] for axis in kept)
    return Proxy(node, order, shape, dtype or x.dtype)


def reduce(name: str, x: Proxy, axes: Axes, keep: bool) -> Proxy:
    if name in _LAYERS and x.dtype == FLOAT:
        node = _LAYERS[name](_node_axes(x, axes), keepdims=keep)(x.node)
    else:
        node = op(_FUNCTIONS.get(name, name), x.node, axis=_node_axes(x, axes), keepdims=keep)
    return _reduced(x, node, axes, keep)


@rule("sum mean amax amin prod all any logsumexp")
def _reduce(call: Call, x: Proxy, dim: Axes = None, keepdim: bool = False) -> Proxy:
    return reduce(call.name, x.cast(call.dtype), dim, keepdim)


def variance(x: Proxy, axes: Axes, keep: bool, correction: float) -> Proxy:
    centered = elementwise("subtract", x, reduce("mean", x, axes, keep=True))
    biased = reduce("mean", elementwise("multiply", centered, centered), axes, keep)
    count = math.prod(x.shape[axis] for axis in _axes(x, axes))
    if correction and (is_batched(count) or count <= correction):
        raise TranslationError("with a correction, over the batch or over one value")
    return elementwise("multiply", biased, count / (count - correction)) if correction else biased


@rule("var std var_mean std_mean")
def _spread(call: Call, x: Proxy, dim: Axes = None, keepdim: bool = False) -> Value:
    if (correction := call.arguments.get("correction")) is None:
        correction = int(call.arguments.get("unbiased", True))
    if call.name.startswith("var"):
        spread = variance(x, dim, keepdim, correction)
    elif correction == int(correction):
        layer = reductions.std(_node_axes(x, dim), ddof=int(correction), keepdims=keepdim)
        spread = _reduced(x, layer(x.node), dim, keepdim)
    else:
        raise TranslationError
    return [spread, reduce("mean", x, dim, keepdim)] if call.name.endswith("mean") else spread


@rule("linalg_vector_norm")
def _norm(call: Call, x: Proxy, order: float, dim: Axes = None, keepdim: bool = False) -> Proxy:
    if not 0 < order < math.inf:
        raise TranslationError
    node = op("norm", x.node, order=order, axis=_node_axes(x, dim), keepdims=keepdim)
    return _reduced(x, node, dim, keepdim)


@rule("argmax argmin")
def _arg_extreme(call: Call, x: Proxy, dim: int | None = None, keepdim: bool = False) -> Proxy:
    if dim is None:
        raise TranslationError("over all axes")
    node = op(call.name, x.node, axis=x.node_axis(dim), keepdims=keepdim)
    return _reduced(x, node, dim, keepdim, "int32")


def _values_and_indices(x: Proxy, indices: Proxy, axis: int) -> list[Proxy]:
    node = op("take_along_axis", x.node, indices.to_node(x.order), axis=x.node_axis(axis))
    return [Proxy(node, x.order, indices.shape, x.dtype), indices]


@rule("max min")
def _extreme(call: Call, x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    """Along an axis, the first of equal values gets the gradient."""
    if "other" in call.arguments:
        return elementwise(f"{call.name}imum", x, call.arguments["other"], dtype=call.dtype)
    if dim is None:
        return reduce(f"a{call.name}", x, None, keep=False)
    node = op(f"arg{call.name}", x.node, axis=x.node_axis(dim), keepdims=True)
    pair = _values_and_indices(x, _reduced(x, node, dim, True, "int32"), dim)
    return [part.auxiliary_reshape(call.shape) for part in pair]


@rule("cumsum cumprod")
def _cumulative(call: Call, x: Proxy, axis: int) -> Proxy:
    x = x.cast(call.dtype)
    return x.with_node(op(call.name, x.node, axis=x.node_axis(axis)))


@rule("sort argsort topk")
def _sort(call: Call, x: Proxy, k: int | None = None, dim: int = -1) -> Value:
    descending = call.arguments["largest" if call.name == "topk" else "descending"]
    node = op("argsort", stop_gradient()(x.node), axis=x.node_axis(dim), descending=descending)
    indices = slice_axis(Proxy(node, x.order, x.shape, "int32"), dim, slice(k))
    return indices if call.name == "argsort" else _values_and_indices(x, indices, dim)
