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
from nnkit.interop.dataflow import Settings, named_arguments
from nnkit.interop.marks import UnsupportedError, helping
from nnkit.interop.operations import FLOAT
from nnkit.interop.rules.calls import RULES, Call, Value
from nnkit.interop.rules.shapes import MOVES, RESHAPES
from nnkit.interop.tensors import Int64, Shape, Tensor, computed, is_batched
from nnkit.interop.torch_api import torch

TOO_WIDE = (
    "an integer that may need more than 32 bits. Take its remainder before it is sliced, "
    "joined or returned"
)
_USUAL_IDS = 2**16
_SAFE_GAIN = 2**31 // _USUAL_IDS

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
    **{"eq": "equal", "ne": "not_equal", "ge": "greater_equal", "gt": "greater"},
    **{"le": "less_equal", "lt": "less", "floor": "floor_divide", "trunc": "trunc_divide"},
}
_OPERANDS = ("self", "other", "exponent")
_INDICES = ("index", "indices")  # PyTorch raises unless these are small


def may_overflow(value: object) -> bool:
    return isinstance(value, Tensor) and value.exact is not None and value.exact.gain > _SAFE_GAIN


def _operand(value: Value) -> Int64:
    if not isinstance(value, Tensor):
        array = np.asarray(value.cpu() if torch.is_tensor(value) else value, np.int64)
        return Int64(
            np.abs(array.astype(float)).max(initial=0), "constant", (), {"value": array.tolist()}
        )
    if value.exact and value.exact.function:
        return value.exact
    return Int64(value.exact.gain if value.exact else 1, node=value.plain())


def _gain(function: str, operands: Sequence[Int64]) -> float:
    first, last = operands[0].gain, operands[-1].gain
    first = min(first, 2.0**64)
    gains = {
        **dict.fromkeys(["remainder", "fmod", "bitwise_and"], last / _USUAL_IDS),
        "multiply": first * last,
        "power": first ** min(last, 8),
        "left_shift": first * 2 ** min(last, 64),
        "right_shift": first / 2 ** min(last, 64),
        **dict.fromkeys(["floor_divide", "trunc_divide"], first / max(last, 1)),
    }
    scaled = [part.gain for part in operands if part.function != "constant" or part.gain >= 2**31]
    return max(gains.get(function, max(scaled)), 1)


def _formula(call: Call, arguments: Settings) -> Int64 | None:
    """The call as a step of arithmetic in 64 bits, if it is one."""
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
    return Int64(_gain(function, operands), function, operands, options)


def _computed(formula: Int64, shape: Shape, dtype: str) -> Tensor:
    parts = postorder([formula], lambda part: part.operands)
    inputs = [part for part in parts if part.node is not None]
    if any(part.gain > _SAFE_GAIN for part in inputs):
        raise UnsupportedError(f"on {TOO_WIDE}")
    steps = [part for part in parts if part.node is None]
    numbers = {part: number for number, part in enumerate(inputs + steps)}
    listed = [(s.function, [numbers[part] for part in s.operands], s.options) for s in steps]
    nodes: list[Any] = [part.node for part in inputs]
    return Tensor(
        computed("int64", *nodes, steps=listed, dtype=dtype), tuple(range(len(shape))), shape, dtype
    )


def _as_float(value: Value) -> Value:
    if not isinstance(value, Tensor) or value.exact is None:
        return value
    with helping():
        return _computed(_operand(value), value.shape, FLOAT)


def _by_formula(
    call: Call, formula: Int64, translated: Callable[[], Any], is_grown: bool
) -> Tensor:
    """The usual layer, where 32 bits of the operands give those of the result."""
    grows = formula.function in _GROWING.values()
    fits = all(part.gain < 2**31 for part in formula.operands if part.function == "constant")
    if call.name in RULES and fits and (grows or not is_grown):
        return replace(translated(), exact=formula if grows else None)
    result = _computed(formula, call.shape, call.dtype)
    return result if call.dtype == "bool" else replace(result, exact=formula)


def _moved(call: Call, grown: Sequence[Tensor], y: object) -> object:
    """A reshape is one more step. Of other moves, the result only knows that it may be too large."""
    if not isinstance(y, Tensor):
        return y
    if jax.tree.leaves(call.node.meta["val"])[0].dtype != torch.int64:
        return replace(y, exact=None)
    if y is grown[0]:
        return y
    gain = max(x.exact.gain for x in grown if x.exact)
    if call.name in RESHAPES.split() and not call.name.endswith("_as"):
        shape = [-1 if is_batched(size) else size for size in y.shape]
        return replace(y, exact=Int64(gain, "reshape", (_operand(grown[0]),), {"shape": shape}))
    return replace(y, exact=Int64(gain) if gain > _SAFE_GAIN else None)


def in_64_bits(call: Call, arguments: Settings, translate: Callable[[Settings], Any]) -> object:
    """`translate(arguments)`, with what it takes to give PyTorch's result on int64."""
    data = {name: value for name, value in arguments.items() if name not in _INDICES}
    grown = [x for x in jax.tree.leaves(data) if isinstance(x, Tensor) and x.exact]
    if (formula := _formula(call, arguments)) is not None:
        return _by_formula(call, formula, partial(translate, arguments), bool(grown))
    if not grown:
        return translate(arguments)
    if call.dtype == FLOAT:
        return translate(arguments | jax.tree.map(_as_float, data))
    if call.name not in MOVES and any(map(may_overflow, grown)):
        raise UnsupportedError(f"on {TOO_WIDE}")
    return jax.tree.map(partial(_moved, call, grown), translate(arguments))
