"""Adaptive pooling into bins of one size, by a reshape: a gather's gradient is slow on CPU."""

from jax import Array

from nnkit.functional.kernels.forms import Form, fixed


def _divides(counts: tuple[int, ...], x: Array) -> bool:
    axes = zip(x.shape[1:-1], counts, strict=True)
    return all(fixed(length) and length % count == 0 for length, count in axes)


def _mean_of_tiles(counts: tuple[int, ...], x: Array) -> Array:
    for axis, count in enumerate(counts, start=1):
        bins = x.reshape(*x.shape[:axis], count, x.shape[axis] // count, *x.shape[axis + 1 :])
        x = bins.mean(axis + 1)
    return x


EVEN_BINS = Form(_mean_of_tiles, _divides)
