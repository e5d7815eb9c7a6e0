"""Losses for real-valued targets."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from nnkit import checks
from nnkit.errors import BadValueError
from nnkit.functional.arrays import at_least, ratio, root, wide
from nnkit.losses.multiclass import safe_log
from nnkit.losses.reduction import reduced, times
from nnkit.losses.targets import element_weights, hidden, paired, weighted_pair


def mse(
    predictions: ArrayLike,
    targets: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduction: str = "mean",
) -> Array:
    """`(predictions - targets) ** 2`."""
    predictions, targets, weights = weighted_pair(predictions, targets, mask, weights)
    return reduced(jnp.square(predictions - targets), weights, reduction)


def mae(
    predictions: ArrayLike,
    targets: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduction: str = "mean",
) -> Array:
    """`|predictions - targets|`, with a gradient of zero at zero."""
    predictions, targets, weights = weighted_pair(predictions, targets, mask, weights)
    errors = predictions - targets
    return reduced(errors * jnp.sign(errors), weights, reduction)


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
    predictions, targets, weights = weighted_pair(predictions, targets, mask, weights)
    values = optax.huber_loss(predictions, targets, delta=checks.positive("delta", delta))
    return reduced(values, weights, reduction)


def _for_each_level(predictions: Array, targets: ArrayLike, count: int) -> Array:
    if predictions.ndim < 2 or predictions.shape[-1] != count:
        raise BadValueError(
            f"{count} quantiles need predictions of shape (batch, ..., {count}), got "
            f"{predictions.shape}."
        )
    _, targets = paired(predictions[..., :1], targets)
    return jnp.broadcast_to(targets.reshape(*predictions.shape[:-1], 1), predictions.shape)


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
        targets = _for_each_level(predictions, targets, len(levels))
    predictions, targets, weights = weighted_pair(predictions, targets, mask, weights)
    errors = targets - predictions
    slopes = jnp.broadcast_to(jnp.asarray(levels, errors.dtype).squeeze(), errors.shape)
    return reduced(errors * jnp.where(errors < 0, slopes - 1, slopes), weights, reduction)


def log_cosh(
    predictions: ArrayLike,
    targets: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduction: str = "mean",
) -> Array:
    """`log(cosh(predictions - targets))`."""
    predictions, targets, weights = weighted_pair(predictions, targets, mask, weights)
    return reduced(optax.log_cosh(predictions, targets), weights, reduction)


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
    predictions, targets, weights = weighted_pair(predictions, targets, mask, weights)
    rate = jnp.exp(predictions) if log_input else predictions
    log_rate = predictions if log_input else safe_log(predictions)
    return reduced(rate - times(targets, log_rate), weights, reduction)


def cosine(
    predictions: ArrayLike,
    targets: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduction: str = "mean",
) -> Array:
    """One minus the cosine of the angle between vectors on the last axis; 1 for a zero vector."""
    predictions, targets = paired(predictions, targets)
    weights = element_weights(at_least(predictions, 1, "(..., features)")[..., 0], mask, weights)
    predictions = hidden(predictions, weights)
    targets = hidden(targets, weights)
    lengths = root(jnp.square(predictions).sum(-1), 2) * root(jnp.square(targets).sum(-1), 2)
    cosines = ratio((predictions * targets).sum(-1), lengths)
    return reduced(1 - cosines, weights, reduction)
