"""Sums over bins of one size, by a reshape, which needs no table."""

from jax import Array

from nnkit.functional.bins import Bins
from nnkit.functional.kernels.forms import Form, fixed


def _of_tiles(bins: Bins, x: Array) -> Array:
    axis = bins.axis
    tiles = x.reshape(*x.shape[:axis], bins.new, bins.old // bins.new, *x.shape[axis + 1 :])
    return tiles.mean(axis + 1) if bins.averaged else tiles.sum(axis + 1)


EVEN_BINS = Form(_of_tiles, lambda bins, _: fixed(bins.old) and bins.old % bins.new == 0)
