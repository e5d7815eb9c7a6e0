"""Whether users' code computes with symbolic sizes what it does with numbers.

A symbol is always true. So where code has computed a size that can be zero, as `length % 2`, the
model is run there with symbols and without. A trial can only take freedom from an export.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import TypeVar

import jax
import numpy as np

from nnkit.compiler.inputs import Shapes
from nnkit.compiler.programs import Program
from nnkit.compiler.state import ModelState
from nnkit.errors import NNKitError
from nnkit.export.formulas import number, symbols_in
from nnkit.export.search import Traced
from nnkit.functional.arrays import is_floating
from nnkit.functional.derivatives import forward_mode

T = TypeVar("T")
Sizes = dict[str, int]  # of the symbols

_ROWS = 2
_LENGTHS = (6, 32, 128)  # for want of an example
_LARGEST = 4096
_MOST_TRIES = 8  # to find a size that the model takes


def _usual_sizes(shapes: Shapes, example: Shapes | None) -> Iterator[Sizes]:
    """A small batch, with the example's other sizes."""
    for length in _LENGTHS if example is None else [0]:
        yield {
            str(size): (example[name].shape[axis] if example else length) if axis else _ROWS
            for name, array in shapes.items()
            for axis, size in enumerate(array.shape)
            if jax.export.is_symbolic_dim(size)
        }


def _roots(formula: str, traced: Traced[T], example: Shapes | None) -> Iterator[Sizes]:
    """The sizes within the bounds at which a formula is zero, from the nearest to the usual ones."""
    for usual in _usual_sizes(traced.shapes, example):
        for symbol in sorted(symbols_in(formula)):
            for size in sorted(range(1, _LARGEST), key=lambda size: abs(size - usual[symbol])):
                sizes = usual | {symbol: size}
                with suppress(ZeroDivisionError):
                    if number(formula, sizes) == 0 and all(b.holds(sizes) for b in traced.bounds):
                        yield sizes


def _data(shapes: Shapes, sizes: Mapping[str, int]) -> dict[str, np.ndarray]:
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


def failed_symbols(
    program: Program, state: ModelState, traced: Traced[T], example: Shapes | None = None
) -> set[str]:
    """The symbols of a formula at whose zero the traced model differs from the real one, if any."""
    weights, structure = jax.tree.flatten(state)
    dtypes = [np.dtype(program.precision or "float32"), *(weight.dtype for weight in weights)]
    tolerance = 1 / 64 if any(dtype.itemsize < 4 for dtype in dtypes) else 1e-4

    @jax.jit
    def forward(weights: list[jax.Array], data: object) -> list[jax.Array]:
        outputs = program.apply(jax.tree.unflatten(structure, weights), data, False).outputs
        return jax.tree.leaves(outputs)

    def differs(formula: str) -> bool:
        for sizes in islice(_roots(formula, traced, example), _MOST_TRIES):
            data = _data(traced.shapes, sizes)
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
