"""Fragments made of fragments. A plain function from nodes to a node does for any of them."""

from contextvars import ContextVar
from functools import partial

from jax import Array

from nnkit import checks
from nnkit.errors import BadValueError
from nnkit.functional.arrays import common_dtype
from nnkit.graph.context import Context, Forward
from nnkit.graph.definitions import layer
from nnkit.graph.nodes import (
    Combinator,
    Fragment,
    FragmentLike,
    Layer,
    Model,
    apply,
    check_fragment,
)
from nnkit.graph.scopes import Construct, SharedSlots, check_name, new_scope, setting, sharing

_iterations = ContextVar("iterations", default=1)  # of all the repeats that are being applied


def _in_scope(
    construct: Construct,
    name: str | None,
    fragment: FragmentLike,
    /,
    *args: object,
    **named: object,
) -> Model:
    with new_scope(construct, name):
        return apply(fragment, *args, **named)


def scoped(construct: Construct, fragment: FragmentLike, name: str | None = None) -> Fragment:
    """A fragment whose nodes are made in a scope of their own."""
    check_fragment(fragment)
    check_name(name)
    return Combinator(construct.value, partial(_in_scope, construct, name, fragment))


def block(
    fragment: FragmentLike, *, name: str | None = None, training: bool | None = None
) -> Fragment:
    """Put a fragment's layers in the scope `name/`, where they are counted anew.

    With `training=False` they stay in inference mode while the model trains: nothing is dropped,
    and running statistics are used and kept. Their weights still train, unless they are frozen.

    >>> nk.input("x") >> nk.block(nk.dense(8) >> nk.relu(), name="encoder") >> nk.dense(2)
    <Node: x, encoder/dense_0, encoder/relu_0, dense_0>
    """
    if training is not None:
        checks.flags(training=training)
        if training:
            raise BadValueError(
                "A block cannot be forced into training mode: training must be None or False. "
                'To sample with dropout, run the model with nk.build(model, mode="train").'
            )
        fragment = scoped(Construct.INFERENCE, fragment)
    return scoped(Construct.BLOCK, fragment, name)


def _sharing(
    shares: SharedSlots, fragment: FragmentLike, /, *args: object, **named: object
) -> Model:
    with sharing(shares):
        return apply(fragment, *args, **named)


def shared(fragment: FragmentLike, *, name: str | None = None) -> Fragment:
    """A fragment that has the same weights at every application, named at their first use.

    Later uses of a layer are called `dense_0@1`, `dense_0@2`, ... They draw their own random
    numbers, and update running statistics in graph order. `name` opens a block.
    """
    check_fragment(fragment)
    body = fragment if name is None else block(fragment, name=name)
    return Combinator("shared", partial(_sharing, SharedSlots(), body))


def remat(fragment: FragmentLike, *, name: str | None = None) -> Fragment:
    """Recompute a fragment in the backward pass, to save memory.

    It changes no name, unless `name` opens a block.
    """
    return scoped(Construct.REMAT, fragment if name is None else block(fragment, name=name))


def _iterate(n: int, fragment: FragmentLike, x: Model, /, *args: object, **named: object) -> Model:
    total = checks.layer_count("A repeat within others", n * _iterations.get(), minimum=0)
    with setting(_iterations, total):
        for iteration in range(n):
            x = _in_scope(Construct.ITERATION, str(iteration), fragment, x, *args, **named)
    return x


def repeat(n: int, fragment: FragmentLike, *, name: str | None = None) -> Fragment:
    """Apply a fragment `n` times in a row, with fresh weights in `repeat_0/0/`, `repeat_0/1/`, ...

    Further arguments, such as `mask=`, go to every iteration. There may be up to 100,000
    iterations, counting those of the repeats around it.
    """
    checks.layer_count("n", n, minimum=0)
    check_fragment(fragment)
    return scoped(Construct.REPEAT, partial(_iterate, n, fragment), name)


@layer(rowwise=True)
def _residual(*, name: str | None = None) -> Forward:
    def forward(ctx: Context, x: Array, branch: Array) -> Array:
        if x.shape != branch.shape:
            raise BadValueError(
                f"The branch must keep the shape {x.shape}, but gives {branch.shape}. "
                "To project the shortcut, use nk.add(x >> projection, x >> branch)."
            )
        dtype = common_dtype([x.dtype, branch.dtype])
        return x.astype(dtype) + branch.astype(dtype)

    return forward


def _beside(
    join: Layer, fragment: FragmentLike, x: Model, /, *args: object, **named: object
) -> Model:
    return join(x, apply(fragment, x, *args, **named))


def residual(fragment: FragmentLike, *, name: str | None = None) -> Fragment:
    """`x + fragment(x)`. Further arguments go to the fragment, and `name` names the sum."""
    check_fragment(fragment)
    return Combinator("residual", partial(_beside, _residual(name=name), fragment))
