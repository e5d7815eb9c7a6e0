"""Linear layers, embeddings and positions."""

from jax import Array

from nnkit import checks, initializers
from nnkit import functional as F
from nnkit.graph.context import Context, Forward
from nnkit.graph.definitions import layer
from nnkit.initializers import InitializerLike
from nnkit.layers.activations import Activation, activator
from nnkit.layers.common import channels, optional, parameter

_SMALL_NORMAL = initializers.normal(0.02)


@layer(rowwise=True)
def dense(
    units: int,
    *,
    activation: Activation = None,
    use_bias: bool = True,
    kernel_init: InitializerLike = "glorot_uniform",
    bias_init: InitializerLike = "zeros",
    name: str | None = None,
) -> Forward:
    """`activation(x @ kernel + bias)` over the last axis.

    Parameters: `kernel` `(in, units)`, the transpose of PyTorch's weight; `bias` `(units,)`.
    """
    checks.integer("units", units)
    kernel, bias = parameter("kernel", kernel_init), optional("bias", bias_init, use_bias)
    activate = activator(activation)

    def forward(ctx: Context, x: Array) -> Array:
        return activate(ctx, F.dense(x, kernel(ctx, (channels(x), units)), bias(ctx, (units,))))

    return forward


@layer(rowwise=True)
def bilinear(
    units: int,
    *,
    activation: Activation = None,
    use_bias: bool = True,
    kernel_init: InitializerLike = "glorot_uniform",
    bias_init: InitializerLike = "zeros",
    name: str | None = None,
) -> Forward:
    """`sum_ij x_i kernel_ijk y_j + bias_k`, called as `layer(x, y)`.

    Parameters: `kernel` `(x features, y features, units)`, `bias` `(units,)`.
    """
    checks.integer("units", units)
    kernel, bias = parameter("kernel", kernel_init), optional("bias", bias_init, use_bias)
    activate = activator(activation)

    def forward(ctx: Context, x: Array, y: Array) -> Array:
        weights = kernel(ctx, (channels(x), channels(y), units))
        return activate(ctx, F.bilinear(x, y, weights, bias(ctx, (units,))))

    return forward


@layer(rowwise=True)
def embedding(
    vocab_size: int,
    features: int,
    *,
    table_init: InitializerLike = _SMALL_NORMAL,
    name: str | None = None,
) -> Forward:
    """A learned vector for each integer id in `[0, vocab_size)`.

    Parameters: `table` `(vocab_size, features)`.
    """
    shape = (checks.integer("vocab_size", vocab_size), checks.integer("features", features))
    table = parameter("table", table_init)
    return lambda ctx, ids: F.embedding(ids, table(ctx, shape))


@layer(rowwise=True)
def bias(*, bias_init: InitializerLike = "zeros", name: str | None = None) -> Forward:
    """Add a learned value to each channel. Parameters: `bias` `(channels,)`."""
    offset = parameter("bias", bias_init)
    return lambda ctx, x: F.bias(x, offset(ctx, (channels(x),)))


@layer(rowwise=True)
def scale(*, scale_init: InitializerLike = "ones", name: str | None = None) -> Forward:
    """Multiply each channel by a learned value. Parameters: `scale` `(channels,)`."""
    factor = parameter("scale", scale_init)
    return lambda ctx, x: F.scale(x, factor(ctx, (channels(x),)))


@layer(rowwise=True)
def swiglu(
    hidden: int, *, kernel_init: InitializerLike = "glorot_uniform", name: str | None = None
) -> Forward:
    """Llama's feed-forward block: `(silu(x @ gate_kernel) * (x @ up_kernel)) @ down_kernel`.

    Parameters: `gate_kernel` and `up_kernel` `(in, hidden)`, `down_kernel` `(hidden, in)`.
    """
    checks.integer("hidden", hidden)
    gate, up, down = (parameter(f"{part}_kernel", kernel_init) for part in ("gate", "up", "down"))

    def forward(ctx: Context, x: Array) -> Array:
        shape = (channels(x), hidden)
        return F.swiglu(x, gate(ctx, shape), up(ctx, shape), down(ctx, shape[::-1]))

    return forward


@layer(rowwise=True)
def learned_positions(
    max_length: int,
    *,
    table_init: InitializerLike = _SMALL_NORMAL,
    name: str | None = None,
) -> Forward:
    """Add a learned vector to each step of a sequence.

    Parameters: `table` `(max_length, features)`.
    """
    checks.integer("max_length", max_length)
    table = parameter("table", table_init)
    return lambda ctx, x: F.learned_positions(x, table(ctx, (max_length, channels(x))))


@layer(rowwise=True)
def sinusoidal_positions(*, base: float = 10_000.0, name: str | None = None) -> Forward:
    """Add fixed waves to a sequence: sines on the even channels, cosines on the odd."""
    checks.positive("base", base)
    return lambda ctx, x: F.sinusoidal_positions(x, base=base)
