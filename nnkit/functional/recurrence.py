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

State = tuple[Array, ...]
Weights = tuple[Array, ...]


class Cell(NamedTuple):
    """`state = update(projected input, project(state[0], *weights), state)`."""

    project: Callable[..., Array]
    update: Callable[[Array, Array, State], State]


def _advance(cell: Cell, keep: Array | None, x: Array, projected: Array, state: State) -> State:
    new = cell.update(x, projected, state)
    if keep is None:
        return new
    return tuple(jnp.where(trailing(keep, a.ndim), a, b) for a, b in zip(new, state, strict=True))


def _forward(
    cell: Cell, xs: Array, mask: Array | None, state: State, weights: Weights
) -> tuple[tuple[Array, State], tuple[object, ...]]:
    def step(state: State, item: Any) -> tuple[State, tuple[Array, State]]:
        projected = cell.project(state[0], *weights)
        return _advance(cell, item[1], item[0], projected, state), (projected, state)

    final, (projections, states) = jax.lax.scan(step, state, (xs, mask))
    outputs = jnp.concatenate([states[0], final[0][None]])[1:]
    return (outputs, final), (xs, mask, projections, states, weights)


def _backward(
    cell: Cell,
    saved: tuple[Array, Array | None, Array, State, Weights],
    cotangents: tuple[Array, State],
) -> tuple[Array, None, State, Weights]:
    xs, mask, projections, states, weights = saved

    def step(later: State, item: Any) -> tuple[State, tuple[Array, Array]]:
        x, keep, projected, state, from_output = item
        pull = jax.vjp(partial(_advance, cell, keep), x, projected, state)[1]
        to_x, to_projected, to_state = pull((later[0] + from_output, *later[1:]))
        (to_hidden,) = jax.vjp(lambda h: cell.project(h, *weights), state[0])[1](to_projected)
        return (to_state[0] + to_hidden, *to_state[1:]), (to_x, to_projected)

    items = (xs, mask, projections, states, cotangents[0])
    to_state, (to_xs, to_projections) = jax.lax.scan(step, cotangents[1], items, reverse=True)
    hidden, to_projections = (jax.lax.collapse(a, 0, 2) for a in (states[0], to_projections))
    return (
        to_xs,
        None,
        to_state,
        jax.vjp(partial(cell.project, hidden), *weights)[1](to_projections),
    )


# (cell, time-major inputs, time-major mask, state, weights) -> (time-major outputs, final state)
recur = with_reverse_rule(lambda *args: _forward(*args)[0], _forward, _backward)
