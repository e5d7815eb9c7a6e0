"""Running `nk.metrics.on_host` metrics: all outputs and targets are gathered, then scored."""

import inspect
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from nnkit.errors import BadTypeError, BadValueError
from nnkit.functional.arrays import describe
from nnkit.metrics.host import OnHost
from nnkit.training.objective.base import host_figure
from nnkit.training.objective.functions import is_real

_TRIED = 13  # rows


class Examples(NamedTuple):
    """One head's host arrays. Outputs and targets may be trees of them."""

    outputs: Any
    targets: Any
    weights: np.ndarray | None

    def only(self, keep: np.ndarray) -> "Examples":
        """Those that `keep` marks on the leading axes, which become one."""
        for leaf in jax.tree.leaves(self):
            if leaf.shape[: keep.ndim] != keep.shape:
                raise BadValueError(
                    f"A metric on the host needs arrays that start with the shape {keep.shape}, "
                    f"of the rows or their weights, and got shape {leaf.shape}."
                )
        return jax.tree.map(lambda leaf: leaf[keep], self)

    def counted(self) -> "Examples":
        """Without what has a weight of zero."""
        if self.weights is None:
            return self
        is_column = self.weights.shape[1:] == (1,)
        examples = self._replace(weights=self.weights[:, 0]) if is_column else self
        return examples.only(np.asarray(examples.weights != 0))


def _joined(batches: Sequence[Examples]) -> Examples:
    try:
        return jax.tree.map(lambda *arrays: np.concatenate(arrays), *batches)
    except ValueError:
        raise BadValueError(
            "A metric on the host gets all batches as one array, but they differ in shape. Pad "
            "them to one length, or give each a mask as its weights."
        ) from None


def weight_options(metric: OnHost, weights: np.ndarray | None) -> dict[str, np.ndarray]:
    """How the metric gets weights that are more than a mask."""
    if weights is None or np.isin(weights, (0, 1)).all():
        return {}
    parameters = inspect.signature(metric.function).parameters
    if "sample_weight" not in parameters:
        raise BadValueError(
            f"The data has weights other than 0 and 1, which {metric.__name__} would ignore. "
            "Give that function a parameter sample_weight, as scikit-learn's have."
        )
    return {"sample_weight": weights}


class _CrossedError(Exception):
    """Ends a trial."""


class _Rows(np.ndarray):
    """An array that notices when a column of rows is broadcast against a flat array of them."""

    def __array_ufunc__(self, ufunc: np.ufunc, method: Any, *inputs: Any, **options: Any) -> Any:
        shapes = {array.shape for array in inputs if isinstance(array, _Rows)}
        if method == "__call__" and not ufunc.signature and {(_TRIED, 1), (_TRIED,)} <= shapes:
            raise _CrossedError
        plain = [np.asarray(a) if isinstance(a, _Rows) else a for a in inputs]
        result = getattr(ufunc, method)(*plain, **options)
        return result.view(_Rows) if isinstance(result, np.ndarray) else result


def _check_pairing(metric: OnHost, examples: Examples, options: dict[str, np.ndarray]) -> None:
    """Where only one of outputs and targets is a column, try the function on a few rows."""
    pair = examples.targets, examples.outputs
    if {getattr(array, "shape", (0, 0))[1:] for array in pair} != {(), (1,)}:
        return
    rows = np.arange(_TRIED) % len(examples.targets)
    targets, outputs = (array[rows].view(_Rows) for array in pair)
    weights = {name: value[rows] for name, value in options.items()}
    try:
        with warnings.catch_warnings(action="ignore"):
            metric.function(targets, outputs, **weights)
    except _CrossedError:
        raise BadValueError(
            f"{metric.__name__} broadcasts the batch axis: it gets targets of shape {pair[0].shape} "
            f"and outputs of shape {pair[1].shape}, and meets each row with every other. Give both "
            "one shape in it, as with predictions.reshape(targets.shape)."
        ) from None
    except Exception:  # it may need more rows, or both classes
        return


def on_all(metric: OnHost, batches: Sequence[Examples]) -> float | np.ndarray:
    """The metric's figure. The batches hold only what counts."""
    examples = _joined(batches)
    options = weight_options(metric, examples.weights)
    value = metric.function(examples.targets, examples.outputs, **options)
    if not is_real(np.asarray(value)):
        raise BadTypeError(
            f"{metric.__name__} must return a number or an array, got {describe(value)}."
        )
    if not np.asarray(value).ndim:  # an array would show its rows
        _check_pairing(metric, examples, options)
    return host_figure(value)
