"""Metrics of a whole data set, which do not depend on the batch size.

Call one as `(predictions, targets)`, or give it to `fit` by name, as it is, or with options by
`functools.partial`. A plain function that returns a value for each example is a metric too.
"""

import typing as _typing

from nnkit.hints import not_in_module as _not_in_module
from nnkit.metrics.base import metric, on_host
from nnkit.metrics.classification import (
    accuracy,
    confusion_matrix,
    f1,
    iou,
    perplexity,
    precision,
    recall,
    specificity,
    top_k_accuracy,
)
from nnkit.metrics.curves import average_precision, roc_auc
from nnkit.metrics.regression import mae, mse, r2, rmse

__all__ = [
    "accuracy",
    "average_precision",
    "confusion_matrix",
    "f1",
    "iou",
    "mae",
    "metric",
    "mse",
    "on_host",
    "perplexity",
    "precision",
    "r2",
    "recall",
    "rmse",
    "roc_auc",
    "specificity",
    "top_k_accuracy",
]

if not _typing.TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> object:
        raise _not_in_module("nk.metrics", name, __all__)
