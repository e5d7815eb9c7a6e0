"""What most layers with weights have in common."""

from collections.abc import Callable, Sequence

from jax import Array

from nnkit import checks, initializers
from nnkit.functional.arrays import at_least
from nnkit.graph.context import Context, Weight
from nnkit.initializers import InitializerLike

Parameter = Callable[[Context, Sequence[int]], Array]
OptionalParameter = Callable[[Context, Sequence[int]], Array | None]
Matrix = Callable[[Context, Sequence[int]], Weight]


def parameter(leaf: str, init: InitializerLike) -> Parameter:
    """Check an initializer now, and ask for the parameter once its shape is known."""
    resolved = initializers.resolve(init)
    return lambda ctx, shape: ctx.param(leaf, shape, resolved)


def optional(leaf: str, init: InitializerLike, used: bool) -> OptionalParameter:
    """A `parameter` that the option `use_<leaf>` can switch off."""
    checks.flags(**{f"use_{leaf.rpartition('_')[2]}": used})
    get = parameter(leaf, init)
    return get if used else lambda ctx, shape: None


def matrix(leaf: str, init: InitializerLike, stacked: bool = False) -> Matrix:
    """As `parameter`, for `ctx.weight`."""
    resolved = initializers.resolve(init)
    return lambda ctx, shape: ctx.weight(leaf, shape, resolved, stacked=stacked)


def channels(x: Array) -> int:
    """The size of the last axis."""
    if not hasattr(x, "shape"):
        raise TypeError("Expected one array. Pick a part of a tuple or dict with node[key].")
    return at_least(x, 1, "(..., channels)").shape[-1]
