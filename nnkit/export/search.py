"""The search for the most symbols with which a model traces.

Axes share a symbol only where the model needs them equal. Where the model compares a size and
raises on one outcome, as for a sequence past its last position, the other outcome becomes a bound.
A size that users' code tests for one exact value is no symbol.
"""

import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar, cast

import jax
from jax.extend.core import Jaxpr, subjaxprs

from nnkit.compiler.independence.size_tests import SizeTests, size_tests
from nnkit.compiler.inputs import Shapes
from nnkit.errors import BadValueError
from nnkit.export.formulas import Bound, outcomes

T = TypeVar("T")

_MOST_BOUNDS = 64
_LARGE = 256  # a size that models commonly take
_MOST_TO_DIVIDE = 6  # axes with one symbol, of which every subset is tried; of more, each alone


class Axis(NamedTuple):
    input: str
    place: int


Group = tuple[Axis, ...]  # axes with one symbol


@dataclass(frozen=True)
class Traced(Generic[T]):
    """What a trace gave, and the sizes for which that holds."""

    result: T
    shapes: Shapes
    bounds: tuple[Bound, ...] = ()
    tests: SizeTests = field(default_factory=SizeTests)


def check_reshapes(jaxpr: Jaxpr) -> None:
    """Raise on a reshape that suits only some sizes. JAX lets it pass where sizes are symbols."""
    for equation in jaxpr.eqns:
        if equation.primitive is jax.lax.reshape_p:
            before = cast(jax.core.ShapedArray, equation.invars[0].aval).shape
            after = equation.params["new_sizes"]
            if math.prod(before) != math.prod(after):
                raise BadValueError(f"It reshapes {before} to {after}.")
    for inner in subjaxprs(jaxpr):
        check_reshapes(inner)


def _symbols(groups: Iterable[Group], axes: list[Axis]) -> dict[Axis, str]:
    """Names for the groups: "batch", and for the others their first axis, as in "ids_1"."""
    symbols: dict[Axis, str] = {}
    for group in sorted(groups, key=lambda group: axes.index(group[0])):
        first = group[0]
        stem = re.sub(r"\W|^(?=\d)", "_", first.input, flags=re.ASCII)
        name = f"{stem}_{first.place}"
        if first.place == 0 and "batch" not in symbols.values():
            name = "batch"
        while name in symbols.values():
            name += "_"
        symbols |= dict.fromkeys(group, name)
    return symbols


def _parts(group: Group) -> Iterator[Group]:
    """The subsets that might take a symbol of their own, smallest first."""
    largest = len(group) - 1 if len(group) <= _MOST_TO_DIVIDE else 1
    for count in range(1, largest + 1):
        yield from itertools.combinations(group, count)


def _without(group: Group, part: Group) -> Group:
    return tuple(axis for axis in group if axis not in part)


def _gets_further(result: object, before: Exception) -> bool:
    """Whether a trace came to its end, or to another comparison."""
    return not isinstance(result, Exception) or outcomes(result) not in ((), outcomes(before))


class Search(Generic[T]):
    """Which of `axes` can be symbols. Without `is_given`, their sizes in `example` mean nothing."""

    def __init__(
        self,
        trace: Callable[[Shapes], T],
        example: Shapes,
        axes: list[Axis],
        is_given: bool,
        has_users_code: bool,
    ) -> None:
        self._has_users_code = has_users_code
        self._trace = trace
        self._example = example
        self._axes = axes
        self._is_given = is_given
        self._failed: set[frozenset[Group]] = set()
        self._groups: list[Group] = []
        self._best: Traced[T] | None = None
        self._errors: list[Exception] = []

    def _size(self, axis: Axis) -> int:
        return self._example[axis.input].shape[axis.place]

    def _attempt(
        self, symbols: Mapping[Axis, str], bounds: tuple[Bound, ...]
    ) -> Traced[T] | Exception:
        try:
            scope = jax.export.SymbolicScope(tuple(map(str, bounds)))
            shapes = {}
            for name, array in self._example.items():
                sizes = [symbols.get(Axis(name, at), size) for at, size in enumerate(array.shape)]
                shape = jax.export.symbolic_shape(", ".join(map(str, sizes)), scope=scope)
                shapes[name] = jax.ShapeDtypeStruct(shape, array.dtype)
            with size_tests() if self._has_users_code else nullcontext(SizeTests()) as tests:
                result = self._trace(shapes)
        except Warning:
            raise
        except Exception as error:  # users' code may raise anything on a symbol
            return error
        if tests.exact:
            return BadValueError(f"The code at {tests.exact[0]}.")
        return Traced(result, shapes, bounds, tests)

    def _bounded(self, symbols: Mapping[Axis, str]) -> Traced[T] | Exception:
        """A trace within the bounds that the model sets."""
        sizes = {symbol: self._size(axis) for axis, symbol in symbols.items()}
        bounds: tuple[Bound, ...] = ()
        result = self._attempt(symbols, bounds)
        while isinstance(result, Exception) and len(bounds) < _MOST_BOUNDS:
            tried = {bound: self._attempt(symbols, (*bounds, bound)) for bound in outcomes(result)}
            passable = [bound for bound, after in tried.items() if _gets_further(after, result)]
            if tried and not passable:  # the cause lies beyond the comparison
                large = dict.fromkeys(sizes, _LARGE)
                return next(after for bound, after in tried.items() if bound.holds(large))
            if len(passable) != 1:  # with two, what the model computes depends on the size
                break
            (bound,) = passable
            if self._is_given and not bound.holds(sizes):
                break
            bounds = (*bounds, bound)
            result = tried[bound]
        return result

    def _adopt(self, groups: list[Group]) -> bool:
        """Take these symbols if the model traces with them."""
        if frozenset(groups) in self._failed:
            return False
        result = self._bounded(_symbols(groups, self._axes))
        if isinstance(result, Exception):
            self._failed.add(frozenset(groups))
            self._errors.append(result)
            return False
        self._groups = groups
        self._best = result
        return True

    def _alike(self, batch_apart: bool) -> list[Group]:
        groups: dict[object, Group] = {}
        for axis in self._axes:
            key = (batch_apart and axis.place == 0, self._size(axis))
            groups[key] = (*groups.get(key, ()), axis)
        return list(groups.values())

    def _divide(self, group: Group) -> None:
        """Give their own symbol to those axes of a group, free or fixed, that need not be as the rest."""
        rest = group
        for part in _parts(group):
            if not set(part) < set(rest) and (part != rest or rest in self._groups):
                continue
            remainder = _without(rest, part)
            others = [other for other in self._groups if other != rest]
            if self._adopt([*others, part, *([remainder] if rest in self._groups else [])]):
                rest = remainder

    def run(self) -> Traced[T] | Exception:
        """The freest trace, or why there is none."""
        # It starts with all axes free: beside a size that is fixed at 1, any other would broadcast.
        groups = self._alike(batch_apart=True)
        if not self._adopt(groups):
            if self._adopt(self._alike(batch_apart=False)):
                groups = self._groups
            elif not self._is_given:
                return self._errors[0]
            else:
                for group in groups:
                    self._adopt([*self._groups, group])
        for group in groups:
            self._divide(group)
        return self._best or self._errors[0]
