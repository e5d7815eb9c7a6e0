"""Scaled dot-product attention. `jax.nn`'s averages hidden keys and aligns `causal` at the start."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from nnkit import checks
from nnkit.errors import BadValueError
from nnkit.functional.arrays import boolean, floating
from nnkit.functional.dropout import checked_rate
from nnkit.functional.kernels import cudnn_attention as cudnn
from nnkit.functional.kernels.blocked_attention import Hiding, attend
from nnkit.functional.kernels.random_masks import typed_key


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
    if mask.shape == (full[0], full[3]):
        return mask[:, None, None, :]
    if mask.ndim != 4 or any(
        own not in (1, size) for own, size in zip(mask.shape, full, strict=True)
    ):
        raise BadValueError(
            f"Expected a mask of shape (batch, keys) = {(full[0], full[3])}, or one that "
            f"broadcasts to (batch, heads, queries, keys) = {full}; got shape {mask.shape}."
        )
    return mask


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
    """
    query = floating(query)
    key, value = (floating(array).astype(query.dtype) for array in (key, value))
    _check_shapes(query, key, value)
    (batch, queries, heads, size), keys = query.shape, key.shape[1]
    scale = size**-0.5 if scale is None else checks.number("scale", scale)
    rate = checked_rate(dropout, query.dtype, "dropout")
    if dropout_key is None and checks.rate(dropout, "dropout"):
        raise BadValueError(f"dropout={dropout} needs a dropout_key.")
    if mask is None and dropout_key is None and cudnn.applies(query, key, value, causal):
        return cudnn.fused_attention((causal, scale), query, key, value)

    keep = None if mask is None else _mask(mask, (batch, heads, queries, keys))
    if keep is not None:
        # Padding may hold anything, and zero times NaN would spread it.
        seen = keep.any(axis=(1, 2))[:, :, None, None]
        key, value = jnp.where(seen, key, 0), jnp.where(seen, value, 0)
    hiding = Hiding(0, keep, None if dropout_key is None else typed_key(dropout_key), rate)
    return attend(query, key, value, causal, scale, hiding)
