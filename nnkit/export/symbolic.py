"""Formulas of symbolic sizes, in the text that JAX writes for them: `2*floordiv(n + 1, 2)`."""

import ast
import operator
import re
from collections.abc import Callable, Mapping
from functools import reduce
from typing import NamedTuple, TypeVar

T = TypeVar("T")

_OPERATORS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul"}
_ON_INTEGERS = {"max": max, "min": min} | {
    name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "mod")
}
_UNDECIDED = re.compile(r"comparison '([^']+)' ([<>]=?) '([^']+)' is inconclusive")


def evaluate(formula: str, leaf: Callable[[str | int], T], combine: Callable[[str, T, T], T]) -> T:
    """Fold a formula: `leaf` takes a symbol or a number, and `combine` a name such as "add"."""

    def value(node: ast.expr) -> T:
        match node:
            case ast.Name(id=name) | ast.Constant(value=int(name)):
                return leaf(name)
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return combine("sub", leaf(0), value(operand))
            case ast.BinOp(left=base, op=ast.Pow(), right=ast.Constant(value=int(power))):
                return reduce(lambda a, b: combine("mul", a, b), [value(base)] * power)
            case ast.BinOp(left=left, op=sign, right=right):
                return combine(_OPERATORS[type(sign)], value(left), value(right))
            case ast.Call(func=ast.Name(id=function), args=[first, second]):
                return combine(function, value(first), value(second))
        raise NotImplementedError(formula)

    return value(ast.parse(formula.replace("^", "**"), mode="eval").body)


def value_at(formula: str, sizes: Mapping[str, int]) -> int:
    """A formula's value at these sizes."""
    return evaluate(
        formula,
        lambda leaf: sizes[leaf] if isinstance(leaf, str) else leaf,
        lambda function, a, b: _ON_INTEGERS[function](a, b),
    )


def symbols_in(formula: str) -> set[str]:
    """The names in a formula that are not those of functions."""
    return set(re.findall(r"\b[A-Za-z_]\w*\b(?!\()", formula))


class Bound(NamedTuple):
    """The condition `smaller <= larger` on free sizes."""

    smaller: str
    larger: str

    def __str__(self) -> str:
        return f"{self.smaller} <= {self.larger}"

    def holds(self, sizes: Mapping[str, int]) -> bool:
        return value_at(self.smaller, sizes) <= value_at(self.larger, sizes)


def _less_than(smaller: str, larger: str) -> Bound:
    if larger.isdigit():
        return Bound(smaller, str(int(larger) - 1))
    return Bound(str(int(smaller) + 1) if smaller.isdigit() else f"{smaller} + 1", larger)


def ways_to_decide(error: BaseException | None) -> tuple[Bound, ...]:
    """If JAX raised on a comparison of symbols, the bound that makes it true and the opposite one."""
    while error is not None:
        if match := _UNDECIDED.search(str(error)):
            left, sign, right = match.groups()
            if sign in ("<=", ">"):
                return Bound(left, right), _less_than(right, left)
            return Bound(right, left), _less_than(left, right)
        error = error.__cause__ or error.__context__
    return ()
