"""Losses for real-valued targets."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from nnkit import checks
from nnkit.errors import BadValueError
from nnkit.functional.arrays import safe_divide, safe_root, wide, with_min_rank
from nnkit.losses.reduction import (
    element_weights,
    fill_masked,
    reduce_loss,
    safe_log,
    safe_multiply,
)
from nnkit.losses.targets import match_shapes, read_real


def mse(
    predictions: ArrayLike,
    targets: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduction: str = "mean",
) -> Array:
    """`(predictions - targets) ** 2`."""
    predictions, targets, weights = read_real(predictions, targets, mask, weights)
    return reduce_loss(jnp.square(predictions - targets), weights, reduction)


def mae(
    predictions: ArrayLike,
    targets: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduction: str = "mean",
) -> Array:
    """`|predictions - targets|`, with a gradient of zero at zero."""
    predictions, targets, weights = read_real(predictions, targets, mask, weights)
    errors = predictions - targets
    return reduce_loss(errors * jnp.sign(errors), weights, reduction)


def huber(
    predictions: ArrayLike,
    targets: ArrayLike,
    *,
    delta: float = 1.0,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduction: str = "mean",
) -> Array:
    """`error ** 2 / 2` up to `|error| = delta`, and `delta * (|error| - delta / 2)` beyond."""
    predictions, targets, weights = read_real(predictions, targets, mask, weights)
    values = optax.huber_loss(predictions, targets, delta=checks.positive("delta", delta))
    return reduce_loss(values, weights, reduction)


def quantile(
    predictions: ArrayLike,
    targets: ArrayLike,
    *,
    q: float | Sequence[float] = 0.5,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduction: str = "mean",
) -> Array:
    """`q * error` below the target and `(1 - q) * error` above it, least at the quantile `q`.

    For several levels, the predictions' last axis has one for each, and the targets lack that axis.

    >>> float(nk.losses.quantile(jnp.array([[0.0, 4.0]]), jnp.array([2.0]), q=(0.25, 0.75)))
    0.5
    """
    given = np.ravel(q).tolist() if np.ndim(q) else [q]
    levels = [checks.number("q", level, 0, 1, "[]") for level in given]
    predictions = wide(predictions)
    if np.ndim(q):
        if predictions.ndim < 2 or predictions.shape[-1] != len(levels):
            raise BadValueError(
                f"{len(levels)} quantiles need predictions of shape (batch, ..., {len(levels)}), "
                f"got {predictions.shape}."
            )
        _, targets = match_shapes(predictions[..., :1], targets)
        targets = jnp.broadcast_to(targets.reshape(*predictions.shape[:-1], 1), predictions.shape)
    predictions, targets, weights = read_real(predictions, targets, mask, weights)
    errors = targets - predictions
    slopes = jnp.broadcast_to(jnp.asarray(levels, errors.dtype).squeeze(), errors.shape)
    return reduce_loss(errors * jnp.where(errors < 0, slopes - 1, slopes), weights, reduction)


def log_cosh(
    predictions: ArrayLike,
    targets: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduction: str = "mean",
) -> Array:
    """`log(cosh(predictions - targets))`."""
    predictions, targets, weights = read_real(predictions, targets, mask, weights)
    return reduce_loss(optax.log_cosh(predictions, targets), weights, reduction)


def poisson(
    predictions: ArrayLike,
    targets: ArrayLike,
    *,
    log_input: bool = False,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduction: str = "mean",
) -> Array:
    """`rate - targets * log(rate)`. Predictions are rates, or their logarithms with `log_input`.

    PyTorch defaults to `log_input=True`, and adds 1e-8 to a rate.
    """
    checks.flags(log_input=log_input)
    predictions, targets, weights = read_real(predictions, targets, mask, weights)
    rate = jnp.exp(predictions) if log_input else predictions
    log_rate = predictions if log_input else safe_log(predictions)
    return reduce_loss(rate - safe_multiply(targets, log_rate), weights, reduction)


def cosine(
    predictions: ArrayLike,
    targets: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduction: str = "mean",
) -> Array:
    """One minus the cosine of the angle between vectors on the last axis; 1 for a zero vector."""
    predictions, targets = match_shapes(predictions, targets)
    weights = element_weights(
        with_min_rank(predictions, 1, "(..., features)")[..., 0], mask, weights
    )
    predictions, targets = fill_masked(predictions, weights), fill_masked(targets, weights)
    lengths = safe_root(jnp.square(predictions).sum(-1), 2) * safe_root(
        jnp.square(targets).sum(-1), 2
    )
    return reduce_loss(
        1 - safe_divide((predictions * targets).sum(-1), lengths), weights, reduction
    )
