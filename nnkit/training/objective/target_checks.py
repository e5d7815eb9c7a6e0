"""Checks of host targets against the loss and the metrics that will read them."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from nnkit import losses
from nnkit.losses.targets import check_binary, check_labels
from nnkit.training.objective.measures import (
    BINARY_LOSSES,
    CATEGORICAL_LOSSES,
    MARGIN_LOSSES,
    Measure,
)

OutputShape = Callable[[], jax.ShapeDtypeStruct]  # called only where needed, since it traces


def check_for_loss(
    loss: Measure, shape: OutputShape, targets: np.ndarray, weights: np.ndarray | None
) -> None:
    if loss.function in CATEGORICAL_LOSSES and not jnp.issubdtype(targets.dtype, jnp.floating):
        output = shape()
        if output.shape != targets.shape and output.shape[1:][-1:] > (1,):
            factors = () if loss.function is losses.ctc else (weights,)
            check_labels(targets, output.shape[-1], loss.setting("ignore_index"), *factors)
    elif loss.function in BINARY_LOSSES + MARGIN_LOSSES:
        check_binary(targets, 0 if loss.function in BINARY_LOSSES else -1, weights)
