"""Rules for elementwise operators: arithmetic, comparisons, activations and dropout."""

import numpy as np

from nnkit.interop.assembly import auxiliary
from nnkit.interop.fx_nodes import TranslationError, is_batched, operator_name
from nnkit.interop.operations import FLOAT, training_guard
from nnkit.interop.proxies import Proxy, Value, as_leaf, as_proxy, dtype_of, elementwise, op
from nnkit.interop.rules.call import Call, rule
from nnkit.interop.rules.reductions import reduce
from nnkit.interop.rules.shapes import expand
from nnkit.interop.torch_api import FxNode, torch
from nnkit.layers import activations, dropout
from nnkit.layers.shapes import stop_gradient

_SAME_NAME = """
    abs bitwise_and bitwise_not bitwise_or bitwise_xor ceil cos cosh erf expm1 floor floor_divide
    fmod log log10 log1p log2 maximum minimum remainder rsqrt sign sin sinh sqrt tan trunc
"""
# From the names of PyTorch's operators to those of `OPERATIONS`.
_FUNCTIONS = {
    **{name: name for name in _SAME_NAME.split()},
    **{f"a{name}": f"arc{name}" for name in ("cos", "sin", "tan", "tan2")},
    **{f"logical_{name}": f"bitwise_{name}" for name in ("and", "not", "or", "xor")},
    **{"and": "bitwise_and", "or": "bitwise_or", "mul": "multiply", "neg": "negative"},
}
COMPARISONS = {
    **{"eq": "equal", "ge": "greater_equal", "gt": "greater"},
    **{"ne": "not_equal", "le": "less_equal", "lt": "less"},
}
_ACTIVATIONS = {  # to the names of their layers
    **{name: name for name in "exp log_sigmoid mish relu relu6 selu sigmoid silu tanh".split()},
    **{"hardsigmoid": "hard_sigmoid", "hardswish": "hard_silu"},
}
_DROPOUTS = {
    "alpha_dropout": dropout.alpha_dropout,
    "drop_path": dropout.drop_path,
    "dropout": dropout.dropout,
    "feature_alpha_dropout": dropout.feature_alpha_dropout,
    "feature_dropout": dropout.spatial_dropout,
}


def scaled(x: Value, factor: float) -> Value:
    return x if factor == 1 else elementwise("multiply", x, factor)


def _runtime_size(call: Call, value: Value) -> Value:
    """A multiple of the batch size as a number that the model computes. Other values stay."""
    return reduce("sum", expand(call, 1, (value,)), None, False) if is_batched(value) else value


@rule(" ".join(_FUNCTIONS))
def _function(call: Call, x: Value, other: Value = None) -> Proxy:
    operands = [x] if other is None else [x, _runtime_size(call, other)]
    return elementwise(_FUNCTIONS[call.name], *operands, dtype=call.dtype)


@rule(" ".join([*COMPARISONS, "isinf", "isnan"]))
def _compare(call: Call) -> Proxy:
    return elementwise(COMPARISONS.get(call.name, call.name), *call.arguments.values())


@rule("add sub rsub")
def _add(call: Call, x: Value, other: Value, alpha: float = 1) -> Proxy:
    if call.name == "rsub":
        x, other = other, x
    function = "add" if call.name == "add" else "subtract"
    return elementwise(function, x, scaled(other, alpha), dtype=call.dtype)


def _rounds(node: FxNode) -> bool:
    """Whether the last bit of its argument can change its result by one."""
    traced = node.meta.get("val")
    gives_integers = torch.is_tensor(traced) and not traced.is_floating_point()
    return gives_integers or operator_name(node) in ("ceil", "floor", "round", "trunc")


@rule("div true_divide")
def _divide(call: Call, x: Value, other: Value, rounding_mode: str | None = None) -> Proxy:
    other = _runtime_size(call, other)
    if rounding_mode == "floor":
        return elementwise("floor_divide", x, other, dtype=call.dtype)
    if rounding_mode == "trunc" and call.dtype != FLOAT:
        whole = elementwise("subtract", x, elementwise("fmod", x, other))
        return elementwise("floor_divide", whole, other, dtype=call.dtype)
    is_rounded = rounding_mode or any(map(_rounds, call.node.users))
    quotient = elementwise("exact_divide" if is_rounded else "divide", x, other, dtype=FLOAT)
    return elementwise("trunc", quotient) if rounding_mode else quotient


@rule("reciprocal")
def _reciprocal(call: Call, x: Value) -> Proxy:
    return elementwise("divide", 1.0, x)


@rule("round")
def _round(call: Call, x: Proxy, decimals: int = 0) -> Proxy:
    return x.with_node(op("round", x.node, decimals=decimals))


@rule("pow square")
def _power(call: Call, x: Value, exponent: Value = 2) -> Proxy:
    if isinstance(exponent, int | float) and exponent in range(-8, 9):
        base = as_proxy(x, call.dtype)
        return base.with_node(op("integer_power", base.node, exponent=int(exponent)))
    return elementwise("power", x, exponent, dtype=call.dtype)


@rule("where")
def _where(call: Call, condition: Value, x: Value, other: Value) -> Proxy:
    return elementwise("where", condition, x, other, dtype=call.dtype)


@rule("masked_fill")
def _masked_fill(call: Call, x: Value, mask: Value, value: Value) -> Proxy:
    return elementwise("where", mask, value, x, dtype=call.dtype)


@rule("index_put")
def _put_where(call: Call, x: Value, indices: list[Value], value: Value, adds: bool) -> Proxy:
    """`x[mask] = number`."""
    mask, *others = indices
    if adds or others or dtype_of(mask) != "bool" or set(np.shape(value)) - {1}:
        raise TranslationError("other than x[mask] = number")
    mask = as_proxy(mask)
    mask = mask.reshape(mask.shape + (1,) * (len(call.shape) - mask.ndim))
    return elementwise("where", mask, value, x, dtype=call.dtype)


@rule("clamp clip clamp_min clamp_max")
def _clamp(call: Call, x: Value, min: Value = None, max: Value = None) -> Proxy:
    """A value at a bound keeps its whole gradient, as in PyTorch."""
    for beyond, bound in (("less", min), ("greater", max)):
        if bound is not None:
            x = elementwise("where", elementwise(beyond, x, bound), bound, x, dtype=call.dtype)
    return x


@rule("detach")
def _detach(call: Call, x: Proxy) -> Proxy:
    return x.map(stop_gradient())


@rule("custom_backward")
def _custom_backward(call: Call, y: Value, inputs: list[Value], function: str) -> Proxy:
    reason = (
        f"the autograd.Function {function!r} has a backward of its own. Freeze all that comes before "
        "it, or write it with detach: x + (f(x) - x).detach() has f's value and the gradient of x."
    )
    nodes = [x.node for x in inputs if isinstance(x, Proxy)]
    y = as_proxy(y)
    with auxiliary():
        guard = training_guard(reason, of_gradient=True, name="training_guard")
        return y.with_node(guard(y.node, *nodes))


@rule(" ".join([*_ACTIVATIONS, "celu elu gelu hardtanh leaky_relu rrelu softplus"]))
def _activation(call: Call, x: Value) -> Proxy:
    match call.name, list(call.arguments.values())[1:]:
        case name, []:
            layer = getattr(activations, _ACTIVATIONS[name])()
        case ("celu" | "leaky_relu", [option]) | ("elu", [option, 1, 1]):
            layer = getattr(activations, call.name)(option)
        case "gelu", [approximation]:
            layer = activations.gelu(approximation == "tanh")
        case "softplus", [1, threshold] if threshold >= 20:
            layer = activations.softplus()
        case "hardtanh", [0, 6] | [-1, 1] as bounds:
            layer = activations.relu6() if bounds == [0, 6] else activations.hard_tanh()
        case "hardtanh", [low, high]:
            floored = elementwise("where", elementwise("less_equal", x, low), low, x)
            return elementwise("where", elementwise("greater_equal", x, high), high, floored)
        case _:
            raise TranslationError(
                "that draws its slopes at random" if call.name == "rrelu" else ""
            )
    return as_proxy(x, FLOAT).map(layer)


@rule("prelu")
def _prelu(call: Call, x: Proxy, slope: Value) -> Proxy:
    if (leaf := as_leaf(slope)) and slope.shape == x.shape[1:2]:
        order = x.channels_last()
        node = call.apply(activations.prelu(), {"slope": leaf}, x.to_node(order))
        return call.result(node, order)
    is_positive = elementwise("greater", x, 0)
    return elementwise("where", is_positive, x, x.affine(slope, trailing=max(x.ndim - 2, 0)))


@rule("softmax log_softmax safe_softmax")
def _softmax(call: Call, x: Proxy, axis: int) -> Proxy:
    axis = x.node_axis(axis)
    builder = activations.log_softmax if call.name == "log_softmax" else activations.softmax
    return x.cast(FLOAT).map(builder(-1 if axis == x.ndim - 1 else axis))


@rule(" ".join(_DROPOUTS))
def _dropout(call: Call, value: Value, rate: float, in_eval: bool) -> Value:
    if in_eval and rate:
        raise TranslationError("that drops values in eval mode too: pass training=self.training")
    if not (rate := call.dropout_rate("p")):
        return value
    x = as_proxy(value)
    order = x.order
    if call.name.startswith("feature"):
        order = x.channels_last()
    elif call.name == "drop_path":
        order = x.ending_in(*(axis for axis in x.order if axis))
    return call.result(_DROPOUTS[call.name](rate)(x.to_node(order)), order)
