"""What a layer declares so that it can run a token at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array


class Cursor(NamedTuple):
    position: Array  # of the token that comes next, in each row
    capacity: int  # no position reaches this

    def slot(self, slots: int) -> Array:
        """Where that token goes in a cache which holds the last `slots` positions."""
        return self.position % slots if slots < self.capacity else self.position


class Decoding(NamedTuple):
    """How a layer runs a token at a time, with a cache of any arrays that have the batch first.

    Both functions also get, by name, those of the layer's further arguments that are given.
    """

    # (ctx, one token as `(batch, 1, ...)`, the cache, the cursor) -> (the output, the new cache)
    step: Callable[..., tuple[Any, object]]
    # (ctx, prompts padded at their end, the cursor) -> the cache of what precedes the cursor
    start: Callable[..., object] = lambda ctx, x, cursor: ()
    # The axis of the cache's arrays that counts positions, if a step writes only at the cursor's slot.
    time_axis: int | None = None
    # The further arguments that it can take, if they do not depend on the tokens.
    fixed: tuple[str, ...] = ()
    # The one of those that it needs, and reads in place of earlier tokens. Then its cache never
    # changes, and each row of that may serve a run of adjacent rows of tokens.
    source: str | None = None
    # The further arguments that it can take with a value for each token, as `(batch, time)`.
    by_token: tuple[str, ...] = ()
    # The further arguments that it can take from a layer that `gives_pairs`.
    pairs: tuple[str, ...] = ()
    # Whether its output has a value for each pair of positions. A step gives those of its token
    # with all, as `(batch, heads, 1, capacity)`.
    gives_pairs: bool = False
    # Whether its output is a tuple, of which a step gives the first part and None for the other.
    gives_more: bool = False
