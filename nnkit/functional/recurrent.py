"""Recurrent layers over `(batch, time, ...)`. Each returns `(outputs, final state)`.

A step that `mask`, of shape `(batch, time)`, hides leaves the state as it is and outputs zeros.
The initial state defaults to zeros. Gates are in PyTorch's order.
"""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from nnkit import checks
from nnkit.errors import BadValueError
from nnkit.functional.arrays import describe, floating, leading_mask, trailing, weight
from nnkit.functional.convolution import conv
from nnkit.functional.kernels import recurrence
from nnkit.functional.kernels.forms import kernel
from nnkit.functional.kernels.recurrence import Arrays, Cell
from nnkit.functional.kernels.standard import Standard
from nnkit.functional.linear import dense
from nnkit.functional.positions import sequence


def _tanh_update(_: Arrays, x: Array, projected: Array) -> Arrays:
    return (jnp.tanh(x + projected),)


def _relu_update(_: Arrays, x: Array, projected: Array) -> Arrays:
    return (jax.nn.relu(x + projected),)


def _lstm_update(state: Arrays, x: Array, projected: Array) -> Arrays:
    enter, forget, candidate, leave = jnp.split(x + projected, 4, axis=-1)
    cell = jax.nn.sigmoid(forget) * state[1] + jax.nn.sigmoid(enter) * jnp.tanh(candidate)
    return jax.nn.sigmoid(leave) * jnp.tanh(cell), cell


def _gru_update(state: Arrays, x: Array, projected: Array) -> Arrays:
    x_reset, x_update, x_new = jnp.split(x, 3, axis=-1)
    h_reset, h_update, h_new = jnp.split(projected, 3, axis=-1)
    candidate = jnp.tanh(x_new + jax.nn.sigmoid(x_reset + h_reset) * h_new)
    return (candidate + jax.nn.sigmoid(x_update + h_update) * (state[0] - candidate),)


LSTM_CELL = Cell(dense, _lstm_update, recurrence.SQUASHED_LSTM)
_CONV_LSTM = LSTM_CELL._replace(project=partial(conv, padding="same"))
GRU_CELL = Cell(dense, _gru_update)
RNN_CELLS = {
    "tanh": Cell(dense, _tanh_update, recurrence.SQUASHED_TANH),
    "relu": Cell(dense, _relu_update, recurrence.SQUASHED_RELU),
}


def _step_by_step(
    cell: Cell, xs: Array, mask: Array | None, state: Arrays, weights: Arrays
) -> tuple[Array, Arrays]:
    """The outputs and the final state. Time comes first, and `xs` is projected already."""

    def step(state: Arrays, item: tuple[Array, Array | None]) -> tuple[Arrays, Array]:
        x, keep = item
        updated = cell.update(state, x, cell.project(state[0], *weights))
        state = recurrence.where_kept(keep, updated, state)
        return state, state[0]

    final, outputs = jax.lax.scan(step, state, (xs, mask))
    return outputs, final


_recur = kernel(_step_by_step, default=[recurrence.LEAN_LOOP])


def _over_time(
    options: tuple[Cell, int],
    x: Array,
    input_weights: Sequence[Array | None],
    recurrent_weights: Sequence[Array | None],
    mask: Array | None,
    initial: Sequence[Array | None],
) -> tuple[Array, Arrays]:
    cell, gates = options
    batch, steps = x.shape[:2]
    keep = None
    if mask is not None:
        real = leading_mask(mask, x, 2)
        x = jnp.where(real, x, 0)
        keep = real.reshape(batch, steps).T

    # The input's product needs no state, so all steps take it at once.
    flat = cell.project(jax.lax.collapse(x.swapaxes(0, 1), 0, 2), *input_weights)
    xs = flat.reshape(steps, batch, *flat.shape[1:])
    checks.divides("The number of gates", gates, "the input kernel's last axis", xs.shape[-1])
    units = xs.shape[-1] // gates
    shape = (*xs.shape[1:-1], units)
    state = tuple(
        jnp.zeros(shape, x.dtype) if part is None else weight("initial_state", part, shape, x)
        for part in initial
    )
    weights = tuple(jnp.asarray(leaf, x.dtype) for leaf in recurrent_weights if leaf is not None)
    weight("recurrent_kernel", weights[0], (*weights[0].shape[:-2], units, gates * units), x)

    outputs, final = _recur(cell, xs, keep, state, weights)
    if keep is not None:
        outputs = jnp.where(trailing(keep, outputs.ndim), outputs, 0)
    return outputs.swapaxes(0, 1), final


_run = kernel(_over_time, standard=Standard.RECURRENCE)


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
    outputs, final = _run((cell, 1), sequence(x), *weights, mask, [initial_state])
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
    weights = [input_kernel, bias], [recurrent_kernel, recurrent_bias]
    outputs, final = _run((GRU_CELL, 3), sequence(x), *weights, mask, [initial_state])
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
    return _run((LSTM_CELL, 4), sequence(x), *weights, mask, _pair(initial_state))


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
    x = floating(x)
    if x.ndim < 4 or x.ndim != jnp.ndim(input_kernel) + 1:
        raise BadValueError(
            f"Expected an input of shape (batch, time, *spatial, channels) for a kernel of shape "
            f"{jnp.shape(input_kernel)}, got shape {x.shape}."
        )
    weights = [input_kernel], [recurrent_kernel, bias]
    return _run((_CONV_LSTM, 4), x, *weights, mask, _pair(initial_state))
