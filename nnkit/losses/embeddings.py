"""Losses that pull embeddings of like examples together, and push the others apart.

They compare the rows of a batch. A row whose weight is zero is absent: it is never a negative.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from nnkit import checks
from nnkit.errors import BadValueError
from nnkit.functional.activations import log_softmax
from nnkit.functional.arrays import describe, is_floating, safe_divide, safe_root, wide
from nnkit.functional.normalization import l2_normalize
from nnkit.losses.reduction import element_weights, fill_masked, reduce_loss
from nnkit.losses.targets import numeric

Embeddings = ArrayLike | tuple[ArrayLike, ...]
ONE_GROUP = (
    "The targets put all rows in one group, so no row has a negative. Give rows that do not belong "
    "together different ids; if each row matches only its own partner, give None as the targets."
)


def _read_embeddings(
    given: object, count: int, usage: str, mask: ArrayLike | None, weights: ArrayLike | None
) -> tuple[list[Array], Array]:
    """One array `(batch, features)` or a tuple of `count`, as a list; and the rows' weights."""
    parts = given if isinstance(given, tuple) and len(given) == count else (given,)
    arrays = [wide(part) for part in parts if not isinstance(part, tuple | dict | None)]
    shapes = {array.shape for array in arrays}
    if len(arrays) < len(parts) or [len(shape) for shape in shapes] != [2]:
        raise BadValueError(f"{usage}, each of shape (batch, features); got {describe(given)}.")
    weights = element_weights(arrays[0][:, 0], mask, weights)
    return [fill_masked(array.astype(weights.dtype), weights, 1) for array in arrays], weights


def _other_rows(weights: Array) -> Array:
    """For each row, which other rows are present."""
    return (weights != 0)[None] & ~jnp.eye(len(weights), dtype=bool)


def _same_group(targets: ArrayLike | None, rows: int) -> Array:
    """Which pairs of rows have one id."""
    ids = None if targets is None else numeric(targets)
    if ids is None or is_floating(ids.dtype) or ids.shape not in ((rows,), (rows, 1)):
        raise BadValueError(
            f"Here the targets are integer ids of shape ({rows},), equal for rows that belong "
            f"together; got {describe(ids)}. A tuple of embeddings needs none: give None."
        )
    if rows > 1 and checks.on_host(targets) and len(np.unique(np.asarray(targets))) == 1:
        raise BadValueError(ONE_GROUP)
    return ids.reshape(rows, 1) == ids.reshape(1, rows)


def _nll_of_matches(logits: Array, candidates: Array, matches: Array) -> Array:
    """For each row, the mean over its matches of the cross-entropy among its candidates."""
    log_shares = jnp.where(matches, log_softmax(logits, where=candidates), 0)
    return safe_divide(-log_shares.sum(1), matches.sum(1, dtype=logits.dtype))


def _checked_temperature(temperature: ArrayLike, like: Array) -> Array:
    if not isinstance(temperature, jax.core.Tracer):
        return jnp.asarray(checks.positive("temperature", temperature), like.dtype)
    if temperature.size != 1:
        raise BadValueError(f"temperature must be one number, got {describe(temperature)}.")
    return jnp.where(temperature > 0, temperature, jnp.nan).astype(like.dtype).reshape(())


def info_nce(
    predictions: Embeddings,
    targets: ArrayLike | None = None,
    *,
    temperature: ArrayLike = 0.1,
    symmetric: bool = False,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduction: str = "mean",
) -> Array:
    """The cross-entropy of picking each row's match from the batch, by cosine over `temperature`.

    | predictions | targets | a row's matches |
    | --- | --- | --- |
    | `(queries, keys)` | None | the key in its row |
    | `(queries, keys)` | integer ids | all keys with its id |
    | queries | float keys | the key in its row |
    | embeddings | integer ids | the other rows with its id; a row without one does not count |

    Several matches weigh equally. `symmetric` takes the mean with the keys' picking of queries, as
    CLIP does. `temperature` may be traced, and so learned.

    >>> pair = jnp.eye(2), jnp.eye(2)
    >>> round(float(nk.losses.info_nce(pair, temperature=1.0)), 4)  # log(1 + 1 / e)
    0.3133
    """
    checks.flags(symmetric=symmetric)
    has_keys = targets is not None and is_floating(numeric(targets).dtype)
    if has_keys and targets is not None and not isinstance(predictions, tuple):
        predictions, targets = (predictions, targets), None
    usage = "info_nce takes embeddings, or a tuple (queries, keys)"
    arrays, weights = _read_embeddings(predictions, 2, usage, mask, weights)
    count, is_pair = len(weights), len(arrays) == 2
    diagonal = jnp.eye(count, dtype=bool)
    candidates = _other_rows(weights) | diagonal if is_pair else _other_rows(weights)
    matches = diagonal if is_pair and targets is None else _same_group(targets, count) & candidates

    queries, keys = l2_normalize(arrays[0]), l2_normalize(arrays[-1])
    logits = queries @ keys.T / _checked_temperature(temperature, queries)
    values = _nll_of_matches(logits, candidates, matches)
    if symmetric and is_pair:
        values = (values + _nll_of_matches(logits.T, candidates, matches)) / 2
    return reduce_loss(values, jnp.where(matches.any(1), weights, 0), reduction)


def _distances(first: Array, second: Array, p: float) -> Array:
    return safe_root((jnp.abs(first - second) ** p).sum(-1), p)


def triplet(
    predictions: Embeddings,
    targets: ArrayLike | None = None,
    *,
    margin: float = 1.0,
    p: float = 2.0,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduction: str = "mean",
) -> Array:
    """`max(0, |anchor - positive| - |anchor - negative| + margin)`, in the p-norm.

    `predictions` is `(anchors, positives, negatives)`, which needs no targets. Or it is one array
    of embeddings, and the targets are integer ids: each row is then an anchor, with the farthest
    row of its id and the nearest of another id. A row that lacks either does not count. PyTorch
    adds 1e-6 to each difference.
    """
    p = checks.norm_order(p)
    usage = "triplet takes embeddings, or a tuple (anchors, positives, negatives)"
    arrays, weights = _read_embeddings(predictions, 3, usage, mask, weights)
    if len(arrays) == 3:
        anchors, positives, negatives = arrays
    else:  # mine the hardest positive and negative of each row
        (anchors,) = arrays
        alike, others = _same_group(targets, len(anchors)), _other_rows(weights)
        is_positive, is_negative = alike & others, ~alike & others
        table = jax.lax.stop_gradient(_distances(anchors[:, None], anchors[None], p))
        positives = anchors[jnp.where(is_positive, table, -jnp.inf).argmax(1)]
        negatives = anchors[jnp.where(is_negative, table, jnp.inf).argmin(1)]
        weights = jnp.where(is_positive.any(1) & is_negative.any(1), weights, 0)
    gap = _distances(anchors, positives, p) - _distances(anchors, negatives, p)
    shortfall = gap + checks.number("margin", margin, 0, ends="[)")
    return reduce_loss(jnp.where(shortfall < 0, 0, shortfall), weights, reduction)
