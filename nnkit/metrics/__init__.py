"""Metrics, exact over a whole data set at any batch size.

Call one as `(predictions, targets)`, or give it to `fit` by name, as it is, or with options by
`functools.partial`. A plain function that returns a value for each example is a metric too.
"""

from nnkit.metrics.averages import mae, mse, perplexity
from nnkit.metrics.classification import accuracy, confusion_matrix, top_k_accuracy
from nnkit.metrics.host import on_host
from nnkit.metrics.per_class import f1, precision, recall, specificity
from nnkit.metrics.protocol import metric

__all__ = [
    "accuracy",
    "confusion_matrix",
    "f1",
    "mae",
    "metric",
    "mse",
    "on_host",
    "perplexity",
    "precision",
    "recall",
    "specificity",
    "top_k_accuracy",
]
