"""Operations along axes: sums, extremes and sorting."""

import math
from collections.abc import Sequence

from nnkit.graph.nodes import Node
from nnkit.interop.marks import UnsupportedError, helping
from nnkit.interop.operations import FLOAT
from nnkit.interop.rules.calls import Call, Value, rule
from nnkit.interop.rules.elementwise import apply
from nnkit.interop.rules.shapes import sliced
from nnkit.interop.tensors import Tensor, computed, is_batched
from nnkit.layers import reductions
from nnkit.layers.shapes import stop_gradient

Axes = int | Sequence[int] | None

_LAYERS = {"sum": reductions.sum, "mean": reductions.mean, "amax": reductions.max}
_FUNCTIONS = {"amax": "max", "amin": "min"}


def _axes(x: Tensor, axes: Axes) -> list[int]:
    listed = [axes] if isinstance(axes, int) else axes or range(x.ndim)
    return sorted(axis % x.ndim for axis in listed) if x.ndim else []


def _places(x: Tensor, axes: Axes) -> tuple[int, ...]:
    return tuple(sorted(map(x.place, _axes(x, axes))))


def _reduced(x: Tensor, node: Node, axes: Axes, keep: bool, dtype: str | None = None) -> Tensor:
    """The tensor of a node that is `x`'s, reduced over `axes`."""
    gone = _axes(x, axes)
    kept = [axis for axis in range(x.ndim) if keep or axis not in gone]
    order = tuple(kept.index(axis) for axis in x.order if axis in kept)
    shape = tuple(1 if axis in gone else x.shape[axis] for axis in kept)
    return Tensor(node, order, shape, dtype or x.dtype)


def reduce(name: str, x: Tensor, axes: Axes, keep: bool) -> Tensor:
    if name in _LAYERS and x.dtype == FLOAT:
        node = _LAYERS[name](_places(x, axes), keepdims=keep)(x.node)
    else:
        node = computed(_FUNCTIONS.get(name, name), x.node, axis=_places(x, axes), keepdims=keep)
    return _reduced(x, node, axes, keep)


@rule("sum mean amax amin prod all any logsumexp")
def _reduce(call: Call, x: Tensor, dim: Axes = None, keepdim: bool = False) -> Tensor:
    return reduce(call.name, x.cast(call.dtype), dim, keepdim)


def variance(x: Tensor, axes: Axes, keep: bool, correction: float) -> Tensor:
    centered = apply("subtract", x, reduce("mean", x, axes, keep=True))
    biased = reduce("mean", apply("multiply", centered, centered), axes, keep)
    count = math.prod(x.shape[axis] for axis in _axes(x, axes))
    if correction and (is_batched(count) or count <= correction):
        raise UnsupportedError("with a correction, over the batch or over one value")
    return apply("multiply", biased, count / (count - correction)) if correction else biased


@rule("var std var_mean std_mean")
def _spread(
    call: Call,
    x: Tensor,
    dim: Axes = None,
    unbiased: bool = True,
    correction: float | None = None,
    keepdim: bool = False,
) -> Value:
    correction = int(unbiased) if correction is None else correction
    if call.name.startswith("var"):
        spread = variance(x, dim, keepdim, correction)
    elif correction == int(correction):
        layer = reductions.std(_places(x, dim), ddof=int(correction), keepdims=keepdim)
        spread = _reduced(x, layer(x.node), dim, keepdim)
    else:
        raise UnsupportedError
    return [spread, reduce("mean", x, dim, keepdim)] if call.name.endswith("mean") else spread


@rule("linalg_vector_norm")
def _norm(call: Call, x: Tensor, order: float, dim: Axes = None, keepdim: bool = False) -> Tensor:
    if not 0 < order < math.inf:
        raise UnsupportedError
    node = computed("norm", x.node, order=order, axis=_places(x, dim), keepdims=keepdim)
    return _reduced(x, node, dim, keepdim)


@rule("argmax argmin")
def _position(call: Call, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    if dim is None:
        raise UnsupportedError("over all axes")
    node = computed(call.name, x.node, axis=x.place(dim), keepdims=keepdim)
    return _reduced(x, node, dim, keepdim, "int32")


def _picked(x: Tensor, indices: Tensor, axis: int) -> list[Tensor]:
    node = computed("take_along_axis", x.node, indices.ordered(x.order), axis=x.place(axis))
    return [Tensor(node, x.order, indices.shape, x.dtype), indices]


@rule("max min")
def _extreme(
    call: Call, x: Value, other: Value = None, dim: int | None = None, keepdim: bool = False
) -> Value:
    """Along an axis, the first of equal values gets the gradient."""
    if other is not None:
        return apply(f"{call.name}imum", x, other, dtype=call.dtype)
    if dim is None:
        return reduce(f"a{call.name}", x, None, keep=False)
    node = computed(f"arg{call.name}", x.node, axis=x.place(dim), keepdims=True)
    pair = _picked(x, _reduced(x, node, dim, True, "int32"), dim)
    with helping():
        return [part.reshaped(call.shape) for part in pair]


@rule("cumsum cumprod")
def _running(call: Call, x: Tensor, axis: int) -> Tensor:
    x = x.cast(call.dtype)
    return x.holding(computed(call.name, x.node, axis=x.place(axis)))


@rule("sort argsort topk")
def _sort(
    call: Call,
    x: Tensor,
    k: int | None = None,
    dim: int = -1,
    descending: bool = False,
    largest: bool = False,
) -> Value:
    keys = stop_gradient()(x.node)
    node = computed("argsort", keys, axis=x.place(dim), descending=descending or largest)
    indices = sliced(Tensor(node, x.order, x.shape, "int32"), dim, slice(k))
    return indices if call.name == "argsort" else _picked(x, indices, dim)
