"""Scaled dot-product attention. `jax.nn`'s averages masked keys and aligns `causal` at the start."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from nnkit import checks
from nnkit.errors import BadTypeError, BadValueError
from nnkit.functional.activations import softmax
from nnkit.functional.arrays import boolean, broadcasts_to, floating, is_floating, wide, wide_dtype
from nnkit.functional.dropout import checked_rate, dropout
from nnkit.functional.kernels import attention as tuned
from nnkit.functional.kernels.attention import AttentionOptions, ScoreModifiers, soft_cap
from nnkit.functional.kernels.cudnn_attention import CUDNN
from nnkit.functional.kernels.variants import Kernel
from nnkit.functional.random import typed_key

ScoresShape = tuple[int, int, int, int]  # batch, heads, queries, keys


def _weights(options: AttentionOptions, query: Array, key: Array, mods: ScoreModifiers) -> Array:
    """The attention weights, of shape `(batch, heads, queries, keys)`."""
    key = jnp.repeat(wide(key), query.shape[2] // key.shape[2], axis=2)
    scores = jnp.einsum("bqhd,bkhd->bhqk", wide(query), key) * options.scale
    scores = soft_cap(scores, options.softcap)
    if mods.bias is not None:
        scores += mods.bias
    queries, keys = scores.shape[2:]
    positions = jnp.arange(queries, dtype=jnp.int32) + (keys - queries if options.causal else 0)
    distance = positions[None, None, :, None] - jnp.arange(keys, dtype=jnp.int32)[None, None, None]
    if options.causal:
        scores = jnp.where(distance >= 0, scores, -jnp.inf)
    if options.window is not None:
        scores = jnp.where(jnp.abs(distance) < options.window, scores, -jnp.inf)
    weights = softmax(scores, where=mods.mask)
    if mods.dropout_key is not None:
        weights = dropout(mods.dropout_key, weights, mods.dropout_rate)
    return weights


def _weighted_values(weights: Array, value: Array) -> Array:
    repeated = jnp.repeat(wide(value), weights.shape[1] // value.shape[2], axis=2)
    return jnp.einsum("bhqk,bkhd->bqhd", weights, repeated).astype(value.dtype)


def _attention(
    options: AttentionOptions, query: Array, key: Array, value: Array, mods: ScoreModifiers
) -> Array:
    return _weighted_values(_weights(options, query, key, mods), value)


_ATTENTION = Kernel(_attention, cuda=[CUDNN], default=[tuned.SLIDING_WINDOW, tuned.BLOCKWISE])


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


def checked_bias(bias: ArrayLike, full: ScoresShape) -> Array:
    bias = jnp.asarray(bias)
    if not is_floating(bias.dtype):
        raise BadTypeError(
            f"bias is added to the scores, so it must be floating, got {bias.dtype}. "
            "To hide keys, use mask=."
        )
    if bias.ndim != 4 or not broadcasts_to(bias.shape, full):
        raise BadValueError(
            f"Expected a bias of shape (batch, heads, queries, keys) = {full}, where any size may "
            f"be 1; got shape {bias.shape}."
        )
    return bias


def checked_mask(mask: ArrayLike, full: ScoresShape) -> Array:
    """A mask of keys or of scores, as bools with the four axes of the scores."""
    mask = boolean(mask)
    batch, _, _, keys = full
    if mask.shape == (batch, keys):
        return mask[:, None, None, :]
    if mask.ndim != 4 or not broadcasts_to(mask.shape, full):
        raise BadValueError(
            f"Expected a mask of shape (batch, keys) = {(batch, keys)}, or one that "
            f"broadcasts to (batch, heads, queries, keys) = {full}; got shape {mask.shape}."
        )
    return mask


@jax.custom_jvp
def _move_nans_to_keys(key: Array, value: Array) -> tuple[Array, Array]:
    """Zero each value that is not finite and make its key NaN, so only queries that see it get NaN.

    A masked key's score is replaced, but a masked value is multiplied by zero, which keeps a NaN.
    """
    finite = jnp.isfinite(value)
    return jnp.where(finite.all(-1, keepdims=True), key, jnp.nan), jnp.where(finite, value, 0)


# Finite arrays pass unchanged, so the derivative needs no pass of its own.
_move_nans_to_keys.defjvp(lambda arrays, tangents: (_move_nans_to_keys(*arrays), tangents))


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
        key, value = _move_nans_to_keys(key, value)
    options = AttentionOptions(causal, scale, window and min(window, 2**31 - 1), softcap)
    mods = ScoreModifiers(keep, dropout_key, rate, bias)
    if return_weights:
        weights = _weights(options, query, key, mods)
        return _weighted_values(weights, value), weights.astype(query.dtype)
    return _ATTENTION(options, query, key, value, mods)
