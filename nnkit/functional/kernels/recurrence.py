"""The time loop that all recurrent layers share.

Only the product with the recurrent kernel has to be in the loop. The input's product comes
before it, and the reverse rule moves the kernel's gradient after it, as one large product.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from nnkit.functional.arrays import trailing
from nnkit.functional.derivatives import with_reverse_rule

Arrays = tuple[Array, ...]


class Cell(NamedTuple):
    """`state = update(state, *terms)`.

    The terms are the projected input and `project(state[0], *weights)`. With a `squash`, the one
    term is that of their sum, and `slope` gives its derivative from its value. The loop then
    keeps half as much, and XLA's CPU backend vectorizes the update.
    """

    project: Callable[..., Array]
    update: Callable[..., Arrays]
    squash: Callable[[Array], Array] | None = None
    slope: Callable[[Array], Array] | None = None


def _advance(cell: Cell, keep: Array | None, state: Arrays, terms: Arrays) -> Arrays:
    new = cell.update(state, *terms)
    if keep is None:
        return new
    return tuple(jnp.where(trailing(keep, a.ndim), a, b) for a, b in zip(new, state, strict=True))


def _forward(
    cell: Cell, xs: Array, mask: Array | None, state: Arrays, weights: Arrays
) -> tuple[tuple[Array, Arrays], tuple[Any, ...]]:
    def step(state: Arrays, item: Any) -> tuple[Arrays, Any]:
        (x, keep), projected = item, cell.project(state[0], *weights)
        terms = (cell.squash(x + projected),) if cell.squash else (x, projected)
        return _advance(cell, keep, state, terms), (state, terms)

    final, (states, terms) = jax.lax.scan(step, state, (xs, mask))
    outputs = jnp.concatenate([states[0], final[0][None]])[1:]
    return (outputs, final), (mask, states, terms, weights)


def _backward(
    cell: Cell, saved: tuple[Any, ...], cotangents: tuple[Array, Arrays]
) -> tuple[Array, None, Arrays, Arrays]:
    mask, states, terms, weights = saved

    def step(later: Arrays, item: Any) -> tuple[Arrays, Arrays]:
        keep, state, terms, from_output = item
        pull = jax.vjp(partial(_advance, cell, keep), state, terms)[1]
        to_state, to_terms = pull((later[0] + from_output, *later[1:]))
        if cell.slope:
            to_terms = (to_terms[0] * cell.slope(terms[0]),)
        (to_hidden,) = jax.vjp(lambda h: cell.project(h, *weights), state[0])[1](to_terms[-1])
        return (to_state[0] + to_hidden, *to_state[1:]), to_terms

    items = (mask, states, terms, cotangents[0])
    to_state, to_terms = jax.lax.scan(step, cotangents[1], items, reverse=True)
    hidden, to_projected = (jax.lax.collapse(a, 0, 2) for a in (states[0], to_terms[-1]))
    to_weights = jax.vjp(partial(cell.project, hidden), *weights)[1](to_projected)
    return to_terms[0], None, to_state, to_weights


# (cell, time-major inputs, time-major mask, state, weights) -> (time-major outputs, final state)
recur = with_reverse_rule(lambda *args: _forward(*args)[0], _forward, _backward)
