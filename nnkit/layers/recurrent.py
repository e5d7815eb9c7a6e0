"""Recurrent layers over `(batch, time, ...)`, called as `layer(x, mask=m, initial_state=s)`.

They give every step's output, or with `return_sequences=False` the last real step's.
`return_state=True` makes that a pair `(output, final state)`. A masked step outputs zeros and
leaves the state as it is. The initial state defaults to zeros.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from nnkit import checks
from nnkit import functional as F
from nnkit.checks import Ints
from nnkit.functional.arrays import boolean
from nnkit.functional.recurrent import RNN_CELLS
from nnkit.functional.windows import check_options, per_axis
from nnkit.graph.context import Context, Forward
from nnkit.graph.decoding import Cursor, Decoding
from nnkit.graph.definitions import layer
from nnkit.graph.traits import Declared, Traits
from nnkit.initializers import InitializerLike
from nnkit.layers.common import channels, optional, parameter


class _Options(NamedTuple):
    """Those that all recurrent layers have."""

    return_sequences: bool
    return_state: bool
    use_bias: bool
    kernel_init: InitializerLike
    recurrent_init: InitializerLike
    bias_init: InitializerLike


def _recurrent(
    function: Callable[..., tuple[Array, object]],
    gates: int,
    units: int,
    options: _Options,
    bias_names: tuple[str, ...] = ("bias",),
    kernel_size: Ints | None = None,
) -> Forward:
    width = gates * checks.integer("units", units)
    checks.flags(return_sequences=options.return_sequences, return_state=options.return_state)
    input_kernel = parameter("input_kernel", options.kernel_init)
    recurrent_kernel = parameter("recurrent_kernel", options.recurrent_init)
    biases = [optional(leaf, options.bias_init, options.use_bias) for leaf in bias_names]

    def run(ctx: Context, x: Array, mask: Array | None, state: object) -> tuple[Array, object]:
        features = channels(x)
        size: tuple[int, ...] = ()
        if kernel_size is not None:
            rank = len(kernel_size) if isinstance(kernel_size, tuple | list) else max(x.ndim - 3, 1)
            size = per_axis("kernel_size", kernel_size, rank)
        weights = [
            input_kernel(ctx, (*size, features, width)),
            recurrent_kernel(ctx, (*size, units, width)),
            *(bias(ctx, (width,)) for bias in biases),
        ]
        return function(x, *weights, mask=mask, initial_state=state)

    def forward(
        ctx: Context, x: Array, mask: Array | None = None, initial_state: object = None
    ) -> object:
        outputs, state = run(ctx, x, mask, initial_state)
        result = outputs if options.return_sequences else jax.tree.leaves(state)[0]
        return (result, state) if options.return_state else result

    def start(
        ctx: Context,
        x: Array,
        cursor: Cursor,
        mask: Array | None = None,
        initial_state: object = None,
    ) -> object:
        before = jnp.arange(x.shape[1], dtype=jnp.int32)[None] < cursor.position[:, None]
        return run(ctx, x, before if mask is None else before & boolean(mask), initial_state)[1]

    def step(
        ctx: Context,
        x: Array,
        state: object,
        cursor: Cursor,
        mask: Array | None = None,
        **_: object,
    ) -> tuple[object, object]:
        output, state = run(ctx, x, mask, state)
        return (output, None) if options.return_state else output, state

    decoding = Decoding(
        step, start, fixed=("initial_state",), by_token=("mask",), gives_more=options.return_state
    )
    traits = Traits(
        masks=("mask",), positionwise=False, decoding=decoding if options.return_sequences else None
    )
    return Declared(forward, traits)


@layer(rowwise=True)
def rnn(
    units: int,
    *,
    activation: str = "tanh",
    return_sequences: bool = True,
    return_state: bool = False,
    use_bias: bool = True,
    kernel_init: InitializerLike = "glorot_uniform",
    recurrent_init: InitializerLike = "orthogonal",
    bias_init: InitializerLike = "zeros",
    name: str | None = None,
) -> Forward:
    """An Elman network, with "tanh" or "relu".

    Parameters: `input_kernel` `(in, units)`, `recurrent_kernel` `(units, units)`, and `bias`
    `(units,)`, the sum of PyTorch's two.
    """
    run = partial(F.rnn, activation=checks.choice("activation", activation, RNN_CELLS))
    options = _Options(
        return_sequences, return_state, use_bias, kernel_init, recurrent_init, bias_init
    )
    return _recurrent(run, 1, units, options)


@layer(rowwise=True)
def lstm(
    units: int,
    *,
    return_sequences: bool = True,
    return_state: bool = False,
    use_bias: bool = True,
    kernel_init: InitializerLike = "glorot_uniform",
    recurrent_init: InitializerLike = "orthogonal",
    bias_init: InitializerLike = "zeros",
    name: str | None = None,
) -> Forward:
    """A long short-term memory, with the state `(hidden, cell)`.

    Parameters: `input_kernel` `(in, 4 units)`, `recurrent_kernel` `(units, 4 units)`, and `bias`
    `(4 units,)`, the sum of PyTorch's two. The gates are input, forget, cell, output.
    """
    options = _Options(
        return_sequences, return_state, use_bias, kernel_init, recurrent_init, bias_init
    )
    return _recurrent(F.lstm, 4, units, options)


@layer(rowwise=True)
def recurrent_with_two_biases(
    cell: str, units: int, *, return_state: bool = False, name: str | None = None
) -> Forward:
    """`lstm` or `rnn` for `from_torch`. A step moves two biases twice as far as one for their sum."""
    is_lstm = checks.choice("cell", cell, ("lstm", "rnn_tanh", "rnn_relu")) == "lstm"
    function = F.lstm if is_lstm else partial(F.rnn, activation=cell.removeprefix("rnn_"))

    def run(x: Array, *weights: Array, **named: Any) -> tuple[Array, object]:
        return function(x, weights[0], weights[1], weights[2] + weights[3], **named)

    options = _Options(True, return_state, True, "glorot_uniform", "orthogonal", "zeros")
    return _recurrent(run, 4 if is_lstm else 1, units, options, ("bias", "recurrent_bias"))


@layer(rowwise=True)
def gru(
    units: int,
    *,
    return_sequences: bool = True,
    return_state: bool = False,
    use_bias: bool = True,
    kernel_init: InitializerLike = "glorot_uniform",
    recurrent_init: InitializerLike = "orthogonal",
    bias_init: InitializerLike = "zeros",
    name: str | None = None,
) -> Forward:
    """A gated recurrent unit.

    Parameters: `input_kernel` `(in, 3 units)`, `recurrent_kernel` `(units, 3 units)`, `bias` and
    `recurrent_bias` `(3 units,)`. The gates are reset, update, new.
    """
    options = _Options(
        return_sequences, return_state, use_bias, kernel_init, recurrent_init, bias_init
    )
    return _recurrent(F.gru, 3, units, options, ("bias", "recurrent_bias"))


@layer(rowwise=True)
def conv_lstm(
    features: int,
    kernel_size: Ints,
    *,
    return_sequences: bool = True,
    return_state: bool = False,
    use_bias: bool = True,
    kernel_init: InitializerLike = "glorot_uniform",
    recurrent_init: InitializerLike = "orthogonal",
    bias_init: InitializerLike = "zeros",
    name: str | None = None,
) -> Forward:
    """`lstm` over `(batch, time, *spatial, channels)`, with "same" convolutions for products.

    Parameters: `input_kernel` `(*kernel_size, in, 4 features)`, `recurrent_kernel`
    `(*kernel_size, features, 4 features)`, `bias` `(4 features,)`.
    """
    checks.integer("features", features)
    check_options("same", kernel_size)
    options = _Options(
        return_sequences, return_state, use_bias, kernel_init, recurrent_init, bias_init
    )
    return _recurrent(F.conv_lstm, 4, features, options, kernel_size=kernel_size)
