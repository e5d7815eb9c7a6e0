"""The final check of an import: the model must give what the module does."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import jax
import numpy as np

from nnkit.compiler.build import build
from nnkit.compiler.state import ModelState
from nnkit.errors import BadValueError, listing, warn
from nnkit.graph.graph import Graph
from nnkit.graph.nodes import Model
from nnkit.interop.example import Batch, Example, fixed_batch_error
from nnkit.interop.fx_nodes import operator_name
from nnkit.interop.proxies import to_numpy
from nnkit.interop.tracing import Trace
from nnkit.interop.training_mode import Dataflow

_TOLERANCE = 1e-3  # of a value, plus as much of the output's typical size
_COARSE_TOLERANCE = 0.1  # for half precision, and for a GPU, whose convolutions round to TF32
_ABSOLUTE_TOLERANCE = 1e-6
_MOST_VALUES = 2**22  # in a batch that is made for a comparison


def _check_close(label: str, actual: np.ndarray, expected: np.ndarray, tolerance: float) -> None:
    if actual.size == expected.size:  # `squeeze` takes the axis of a batch of one
        actual = actual.reshape(expected.shape)
        is_float = expected.dtype.kind == "f"
        sizes = np.abs(expected[np.isfinite(expected)].astype(np.float64))
        sizes = sizes[sizes < 1e30]
        margin = tolerance * sizes.mean() + _ABSOLUTE_TOLERANCE if sizes.size else 0
        if np.allclose(actual, expected, tolerance * is_float, margin * is_float, equal_nan=True):
            return
        with np.errstate(invalid="ignore"):
            detail = f"by up to {np.abs(actual.astype(np.float64) - expected).max():.3g}"
    else:
        detail = f"with the shape {actual.shape} for {expected.shape}"
    raise BadValueError(
        f"The imported model differs from the module in its {label}, {detail}. The module may draw "
        "random numbers in eval mode, keep state between calls, depend on the batch size, or need "
        "more than float32. Import its parts one by one to find the place."
    )


def _other_batches(example: Example, traced: Trace) -> Iterator[tuple[Batch, Any]]:
    """A batch of the other parity and those for which the module has a branch, with its outputs."""
    batch = example.batch(2 if example.rows % 2 else 3)
    yield batch, example.outputs(batch)
    squeezes = any(operator_name(n).startswith("squeeze") for n in Dataflow(traced.program).keys)
    row_size = sum(x[0].numel() for x in example.tensors.values())
    for rows in sorted(traced.branch_sizes | ({1} if squeezes else set())):
        if rows > example.rows and rows * row_size > _MOST_VALUES:
            raise fixed_batch_error(f"its code has a branch for a batch of {rows}")
        batch = example.batch(rows)
        with suppress(BadValueError):  # where the module fails, there is nothing to differ from
            yield batch, example.outputs(batch)


def compare(
    model: Model, state: ModelState, example: Example, expected: Any, traced: Trace
) -> None:
    """Raise unless the model gives `expected`, and agrees with the module at other batch sizes."""
    for path, y in jax.tree.leaves_with_path(expected):
        if y.isnan().any():
            raise BadValueError(
                f"The module's output{jax.tree_util.keystr(path)} for the example holds NaN, so the "
                "model cannot be compared with it. Give an example like the real data."
            )
    used = Graph(model).inputs
    if unused := [name for name in example.tensors if name not in used]:
        warn(f"No output depends on {listing(unused)}, so the model has no such input.")
    precision = None if jax.dtypes.canonicalize_dtype(float) == np.float64 else "float32"
    _, predict = build(model, precision=precision)
    floats = [x for x in jax.tree.leaves((example.tensors, expected)) if x.is_floating_point()]
    is_coarse = any(x.element_size() < 4 or x.is_cuda for x in floats)
    tolerance = _COARSE_TOLERANCE if is_coarse else _TOLERANCE
    for batch, reference in [(example.tensors, expected), *_other_batches(example, traced)]:
        outputs = predict(state, {name: to_numpy(batch[name]) for name in used})
        pairs = zip(jax.tree.leaves(outputs), jax.tree.leaves_with_path(reference), strict=True)
        for actual, (path, y) in pairs:
            label = f"output{jax.tree_util.keystr(path)} for {example.describe(batch)}"
            _check_close(label, np.asarray(actual), to_numpy(y), tolerance)
