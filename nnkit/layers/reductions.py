"""Layers that reduce over axes, in at least float32. `axis` counts the batch axis, as in NumPy."""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from nnkit import checks
from nnkit.checks import Axis
from nnkit.errors import BadValueError
from nnkit.functional.arrays import floating, safe_root, wide
from nnkit.graph.context import Context, Forward
from nnkit.graph.definitions import layer
from nnkit.graph.traits import Declared, Traits, Values


def _reduction(
    reduce: Callable[..., Array], axis: Axis, keepdims: bool, values: Values = Values.CHANGED
) -> Forward:
    checks.axis_option(axis)
    checks.flags(keepdims=keepdims)

    def forward(ctx: Context, x: Array) -> Array:
        x = floating(x)
        return reduce(wide(x), checks.axes(axis, x.ndim), keepdims=keepdims).astype(x.dtype)

    return Declared(forward, Traits(values=values))


@layer(rowwise=True)
def sum(axis: Axis = -1, *, keepdims: bool = False, name: str | None = None) -> Forward:
    """The sum over `axis`: an int, a tuple, or None for all."""
    return _reduction(jnp.sum, axis, keepdims)


@layer(rowwise=True)
def mean(axis: Axis = -1, *, keepdims: bool = False, name: str | None = None) -> Forward:
    """The mean over `axis`."""
    return _reduction(jnp.mean, axis, keepdims, Values.BLENDED)


@layer(rowwise=True)
def max(axis: Axis = -1, *, keepdims: bool = False, name: str | None = None) -> Forward:
    """The maximum over `axis`. Ties share the gradient, as in `torch.amax`."""
    return _reduction(jnp.max, axis, keepdims, Values.BLENDED)


@layer(rowwise=True)
def std(
    axis: Axis = -1, *, ddof: int = 0, keepdims: bool = False, name: str | None = None
) -> Forward:
    """The standard deviation over `axis`, dividing by `n - ddof`. PyTorch's default `ddof` is 1."""
    checks.integer("ddof", ddof, minimum=0)

    def deviation(x: Array, axes: tuple[int, ...], keepdims: bool) -> Array:
        if (count := math.prod(x.shape[place] for place in axes)) <= ddof:
            raise BadValueError(f"ddof={ddof} needs more values than the {count} on axis {axis}.")
        return safe_root(x.var(axes, ddof=ddof, keepdims=keepdims), 2)

    return _reduction(deviation, axis, keepdims)
