"""Position encodings: layers that tell each step of a sequence where it is."""

from jax import Array

from nnkit import checks, initializers
from nnkit import functional as F
from nnkit.errors import BadValueError
from nnkit.functional.arrays import as_sequence, wide, wide_dtype
from nnkit.functional.positions import bias_between, bucket_table
from nnkit.graph.context import Context, Forward
from nnkit.graph.definitions import layer
from nnkit.graph.traits import Declared, Traits
from nnkit.initializers import InitializerLike
from nnkit.layers.common import channels, param

_SMALL_NORMAL = initializers.normal(0.02)


@layer(rowwise=True, positionwise=True)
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
    table = param("table", table_init)

    def forward(ctx: Context, x: Array) -> Array:
        vectors = table(ctx, (max_length, channels(x)))
        if not ctx.streaming:
            return F.learned_positions(x, vectors)
        x = as_sequence(x)
        return x + vectors.at[ctx.positions].get(mode="clip").astype(x.dtype)

    return Declared(forward, Traits(counts_positions=True, max_length=max_length))


@layer(rowwise=True, positionwise=True)
def sinusoidal_positions(*, base: float = 10_000.0, name: str | None = None) -> Forward:
    """Add fixed waves to a sequence: sines on the even channels, cosines on the odd."""
    checks.positive("base", base)

    def forward(ctx: Context, x: Array) -> Array:
        if not ctx.streaming:
            return F.sinusoidal_positions(x, base=base)
        x = as_sequence(x)
        steps = ctx.positions.astype(wide_dtype(x.dtype))
        return x + F.sinusoidal_embedding(steps, channels(x), base=base).astype(x.dtype)

    return Declared(forward, Traits(counts_positions=True))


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
    table = param("table", table_init)

    def forward(ctx: Context, x: Array) -> Array:
        biases = table(ctx, shape)
        if not ctx.streaming:
            return F.relative_position_bias(x, biases, max_distance=max_distance, causal=causal)
        if ctx.max_length is None:
            raise BadValueError("It has a bias for every position: give init_cache a max_length.")
        return bias_between(biases, ctx.positions, ctx.max_length, max_distance, causal)

    return Declared(forward, Traits(batch_free=True))


@layer(rowwise=True)
def sinusoidal_embedding(
    features: int, *, base: float = 10_000.0, name: str | None = None
) -> Forward:
    """Waves of each number, such as a time step: `(batch,)` gives `(batch, features)`.

    Sines are on the even channels and cosines on the odd, with wavelengths from 2π to nearly
    `base` times that. So scale times in `[0, 1]` up, say by 1,000. An input that feeds this layer
    reaches it in float32, whatever the precision.
    """
    checks.integer("features", features)
    checks.positive("base", base)
    return Declared(
        lambda ctx, x: F.sinusoidal_embedding(wide(x), features, base=base).astype(ctx.dtype),
        Traits(wide=True),
    )
