"""The time loop with as little in it as can be.

Only the product with the recurrent kernel has to be in the loop. The reverse rule moves that
kernel's gradient after it, as one large product.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnkit.functional.arrays import trailing
from nnkit.functional.derivatives import with_reverse_rule
from nnkit.functional.kernels.forms import Form

Arrays = tuple[Array, ...]


class Squashed(NamedTuple):
    """A cell's update as `finish(state, squash(x + projected))`.

    `slope` gives the derivative of `squash` from its value. The loop then keeps half as much, and
    XLA's CPU backend vectorizes the update.
    """

    squash: Callable[[Array], Array]
    slope: Callable[[Array], Array]
    finish: Callable[[Arrays, Array], Arrays] = lambda _, squashed: (squashed,)


class Cell(NamedTuple):
    """A step is `state = update(state, x, project(state[0], *weights))`, and outputs `state[0]`."""

    project: Callable[..., Array]
    update: Callable[[Arrays, Array, Array], Arrays]
    squashed: Squashed | None = None


class _Saved(NamedTuple):
    mask: Array | None
    states: Arrays  # before each step
    terms: Arrays  # what each step's update took beside the state
    weights: Arrays


def _halving(gates: Array) -> Array:
    """1/2 on the sigmoid gates: with `sigmoid(x) = (tanh(x / 2) + 1) / 2`, all four are one tanh."""
    factors = np.repeat([0.5, 0.5, 1, 0.5], gates.shape[-1] // 4)
    return jnp.asarray(np.expand_dims(factors, tuple(range(gates.ndim - 1))), gates.dtype)


def _finish_lstm(state: Arrays, squashed: Array) -> Arrays:
    enter, forget, candidate, leave = jnp.split(squashed, 4, axis=-1)
    cell = ((forget + 1) * state[1] + (enter + 1) * candidate) / 2
    return (leave + 1) / 2 * jnp.tanh(cell), cell


SQUASHED_TANH = Squashed(jnp.tanh, lambda y: 1 - y * y)
SQUASHED_RELU = Squashed(jax.nn.relu, jnp.sign)
SQUASHED_LSTM = Squashed(
    lambda x: jnp.tanh(x * _halving(x)), lambda y: (1 - y * y) * _halving(y), _finish_lstm
)


def where_kept(keep: Array | None, new: Arrays, old: Arrays) -> Arrays:
    """The new state in the rows that `keep` marks, and the old one in the rest."""
    if keep is None:
        return new
    return tuple(jnp.where(trailing(keep, a.ndim), a, b) for a, b in zip(new, old, strict=True))


def _advance(cell: Cell, keep: Array | None, state: Arrays, terms: Arrays) -> Arrays:
    new = cell.squashed.finish(state, *terms) if cell.squashed else cell.update(state, *terms)
    return where_kept(keep, new, state)


def _forward(
    cell: Cell, xs: Array, mask: Array | None, state: Arrays, weights: Arrays
) -> tuple[tuple[Array, Arrays], _Saved]:
    def step(
        state: Arrays, item: tuple[Array, Array | None]
    ) -> tuple[Arrays, tuple[Arrays, Arrays]]:
        x, keep = item
        projected = cell.project(state[0], *weights)
        terms = (cell.squashed.squash(x + projected),) if cell.squashed else (x, projected)
        return _advance(cell, keep, state, terms), (state, terms)

    final, history = jax.lax.scan(step, state, (xs, mask))
    states, terms = history
    outputs = jnp.concatenate([states[0], final[0][None]])[1:]
    return (outputs, final), _Saved(mask, states, terms, weights)


def _backward(
    cell: Cell, saved: _Saved, cotangents: tuple[Array, Arrays]
) -> tuple[Array, None, Arrays, Arrays]:
    def step(
        later: Arrays, item: tuple[Array | None, Arrays, Arrays, Array]
    ) -> tuple[Arrays, Arrays]:
        keep, state, terms, from_output = item
        _, pull_update = jax.vjp(partial(_advance, cell, keep), state, terms)
        to_state, to_terms = pull_update((later[0] + from_output, *later[1:]))
        if cell.squashed:
            to_terms = (to_terms[0] * cell.squashed.slope(terms[0]),)
        _, pull_hidden = jax.vjp(lambda hidden: cell.project(hidden, *saved.weights), state[0])
        (to_hidden,) = pull_hidden(to_terms[-1])
        return (to_state[0] + to_hidden, *to_state[1:]), to_terms

    from_outputs, from_final = cotangents
    items = (saved.mask, saved.states, saved.terms, from_outputs)
    to_state, to_terms = jax.lax.scan(step, from_final, items, reverse=True)
    every_hidden = jax.lax.collapse(saved.states[0], 0, 2)
    _, pull_weights = jax.vjp(partial(cell.project, every_hidden), *saved.weights)
    to_weights = pull_weights(jax.lax.collapse(to_terms[-1], 0, 2))
    return to_terms[0], None, to_state, to_weights


LEAN_LOOP = Form(with_reverse_rule(lambda *args: _forward(*args)[0], _forward, _backward))
