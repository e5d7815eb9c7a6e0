"""Arithmetic on int64, which may pass 32 bits on its way to a small result, as a hash does.

A model holds integers in 32 bits. Sums and products are right in those bits, but what reads them,
as a remainder does, is not. So such a reader becomes one layer that does the arithmetic in 64 bits.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from nnkit.graph.traversal import postorder
from nnkit.interop.assembly import auxiliary
from nnkit.interop.fx_nodes import TranslationError, is_batched, named_arguments
from nnkit.interop.operations import FLOAT
from nnkit.interop.proxies import Int64, Proxy, Shape, Value, op
from nnkit.interop.rules.arithmetic import COMPARISONS
from nnkit.interop.rules.call import RULES, Call
from nnkit.interop.rules.shapes import MOVES, RESHAPES
from nnkit.interop.torch_api import torch

TOO_WIDE = (
    "an integer that may need more than 32 bits. Take its remainder before it is sliced, "
    "joined or returned"
)
_USUAL_IDS = 2**16
_SAFE_GROWTH = 2**31 // _USUAL_IDS

# From the names of PyTorch's operators to those of `INT64_STEPS`. For the first kind, the low 32 bits
# of the operands give those of the result. The second kind reads all 64.
_GROWING = {
    **dict.fromkeys(["bitwise_left_shift", "lshift", "ilshift"], "left_shift"),
    **dict.fromkeys(["bitwise_or", "or", "ior"], "bitwise_or"),
    **dict.fromkeys(["bitwise_xor", "xor", "ixor"], "bitwise_xor"),
    **{"add": "add", "sub": "subtract", "rsub": "subtract", "neg": "negative"},
    **{"mul": "multiply", "pow": "power", "sum": "sum", "cumsum": "cumsum"},
}
_READING = {
    **dict.fromkeys(["bitwise_right_shift", "rshift", "irshift"], "right_shift"),
    **dict.fromkeys(["bitwise_and", "and", "iand"], "bitwise_and"),
    **{name: name for name in "abs floor_divide fmod maximum minimum remainder".split()},
    **COMPARISONS,
    **{"floor": "floor_divide", "trunc": "trunc_divide"},  # the rounding modes of `div`
}
_OPERANDS = ("self", "other", "exponent")
_INDICES = ("index", "indices")  # PyTorch raises unless these are small


def may_overflow(value: object) -> bool:
    formula = value.int64 if isinstance(value, Proxy) else None
    return formula is not None and formula.growth > _SAFE_GROWTH


def _operand(value: Value) -> Int64:
    if not isinstance(value, Proxy):
        array = np.asarray(value.cpu() if torch.is_tensor(value) else value, np.int64)
        size = np.abs(array.astype(float)).max(initial=0)
        return Int64(size, "constant", (), {"value": array.tolist()})
    if value.int64 and value.int64.function:
        return value.int64
    return Int64(value.int64.growth if value.int64 else 1, node=value.to_node())


def _growth(function: str, operands: Sequence[Int64]) -> float:
    """An estimate of `Int64.growth` for a step."""
    first, last = min(operands[0].growth, 2.0**64), operands[-1].growth
    growths = {
        **dict.fromkeys(["remainder", "fmod", "bitwise_and"], last / _USUAL_IDS),
        "multiply": first * last,
        "power": first ** min(last, 8),
        "left_shift": first * 2 ** min(last, 64),
        "right_shift": first / 2 ** min(last, 64),
        **dict.fromkeys(["floor_divide", "trunc_divide"], first / max(last, 1)),
    }
    large = [x.growth for x in operands if x.function != "constant" or x.growth >= 2**31]
    return max(growths.get(function, max(large)), 1)


def _formula(call: Call) -> Int64 | None:
    """The call as a step of arithmetic in 64 bits, if it is one."""
    arguments = call.arguments
    name = arguments.get("rounding_mode") if call.name == "div" else call.name
    function = (_GROWING | _READING).get(name or "")
    values = [arguments[key] for key in _OPERANDS if key in arguments]
    given = [node for key, node in named_arguments(call.node).items() if key in _OPERANDS]
    traced = [node.meta["val"] for node in given if isinstance(node, torch.fx.Node)]
    dtypes = [x.dtype for x in traced if torch.is_tensor(x)]
    if function is None or torch.int64 not in dtypes or arguments.get("alpha", 1) != 1:
        return None
    if any(dtype.is_floating_point for dtype in dtypes) or call.dtype == FLOAT:
        return None
    if any(isinstance(value, float) or is_batched(value) for value in values):
        return None
    operands = tuple(map(_operand, values[::-1] if call.name == "rsub" else values))
    options = {}
    if function in ("sum", "cumsum"):
        axis = arguments.get("dim")
        options = {"axis": axis if isinstance(axis, int) else tuple(axis or ()) or None}
        options |= {"keepdims": arguments.get("keepdim", False)} if function == "sum" else {}
    return Int64(_growth(function, operands), function, operands, options)


def _evaluate(formula: Int64, shape: Shape, dtype: str) -> Proxy:
    """One layer that runs all the steps of a formula in 64 bits."""
    parts = postorder([formula], lambda part: part.operands)
    inputs = [part for part in parts if part.node is not None]
    if any(part.growth > _SAFE_GROWTH for part in inputs):
        raise TranslationError(f"on {TOO_WIDE}")
    steps = [part for part in parts if part.node is None]
    numbers = {part: number for number, part in enumerate(inputs + steps)}
    listed = [(s.function, [numbers[part] for part in s.operands], s.options) for s in steps]
    nodes: list[Any] = [part.node for part in inputs]
    node = op("int64", *nodes, steps=listed, dtype=dtype)
    return Proxy(node, tuple(range(len(shape))), shape, dtype)


def _as_float(value: Value) -> Value:
    if not isinstance(value, Proxy) or value.int64 is None:
        return value
    with auxiliary():
        return _evaluate(_operand(value), value.shape, FLOAT)


def _after_move(call: Call, grown: Sequence[Proxy], y: object) -> object:
    """A reshape is one more step. After other moves, a value only knows that it may be too large."""
    if not isinstance(y, Proxy):
        return y
    if jax.tree.leaves(call.node.meta["val"])[0].dtype != torch.int64:
        return replace(y, int64=None)
    if y is grown[0]:
        return y
    growth = max(x.int64.growth for x in grown if x.int64)
    if call.name in RESHAPES.split() and not call.name.endswith("_as"):
        shape = [-1 if is_batched(size) else size for size in y.shape]
        return replace(y, int64=Int64(growth, "reshape", (_operand(grown[0]),), {"shape": shape}))
    return replace(y, int64=Int64(growth) if growth > _SAFE_GROWTH else None)


def translate_in_64_bits(call: Call, translate: Callable[[Call], Any]) -> object:
    """`translate(call)`, with what it takes to give PyTorch's result on int64."""
    data = {name: value for name, value in call.arguments.items() if name not in _INDICES}
    grown = [x for x in jax.tree.leaves(data) if isinstance(x, Proxy) and x.int64]
    if formula := _formula(call):
        grows = formula.function in _GROWING.values()
        fits = all(part.growth < 2**31 for part in formula.operands if part.function == "constant")
        if call.name in RULES and fits and (grows or not grown):  # the usual layer will do
            return replace(translate(call), int64=formula if grows else None)
        result = _evaluate(formula, call.shape, call.dtype)
        return result if call.dtype == "bool" else replace(result, int64=formula)
    if not grown:
        return translate(call)
    if call.dtype == FLOAT:
        return translate(replace(call, arguments=call.arguments | jax.tree.map(_as_float, data)))
    if call.name not in MOVES and any(map(may_overflow, grown)):
        raise TranslationError(f"on {TOO_WIDE}")
    return jax.tree.map(partial(_after_move, call, grown), translate(call))
