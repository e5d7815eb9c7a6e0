"""Recurrent layers over `(batch, time, ...)`, called as `layer(x, mask=m, initial_state=s)`.

They give every step's output, or with `return_sequences=False` the last real step's.
`return_state=True` makes that a pair `(output, final state)`. A masked step outputs zeros and
leaves the state as it is. The initial state defaults to zeros.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax import Array

from nnkit import checks
from nnkit import functional as F
from nnkit.checks import Ints
from nnkit.functional.recurrent import RNN_CELLS
from nnkit.functional.windows import check_options, per_axis
from nnkit.graph.context import Context, Forward
from nnkit.graph.definitions import layer
from nnkit.initializers import InitializerLike
from nnkit.layers.common import channels, optional, parameter


def _recurrent(
    run: Callable[..., tuple[Array, Any]],
    gates: int,
    units: int,
    returns: tuple[bool, bool],
    inits: tuple[InitializerLike, InitializerLike, InitializerLike],
    use_bias: bool,
    biases: tuple[str, ...] = ("bias",),
    kernel_size: Ints | None = None,
) -> Forward:
    width = gates * checks.integer("units", units)
    checks.flags(return_sequences=returns[0], return_state=returns[1])
    kernels = parameter("input_kernel", inits[0]), parameter("recurrent_kernel", inits[1])
    offsets = [optional(leaf, inits[2], use_bias) for leaf in biases]

    def forward(
        ctx: Context, x: Array, mask: Array | None = None, initial_state: Any = None
    ) -> Any:
        features = channels(x)
        size: tuple[int, ...] = ()
        if kernel_size is not None:
            rank = len(kernel_size) if isinstance(kernel_size, tuple | list) else max(x.ndim - 3, 1)
            size = per_axis("kernel_size", kernel_size, rank)
        weights = kernels[0](ctx, (*size, features, width)), kernels[1](ctx, (*size, units, width))
        shifts = [offset(ctx, (width,)) for offset in offsets]
        outputs, state = run(x, *weights, *shifts, mask=mask, initial_state=initial_state)
        result = outputs if returns[0] else jax.tree.leaves(state)[0]
        return (result, state) if returns[1] else result

    return forward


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
    inits = (kernel_init, recurrent_init, bias_init)
    return _recurrent(run, 1, units, (return_sequences, return_state), inits, use_bias)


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
    inits = (kernel_init, recurrent_init, bias_init)
    return _recurrent(F.lstm, 4, units, (return_sequences, return_state), inits, use_bias)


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
    inits, returns = (kernel_init, recurrent_init, bias_init), (return_sequences, return_state)
    return _recurrent(F.gru, 3, units, returns, inits, use_bias, ("bias", "recurrent_bias"))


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
    inits, returns = (kernel_init, recurrent_init, bias_init), (return_sequences, return_state)
    return _recurrent(F.conv_lstm, 4, features, returns, inits, use_bias, kernel_size=kernel_size)
