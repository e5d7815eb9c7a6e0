"""Normalization layers, and fixed scalings. `scale` starts as ones, and `bias` as zeros."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from nnkit import checks
from nnkit import functional as F
from nnkit.compiler.host import as_array
from nnkit.errors import BadValueError
from nnkit.functional.arrays import append_axes, boolean, leading_mask, wide
from nnkit.graph.context import Context, Forward
from nnkit.graph.definitions import layer
from nnkit.graph.nodes import Layer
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
    return rows if mask is None else boolean(mask) & append_axes(rows, mask.ndim)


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


@layer
def l2_normalize(axis: checks.Axis = -1, *, name: str | None = None) -> Forward:
    """Give each vector along `axis` the length 1. A vector of zeros stays so."""
    checks.axis_option(axis)
    return lambda ctx, x: F.l2_normalize(x, axis)


@layer(rowwise=True)
def _standardize(mean: np.ndarray, scale: np.ndarray, *, name: str | None = None) -> Forward:
    if not (np.isfinite(mean).all() and np.isfinite(scale).all()):
        raise BadValueError("mean and scale must be finite. Does the data hold a NaN?")
    if not np.all(scale > 0):
        raise BadValueError(
            f"scale must be above 0, got {np.min(scale):g}. A constant column has a deviation of "
            "0: give it a scale of 1, as with np.where(std > 0, std, 1)."
        )
    return Declared(
        lambda ctx, x: F.standardize(wide(x), mean, scale).astype(ctx.dtype), Traits(wide=True)
    )


def standardize(
    mean: ArrayLike | Sequence[float],
    scale: ArrayLike | Sequence[float],
    *,
    name: str | None = None,
) -> Layer:
    """`(x - mean) / scale`, with fixed values that are part of the model and are saved with it.

    Each is a number, or an array for the last axes of an example, such as one value a channel.
    An input that feeds this layer reaches it in float32, whatever the precision.

    >>> _, predict = nk.build(nk.input("x") >> nk.standardize([10, 0], [2, 4]))
    >>> predict(nk.ModelState(), [[14, 2]]).tolist()
    [[2.0, 0.5]]
    """
    means = np.asarray(as_array("mean", mean), np.float64)
    scales = np.asarray(as_array("scale", scale), np.float64)
    return _standardize(means, scales, name=name)


vars(standardize)["definition"] = vars(_standardize)["definition"]  # as any maker of layers has
