"""Callbacks for `fit` and `loop`. A `Callback` is up to four functions of an `Event`."""

from nnkit.callbacks.loggers import csv_logger, live_plot, tensorboard
from nnkit.callbacks.monitors import early_stopping, keep_best, reduce_lr_on_plateau
from nnkit.callbacks.protocol import Callback, Event

__all__ = [
    "Callback",
    "Event",
    "csv_logger",
    "early_stopping",
    "keep_best",
    "live_plot",
    "reduce_lr_on_plateau",
    "tensorboard",
]
