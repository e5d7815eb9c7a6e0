"""Arithmetic, comparisons, activations and dropout."""

from collections.abc import Callable

from nnkit.graph.nodes import Layer
from nnkit.interop.dataflow import operator_name
from nnkit.interop.marks import UnsupportedError, helping
from nnkit.interop.operations import FLOAT
from nnkit.interop.rules.calls import Call, Value, channels_last, leaf_of, rule
from nnkit.interop.rules.elementwise import affine, apply, compared, dtype_of, scaled
from nnkit.interop.rules.reductions import reduce
from nnkit.interop.rules.shapes import expanded
from nnkit.interop.tensors import Tensor, as_tensor, computed, is_batched, shape_of
from nnkit.interop.torch_api import FxNode, torch
from nnkit.interop.training_layers import training_guard
from nnkit.layers import activations, dropout, softmax
from nnkit.layers.shapes import stop_gradient

_SAME_NAME = """
    abs bitwise_and bitwise_not bitwise_or bitwise_xor ceil cos cosh erf expm1 floor floor_divide
    fmod log log10 log1p log2 maximum minimum remainder rsqrt sign sin sinh sqrt tan trunc
"""
_FUNCTIONS = {name: name for name in _SAME_NAME.split()} | {
    "acos": "arccos",
    "and": "bitwise_and",
    "asin": "arcsin",
    "atan": "arctan",
    "atan2": "arctan2",
    "logical_and": "bitwise_and",
    "logical_not": "bitwise_not",
    "logical_or": "bitwise_or",
    "logical_xor": "bitwise_xor",
    "mul": "multiply",
    "neg": "negative",
    "or": "bitwise_or",
}
_COMPARISONS = {
    "eq": "equal",
    "ge": "greater_equal",
    "gt": "greater",
    "isinf": "isinf",
    "isnan": "isnan",
    "le": "less_equal",
    "lt": "less",
    "ne": "not_equal",
}
_ACTIVATIONS: dict[str, Callable[[], Layer]] = {
    "exp": activations.exp,
    "hardsigmoid": activations.hard_sigmoid,
    "hardswish": activations.hard_silu,
    "log_sigmoid": softmax.log_sigmoid,
    "mish": activations.mish,
    "relu": activations.relu,
    "relu6": activations.relu6,
    "selu": activations.selu,
    "sigmoid": softmax.sigmoid,
    "silu": activations.silu,
    "tanh": activations.tanh,
}
_DROPOUTS = {
    "alpha_dropout": dropout.alpha_dropout,
    "drop_path": dropout.drop_path,
    "dropout": dropout.dropout,
    "feature_alpha_dropout": dropout.feature_alpha_dropout,
    "feature_dropout": dropout.spatial_dropout,
}


def _through(layer: Layer, value: Value) -> Tensor:
    x = as_tensor(value, FLOAT)
    return x.holding(layer(x.node))


def _counted(call: Call, value: Value) -> Value:
    """The batch size as a tensor, and any other value as it is."""
    if not is_batched(value):
        return value
    return reduce("sum", expanded(call, 1, (value,)), None, keep=False)


@rule(" ".join(_FUNCTIONS))
def _function(call: Call, x: Value, other: Value = None) -> Tensor:
    operands = [x] if other is None else [x, _counted(call, other)]
    return apply(_FUNCTIONS[call.name], *operands, dtype=call.dtype)


@rule(" ".join(_COMPARISONS))
def _comparison(call: Call, x: Value, other: Value = None) -> Tensor:
    return compared(_COMPARISONS[call.name], *([x] if other is None else [x, other]))


@rule("add sub rsub")
def _sum(call: Call, x: Value, other: Value, alpha: float = 1) -> Tensor:
    if call.name == "rsub":
        x, other = other, x
    function = "add" if call.name == "add" else "subtract"
    return apply(function, x, scaled(other, alpha), dtype=call.dtype)


def _rounds(node: FxNode) -> bool:
    """Whether the last bit of its argument can change its result by one."""
    traced = node.meta.get("val")
    gives_integers = torch.is_tensor(traced) and not traced.is_floating_point()
    return gives_integers or operator_name(node).strip("_") in ("ceil", "floor", "round", "trunc")


@rule("div true_divide")
def _divide(call: Call, x: Value, other: Value, rounding_mode: str | None = None) -> Tensor:
    other = _counted(call, other)
    if rounding_mode == "floor":
        return apply("floor_divide", x, other, dtype=call.dtype)
    if rounding_mode == "trunc" and call.dtype != FLOAT:
        whole = apply("subtract", x, apply("fmod", x, other))
        return apply("floor_divide", whole, other, dtype=call.dtype)
    is_rounded = rounding_mode or any(map(_rounds, call.node.users))
    quotient = apply("exact_divide" if is_rounded else "divide", x, other, dtype=FLOAT)
    return apply("trunc", quotient) if rounding_mode else quotient


@rule("reciprocal")
def _reciprocal(call: Call, x: Value) -> Tensor:
    return apply("divide", 1.0, x)


@rule("round")
def _round(call: Call, x: Tensor, decimals: int = 0) -> Tensor:
    return x.holding(computed("round", x.node, decimals=decimals))


@rule("pow square")
def _power(call: Call, x: Value, exponent: Value = 2) -> Tensor:
    if isinstance(exponent, int | float) and exponent in range(-8, 9):
        base = as_tensor(x, call.dtype)
        return base.holding(computed("integer_power", base.node, exponent=int(exponent)))
    return apply("power", x, exponent, dtype=call.dtype)


@rule("where")
def _where(call: Call, condition: Value, x: Value, other: Value) -> Tensor:
    return apply("where", condition, x, other, dtype=call.dtype)


@rule("masked_fill")
def _masked_fill(call: Call, x: Value, mask: Value, value: Value) -> Tensor:
    return apply("where", mask, value, x, dtype=call.dtype)


@rule("index_put")
def _put_where(call: Call, x: Value, indices: list[Value], value: Value, adds: bool) -> Tensor:
    """`x[mask] = number`."""
    mask, *others = indices
    if adds or others or dtype_of(mask) != "bool" or set(shape_of(value)) - {1}:
        raise UnsupportedError("other than x[mask] = number")
    mask = as_tensor(mask)
    mask = mask.reshaped(mask.shape + (1,) * (len(call.shape) - mask.ndim))
    return apply("where", mask, value, x, dtype=call.dtype)


@rule("clamp clip clamp_min clamp_max")
def _clamp(call: Call, x: Value, min: Value = None, max: Value = None) -> Tensor:
    """A value at a bound keeps its whole gradient, as in PyTorch."""
    for beyond, bound in (("less", min), ("greater", max)):
        if bound is not None:
            x = apply("where", compared(beyond, x, bound), bound, x, dtype=call.dtype)
    return x


@rule("detach")
def _detach(call: Call, x: Tensor) -> Tensor:
    return x.holding(stop_gradient()(x.node))


@rule("own_backward")
def _own_backward(call: Call, y: Value, inputs: list[Value], function: str) -> Tensor:
    reason = (
        f"the autograd.Function {function!r} has a backward of its own. Freeze all that comes before "
        "it, or write it with detach: x + (f(x) - x).detach() has f's value and the gradient of x."
    )
    nodes = [x.node for x in inputs if isinstance(x, Tensor)]
    with helping():
        y = as_tensor(y)
        guard = training_guard(reason, of_gradient=True, name="training_guard")
        return y.holding(guard(y.node, *nodes))


@rule(" ".join(_ACTIVATIONS))
def _activation(call: Call, x: Value) -> Tensor:
    return _through(_ACTIVATIONS[call.name](), x)


@rule("gelu")
def _gelu(call: Call, x: Value, approximate: str = "none") -> Tensor:
    return _through(activations.gelu(approximate == "tanh"), x)


@rule("leaky_relu")
def _leaky_relu(call: Call, x: Value, slope: float) -> Tensor:
    return _through(activations.leaky_relu(slope), x)


@rule("rrelu")
def _rrelu(call: Call, x: Value) -> Tensor:
    raise UnsupportedError("that draws its slopes at random")


@rule("elu celu")
def _elu(call: Call, x: Value, alpha: float, scale: float = 1, input_scale: float = 1) -> Tensor:
    if scale != 1 or input_scale != 1:
        raise UnsupportedError
    return _through((activations.elu if call.name == "elu" else activations.celu)(alpha), x)


@rule("softplus")
def _softplus(call: Call, x: Value, beta: float, threshold: float) -> Tensor:
    if beta != 1 or threshold < 20:
        raise UnsupportedError
    return _through(activations.softplus(), x)


@rule("hardtanh")
def _hard_tanh(call: Call, x: Value, low: float, high: float) -> Tensor:
    if (low, high) == (0, 6):
        return _through(activations.relu6(), x)
    if (low, high) == (-1, 1):
        return _through(activations.hard_tanh(), x)
    floored = apply("where", compared("less_equal", x, low), low, x)
    return apply("where", compared("greater_equal", x, high), high, floored)


@rule("prelu")
def _prelu(call: Call, x: Tensor, slope: Value) -> Tensor:
    leaf = leaf_of(slope)
    if leaf and slope.shape == x.shape[1:2]:
        order = channels_last(x.ndim)
        return call.result(
            call.weighted(activations.prelu(), {"slope": leaf}, x.ordered(order)), order
        )
    return apply("where", compared("greater", x, 0), x, affine(x, slope, None, max(x.ndim - 2, 0)))


@rule("softmax log_softmax safe_softmax")
def _softmax(call: Call, x: Tensor, axis: int) -> Tensor:
    place = x.place(axis)
    maker = softmax.log_softmax if call.name == "log_softmax" else softmax.softmax
    return _through(maker(-1 if place == x.ndim - 1 else place), x)


@rule(" ".join(_DROPOUTS))
def _dropout(call: Call, value: Value, rate: float, in_eval: bool) -> Value:
    if in_eval and rate:
        raise UnsupportedError("that drops values in eval mode too: pass training=self.training")
    if not (rate := call.rate("p", rate)):
        return value
    with helping():
        x = as_tensor(value)
    order = x.order
    if call.name.startswith("feature"):
        order = channels_last(x.ndim)
    elif call.name == "drop_path":
        order = x.ending_in(*(axis for axis in x.order if axis))
    return call.result(_DROPOUTS[call.name](rate)(x.ordered(order)), order)
