"""Layers that tell each step of a sequence where it is."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from nnkit import checks, initializers
from nnkit import functional as F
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
    """Add a learned vector to each step of a sequence. Padding counts, so pad at the end.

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
