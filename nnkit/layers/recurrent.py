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
from nnkit.functional.arrays import floating, leading_mask
from nnkit.functional.recurrent import RNN_CELLS
from nnkit.functional.windows import check_options, per_axis
from nnkit.graph.context import Context, Forward
from nnkit.graph.definitions import layer
from nnkit.graph.traits import Declared, Traits
from nnkit.initializers import InitializerLike
from nnkit.layers.common import channels, matrix, optional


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
    input_kernel = matrix("input_kernel", options.kernel_init)
    recurrent_kernel = matrix("recurrent_kernel", options.recurrent_init)
    biases = [optional(leaf, options.bias_init, options.use_bias) for leaf in bias_names]

    def resumed(
        ctx: Context, x: Array, mask: Array | None, state: Any
    ) -> tuple[Array | None, object]:
        """The mask and the initial state of a chunk."""
        if state is None:
            zeros = jnp.zeros_like(floating(x), shape=(len(x), *x.shape[2:-1], units))
            state = (zeros, zeros) if gates == 4 else zeros  # an LSTM has a cell too
        if (real := ctx.time_mask) is not None:
            mask = real if mask is None else real & leading_mask(mask, x, 2).reshape(real.shape)
        return mask, ctx.cache("state", tuple(state) if isinstance(state, list) else state)

    def forward(
        ctx: Context, x: Array, mask: Array | None = None, initial_state: object = None
    ) -> object:
        features = channels(x)
        size: tuple[int, ...] = ()
        if kernel_size is not None:
            rank = len(kernel_size) if isinstance(kernel_size, tuple | list) else max(x.ndim - 3, 1)
            size = per_axis("kernel_size", kernel_size, rank)
        weights = [
            input_kernel(ctx, (*size, features, width)).dense(),
            recurrent_kernel(ctx, (*size, units, width)).dense(),
            *(bias(ctx, (width,)) for bias in biases),
        ]
        if ctx.streaming:
            mask, initial_state = resumed(ctx, x, mask, initial_state)
        outputs, state = function(x, *weights, mask=mask, initial_state=initial_state)
        if ctx.streaming:
            ctx.update("state", state)
        result = outputs if options.return_sequences else jax.tree.leaves(state)[0]
        return (result, state) if options.return_state else result

    return Declared(forward, Traits(masks=("mask",), positionwise=False))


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
