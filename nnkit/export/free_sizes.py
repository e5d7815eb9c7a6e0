"""The search for the sizes that an export can leave free: those that trace as symbols.

Axes share a symbol only where the model needs them equal. Where the model compares a size and
raises on one outcome, as for a sequence past its last position, the other outcome becomes a bound.
A size that a user's code compares with one exact value, or branches on, is fixed.
"""

import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar, cast

import jax
import numpy as np
from jax.extend.core import Jaxpr, subjaxprs

from nnkit.compiler.independence.size_tests import SizeTests, size_tests
from nnkit.compiler.inputs import Shapes
from nnkit.compiler.programs import Program
from nnkit.compiler.shapes import example_shapes
from nnkit.compiler.state import ModelState
from nnkit.errors import BadValueError, NNKitError, listing
from nnkit.export.symbolic import Bound, symbols_in, value_at, ways_to_decide
from nnkit.functional.arrays import is_floating, is_static
from nnkit.functional.derivatives import forward_mode
from nnkit.graph.fingerprints import is_constant

T = TypeVar("T")

_MAX_BOUNDS = 64
_TYPICAL_SIZE = 256
_MAX_SUBSET_AXES = 6  # of so many axes with one symbol every subset is tried; of more, each alone
# For running a model at a size where a formula is zero:
_PROBE_BATCH = 2
_PROBE_LENGTHS = (6, 32, 128)  # where there is no example
_MAX_PROBE_SIZE = 4096
_MAX_PROBES = 8  # to find a size that the model takes


class _InputAxis(NamedTuple):
    input: str
    axis: int


_Group = tuple[_InputAxis, ...]  # axes with one symbol


@dataclass(frozen=True)
class SizedTrace(Generic[T]):
    """The result of a trace, with the symbolic shapes and the bounds for which it holds."""

    result: T
    shapes: Shapes
    bounds: tuple[Bound, ...] = ()
    tests: SizeTests = field(default_factory=SizeTests)


def trace_with_free_sizes(
    program: Program, state: ModelState, x: object, trace: Callable[[Shapes], T]
) -> SizedTrace[T]:
    """`trace` of the inputs' shapes, with as many symbols as it takes. `x` fixes the other sizes."""
    if x is not None:
        example = example_shapes(program, x)
        axes = _free_axes(program, example)
        while isinstance(traced := _SymbolSearch(program, trace, example, axes).run(), SizedTrace):
            if not (branched := _branched_on(program, state, traced, example)):
                return traced
            shapes = traced.shapes
            axes = [at for at in axes if str(shapes[at.input].shape[at.axis]) not in branched]
        return SizedTrace(trace(example), example)

    for shapes in _declared_shapes(program):
        axes = _free_axes(program, shapes)
        traced = _SymbolSearch(program, trace, shapes, axes, has_example=False).run()
        if not isinstance(traced, SizedTrace):
            error = traced
        elif branched := _branched_on(program, state, traced):
            cause = ValueError(f"Its code branches on the size {listing(sorted(branched))}.")
            raise _needs_example(cause)
        else:
            return traced
    if all(at.axis == 0 for at in axes):
        trace(shapes)  # raises what has nothing to do with sizes
    raise _needs_example(error) from error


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


def _free_axes(program: Program, example: Shapes) -> list[_InputAxis]:
    axes = []
    for name, spec in program.inputs.specs.items():
        if name in example:
            spec.check_shape(example[name].shape)
            declared = spec.shape or [None] * example[name].ndim
            axes += [_InputAxis(name, axis) for axis, size in enumerate(declared) if size is None]
    return axes


def _declared_shapes(program: Program) -> Iterator[Shapes]:
    """The required inputs, with 1 for each free size; again with bools, if one may be a mask."""
    specs = [program.inputs.specs[name] for name in program.inputs.required]
    for bool_masks in sorted({False, *(spec.may_be_bool for spec in specs)}):
        shapes = {}
        for spec in specs:
            if spec.shape is None:
                raise BadValueError(f"{spec.label} has no declared shape: pass an example, as x=.")
            sizes = [1 if size is None else size for size in spec.shape]
            shapes[spec.step.name] = spec.stand_in(sizes, bool_masks)
        yield shapes


def _needs_example(error: Exception) -> BadValueError:
    layers = [note for note in getattr(error, "__notes__", ()) if note.startswith("Layer")]
    cause = ": ".join([*layers, str(error).partition("\n")[0]])
    return BadValueError(
        f"The model does not trace with free sizes: pass an example, as x=, to fix them. {cause}"
    )


def _name_symbols(groups: Iterable[_Group], axes: list[_InputAxis]) -> dict[_InputAxis, str]:
    """Each axis's symbol: "batch", or else the first axis of its group, as in "ids_1"."""
    symbols: dict[_InputAxis, str] = {}
    for group in sorted(groups, key=lambda group: axes.index(group[0])):
        first = group[0]
        stem = re.sub(r"\W|^(?=\d)", "_", first.input, flags=re.ASCII)
        name = f"{stem}_{first.axis}"
        if first.axis == 0 and "batch" not in symbols.values():
            name = "batch"
        while name in symbols.values():
            name += "_"
        symbols |= dict.fromkeys(group, name)
    return symbols


def _gets_further(result: object, before: Exception) -> bool:
    """Whether a trace came to its end, or to another comparison than the one that stopped it before."""
    if not isinstance(result, Exception):
        return True
    return ways_to_decide(result) not in ((), ways_to_decide(before))


@dataclass
class _SymbolSearch(Generic[T]):
    """A greedy search for which of `axes` can be symbols, and which must share one."""

    program: Program
    trace: Callable[[Shapes], T]
    example: Shapes
    axes: list[_InputAxis]
    has_example: bool = True  # if not, the sizes of `axes` in `example` mean nothing
    groups: list[_Group] = field(default_factory=list)  # the best so far
    best: SizedTrace[T] | None = None  # the trace with those
    failures: dict[frozenset[_Group], Exception] = field(default_factory=dict)

    def run(self) -> SizedTrace[T] | Exception:
        """The trace with the most symbols or, if none works, the first error."""
        # Start with all axes free: beside a size that is fixed at 1, any other would broadcast.
        groups = self._group_by_size(batch_apart=True)
        if not self._adopt(groups):
            if self._adopt(self._group_by_size(batch_apart=False)):
                groups = self.groups
            elif not self.has_example:
                groups = []
            else:
                for group in groups:
                    self._adopt([*self.groups, group])
        for group in groups:
            self._split(group)
        return self.best or next(iter(self.failures.values()))

    def _size(self, at: _InputAxis) -> int:
        return self.example[at.input].shape[at.axis]

    def _group_by_size(self, batch_apart: bool) -> list[_Group]:
        groups: dict[object, _Group] = {}
        for at in self.axes:
            key = (batch_apart and at.axis == 0, self._size(at))
            groups[key] = (*groups.get(key, ()), at)
        return list(groups.values())

    def _split(self, group: _Group) -> None:
        """Give subsets of a group, free or fixed, their own symbol where they can. Smallest first."""
        rest = group
        for count in range(1, len(group) if len(group) <= _MAX_SUBSET_AXES else 2):
            for part in itertools.combinations(group, count):
                is_free = rest in self.groups
                if not set(part) < set(rest) and (part != rest or is_free):
                    continue
                remainder = tuple(at for at in rest if at not in part)
                others = [other for other in self.groups if other != rest]
                if self._adopt([*others, part, *([remainder] if is_free else [])]):
                    rest = remainder

    def _adopt(self, groups: list[_Group]) -> bool:
        """Make these groups the best so far, if the model traces with a symbol for each."""
        if frozenset(groups) in self.failures:
            return False
        result = self._trace_within_bounds(_name_symbols(groups, self.axes))
        if isinstance(result, Exception):
            self.failures[frozenset(groups)] = result
            return False
        self.groups = groups
        self.best = result
        return True

    def _trace_within_bounds(self, symbols: Mapping[_InputAxis, str]) -> SizedTrace[T] | Exception:
        """Trace, and add a bound for each comparison of which the model survives only one outcome."""
        sizes = {symbol: self._size(at) for at, symbol in symbols.items()}
        bounds: tuple[Bound, ...] = ()
        result = self._try_trace(symbols, bounds)
        while isinstance(result, Exception) and len(bounds) < _MAX_BOUNDS:
            tried = {
                way: self._try_trace(symbols, (*bounds, way)) for way in ways_to_decide(result)
            }
            passable = [bound for bound, after in tried.items() if _gets_further(after, result)]
            if tried and not passable:  # the cause lies beyond the comparison
                typical = dict.fromkeys(sizes, _TYPICAL_SIZE)
                return next(after for bound, after in tried.items() if bound.holds(typical))
            if len(passable) != 1:  # with two, what the model computes depends on the size
                break
            (bound,) = passable
            if self.has_example and not bound.holds(sizes):
                break
            bounds = (*bounds, bound)
            result = tried[bound]
        return result

    def _try_trace(
        self, symbols: Mapping[_InputAxis, str], bounds: tuple[Bound, ...]
    ) -> SizedTrace[T] | Exception:
        has_users_code = not all(is_constant(step.layer) for step in self.program.graph.steps)
        try:
            scope = jax.export.SymbolicScope(tuple(map(str, bounds)))
            shapes = {}
            for name, array in self.example.items():
                sizes = [symbols.get(_InputAxis(name, i), n) for i, n in enumerate(array.shape)]
                shape = jax.export.symbolic_shape(", ".join(map(str, sizes)), scope=scope)
                shapes[name] = jax.ShapeDtypeStruct(shape, array.dtype)
            with size_tests() if has_users_code else nullcontext(SizeTests()) as tests:
                result = self.trace(shapes)
        except Warning:
            raise
        except Exception as error:  # users' code may raise anything on a symbol
            return error
        if tests.exact:
            return BadValueError(f"The code at {tests.exact[0]}.")
        return SizedTrace(result, shapes, bounds, tests)


def _zeros_of(
    formula: str, traced: SizedTrace[T], example: Shapes | None
) -> Iterator[dict[str, int]]:
    """Values of the symbols that make a formula zero, nearest to a small batch of the example first."""
    for length in _PROBE_LENGTHS if example is None else [0]:
        usual = {
            str(size): (example[name].shape[axis] if example else length) if axis else _PROBE_BATCH
            for name, array in traced.shapes.items()
            for axis, size in enumerate(array.shape)
            if not is_static(size)
        }
        for symbol in sorted(symbols_in(formula)):
            for size in sorted(range(1, _MAX_PROBE_SIZE), key=lambda n: abs(n - usual[symbol])):
                sizes = usual | {symbol: size}
                with suppress(ZeroDivisionError):
                    if value_at(formula, sizes) == 0 and all(b.holds(sizes) for b in traced.bounds):
                        yield sizes


def _random_inputs(shapes: Shapes, sizes: Mapping[str, int]) -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)
    data = {}
    for name, array in shapes.items():
        values = random.normal(size=[sizes.get(str(size), size) for size in array.shape])
        data[name] = (values if is_floating(array.dtype) else values > -0.5).astype(array.dtype)
    return data


def _is_near(first: jax.Array, second: jax.Array, tolerance: float) -> bool:
    actual, expected = (np.nan_to_num(np.asarray(y, np.float64)) for y in (first, second))
    largest = np.abs(expected).max(initial=0)
    return actual.shape == expected.shape and np.allclose(actual, expected, 0, largest * tolerance)


def _branched_on(
    program: Program, state: ModelState, traced: SizedTrace[T], example: Shapes | None = None
) -> set[str]:
    """Symbols on which a user's code branches unseen, as in `if length % 2`: a symbol is always true.

    For each formula that the code computed and that can be zero, the model runs at such a size with
    symbols and without, and the results are compared. This can only take freedom from an export.
    """
    weights, structure = jax.tree.flatten(state)
    dtypes = [np.dtype(program.precision or "float32"), *(weight.dtype for weight in weights)]
    tolerance = 1 / 64 if any(dtype.itemsize < 4 for dtype in dtypes) else 1e-4

    @jax.jit
    def forward(weights: list[jax.Array], data: object) -> list[jax.Array]:
        outputs = program.apply(jax.tree.unflatten(structure, weights), data, False).outputs
        return jax.tree.leaves(outputs)

    def differs(formula: str) -> bool:
        for sizes in itertools.islice(_zeros_of(formula, traced, example), _MAX_PROBES):
            data = _random_inputs(traced.shapes, sizes)
            try:
                expected = forward(weights, data)
            except (NNKitError, ArithmeticError, AssertionError):
                continue
            try:
                symbolic = jax.export.export(forward)(weights, traced.shapes)
            except (RuntimeError, ValueError):
                return True  # JAX runs no symbolic program with a hook or a print
            actual = symbolic.call(weights, data)
            pairs = zip(actual, expected, strict=False)
            return len(actual) != len(expected) or not all(_is_near(*y, tolerance) for y in pairs)
        return False

    with forward_mode():
        return next(map(symbols_in, filter(differs, sorted(traced.tests.zeros))), set())
