"""The time loop of a recurrent layer, with as little in it as can be.

Only the product with the recurrent kernel has to be in the loop. The backward pass defers that
kernel's gradient until after its loop, where it is one large product.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnkit.functional.arrays import Arrays, append_axes
from nnkit.functional.derivatives import primal, with_reverse_rule
from nnkit.functional.kernels.variants import KernelVariant

# What the backward pass needs: the mask, the state before each step, the terms that each step's
# update took beside the state, and the weights.
_History = tuple[Array | None, Arrays, Arrays, Arrays]


class FusedGates(NamedTuple):
    """A cell whose gates share one activation: its step is `update(state, activation(x + h))`.

    `derivative` gives that of `activation` from its value. The loop then keeps half as much, and
    XLA's CPU backend vectorizes the step.
    """

    activation: Callable[[Array], Array]
    derivative: Callable[[Array], Array]
    update: Callable[[Arrays, Array], Arrays] = lambda _, gates: (gates,)


class RecurrentCell(NamedTuple):
    """One step is `state = update(state, x, project(state[0], *weights))`, and outputs `state[0]`."""

    gates: int  # the width of a projection, as a multiple of the units
    project: Callable[..., Array]
    update: Callable[[Arrays, Array, Array], Arrays]
    fused: FusedGates | None = None


def _gate_factors(gates: Array) -> Array:
    """1/2 on an LSTM's sigmoid gates: by `sigmoid(x) = (tanh(x / 2) + 1) / 2`, all are one tanh."""
    factors = np.repeat([0.5, 0.5, 1, 0.5], gates.shape[-1] // 4)
    return jnp.asarray(np.expand_dims(factors, tuple(range(gates.ndim - 1))), gates.dtype)


def _fused_lstm_update(state: Arrays, gates: Array) -> Arrays:
    in_gate, forget_gate, candidate, out_gate = jnp.split(gates, 4, axis=-1)
    cell = ((forget_gate + 1) * state[1] + (in_gate + 1) * candidate) / 2
    return (out_gate + 1) / 2 * jnp.tanh(cell), cell


FUSED_TANH = FusedGates(jnp.tanh, lambda y: 1 - y * y)
FUSED_RELU = FusedGates(jax.nn.relu, jnp.sign)
FUSED_LSTM = FusedGates(
    lambda x: jnp.tanh(x * _gate_factors(x)),
    lambda y: (1 - y * y) * _gate_factors(y),
    _fused_lstm_update,
)


def where_kept(keep: Array | None, new: Arrays, old: Arrays) -> Arrays:
    """The new state in the rows that `keep` marks, and the old one in the rest."""
    if keep is None:
        return new
    return tuple(jnp.where(append_axes(keep, a.ndim), a, b) for a, b in zip(new, old, strict=True))


def _update(cell: RecurrentCell, keep: Array | None, state: Arrays, terms: Arrays) -> Arrays:
    new = cell.fused.update(state, *terms) if cell.fused else cell.update(state, *terms)
    return where_kept(keep, new, state)


def _forward(
    cell: RecurrentCell, xs: Array, mask: Array | None, state: Arrays, weights: Arrays
) -> tuple[tuple[Array, Arrays], _History]:
    def step(
        state: Arrays, item: tuple[Array, Array | None]
    ) -> tuple[Arrays, tuple[Arrays, Arrays]]:
        x, keep = item
        projected = cell.project(state[0], *weights)
        terms = (cell.fused.activation(x + projected),) if cell.fused else (x, projected)
        return _update(cell, keep, state, terms), (state, terms)

    final, stacked = jax.lax.scan(step, state, (xs, mask))
    states, terms = stacked
    outputs = jnp.concatenate([states[0], final[0][None]])[1:]
    return (outputs, final), (mask, states, terms, weights)


def _backward(
    cell: RecurrentCell, history: _History, cotangents: tuple[Array, Arrays]
) -> tuple[Array, None, Arrays, Arrays]:
    mask, states, all_terms, weights = history
    d_outputs, d_final = cotangents

    def step(
        d_next: Arrays, item: tuple[Array | None, Arrays, Arrays, Array]
    ) -> tuple[Arrays, Arrays]:
        keep, state, terms, d_output = item
        _, update_vjp = jax.vjp(partial(_update, cell, keep), state, terms)
        d_state, d_terms = update_vjp((d_next[0] + d_output, *d_next[1:]))
        if cell.fused:
            d_terms = (d_terms[0] * cell.fused.derivative(terms[0]),)
        _, hidden_vjp = jax.vjp(lambda hidden: cell.project(hidden, *weights), state[0])
        (d_hidden,) = hidden_vjp(d_terms[-1])
        return (d_state[0] + d_hidden, *d_state[1:]), d_terms

    items = (mask, states, all_terms, d_outputs)
    d_state, d_terms = jax.lax.scan(step, d_final, items, reverse=True)
    every_hidden = jax.lax.collapse(states[0], 0, 2)
    _, weights_vjp = jax.vjp(partial(cell.project, every_hidden), *weights)
    d_weights = weights_vjp(jax.lax.collapse(d_terms[-1], 0, 2))
    return d_terms[0], None, d_state, d_weights


DEFERRED_GRADIENT = KernelVariant(with_reverse_rule(primal(_forward), _forward, _backward))
