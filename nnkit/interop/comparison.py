"""The check that an imported model gives what its module does."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import jax
import numpy as np

from nnkit.compiler.build import build
from nnkit.compiler.state import ModelState
from nnkit.errors import BadValueError, NNKitError, listing, warn
from nnkit.graph.analysis import Graph
from nnkit.graph.nodes import Model
from nnkit.interop.dataflow import Dataflow, operator_name
from nnkit.interop.examples import BATCH_FIRST, Example
from nnkit.interop.tensors import to_numpy
from nnkit.interop.torch_api import Module, TorchTensor, torch
from nnkit.interop.tracing import Trace, fixed_batch, in_mode, place_of

_TOLERANCE = 1e-3  # of a value, plus as much of the output's typical size
_COARSE_TOLERANCE = 0.1  # for a module in half precision
_FLOOR = 1e-6
_MOST_VALUES = 2**22  # in a batch that is made for a comparison


def _label(example: Example, batch: Mapping[str, TorchTensor]) -> str:
    rows = len(next(iter(batch.values())))
    return "the example" if batch is example.tensors else f"a batch of {rows} rows of the example"


def reference_outputs(module: Module, example: Example, batch: Mapping[str, TorchTensor]) -> Any:
    """The module's own result in eval mode. This also gives lazy modules their weights."""
    copies = [tensor.clone() for tensor in batch.values()]
    try:
        with in_mode(module, training=False), torch.no_grad():
            outputs = example.call(module, copies)
    except NNKitError:
        raise
    except Exception as error:  # the module's own code may raise anything
        raise BadValueError(
            f"The module fails on {_label(example, batch)}, in {place_of(error, module)}: {error}\n"
            f"Give the example in the module's own layout. {BATCH_FIRST}"
        ) from error
    if not jax.tree.leaves(outputs):
        raise BadValueError("The module returns no tensor.")
    return outputs


def _tolerance(tensors: list[TorchTensor]) -> float:
    """PyTorch's convolutions on a GPU round to TF32, which has the digits of half precision."""
    floats = [tensor for tensor in tensors if tensor.is_floating_point()]
    is_coarse = any(tensor.element_size() < 4 or tensor.is_cuda for tensor in floats)
    return _COARSE_TOLERANCE if is_coarse else _TOLERANCE


def _check(label: str, actual: np.ndarray, expected: np.ndarray, tolerance: float) -> None:
    if actual.size == expected.size:  # `squeeze` takes the axis of a batch of one
        actual = actual.reshape(expected.shape)
        is_float = expected.dtype.kind == "f"
        sizes = np.abs(expected[np.isfinite(expected)].astype(np.float64))
        sizes = sizes[sizes < 1e30]
        margin = tolerance * sizes.mean() + _FLOOR if sizes.size else 0
        if np.allclose(actual, expected, tolerance * is_float, margin * is_float, True):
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


def _other_batches(
    module: Module, example: Example, traced: Trace
) -> Iterator[tuple[dict[str, TorchTensor], Any]]:
    """A batch of the other parity, and those for which the module has a branch, with its results."""
    batch = example.batch(2 if example.rows % 2 else 3)
    yield batch, reference_outputs(module, example, batch)
    squeezes = any(
        operator_name(node).startswith("squeeze") for node in Dataflow(traced.program).keys
    )
    values_a_row = sum(tensor[0].numel() for tensor in example.tensors.values())
    for rows in sorted(traced.odd_sizes | ({1} if squeezes else set())):
        if rows > example.rows and rows * values_a_row > _MOST_VALUES:
            raise fixed_batch(f"its code has a branch for a batch of {rows}")
        batch = example.batch(rows)
        with suppress(BadValueError):  # where the module fails, there is nothing to differ from
            yield batch, reference_outputs(module, example, batch)


def compare(
    model: Model, state: ModelState, module: Module, example: Example, expected: Any, traced: Trace
) -> None:
    """Raise unless the model gives `expected`, and agrees with the module at other batch sizes."""
    for path, tensor in jax.tree.leaves_with_path(expected):
        if tensor.isnan().any():
            raise BadValueError(
                f"The module's output{jax.tree_util.keystr(path)} for the example holds NaN, so the "
                "model cannot be compared with it. Give an example like the real data."
            )
    used = Graph(model).inputs
    if unused := [name for name in example.tensors if name not in used]:
        warn(f"No output depends on {listing(unused)}, so the model has no such input.")
    precision = None if jax.dtypes.canonicalize_dtype(float) == np.float64 else "float32"
    _, predict = build(model, precision=precision)
    tolerance = _tolerance([*example.tensors.values(), *jax.tree.leaves(expected)])
    for batch, reference in [(example.tensors, expected), *_other_batches(module, example, traced)]:
        outputs = predict(state, {name: to_numpy(batch[name]) for name in used})
        pairs = zip(jax.tree.leaves(outputs), jax.tree.leaves_with_path(reference), strict=True)
        for actual, (path, tensor) in pairs:
            label = f"output{jax.tree_util.keystr(path)} for {_label(example, batch)}"
            _check(label, np.asarray(actual), to_numpy(tensor), tolerance)
