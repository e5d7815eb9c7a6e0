"""Scaled dot-product attention. `jax.nn`'s averages hidden keys and aligns `causal` at the start."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from nnkit import checks
from nnkit.errors import BadValueError
from nnkit.functional.arrays import boolean, floating, wide
from nnkit.functional.dropout import checked_rate, dropout
from nnkit.functional.kernels.blocked_attention import IN_BLOCKS, Hiding, Scoring
from nnkit.functional.kernels.cudnn_attention import CUDNN
from nnkit.functional.kernels.forms import kernel
from nnkit.functional.kernels.random_masks import typed_key
from nnkit.functional.softmax import softmax


def _mix_values(scoring: Scoring, query: Array, key: Array, value: Array, hiding: Hiding) -> Array:
    members = query.shape[2] // key.shape[2]
    key = jnp.repeat(wide(key), members, axis=2)
    value = jnp.repeat(wide(value), members, axis=2)
    scores = jnp.einsum("bqhd,bkhd->bhqk", wide(query), key) * scoring.scale
    if scoring.causal:
        queries, keys = scores.shape[2:]
        scores = jnp.where(jnp.tri(queries, keys, keys - queries, bool), scores, -jnp.inf)
    weights = softmax(scores, where=hiding.mask)
    if hiding.dropout_key is not None:
        weights = dropout(hiding.dropout_key, weights, hiding.rate)
    return jnp.einsum("bhqk,bkhd->bqhd", weights, value).astype(query.dtype)


_attend = kernel(_mix_values, cuda=[CUDNN], default=[IN_BLOCKS])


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


def _mask(mask: ArrayLike, full: tuple[int, int, int, int]) -> Array:
    mask = boolean(mask)
    batch, _, _, keys = full
    if mask.shape == (batch, keys):
        return mask[:, None, None, :]
    sizes = zip(mask.shape, full, strict=False)
    if mask.ndim != 4 or any(size not in (1, wanted) for size, wanted in sizes):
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
    causal: bool = False,
    scale: float | None = None,
    dropout: ArrayLike = 0.0,
    dropout_key: Array | None = None,
) -> Array:
    """`softmax(scale * query @ key.T) @ value`, all of shape `(batch, time, heads, head size)`.

    `scale` defaults to `head size ** -0.5`. With fewer key-value heads, each serves a run of
    adjacent query heads. `mask` is `(batch, keys)` or `(batch, heads, queries, keys)`, and a
    query that sees no key gives zeros. `causal` aligns the last query with the last key, where
    PyTorch aligns the first ones. `dropout` is the rate at which attention weights are dropped.
    A NaN in a key or value reaches only the outputs of the queries that see it.
    """
    query = floating(query)
    key = floating(key).astype(query.dtype)
    value = floating(value).astype(query.dtype)
    _check_shapes(query, key, value)
    batch, queries, heads, size = query.shape
    scale = size**-0.5 if scale is None else checks.number("scale", scale)
    rate = checked_rate(dropout, query.dtype, "dropout")
    if dropout_key is not None:
        dropout_key = typed_key(dropout_key)
    elif checks.rate(dropout, "dropout"):
        raise BadValueError(f"dropout={dropout} needs a dropout_key.")

    keep = None if mask is None else _mask(mask, (batch, heads, queries, key.shape[1]))
    if keep is not None:
        # Padding may hold anything, and zero times NaN would spread it, in gradients too.
        seen = keep.any(axis=(1, 2))[:, :, None, None]
        key = jnp.where(seen, key, 0)
        value = jnp.where(seen, value, 0)
    if (causal and queries != 1) or (keep is not None and keep.shape[1:3] != (1, 1)):
        key, value = _faults_into_keys(key, value)
    return _attend(Scoring(causal, scale), query, key, value, Hiding(keep, dropout_key, rate))
