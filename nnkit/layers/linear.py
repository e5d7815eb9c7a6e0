"""Linear layers, embeddings, and a learned array as a node."""

from contextlib import nullcontext
from dataclasses import replace

import jax
from jax import Array

from nnkit import checks, initializers
from nnkit import functional as F
from nnkit.checks import Ints
from nnkit.functional.arrays import as_ids
from nnkit.functional.linear import ZeroRow, checked_padding_id, freeze_padding, prefetched
from nnkit.graph.context import Context, Forward
from nnkit.graph.definitions import layer
from nnkit.graph.graph import Graph
from nnkit.graph.nodes import Node
from nnkit.graph.traits import Declared, Projection, Traits
from nnkit.initializers import InitializerLike
from nnkit.layers.activations import Activation, activator
from nnkit.layers.common import channels, matrix, optional, param
from nnkit.weights.plain import Deferred, Plain

_SMALL_NORMAL = initializers.normal(0.02)
SPARSE_SCOPE = "sparse=True"  # names the operations of a lookup, by which a training step finds it


@layer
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
    kernel = matrix("kernel", kernel_init)
    bias = optional("bias", bias_init, use_bias)
    activate, traits = activator(activation)

    def factors(ctx: Context, x: Array) -> Deferred:
        return Deferred(x, kernel(ctx, (channels(x), units)), bias(ctx, (units,)))

    traits = replace(traits, positionwise=traits.rowwise, draws_by_row=traits.rowwise is True)
    if activation is None:
        traits = replace(traits, linear_in="kernel", projection=Projection(units, factors))
    return Declared(lambda ctx, x: activate(ctx, factors(ctx, x).logits()), traits)


@layer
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
    kernel = param("kernel", kernel_init)
    bias = optional("bias", bias_init, use_bias)
    activate, traits = activator(activation)

    def forward(ctx: Context, x: Array, y: Array) -> Array:
        weights = kernel(ctx, (channels(x), channels(y), units))
        return activate(ctx, F.bilinear(x, y, weights, bias(ctx, (units,))))

    return Declared(forward, traits)


@layer(rowwise=True, positionwise=True)
def embedding(
    vocab_size: int,
    features: int,
    *,
    padding_id: int | None = None,
    sparse: bool = False,
    table_init: InitializerLike = _SMALL_NORMAL,
    name: str | None = None,
) -> Forward:
    """A learned vector for each integer id in `[0, vocab_size)`.

    The vector of `padding_id` starts as zeros and gets no gradient, as in PyTorch. It is no mask.

    With `sparse=True`, `fit` and `train_step` update only the rows that a step reads, with their
    optimizer state, as PyTorch's `SparseAdam` does. So a step's time does not grow with the table.
    The optimizer must be elementwise, and nothing but sparse embeddings may use the table.

    Parameters: `table` `(vocab_size, features)`.
    """
    shape = (checks.integer("vocab_size", vocab_size), checks.integer("features", features))
    checks.flags(sparse=sparse)
    padding_id = checked_padding_id(padding_id, vocab_size)
    if padding_id is not None:
        table_init = ZeroRow(initializers.resolve(table_init), padding_id)
    table = matrix("table", table_init)

    def forward(ctx: Context, ids: Array) -> Array:
        weight = table(ctx, shape)
        if sparse and ctx.training and isinstance(weight, Plain):
            ids = prefetched(as_ids(ids, "Ids"), weight.array)
        with jax.named_scope(SPARSE_SCOPE) if sparse else nullcontext():
            return freeze_padding(weight.rows(ids), ids, padding_id)

    return Declared(forward, Traits(ids=vocab_size, draws_by_row=True))


def sparse_tables(graph: Graph) -> set[str]:
    """The paths of the tables that a model's embeddings use with `sparse=True`."""
    layers = [step for step in graph.steps if step.traits.ids and step.layer.options.get("sparse")]
    paths = [f"{step.owner}/table" for step in layers]
    return {graph.ties[path].target if path in graph.ties else path for path in paths}


@layer(rowwise=True)
def bias(*, bias_init: InitializerLike = "zeros", name: str | None = None) -> Forward:
    """Add a learned value to each channel. Parameters: `bias` `(channels,)`."""
    offset = param("bias", bias_init)
    return lambda ctx, x: F.bias(x, offset(ctx, (channels(x),)))


@layer(rowwise=True)
def scale(*, scale_init: InitializerLike = "ones", name: str | None = None) -> Forward:
    """Multiply each channel by a learned value. Parameters: `scale` `(channels,)`."""
    factor = param("scale", scale_init)
    return lambda ctx, x: F.scale(x, factor(ctx, (channels(x),)))


@layer(rowwise=True, positionwise=True)
def swiglu(
    hidden: int, *, kernel_init: InitializerLike = "glorot_uniform", name: str | None = None
) -> Forward:
    """Llama's feed-forward block: `(silu(x @ gate_kernel) * (x @ up_kernel)) @ down_kernel`.

    Parameters: `gate_kernel` and `up_kernel` `(in, hidden)`, `down_kernel` `(hidden, in)`.
    """
    checks.integer("hidden", hidden)
    gate, up, down = (matrix(f"{part}_kernel", kernel_init) for part in ("gate", "up", "down"))

    def forward(ctx: Context, x: Array) -> Array:
        shape = (channels(x), hidden)
        gated = F.silu(gate(ctx, shape).matmul(x)) * up(ctx, shape).matmul(x)
        return down(ctx, shape[::-1]).matmul(gated)

    return Declared(forward, Traits(draws_by_row=True))


@layer(rowwise=True)
def _parameter(shape: Ints, init: InitializerLike = "zeros", *, name: str | None = None) -> Forward:
    sizes = checks.integers("A size in shape", shape)
    value = param("value", init)
    return lambda ctx: value(ctx, sizes)


def parameter(shape: Ints, init: InitializerLike = "zeros", *, name: str | None = None) -> Node:
    """A node whose value is learned: a temperature of shape `()`, or a class token.

    `shape` is the whole shape. A first axis of size 1 serves every example in `add`, `multiply`
    and `concatenate`.

    Parameters: `value`, of that shape.

    >>> token = nk.parameter((1, 1, 8), nk.initializers.normal(0.02))
    >>> init, predict = nk.build(nk.concatenate(token, nk.input("x", (None, 4, 8)), axis=1))
    >>> predict(init(0), np.zeros((3, 4, 8))).shape
    (3, 5, 8)
    """
    return _parameter(shape, init, name=name)()
