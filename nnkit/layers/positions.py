"""Layers that tell each step of a sequence where it is."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from nnkit import checks, initializers
from nnkit import functional as F
from nnkit.functional.relative_positions import bias_between, bucket_table
from nnkit.graph.context import Context, Forward
from nnkit.graph.decoding import Cursor, Decoding
from nnkit.graph.definitions import layer
from nnkit.graph.traits import Declared, Traits
from nnkit.initializers import InitializerLike
from nnkit.layers.common import channels, parameter

_SMALL_NORMAL = initializers.normal(0.02)


def _adding(forward: Callable[[Context, Array], Array], max_length: int | None = None) -> Forward:
    """A layer that adds to each step a vector which depends on its position alone."""

    def step(ctx: Context, x: Array, cache: object, cursor: Cursor) -> tuple[Array, object]:
        vectors = forward(ctx, jnp.zeros((1, cursor.capacity, channels(x)), x.dtype))
        return x + vectors[0, cursor.position, None], cache

    traits = Traits(counts_positions=True, decoding=Decoding(step), max_length=max_length)
    return Declared(forward, traits)


@layer(rowwise=True)
def learned_positions(
    max_length: int,
    *,
    table_init: InitializerLike = _SMALL_NORMAL,
    name: str | None = None,
) -> Forward:
    """Add a learned vector to each step of a sequence. Padding must come at the end.

    Parameters: `table` `(max_length, features)`.
    """
    checks.integer("max_length", max_length)
    table = parameter("table", table_init)

    def forward(ctx: Context, x: Array) -> Array:
        return F.learned_positions(x, table(ctx, (max_length, channels(x))))

    return _adding(forward, max_length)


@layer(rowwise=True)
def sinusoidal_positions(*, base: float = 10_000.0, name: str | None = None) -> Forward:
    """Add fixed waves to a sequence: sines on the even channels, cosines on the odd."""
    checks.positive("base", base)
    return _adding(lambda ctx, x: F.sinusoidal_positions(x, base=base))


@layer(rowwise=True)
def relative_position_bias(
    heads: int,
    *,
    buckets: int = 32,
    max_distance: int = 128,
    causal: bool = False,
    table_init: InitializerLike = _SMALL_NORMAL,
    name: str | None = None,
) -> Forward:
    """T5's learned `bias=` for attention over a sequence, of shape `(1, heads, time, time)`.

    It depends on the distance from a query to a key. Half of the buckets serve the keys after the
    query, unless `causal`. Near keys have a bucket each; farther ones share buckets, which widen up
    to `max_distance`. One such node can serve many attention layers.

    Parameters: `table` `(buckets, heads)`.

    >>> x = nk.input("x", (None, None, 8))
    >>> model = nk.attention(2)(x, bias=x >> nk.relative_position_bias(2))
    """
    shape = (buckets, checks.integer("heads", heads))
    bucket_table(buckets, max_distance, causal)  # which checks them
    table = parameter("table", table_init)

    def forward(ctx: Context, x: Array) -> Array:
        return F.relative_position_bias(
            x, table(ctx, shape), max_distance=max_distance, causal=causal
        )

    def step(ctx: Context, x: Array, cache: object, cursor: Cursor) -> tuple[Array, object]:
        query = cursor.position[:, None]
        return bias_between(table(ctx, shape), query, cursor.capacity, max_distance, causal), cache

    return Declared(forward, Traits(batch_free=True, decoding=Decoding(step, gives_pairs=True)))
