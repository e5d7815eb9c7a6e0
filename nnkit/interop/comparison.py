"""The check that an imported model gives what its module does."""

from typing import Any

import jax
import numpy as np

from nnkit.compiler.build import build
from nnkit.compiler.state import ModelState
from nnkit.errors import BadValueError, NNKitError, listing, warn
from nnkit.graph.analysis import Graph
from nnkit.graph.nodes import Model
from nnkit.interop.examples import BATCH_FIRST, Example
from nnkit.interop.tensors import to_numpy
from nnkit.interop.torch_api import Module, TorchTensor, torch
from nnkit.interop.tracing import in_mode, place_of

_TOLERANCE = 1e-3  # of a value, plus as much of the output's typical size
_COARSE_TOLERANCE = 0.1  # for a module in half precision
_FLOOR = 1e-6


def reference_outputs(module: Module, example: Example) -> Any:
    """The module's own result in eval mode. This also gives lazy modules their weights."""
    copies = [tensor.clone() for tensor in example.tensors.values()]
    try:
        with in_mode(module, training=False), torch.no_grad():
            outputs = example.call(module, copies)
    except NNKitError:
        raise
    except Exception as error:  # the module's own code may raise anything
        raise BadValueError(
            f"The module fails on the example, in {place_of(error, module)}: {error}\n"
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
    if np.isnan(expected).any():
        raise BadValueError(
            f"The module's {label} holds NaN on the example, so the model cannot be compared with "
            "it. Give an example like the real data."
        )
    if actual.size == expected.size:  # `squeeze` takes the axis of a batch of one
        actual = actual.reshape(expected.shape)
        is_float = expected.dtype.kind == "f"
        sizes = np.abs(expected[np.isfinite(expected)].astype(np.float64))
        sizes = sizes[sizes < 1e30]
        margin = tolerance * sizes.mean() + _FLOOR if sizes.size else 0
        if np.allclose(actual, expected, tolerance * is_float, margin * is_float):
            return
        with np.errstate(invalid="ignore"):
            detail = f"by up to {np.abs(actual.astype(np.float64) - expected).max():.3g}"
    else:
        detail = f"with the shape {actual.shape} for {expected.shape}"
    raise BadValueError(
        f"The imported model differs from the module on the example: in its {label}, {detail}. "
        "The module may draw random numbers in eval mode, keep state between calls, or need more "
        "than float32. Import its parts one by one to find the place."
    )


def compare(model: Model, state: ModelState, example: Example, expected: Any) -> None:
    used = Graph(model).inputs
    if unused := [name for name in example.tensors if name not in used]:
        warn(f"No output depends on {listing(unused)}, so the model has no such input.")
    x = {name: to_numpy(example.tensors[name]) for name in used}
    precision = None if jax.dtypes.canonicalize_dtype(float) == np.float64 else "float32"
    outputs = build(model, precision=precision)[1](state, x)
    tolerance = _tolerance([*example.tensors.values(), *jax.tree.leaves(expected)])
    pairs = zip(jax.tree.leaves(outputs), jax.tree.leaves_with_path(expected), strict=True)
    for actual, (path, tensor) in pairs:
        label = f"output{jax.tree_util.keystr(path)}"
        _check(label, np.asarray(actual), to_numpy(tensor), tolerance)
