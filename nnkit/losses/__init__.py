"""Losses, each called as `(predictions, targets)` and computed in at least float32.

`mask` (True means keep) and `weights` cover the leading axes of the loss's elements: examples,
or examples and tokens. `reduction` is "mean", "sum" or "none". The mean divides by the sum of
the weights that count, and is 0 where none do.
"""

from nnkit.losses.binary import (
    binary_cross_entropy,
    binary_focal,
    hinge,
    margin_ranking,
    soft_margin,
)
from nnkit.losses.multiclass import cross_entropy, focal, kl_divergence
from nnkit.losses.regression import cosine, huber, log_cosh, mae, mse, poisson
from nnkit.losses.sequences import ctc

__all__ = [
    "binary_cross_entropy",
    "binary_focal",
    "cosine",
    "cross_entropy",
    "ctc",
    "focal",
    "hinge",
    "huber",
    "kl_divergence",
    "log_cosh",
    "mae",
    "margin_ranking",
    "mse",
    "poisson",
    "soft_margin",
]
