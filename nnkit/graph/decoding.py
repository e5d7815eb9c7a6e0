"""What a layer declares so that it can run a token at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array

from nnkit.graph.context import Context


class Cursor(NamedTuple):
    position: Array  # of the token that comes next, in each row
    capacity: int  # no position reaches this


class Decoding(NamedTuple):
    """How a layer of one input runs a token at a time, with a cache of any arrays."""

    # (ctx, one token as `(batch, 1, ...)`, the cache, the cursor) -> (the output, the new cache)
    step: Callable[[Context, Array, Any, Cursor], tuple[Array, object]]
    # (ctx, prompts padded at their end, the cursor) -> the cache of what precedes the cursor
    start: Callable[[Context, Array, Cursor], object] = lambda ctx, x, cursor: ()
    # The axis of the cache's arrays that counts positions, if a step writes only at the cursor.
    time_axis: int | None = None
