"""Recurrent layers over `(batch, time, ...)`. Each returns `(outputs, final state)`.

A step that `mask`, of shape `(batch, time)`, hides leaves the state as it is and outputs zeros.
The initial state defaults to zeros. Gates are in PyTorch's order.
"""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from nnkit import checks
from nnkit.errors import BadValueError
from nnkit.functional.arrays import describe, floating, leading_mask, trailing, weight
from nnkit.functional.convolution import conv
from nnkit.functional.kernels.recurrence import Arrays, Cell, recur
from nnkit.functional.linear import dense
from nnkit.functional.positions import sequence


def _halving(x: Array) -> Array:
    """1/2 on the sigmoid gates: with `sigmoid(x) = (tanh(x / 2) + 1) / 2`, all four are one tanh."""
    factors = np.repeat([0.5, 0.5, 1, 0.5], x.shape[-1] // 4)
    return jnp.asarray(np.expand_dims(factors, tuple(range(x.ndim - 1))), x.dtype)


def _lstm_update(state: Arrays, squashed: Array) -> Arrays:
    enter, forget, candidate, leave = jnp.split(squashed, 4, axis=-1)
    cell = ((forget + 1) * state[1] + (enter + 1) * candidate) / 2
    return (leave + 1) / 2 * jnp.tanh(cell), cell


def _gru_update(state: Arrays, x: Array, projected: Array) -> Arrays:
    x_reset, x_update, x_new = jnp.split(x, 3, axis=-1)
    h_reset, h_update, h_new = jnp.split(projected, 3, axis=-1)
    candidate = jnp.tanh(x_new + jax.nn.sigmoid(x_reset + h_reset) * h_new)
    return (candidate + jax.nn.sigmoid(x_update + h_update) * (state[0] - candidate),)


_LSTM = Cell(
    dense, _lstm_update, lambda x: jnp.tanh(x * _halving(x)), lambda y: (1 - y * y) * _halving(y)
)
_CONV_LSTM = _LSTM._replace(project=partial(conv, padding="same"))
_GRU = Cell(dense, _gru_update)
RNN_CELLS = {
    "tanh": Cell(dense, lambda _, y: (y,), jnp.tanh, lambda y: 1 - y * y),
    "relu": Cell(dense, lambda _, y: (y,), jax.nn.relu, jnp.sign),
}


def _run(
    cell: Cell,
    gates: int,
    x: Array,
    inputs: Sequence[ArrayLike | None],
    recurrent: Sequence[ArrayLike | None],
    mask: ArrayLike | None,
    initial: Sequence[ArrayLike | None],
) -> tuple[Array, Arrays]:
    keep = None
    if mask is not None:
        keep = leading_mask(mask, x, 2)
        x, keep = jnp.where(keep, x, 0), keep.reshape(x.shape[:2]).T
    flat = cell.project(jax.lax.collapse(x.swapaxes(0, 1), 0, 2), *inputs)
    xs = flat.reshape(x.shape[1], x.shape[0], *flat.shape[1:])
    checks.divides("The number of gates", gates, "the input kernel's last axis", xs.shape[-1])
    shape = (*xs.shape[1:-1], xs.shape[-1] // gates)
    state = tuple(
        jnp.zeros(shape, x.dtype) if part is None else weight("initial_state", part, shape, x)
        for part in initial
    )
    weights = tuple(jnp.asarray(leaf, x.dtype) for leaf in recurrent if leaf is not None)
    weight("recurrent_kernel", weights[0], (*weights[0].shape[:-2], shape[-1], xs.shape[-1]), x)
    outputs, final = recur(cell, xs, keep, state, weights)
    if keep is not None:
        outputs = jnp.where(trailing(keep, outputs.ndim), outputs, 0)
    return outputs.swapaxes(0, 1), final


def _pair(state: Sequence[ArrayLike] | None) -> Sequence[ArrayLike | None]:
    if state is not None and not (isinstance(state, tuple | list) and len(state) == 2):
        raise BadValueError(f"initial_state must be a pair (hidden, cell), got {describe(state)}.")
    return state or (None, None)


def rnn(
    x: ArrayLike,
    input_kernel: ArrayLike,
    recurrent_kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    activation: str = "tanh",
    mask: ArrayLike | None = None,
    initial_state: ArrayLike | None = None,
) -> tuple[Array, Array]:
    """`h = activation(x @ input_kernel + h @ recurrent_kernel + bias)`, with "tanh" or "relu"."""
    cell = RNN_CELLS[checks.choice("activation", activation, RNN_CELLS)]
    weights = [input_kernel], [recurrent_kernel, bias]
    outputs, final = _run(cell, 1, sequence(x), *weights, mask, [initial_state])
    return outputs, final[0]


def gru(
    x: ArrayLike,
    input_kernel: ArrayLike,
    recurrent_kernel: ArrayLike,
    bias: ArrayLike | None = None,
    recurrent_bias: ArrayLike | None = None,
    *,
    mask: ArrayLike | None = None,
    initial_state: ArrayLike | None = None,
) -> tuple[Array, Array]:
    """A gated recurrent unit. The kernels' columns hold the reset, update and new gates.

    As in PyTorch, the reset gate multiplies the recurrent product together with its bias.
    """
    inputs, recurrent = (input_kernel, bias), (recurrent_kernel, recurrent_bias)
    outputs, final = _run(_GRU, 3, sequence(x), inputs, recurrent, mask, [initial_state])
    return outputs, final[0]


def lstm(
    x: ArrayLike,
    input_kernel: ArrayLike,
    recurrent_kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    mask: ArrayLike | None = None,
    initial_state: Sequence[ArrayLike] | None = None,
) -> tuple[Array, tuple[Array, ...]]:
    """A long short-term memory, whose state is `(hidden, cell)`.

    The kernels' columns hold the input, forget, cell and output gates. `bias` is the sum of
    PyTorch's two biases.
    """
    weights = [input_kernel], [recurrent_kernel, bias]
    return _run(_LSTM, 4, sequence(x), *weights, mask, _pair(initial_state))


def conv_lstm(
    x: ArrayLike,
    input_kernel: ArrayLike,
    recurrent_kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    mask: ArrayLike | None = None,
    initial_state: Sequence[ArrayLike] | None = None,
) -> tuple[Array, tuple[Array, ...]]:
    """`lstm` over `(batch, time, *spatial, channels)`, with "same" convolutions for products."""
    x, weights = floating(x), ([input_kernel], [recurrent_kernel, bias])
    if x.ndim < 4 or x.ndim != jnp.ndim(input_kernel) + 1:
        raise BadValueError(
            f"Expected an input of shape (batch, time, *spatial, channels) for a kernel of shape "
            f"{jnp.shape(input_kernel)}, got shape {x.shape}."
        )
    return _run(_CONV_LSTM, 4, x, *weights, mask, _pair(initial_state))
