"""Normalization layers. `scale` starts as ones, and `bias` as zeros."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from nnkit import checks
from nnkit import functional as F
from nnkit.errors import BadValueError
from nnkit.functional.arrays import boolean, leading_mask, trailing, wide
from nnkit.graph.context import Context, Forward
from nnkit.graph.definitions import layer
from nnkit.graph.traits import Affine, Declared, Traits
from nnkit.layers.common import channels, optional


def _affine(
    epsilon: float, use_scale: bool, use_bias: bool
) -> Callable[[Context, Sequence[int]], tuple[Array | None, Array | None]]:
    checks.positive("epsilon", epsilon)
    scale = optional("scale", "ones", use_scale)
    bias = optional("bias", "zeros", use_bias)
    return lambda ctx, shape: (scale(ctx, shape), bias(ctx, shape))


def _sizes(x: Array, axis: checks.Axis) -> list[int]:
    channels(x)
    return [x.shape[place] for place in checks.axes(axis, x.ndim)]


@layer
def layer_norm(
    *,
    axis: checks.Axis = -1,
    epsilon: float = 1e-5,
    use_scale: bool = True,
    use_bias: bool = True,
    name: str | None = None,
) -> Forward:
    """Standardize over `axis`. Parameters: `scale` and `bias`, shaped like those axes."""
    checks.axis_option(axis)
    affine = _affine(epsilon, use_scale, use_bias)
    return lambda ctx, x: F.layer_norm(x, *affine(ctx, _sizes(x, axis)), axis=axis, epsilon=epsilon)


@layer
def rms_norm(
    *,
    axis: checks.Axis = -1,
    epsilon: float = 1e-5,
    use_scale: bool = True,
    name: str | None = None,
) -> Forward:
    """Divide by the root mean square over `axis`. Parameters: `scale`, shaped like those axes."""
    checks.axis_option(axis)
    affine = _affine(epsilon, use_scale, False)
    return lambda ctx, x: F.rms_norm(x, affine(ctx, _sizes(x, axis))[0], axis=axis, epsilon=epsilon)


@layer(rowwise=True)
def group_norm(
    groups: int,
    *,
    epsilon: float = 1e-5,
    use_scale: bool = True,
    use_bias: bool = True,
    name: str | None = None,
) -> Forward:
    """Standardize over space and groups of channels. Parameters: `scale`, `bias` `(channels,)`."""
    checks.integer("groups", groups)
    affine = _affine(epsilon, use_scale, use_bias)
    return lambda ctx, x: F.group_norm(
        x, *affine(ctx, (channels(x),)), groups=groups, epsilon=epsilon
    )


@layer(rowwise=True)
def instance_norm(
    *, epsilon: float = 1e-5, use_scale: bool = True, use_bias: bool = True, name: str | None = None
) -> Forward:
    """Standardize each channel over space.

    Parameters: `scale`, `bias` `(channels,)`, which PyTorch by default leaves out.
    """
    affine = _affine(epsilon, use_scale, use_bias)
    return lambda ctx, x: F.instance_norm(x, *affine(ctx, (channels(x),)), epsilon=epsilon)


def _counted(x: Array, rows: Array | None, mask: Array | None) -> Array | None:
    """Which values enter the statistics."""
    if mask is not None:
        leading_mask(mask, x, min(mask.ndim, x.ndim - 1))
    if rows is None:
        if x.size <= x.shape[-1]:
            raise BadValueError(
                "Training needs more than one value for each channel. Use a larger batch, "
                "freeze the statistics, or use layer_norm."
            )
        return mask
    rows = jnp.broadcast_to(rows, x.shape[:1])
    return rows if mask is None else boolean(mask) & trailing(rows, mask.ndim)


@layer(rowwise=True)
def batch_norm(
    *,
    decay: float | None = 0.9,
    epsilon: float = 1e-5,
    use_scale: bool = True,
    use_bias: bool = True,
    name: str | None = None,
) -> Forward:
    """Standardize each channel by the batch's statistics in training, else by the running ones.

    `decay` is the share of the old value kept, so one minus PyTorch's momentum. The running
    variance is unbiased. Padded rows do not count, nor what `layer(x, mask=m)` hides; if that
    leaves a single value, the running statistics are used and kept. With `decay=None` they are
    the plain mean over all batches, which the buffer `count` counts.

    Parameters: `scale`, `bias` `(channels,)`. Buffers: `mean`, `var` `(channels,)`.
    """
    decay = None if decay is None else checks.number("decay", decay, 0, 1, "[]")
    affine = _affine(epsilon, use_scale, use_bias)

    def forward(ctx: Context, x: Array, mask: Array | None = None) -> Array:
        shape = (channels(x),)
        mean = ctx.buffer("mean", shape, "zeros")
        var = ctx.buffer("var", shape, "ones")
        batches = ctx.buffer("count", (), "zeros", jnp.float32) if decay is None else None
        if ctx.training and not ctx.frozen:
            counted = _counted(x, ctx.example_mask, mask)
            batch_mean, batch_var, count = F.batch_statistics(x, mask=counted)
            mean = mean.astype(count.dtype)
            var = var.astype(count.dtype)
            enough = count > 1
            unbiased = batch_var * count / jnp.maximum(count - 1, 1)
            kept: Any = decay
            if batches is not None:
                kept = (batches / (batches + 1)).astype(count.dtype)
                ctx.update("count", jnp.where(enough.all(), batches + 1, batches))
            ctx.update("mean", jnp.where(enough, kept * mean + (1 - kept) * batch_mean, mean))
            ctx.update("var", jnp.where(enough, kept * var + (1 - kept) * unbiased, var))
            mean = jnp.where(enough, batch_mean, mean)
            var = jnp.where(enough, batch_var, var)
        return F.batch_norm(x, mean, var, *affine(ctx, shape), epsilon=epsilon)

    def in_inference(leaves: Mapping[str, Array]) -> Affine:
        held = {name: wide(leaf) for name, leaf in leaves.items()}
        gain = jax.lax.rsqrt(held["var"] + epsilon) * held.get("scale", 1)
        return Affine(held["mean"], gain, held.get("bias", jnp.zeros_like(gain)))

    return Declared(forward, Traits(masks=("mask",), affine=in_inference))
