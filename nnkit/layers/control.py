"""Loops and branches. These mark the graph; running them is the compiler's work."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from nnkit import checks
from nnkit.checks import Ints
from nnkit.errors import BadTypeError, BadValueError
from nnkit.functional.arrays import at_least, common_dtype, describe
from nnkit.graph.context import Context, Forward
from nnkit.graph.definitions import layer
from nnkit.graph.nodes import Combinator, Fragment, FragmentLike, Node, apply, check_fragment
from nnkit.graph.scopes import check_name, opened
from nnkit.layers.combinators import scoped


def _parts(node: Node, like: Any) -> Any:
    """The node's value picked apart, in the tuples and dicts of `like`."""
    if isinstance(like, tuple | list):
        return type(like)(_parts(node[i], part) for i, part in enumerate(like))
    if isinstance(like, dict):
        return {key: _parts(node[key], part) for key, part in like.items()}
    return node


def _swap_batch_and_time(tree: Any) -> Any:
    return jax.tree.map(lambda x: at_least(x, 2, "(batch, time, ...)").swapaxes(0, 1), tree)


@layer(rowwise=True)
def _scan_item(*, name: str | None = None) -> Forward:
    return lambda ctx, xs: _swap_batch_and_time(xs)


@layer(rowwise=True)
def _scan_carry(state_size: Ints | None, *, name: str | None = None) -> Forward:
    def forward(ctx: Context, xs: Any, initial_state: Any = None) -> Any:
        x = jax.tree.leaves(xs)[0]
        if initial_state is not None:
            if any(leaf.shape[:1] != x.shape[:1] for leaf in jax.tree.leaves(initial_state)):
                raise BadValueError(
                    f"initial_state must have the input's batch size, {x.shape[0]}, first."
                )
            return initial_state
        dtype = common_dtype([x.dtype])
        if isinstance(state_size, tuple | list):
            return tuple(jnp.zeros((x.shape[0], size), dtype) for size in state_size)
        return jnp.zeros((x.shape[0], *([state_size] if state_size else x.shape[2:])), dtype)

    return forward


@layer(rowwise=True)
def _scan(return_sequences: bool, return_state: bool, *, name: str | None = None) -> Forward:
    checks.flags(return_sequences=return_sequences, return_state=return_state)

    def forward(
        ctx: Context, xs: Any, start: Any, final: Any, ys: Any, mask: Array | None = None
    ) -> Any:
        def last(y: Array) -> Array:
            if mask is None:
                return y[-1]
            return y[len(y) - 1 - mask[::-1].argmax(axis=0), jnp.arange(y.shape[1])]

        result = _swap_batch_and_time(ys) if return_sequences else jax.tree.map(last, ys)
        return (result, final) if return_state else result

    return forward


def scan(
    cell: Callable[[Any, Any], Any],
    *,
    state_size: Ints | None = None,
    return_sequences: bool = True,
    return_state: bool = False,
    name: str | None = None,
) -> Fragment:
    """A recurrent layer from your own cell, called as `fragment(x, mask=m, initial_state=s)`.

    `cell(state, x)` gets nodes for one step of `(batch, time, ...)`, and returns
    `(new state, output)`, or one node that is both. All steps share its weights. The state
    starts as zeros of `(batch, state_size)`, a tuple of them for a tuple of sizes, or by default
    like one step of `x`. Masks and the `return_` options work as in `lstm`.

    >>> cell = lambda h, x: nk.concatenate(h, x) >> nk.dense(8) >> nk.tanh()
    >>> init, predict = nk.build(nk.input("x", (None, None, 3)) >> nk.scan(cell, state_size=8))
    >>> predict(init(0), jnp.ones((2, 5, 3))).shape
    (2, 5, 8)
    """
    check_fragment(cell)
    if state_size is not None:
        checks.integers("state_size", state_size)
    start, end = _scan_carry(state_size), _scan(return_sequences, return_state)

    def loop(xs: Any, mask: Node | None = None, initial_state: Any = None) -> Node:
        item, carry = _scan_item()(xs), start(xs, initial_state=initial_state)
        like = initial_state
        if like is None and isinstance(state_size, tuple | list):
            like = tuple(state_size)
        result = apply(cell, _parts(carry, like), _parts(item, xs))
        if isinstance(result, Node):
            result = (result, result)
        if not isinstance(result, tuple) or len(result) != 2:
            raise BadTypeError(
                f"A cell must return (new state, output) or one node, got {result!r}."
            )
        return end(item, carry, *result, mask=mask)

    return scoped("scan", Combinator("scan", loop), name)


@layer
def _cond(*, name: str | None = None) -> Forward:
    def forward(ctx: Context, predicate: Array, if_true: Any, if_false: Any) -> Array:
        if predicate.size != 1:
            raise BadValueError(
                "The predicate must be one value for the whole batch. To choose row by row, "
                "compute both branches and use nk.fn(jnp.where)."
            )
        if describe(if_true) != describe(if_false):
            raise BadValueError("Both branches must give the same shapes and dtypes.")
        return predicate.reshape(()).astype(bool)

    return forward


def cond(
    predicate: Node | FragmentLike,
    if_true: FragmentLike,
    if_false: FragmentLike,
    *,
    name: str | None = None,
) -> Fragment:
    """Run one of two fragments, in `cond_0/true/` and `cond_0/false/`.

    `predicate` is a node with one value, or a fragment that makes one from the input, such as
    `nk.fn(lambda x: x.sum() > 0)`. Only the branch taken updates statistics and adds losses.
    """
    check_name(name)
    if not isinstance(predicate, Node):
        check_fragment(predicate)
    branches = scoped("branch", if_true, "true"), scoped("branch", if_false, "false")

    def expand(*args: Any, **named: Any) -> Any:
        choice = predicate if isinstance(predicate, Node) else apply(predicate, *args)
        with opened("cond", name):
            results = [branch(*args, **named) for branch in branches]
            end = _cond()(choice, *results)
        return _parts(end, results[0])

    return Combinator("cond", expand)


@layer(rowwise=True)
def _reverse_time(*, name: str | None = None) -> Forward:
    return lambda ctx, xs: jax.tree.map(lambda x: at_least(x, 2, "(batch, time, ...)")[:, ::-1], xs)


@layer(rowwise=True)
def _merge_directions(merge: str, *, name: str | None = None) -> Forward:
    checks.choice("merge", merge, ("concatenate", "sum", "mean"))

    def forward(ctx: Context, xs: Any, ahead: Any, back: Any) -> Any:
        if isinstance(ahead, tuple):
            return forward(ctx, xs, ahead[0], back[0]), (ahead[1], back[1])
        if ahead.ndim >= max(jax.tree.leaves(xs)[0].ndim, 3):
            back = back[:, ::-1]
        if merge == "concatenate":
            return jnp.concatenate([ahead, back], axis=-1)
        return (ahead + back) / (2 if merge == "mean" else 1)

    return forward


def bidirectional(
    layer: FragmentLike, *, merge: str = "concatenate", name: str | None = None
) -> Fragment:
    """Run a recurrent layer along time and, with other weights, against it.

    Call it as `fragment(x, mask=m, initial_state=(forward, backward))`. The outputs are joined by
    "concatenate", "sum" or "mean", and final states come as `(forward, backward)`. The weights
    are in `bidirectional_0/forward/` and `bidirectional_0/backward/`.
    """
    ahead, back = scoped("block", layer, "forward"), scoped("block", layer, "backward")
    join, reverse = _merge_directions(merge), _reverse_time()

    def both(x: Any, mask: Node | None = None, initial_state: Any = None) -> Node:
        there: dict[str, Any] = {}
        back_again: dict[str, Any] = {}
        if mask is not None:
            there["mask"], back_again["mask"] = mask, reverse(mask)
        if initial_state is not None:
            there["initial_state"], back_again["initial_state"] = initial_state[0], initial_state[1]
        return join(x, ahead(x, **there), back(_parts(reverse(x), x), **back_again))

    return scoped("bidirectional", Combinator("bidirectional", both), name)
