"""Shorthands for `ctx.param` and `ctx.weight` that check an initializer when the layer is made."""

from collections.abc import Callable, Sequence

from jax import Array

from nnkit import checks, initializers
from nnkit.functional.arrays import with_min_rank
from nnkit.graph.context import Context
from nnkit.graph.weights import Weight
from nnkit.initializers import InitializerLike

Parameter = Callable[[Context, Sequence[int]], Array]
OptionalParameter = Callable[[Context, Sequence[int]], Array | None]
Matrix = Callable[[Context, Sequence[int]], Weight]


def param(leaf: str, init: InitializerLike) -> Parameter:
    """Check an initializer now, and ask for the parameter once its shape is known."""
    resolved = initializers.resolve(init)
    return lambda ctx, shape: ctx.param(leaf, shape, resolved)


def optional(leaf: str, init: InitializerLike, used: bool) -> OptionalParameter:
    """A `param` that the option `use_<leaf>` can switch off."""
    checks.flags(**{f"use_{leaf.rpartition('_')[2]}": used})
    get = param(leaf, init)
    return get if used else lambda ctx, shape: None


def matrix(leaf: str, init: InitializerLike, stacked: bool = False) -> Matrix:
    """As `param`, for `ctx.weight`."""
    resolved = initializers.resolve(init)
    return lambda ctx, shape: ctx.weight(leaf, shape, resolved, stacked=stacked)


def channels(x: Array) -> int:
    """The size of the last axis."""
    if not hasattr(x, "shape"):
        raise TypeError("Expected one array. Pick a part of a tuple or dict with node[key].")
    return with_min_rank(x, 1, "(..., channels)").shape[-1]
