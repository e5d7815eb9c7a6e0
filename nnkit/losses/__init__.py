"""Losses, each called as `(predictions, targets)` and computed in at least float32.

`mask` (True means keep) and `weights` cover the leading axes of the loss's elements: examples,
or examples and tokens. `reduction` is "mean", "sum" or "none". The mean divides by the sum of
the weights that count, and is 0 where none do.
"""

import typing as _typing

from nnkit.hints import not_in_module as _not_in_module
from nnkit.losses.classification import (
    binary_cross_entropy,
    binary_focal,
    cross_entropy,
    focal,
    hinge,
    kl_divergence,
    margin_ranking,
    soft_margin,
)
from nnkit.losses.embeddings import info_nce, triplet
from nnkit.losses.regression import cosine, huber, log_cosh, mae, mse, poisson, quantile
from nnkit.losses.segmentation import dice
from nnkit.losses.sequences import ctc

__all__ = [
    "binary_cross_entropy",
    "binary_focal",
    "cosine",
    "cross_entropy",
    "ctc",
    "dice",
    "focal",
    "hinge",
    "huber",
    "info_nce",
    "kl_divergence",
    "log_cosh",
    "mae",
    "margin_ranking",
    "mse",
    "poisson",
    "quantile",
    "soft_margin",
    "triplet",
]

if not _typing.TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> object:
        raise _not_in_module("nk.losses", name, __all__)
