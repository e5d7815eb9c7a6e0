"""Whether a user's code computes with symbolic sizes what it does with numbers.

A symbol equals no number, and is always true. So `if length % 2` or `x.squeeze()` can take another
path than in `predict`, without an error. A trial can only take freedom from an export.
"""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import TypeVar

import jax
import numpy as np

from nnkit.compiler.inputs import Shapes
from nnkit.compiler.programs import Program
from nnkit.compiler.state import ModelState
from nnkit.errors import NNKitError, quietly
from nnkit.functional.arrays import is_floating
from nnkit.functional.derivatives import forward_mode
from nnkit.graph.kinds import is_ours
from nnkit.graph.nodes import Layer
from nnkit.storage.export.search import Traced

T = TypeVar("T")

_LENGTHS = (6, 7, 32, 33, 128, 129, 2, 3)  # for want of an example
_TRIALS = 2  # an even and an odd size


def _is_foreign(value: object) -> bool:
    """Whether a layer or one of its options is a user's code."""
    if isinstance(value, Layer):
        return not is_ours(value.definition.function) or any(
            map(_is_foreign, value.options.values())
        )
    return callable(value) and not is_ours(value)


def _candidates(shapes: Shapes, example: Shapes | None) -> Iterator[dict[str, int]]:
    """Sizes for the symbols: the example's and those beside them, in a small batch."""
    places = {
        str(size): (name, axis)
        for name, array in shapes.items()
        for axis, size in enumerate(array.shape)
        if jax.export.is_symbolic_dim(size)
    }
    if all(axis == 0 for _, axis in places.values()):
        return
    for turn in _LENGTHS if example is None else (0, 1, -1):
        sizes = {}
        for symbol, (name, axis) in places.items():
            length = turn if example is None else example[name].shape[axis] + turn
            sizes[symbol] = max(length, 1) if axis else 2
        yield sizes


def _data(shapes: Shapes, sizes: Mapping[str, int]) -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)
    data = {}
    for name, array in shapes.items():
        values = random.random([sizes.get(str(size), size) for size in array.shape])
        data[name] = (values if is_floating(array.dtype) else values > 0.3).astype(array.dtype)
    return data


def _is_near(first: jax.Array, second: jax.Array) -> bool:
    """Within what half precision rounds away."""
    actual, expected = (np.nan_to_num(np.asarray(y, np.float64)) for y in (first, second))
    largest = np.abs(expected).max(initial=0)
    return actual.shape == expected.shape and np.allclose(actual, expected, 0, largest / 64)


def passes_trial(
    program: Program, state: ModelState, traced: Traced[T], example: Shapes | None = None
) -> bool:
    """False if the model, traced with these symbols, differs from itself at some real size."""
    candidates = _candidates(traced.shapes, example)
    allowed = (sizes for sizes in candidates if all(bound.holds(sizes) for bound in traced.bounds))
    trials = [_data(traced.shapes, sizes) for sizes in islice(allowed, _TRIALS)]
    if not trials or not any(_is_foreign(step.layer) for step in program.graph.steps):
        return True
    weights, structure = jax.tree.flatten(state)

    @jax.jit
    def forward(weights: list[jax.Array], data: object) -> list[jax.Array]:
        outputs = program.apply(jax.tree.unflatten(structure, weights), data, False).outputs
        return jax.tree.leaves(outputs)

    with forward_mode(), quietly():
        try:
            symbolic = jax.export.export(forward)(weights, traced.shapes)
        except (RuntimeError, ValueError):  # JAX runs no symbolic program with a hook or a print
            return True
        for data in trials:
            try:
                expected = forward(weights, data)
            except NNKitError:
                return False
            actual = symbolic.call(weights, data)
            if len(actual) != len(expected) or not all(map(_is_near, actual, expected)):
                return False
    return True
