"""Loops and branches. These mark the graph; running them is the compiler's work."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from nnkit import checks
from nnkit.checks import Ints
from nnkit.errors import BadTypeError, BadValueError
from nnkit.functional.arrays import common_dtype, describe, with_min_rank
from nnkit.graph.context import Context, Forward
from nnkit.graph.definitions import layer
from nnkit.graph.nodes import (
    Combinator,
    Fragment,
    FragmentLike,
    Layer,
    Model,
    Node,
    apply,
    check_fragment,
)
from nnkit.graph.scopes import Construct, check_name, new_scope
from nnkit.graph.traits import Declared, Role, Traits, Values
from nnkit.layers.combinators import scoped


def _parts(node: Node, like: object) -> Model:
    """The node's value picked apart, in the tuples and dicts of `like`."""
    if isinstance(like, tuple | list):
        return type(like)(_parts(node[i], part) for i, part in enumerate(like))
    if isinstance(like, dict):
        return {key: _parts(node[key], part) for key, part in like.items()}
    return node


def _swap_batch_and_time(tree: object) -> object:
    return jax.tree.map(lambda x: with_min_rank(x, 2, "(batch, time, ...)").swapaxes(0, 1), tree)


@layer(rowwise=True)
def _scan_item(*, name: str | None = None) -> Forward:
    traits = Traits(role=Role.SCAN_ITEM, values=Values.MOVED)
    return Declared(lambda ctx, xs: _swap_batch_and_time(xs), traits)


@layer(rowwise=True)
def _scan_carry(state_size: Ints | None, *, name: str | None = None) -> Forward:
    def forward(ctx: Context, xs: object, initial_state: object = None) -> object:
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

    return Declared(forward, Traits(role=Role.SCAN_CARRY))


@layer(rowwise=True)
def _scan(return_sequences: bool, return_state: bool, *, name: str | None = None) -> Forward:
    checks.flags(return_sequences=return_sequences, return_state=return_state)

    def forward(
        ctx: Context,
        xs: object,
        start: object,
        final: object,
        ys: object,
        mask: Array | None = None,
    ) -> object:
        def last(y: Array) -> Array:
            if mask is None:
                return y[-1]
            return y[len(y) - 1 - mask[::-1].argmax(axis=0), jnp.arange(y.shape[1])]

        result = _swap_batch_and_time(ys) if return_sequences else jax.tree.map(last, ys)
        return (result, final) if return_state else result

    traits = Traits(role=Role.SCAN_END, masks=("mask",), values=Values.BLENDED, first_passed=3)
    return Declared(forward, traits)


def _loop(
    cell: FragmentLike,
    start: Layer,
    end: Layer,
    /,
    xs: Model,
    mask: Node | None = None,
    initial_state: Model = None,
) -> Node:
    item = _scan_item()(xs)
    carry = start(xs, initial_state=initial_state)
    sizes = start.options["state_size"]
    like = (
        tuple(sizes) if initial_state is None and isinstance(sizes, tuple | list) else initial_state
    )
    result = apply(cell, _parts(carry, like), _parts(item, xs))
    if isinstance(result, Node):
        result = (result, result)
    if not isinstance(result, tuple) or len(result) != 2:
        raise BadTypeError(f"A cell must return (new state, output) or one node, got {result!r}.")
    return end(item, carry, *result, mask=mask)


def scan(
    cell: Callable[[Model, Model], Model],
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
    loop = partial(_loop, cell, _scan_carry(state_size), _scan(return_sequences, return_state))
    return scoped(Construct.SCAN, Combinator("scan", loop), name)


@layer
def _cond(*, name: str | None = None) -> Forward:
    def forward(ctx: Context, predicate: Array, if_true: object, if_false: object) -> Array:
        if predicate.size != 1:
            raise BadValueError(
                "The predicate must be one value for the whole batch. To choose row by row, "
                "compute both branches and use nk.fn(jnp.where)."
            )
        if describe(if_true) != describe(if_false):
            raise BadValueError("Both branches must give the same shapes and dtypes.")
        return predicate.reshape(()).astype(bool)

    traits = Traits(role=Role.COND_END, values=Values.BLENDED, first_passed=1, rowwise=False)
    return Declared(forward, traits)


def _branch(
    predicate: Node | FragmentLike,
    branches: list[Fragment],
    name: str | None,
    /,
    *args: object,
    **named: object,
) -> Model:
    choice = predicate if isinstance(predicate, Node) else apply(predicate, *args)
    with new_scope(Construct.COND, name):
        results = [branch(*args, **named) for branch in branches]
        end = _cond()(choice, *results)
    return _parts(end, results[0])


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
    branches = [
        scoped(Construct.BRANCH, if_true, "true"),
        scoped(Construct.BRANCH, if_false, "false"),
    ]
    return Combinator("cond", partial(_branch, predicate, branches, name))


@layer(rowwise=True)
def _reverse_time(*, name: str | None = None) -> Forward:
    def forward(ctx: Context, xs: object) -> object:
        return jax.tree.map(lambda x: with_min_rank(x, 2, "(batch, time, ...)")[:, ::-1], xs)

    return Declared(forward, Traits(values=Values.MOVED))


@layer(rowwise=True)
def _merge_directions(merge: str, *, name: str | None = None) -> Forward:
    checks.choice("merge", merge, ("concatenate", "sum", "mean"))

    def forward(ctx: Context, xs: object, ahead: Any, back: Any) -> object:
        if isinstance(ahead, tuple):
            return forward(ctx, xs, ahead[0], back[0]), (ahead[1], back[1])
        if ahead.ndim >= max(jax.tree.leaves(xs)[0].ndim, 3):
            back = back[:, ::-1]
        if merge == "concatenate":
            return jnp.concatenate([ahead, back], axis=-1)
        return (ahead + back) / (2 if merge == "mean" else 1)

    return Declared(forward, Traits(values=Values.BLENDED, first_passed=1))


def _both_ways(
    ahead: Fragment,
    back: Fragment,
    join: Layer,
    /,
    x: Model,
    mask: Node | None = None,
    initial_state: Model = None,
) -> Node:
    reverse = _reverse_time()
    to_ahead: dict[str, object] = {}
    to_back: dict[str, object] = {}
    if mask is not None:
        to_ahead["mask"] = mask
        to_back["mask"] = reverse(mask)
    if initial_state is not None:
        to_ahead["initial_state"] = initial_state[0]
        to_back["initial_state"] = initial_state[1]
    return join(x, ahead(x, **to_ahead), back(_parts(reverse(x), x), **to_back))


def bidirectional(
    layer: FragmentLike, *, merge: str = "concatenate", name: str | None = None
) -> Fragment:
    """Run a recurrent layer along time and, with other weights, against it.

    Call it as `fragment(x, mask=m, initial_state=(forward, backward))`. The outputs are joined by
    "concatenate", "sum" or "mean", and final states come as `(forward, backward)`. The weights
    are in `bidirectional_0/forward/` and `bidirectional_0/backward/`.
    """
    ahead = scoped(Construct.BLOCK, layer, "forward")
    back = scoped(Construct.BLOCK, layer, "backward")
    both = partial(_both_ways, ahead, back, _merge_directions(merge))
    return scoped(Construct.BIDIRECTIONAL, Combinator("bidirectional", both), name)
