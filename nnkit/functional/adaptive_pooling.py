"""Pooling to a fixed size: adaptive, into bins, and global, over all of space or time."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from nnkit import checks
from nnkit.checks import Ints
from nnkit.functional.arrays import floating, leading_mask, ratio, root, trailing, wide
from nnkit.functional.kernels.even_bins import EVEN_BINS
from nnkit.functional.kernels.forms import kernel
from nnkit.functional.windows import per_axis, spatial_rank


def _bin_counts(x: Array, size: Ints) -> tuple[int, ...]:
    return per_axis("size", size, spatial_rank(x, size))


def _binned(x: Array, counts: tuple[int, ...], pool: Callable[[Array, Array, int], Array]) -> Array:
    """Apply `pool(values, real, axis)` to the bins of each spatial axis, last axis first."""
    for axis, count in reversed(list(enumerate(counts, start=1))):
        edges = np.arange(count + 1) * x.shape[axis]
        starts = edges[:-1, None] // count
        ends = -(-edges[1:, None] // count)
        places = starts + np.arange((ends - starts).max())
        values = jnp.take(x, np.minimum(places, ends - 1), axis)
        real = jnp.expand_dims(places < ends, range(axis))
        x = pool(values, trailing(real, values.ndim), axis + 1)
    return x


def _mean_of_bins(counts: tuple[int, ...], x: Array) -> Array:
    return _binned(x, counts, lambda values, real, axis: values.mean(axis, where=real))


_bin_means = kernel(_mean_of_bins, default=[EVEN_BINS])


def adaptive_avg_pool(x: ArrayLike, size: Ints) -> Array:
    """The mean of each of `size` bins. Bin `i` is `[floor(i n / size), ceil((i + 1) n / size))`."""
    x = floating(x)
    return _bin_means(_bin_counts(x, size), wide(x)).astype(x.dtype)


def adaptive_max_pool(x: ArrayLike, size: Ints) -> Array:
    """The largest value of each bin of `adaptive_avg_pool`. In a tie, the first gets the gradient."""

    def first_largest(values: Array, _: Array, axis: int) -> Array:
        return jnp.take_along_axis(values, values.argmax(axis, keepdims=True), axis).squeeze(axis)

    x = floating(x)
    return _binned(x, _bin_counts(x, size), first_largest)


def adaptive_lp_pool(x: ArrayLike, size: Ints, *, p: float = 2.0) -> Array:
    """`sum(|x| ** p) ** (1 / p)` over each bin of `adaptive_avg_pool`."""
    x = floating(x)
    p = checks.norm_order(p)
    powers = jnp.abs(wide(x)) ** p
    counts = _bin_counts(x, size)
    sums = _binned(powers, counts, lambda values, real, axis: values.sum(axis, where=real))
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
