"""Recurrent layers over `(batch, time, ...)`, and `scan`. A layer returns `(outputs, final state)`.

A step that `mask`, of shape `(batch, time)`, hides leaves the state as it is and outputs zeros.
The initial state defaults to zeros. Gates are in PyTorch's order.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from nnkit import checks
from nnkit.errors import BadValueError
from nnkit.functional.arrays import (
    Arrays,
    append_axes,
    as_sequence,
    checked_weight,
    describe,
    floating,
    leading_mask,
)
from nnkit.functional.convolution import conv
from nnkit.functional.kernels import recurrent as tuned
from nnkit.functional.kernels.recurrent import RecurrentCell, where_kept
from nnkit.functional.kernels.variants import Kernel
from nnkit.functional.linear import dense

Carry = TypeVar("Carry")


def _lstm_update(state: Arrays, x: Array, projected: Array) -> Arrays:
    in_gate, forget_gate, candidate, out_gate = jnp.split(x + projected, 4, axis=-1)
    cell = jax.nn.sigmoid(forget_gate) * state[1] + jax.nn.sigmoid(in_gate) * jnp.tanh(candidate)
    return jax.nn.sigmoid(out_gate) * jnp.tanh(cell), cell


def _gru_update(state: Arrays, x: Array, projected: Array) -> Arrays:
    x_reset, x_update, x_new = jnp.split(x, 3, axis=-1)
    h_reset, h_update, h_new = jnp.split(projected, 3, axis=-1)
    candidate = jnp.tanh(x_new + jax.nn.sigmoid(x_reset + h_reset) * h_new)
    return (candidate + jax.nn.sigmoid(x_update + h_update) * (state[0] - candidate),)


LSTM_CELL = RecurrentCell(4, dense, _lstm_update, tuned.FUSED_LSTM)
_CONV_LSTM_CELL = LSTM_CELL._replace(project=partial(conv, padding="same"))
GRU_CELL = RecurrentCell(3, dense, _gru_update)
RNN_CELLS = {
    "tanh": RecurrentCell(1, dense, lambda _, x, h: (jnp.tanh(x + h),), tuned.FUSED_TANH),
    "relu": RecurrentCell(1, dense, lambda _, x, h: (jax.nn.relu(x + h),), tuned.FUSED_RELU),
}


def _time_loop(
    cell: RecurrentCell, xs: Array, mask: Array | None, state: Arrays, weights: Arrays
) -> tuple[Array, Arrays]:
    """The outputs and the final state. Time comes first, and `xs` is projected already."""

    def step(state: Arrays, item: tuple[Array, Array | None]) -> tuple[Arrays, Array]:
        x, keep = item
        state = where_kept(keep, cell.update(state, x, cell.project(state[0], *weights)), state)
        return state, state[0]

    final, outputs = jax.lax.scan(step, state, (xs, mask))
    return outputs, final


def _recurrence(
    cell: RecurrentCell,
    x: Array,
    input_weights: Sequence[Array | None],
    recurrent_weights: Sequence[Array | None],
    mask: Array | None,
    initial: Sequence[Array | None],
) -> tuple[Array, Arrays]:
    """A whole recurrent layer. Each list of weights is a kernel and an optional bias."""
    batch, steps = x.shape[:2]
    keep = None
    if mask is not None:
        real = leading_mask(mask, x, 2)
        x = jnp.where(real, x, 0)
        keep = real.reshape(batch, steps).T

    # The input's projection needs no state, so it is one product for all steps.
    flat = cell.project(jax.lax.collapse(x.swapaxes(0, 1), 0, 2), *input_weights)
    xs = flat.reshape(steps, batch, *flat.shape[1:])
    width = xs.shape[-1]
    checks.divides("The number of gates", cell.gates, "the input kernel's last axis", width)
    units = width // cell.gates
    shape = (*xs.shape[1:-1], units)
    state = tuple(
        jnp.zeros(shape, x.dtype) if h is None else checked_weight("initial_state", h, shape, x)
        for h in initial
    )
    weights = tuple(jnp.asarray(leaf, x.dtype) for leaf in recurrent_weights if leaf is not None)
    checked_weight("recurrent_kernel", weights[0], (*weights[0].shape[:-2], units, width), x)

    outputs, final = _TIME_LOOP(cell, xs, keep, state, weights)
    if keep is not None:
        outputs = jnp.where(append_axes(keep, outputs.ndim), outputs, 0)
    return outputs.swapaxes(0, 1), final


_TIME_LOOP = Kernel(_time_loop, default=[tuned.DEFERRED_GRADIENT])
RECURRENCE = Kernel(_recurrence)


def _lstm_state(state: Sequence[ArrayLike] | None) -> Sequence[ArrayLike | None]:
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
    outputs, final = RECURRENCE(cell, as_sequence(x), *weights, mask, [initial_state])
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
    outputs, final = RECURRENCE(GRU_CELL, as_sequence(x), *weights, mask, [initial_state])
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
    return RECURRENCE(LSTM_CELL, as_sequence(x), *weights, mask, _lstm_state(initial_state))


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
    return RECURRENCE(_CONV_LSTM_CELL, x, *weights, mask, _lstm_state(initial_state))


def _check_length(xs: object, length: int | None) -> None:
    sizes = {leaf.shape[:1] for leaf in jax.tree.leaves(xs)}
    if length is not None:
        sizes.add((checks.integer("length", length, minimum=0),))
    if len(sizes) != 1 or () in sizes:
        raise BadValueError(
            "scan needs one length, from length= or the first axis of every array in xs; "
            f"got length={length} and xs={describe(xs)}."
        )


def _tree_shapes(tree: object) -> object:
    return jax.tree.structure(tree), [jnp.shape(leaf) for leaf in jax.tree.leaves(tree)]


def _promote(old: Array, new: jax.ShapeDtypeStruct) -> Array:
    return old if old.dtype == new.dtype else old.astype(jnp.result_type(old, new))


def _promoted_carry(step: Callable[..., tuple[object, object]], carry: Carry, x: object) -> Carry:
    """Promote `carry` until `step` keeps its dtypes. One promoted leaf can promote the next."""
    with jax.numpy_dtype_promotion("standard"):
        while True:
            before = [leaf.dtype for leaf in jax.tree.leaves(carry)]
            carry = jax.tree.map(_promote, carry, jax.eval_shape(step, carry, x)[0])
            if before == [leaf.dtype for leaf in jax.tree.leaves(carry)]:
                return carry


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]],
    carry: object,
    xs: object = None,
    *,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Loop `carry, y = step(carry, x)` over the first axis of `xs`; return `(carry, ys)`.

    Unlike in `jax.lax.scan`, the carry may start in a narrower dtype than `step` returns.

    >>> total, _ = F.scan(lambda total, _: (total + 1.0, None), 5, length=5)
    >>> float(total)
    10.0
    """
    carry, xs = jax.tree.map(jnp.asarray, (carry, xs))
    _check_length(xs, length)
    item = jax.tree.map(lambda leaf: jnp.zeros_like(leaf, shape=leaf.shape[1:]), xs)

    def checked(carry: object, x: object) -> tuple[object, object]:
        result = step(carry, x)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise BadValueError(f"step must return a pair (carry, y), got {describe(result)}.")
        if _tree_shapes(result[0]) != _tree_shapes(carry):
            before = jax.tree.map(jnp.shape, carry)
            after = jax.tree.map(jnp.shape, result[0])
            raise BadValueError(f"step must keep the carry's shape: {before} became {after}.")
        return result[0], result[1]

    def body(carry: object, x: object) -> tuple[object, object]:
        new, y = checked(carry, x)
        return jax.tree.map(lambda old, leaf: jnp.asarray(leaf, old.dtype), carry, new), y

    carry = _promoted_carry(checked, carry, item)
    return jax.lax.scan(body, carry, xs, length=length, reverse=reverse)
