"""Scaled dot-product attention. `jax.nn`'s averages hidden keys and aligns `causal` at the start."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from nnkit import checks
from nnkit.errors import BadTypeError, BadValueError
from nnkit.functional.arrays import boolean, floating, is_floating, wide, wide_dtype
from nnkit.functional.dropout import checked_rate, dropout
from nnkit.functional.kernels.blocked_attention import IN_BLOCKS, Hiding, Scoring, capped
from nnkit.functional.kernels.cudnn_attention import CUDNN
from nnkit.functional.kernels.forms import kernel
from nnkit.functional.kernels.random_masks import typed_key
from nnkit.functional.kernels.windowed_attention import IN_WINDOWS
from nnkit.functional.softmax import softmax

Shape = tuple[int, int, int, int]  # batch, heads, queries, keys


def _weights(scoring: Scoring, query: Array, key: Array, hiding: Hiding) -> Array:
    key = jnp.repeat(wide(key), query.shape[2] // key.shape[2], axis=2)
    scores = jnp.einsum("bqhd,bkhd->bhqk", wide(query), key) * scoring.scale
    scores = capped(scores, scoring.softcap)
    if hiding.bias is not None:
        scores += hiding.bias
    queries, keys = scores.shape[2:]
    places = jnp.arange(queries, dtype=jnp.int32) + (keys - queries if scoring.causal else 0)
    behind = places[None, None, :, None] - jnp.arange(keys, dtype=jnp.int32)[None, None, None]
    if scoring.causal:
        scores = jnp.where(behind >= 0, scores, -jnp.inf)
    if scoring.window is not None:
        scores = jnp.where(jnp.abs(behind) < scoring.window, scores, -jnp.inf)
    weights = softmax(scores, where=hiding.mask)
    if hiding.dropout_key is not None:
        weights = dropout(hiding.dropout_key, weights, hiding.rate)
    return weights


def _mixed(weights: Array, value: Array) -> Array:
    repeated = jnp.repeat(wide(value), weights.shape[1] // value.shape[2], axis=2)
    return jnp.einsum("bhqk,bkhd->bqhd", weights, repeated).astype(value.dtype)


def _mix_values(scoring: Scoring, query: Array, key: Array, value: Array, hiding: Hiding) -> Array:
    return _mixed(_weights(scoring, query, key, hiding), value)


_attend = kernel(_mix_values, cuda=[CUDNN], default=[IN_WINDOWS, IN_BLOCKS])


def _check_shapes(query: Array, key: Array, value: Array) -> None:
    if (
        {query.ndim, key.ndim, value.ndim} != {4}
        or key.shape[:3] != value.shape[:3]
        or (query.shape[0], query.shape[3]) != (key.shape[0], key.shape[3])
    ):
        raise BadValueError(
            "Expected query, key and value of shape (batch, time, heads, head size), with one "
            f"batch and matching sizes; got {query.shape}, {key.shape} and {value.shape}."
        )
    checks.divides("The key-value heads", key.shape[2], "the query heads", query.shape[2])


def _broadcasts(array: Array, full: Shape) -> bool:
    sizes = zip(array.shape, full, strict=False)
    return array.ndim == 4 and all(size in (1, wanted) for size, wanted in sizes)


def checked_bias(bias: ArrayLike, full: Shape) -> Array:
    bias = jnp.asarray(bias)
    if not is_floating(bias.dtype):
        raise BadTypeError(
            f"bias is added to the scores, so it must be floating, got {bias.dtype}. "
            "To hide keys, use mask=."
        )
    if not _broadcasts(bias, full):
        raise BadValueError(
            f"Expected a bias of shape (batch, heads, queries, keys) = {full}, where any size may "
            f"be 1; got shape {bias.shape}."
        )
    return bias


def checked_mask(mask: ArrayLike, full: Shape) -> Array:
    mask = boolean(mask)
    batch, _, _, keys = full
    if mask.shape == (batch, keys):
        return mask[:, None, None, :]
    if not _broadcasts(mask, full):
        raise BadValueError(
            f"Expected a mask of shape (batch, keys) = {(batch, keys)}, or one that "
            f"broadcasts to (batch, heads, queries, keys) = {full}; got shape {mask.shape}."
        )
    return mask


@jax.custom_jvp
def _faults_into_keys(key: Array, value: Array) -> tuple[Array, Array]:
    """Make a NaN key of each value that is not finite, so that only queries that see it get NaN.

    A hidden key's score is replaced, but a hidden value is multiplied by zero, which keeps a NaN.
    """
    finite = jnp.isfinite(value)
    return jnp.where(finite.all(-1, keepdims=True), key, jnp.nan), jnp.where(finite, value, 0)


# Finite arrays pass unchanged, so the derivative needs no pass of its own.
_faults_into_keys.defjvp(lambda arrays, tangents: (_faults_into_keys(*arrays), tangents))


def attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    causal: bool = False,
    window: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    dropout: ArrayLike = 0.0,
    dropout_key: Array | None = None,
    return_weights: bool = False,
) -> Any:
    """`softmax(scale * query @ key.T) @ value`, all of shape `(batch, time, heads, head size)`.

    `scale` defaults to `head size ** -0.5`. With fewer key-value heads, each serves a run of
    adjacent query heads. `mask` is `(batch, keys)` or `(batch, heads, queries, keys)`, and a
    query that sees no key gives zeros. `causal` aligns the last query with the last key, where
    PyTorch aligns the first ones. `dropout` is the rate at which attention weights are dropped.
    A NaN in a key or value reaches only the outputs of the queries that see it.

    `window=n` hides key `j` from query `i` unless `|i - j| < n`, after that alignment. `softcap=c`
    makes each scaled score `c * tanh(score / c)`. Then `bias` is added, of shape
    `(batch or 1, heads or 1, queries, keys)`. `return_weights` gives `(output, weights)`, with
    the weights after dropout, of shape `(batch, heads, queries, keys)`.
    """
    query = floating(query)
    key = floating(key).astype(query.dtype)
    value = floating(value).astype(query.dtype)
    _check_shapes(query, key, value)
    batch, queries, heads, size = query.shape
    scale = size**-0.5 if scale is None else checks.number("scale", scale)
    window = None if window is None else checks.integer("window", window)
    softcap = None if softcap is None else checks.positive("softcap", softcap)
    checks.flags(return_weights=return_weights)
    rate = checked_rate(dropout, query.dtype, "dropout")
    if dropout_key is not None:
        dropout_key = typed_key(dropout_key)
    elif checks.rate(dropout, "dropout"):
        raise BadValueError(f"dropout={dropout} needs a dropout_key.")

    full = (batch, heads, queries, key.shape[1])
    bias = None if bias is None else checked_bias(bias, full).astype(wide_dtype(query.dtype))
    keep = None if mask is None else checked_mask(mask, full)
    if keep is not None:
        # Padding may hold anything, and zero times NaN would spread it, in gradients too.
        seen = keep.any(axis=(1, 2))[:, :, None, None]
        key = jnp.where(seen, key, 0)
        value = jnp.where(seen, value, 0)
    if window or (causal and queries != 1) or (keep is not None and keep.shape[1:3] != (1, 1)):
        key, value = _faults_into_keys(key, value)
    scoring = Scoring(causal, scale, window and min(window, 2**31 - 1), softcap)
    hiding = Hiding(keep, dropout_key, rate, bias)
    if return_weights:
        weights = _weights(scoring, query, key, hiding)
        return _mixed(weights, value), weights.astype(query.dtype)
    return _attend(scoring, query, key, value, hiding)
