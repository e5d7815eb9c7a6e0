"""Pooling to a fixed size: adaptive, into bins, and global, over all of space or time."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from nnkit import checks
from nnkit.checks import Ints
from nnkit.functional.arrays import floating, leading_mask, ratio, root, wide
from nnkit.functional.bins import Bins
from nnkit.functional.kernels.even_bins import EVEN_BINS
from nnkit.functional.kernels.forms import kernel
from nnkit.functional.kernels.gathers import GATHERED_MAXIMA, GATHERS
from nnkit.functional.taps import largest_of_taps, sum_of_taps
from nnkit.functional.windows import per_axis, spatial_rank

_bin_sums = kernel(sum_of_taps, default=[EVEN_BINS, GATHERS])
_bin_maxima = kernel(largest_of_taps, default=[GATHERED_MAXIMA])


def _bins(x: Array, size: Ints, averaged: bool = False) -> list[Bins]:
    counts = per_axis("size", size, spatial_rank(x, size))
    return [Bins(axis, x.shape[axis], new, averaged) for axis, new in enumerate(counts, start=1)]


def adaptive_avg_pool(x: ArrayLike, size: Ints) -> Array:
    """The mean of each of `size` bins. Bin `i` is `[floor(i n / size), ceil((i + 1) n / size))`."""
    x = floating(x)
    means = wide(x)
    for bins in _bins(x, size, averaged=True):
        means = _bin_sums(bins, means)
    return means.astype(x.dtype)


def adaptive_max_pool(x: ArrayLike, size: Ints) -> Array:
    """The largest value of each bin of `adaptive_avg_pool`. In a tie, the first gets the gradient."""
    x = floating(x)
    for bins in reversed(_bins(x, size)):
        x = _bin_maxima(bins, x)
    return x


def adaptive_lp_pool(x: ArrayLike, size: Ints, *, p: float = 2.0) -> Array:
    """`sum(|x| ** p) ** (1 / p)` over each bin of `adaptive_avg_pool`."""
    x = floating(x)
    p = checks.norm_order(p)
    sums = jnp.abs(wide(x)) ** p
    for bins in _bins(x, size):
        sums = _bin_sums(bins, sums)
    return root(sums, p).astype(x.dtype)


def _space(x: Array, mask: ArrayLike | None) -> tuple[tuple[int, ...], Array]:
    """The spatial axes, and which positions on them count."""
    axes = tuple(range(1, spatial_rank(x) + 1))
    if mask is None:
        return axes, jnp.ones((1, *x.shape[1:-1], 1), bool)
    return axes, leading_mask(mask, x, x.ndim - 1)


def global_avg_pool(x: ArrayLike, *, mask: ArrayLike | None = None) -> Array:
    """Each channel's mean over the positions that `mask` keeps, or zero if it keeps none."""
    x = floating(x)
    axes, keep = _space(x, mask)
    total = jnp.where(keep, wide(x), 0).sum(axes)
    return ratio(total, keep.sum(axes, dtype=total.dtype)).astype(x.dtype)


def global_max_pool(x: ArrayLike, *, mask: ArrayLike | None = None) -> Array:
    """Each channel's largest kept value, or zero. Ties share the gradient, as in `torch.amax`."""
    x = floating(x)
    axes, keep = _space(x, mask)
    return jnp.where(keep.any(axes), jnp.where(keep, x, -jnp.inf).max(axes), 0)


def global_lp_pool(x: ArrayLike, *, p: float = 2.0, mask: ArrayLike | None = None) -> Array:
    """Each channel's `sum(|x| ** p) ** (1 / p)` over the positions that `mask` keeps."""
    x = floating(x)
    p = checks.norm_order(p)
    axes, keep = _space(x, mask)
    powers = jnp.abs(jnp.where(keep, wide(x), 0)) ** p
    return root(powers.sum(axes), p).astype(x.dtype)
