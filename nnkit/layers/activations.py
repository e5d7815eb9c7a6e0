"""Activation layers, and the `activation=` option of other layers."""

from collections.abc import Callable
from typing import NamedTuple, cast

import jax
from jax import Array
from jax.typing import ArrayLike

from nnkit import checks, initializers
from nnkit import functional as F
from nnkit.compiler.passes.logits import BINARY, CATEGORICAL
from nnkit.errors import BadTypeError
from nnkit.graph.context import Context, Forward
from nnkit.graph.definitions import layer
from nnkit.graph.nodes import Chain, Fragment, Layer
from nnkit.graph.traits import Declared, Squash, Traits

Activation = str | Callable[..., object] | None

_BY_NAME = (
    "celu elu exp gelu hard_sigmoid hard_silu hard_tanh leaky_relu log_sigmoid log_softmax mish "
    "relu relu6 selu sigmoid silu softmax softplus softsign tanh"
).split()


class Activator(NamedTuple):
    apply: Callable[[Context, Array], Array]
    traits: Traits  # of a layer that keeps rows apart until it applies this


def _squash(fragment: object) -> Squash | None:
    if isinstance(fragment, Chain):
        squash = _squash(fragment.links[-1])
        return squash and squash._replace(direct=False)
    if isinstance(fragment, Layer):
        squash = fragment.traits.squash
        return squash and squash._replace(direct=squash.direct and squash.option is None)
    return squash_of(fragment)


def activator(activation: Activation) -> Activator:
    """What `activation=` stands for: nothing, a name, a layer, or a function of arrays."""
    if activation is None:
        return Activator(lambda ctx, x: x, Traits(rowwise=True))
    if hasattr(activation, "definition") and not isinstance(activation, Fragment):
        raise BadTypeError(
            'Give an activation by name, as in "relu", or as a layer, as in nk.relu().'
        )
    if callable(activation):
        function = activation
    else:
        function = getattr(F, checks.choice("activation", activation, _BY_NAME))
    squash = _squash(function)
    traits = Traits(
        rowwise=isinstance(activation, str) or None,
        squash=squash and squash._replace(option="activation"),
    )
    if isinstance(function, Fragment):
        return Activator(lambda ctx, x: ctx.call(function, x, name="activation"), traits)
    return Activator(lambda ctx, x: cast(Array, function(x)), traits)


@layer(rowwise=True)
def relu(*, name: str | None = None) -> Forward:
    """`max(x, 0)`."""
    return lambda ctx, x: F.relu(x)


@layer(rowwise=True)
def relu6(*, name: str | None = None) -> Forward:
    """`min(max(x, 0), 6)`."""
    return lambda ctx, x: F.relu6(x)


@layer(rowwise=True)
def selu(*, name: str | None = None) -> Forward:
    """`1.0507 * elu(x, 1.6733)`. Pair it with `lecun_normal` and `alpha_dropout`."""
    return lambda ctx, x: F.selu(x)


@layer(rowwise=True)
def hard_sigmoid(*, name: str | None = None) -> Forward:
    """`relu6(x + 3) / 6`."""
    return lambda ctx, x: F.hard_sigmoid(x)


@layer(rowwise=True)
def silu(*, name: str | None = None) -> Forward:
    """`x * sigmoid(x)`, also called swish."""
    return lambda ctx, x: F.silu(x)


@layer(rowwise=True)
def hard_silu(*, name: str | None = None) -> Forward:
    """`x * hard_sigmoid(x)`."""
    return lambda ctx, x: F.hard_silu(x)


@layer(rowwise=True)
def tanh(*, name: str | None = None) -> Forward:
    """The hyperbolic tangent."""
    return lambda ctx, x: F.tanh(x)


@layer(rowwise=True)
def hard_tanh(*, name: str | None = None) -> Forward:
    """`x` clipped to [-1, 1]."""
    return lambda ctx, x: F.hard_tanh(x)


@layer(rowwise=True)
def softplus(*, name: str | None = None) -> Forward:
    """`log(1 + exp(x))`."""
    return lambda ctx, x: F.softplus(x)


@layer(rowwise=True)
def softsign(*, name: str | None = None) -> Forward:
    """`x / (1 + |x|)`."""
    return lambda ctx, x: F.softsign(x)


@layer(rowwise=True)
def mish(*, name: str | None = None) -> Forward:
    """`x * tanh(softplus(x))`."""
    return lambda ctx, x: F.mish(x)


@layer(rowwise=True)
def exp(*, name: str | None = None) -> Forward:
    """The exponential."""
    return lambda ctx, x: F.exp(x)


@layer(rowwise=True)
def leaky_relu(negative_slope: float = 0.01, *, name: str | None = None) -> Forward:
    """`x` where positive, else `negative_slope * x`."""
    checks.number("negative_slope", negative_slope)
    return lambda ctx, x: F.leaky_relu(x, negative_slope)


@layer(rowwise=True)
def prelu(start: float = 0.25, *, name: str | None = None) -> Forward:
    """`leaky_relu` that learns each channel's slope, where PyTorch by default has one in all.

    Parameters: `slope` `(channels,)`.
    """
    init = initializers.full(start)
    return lambda ctx, x: F.prelu(x, ctx.param("slope", x.shape[-1:], init))


@layer(rowwise=True)
def elu(alpha: float = 1.0, *, name: str | None = None) -> Forward:
    """`x` where positive, else `alpha * (exp(x) - 1)`."""
    checks.number("alpha", alpha)
    return lambda ctx, x: F.elu(x, alpha)


@layer(rowwise=True)
def celu(alpha: float = 1.0, *, name: str | None = None) -> Forward:
    """`x` where positive, else `alpha * (exp(x / alpha) - 1)`."""
    checks.positive("alpha", alpha)
    return lambda ctx, x: F.celu(x, alpha)


@layer(rowwise=True)
def gelu(approximate: bool = True, *, name: str | None = None) -> Forward:
    """`x * Phi(x)`, by default in its tanh form. PyTorch's default is the exact one."""
    checks.flags(approximate=approximate)
    return lambda ctx, x: F.gelu(x, approximate)


@layer(rowwise=True)
def elementwise(
    function: Callable[[Array], ArrayLike],
    derivative: Callable[[Array], ArrayLike],
    *,
    name: str | None = None,
) -> Forward:
    """A scalar function with the derivative it shall have, applied to every element."""
    apply = F.elementwise(function, derivative)
    return lambda ctx, x: apply(x)


def squash_of(function: object) -> Squash | None:
    """Which of these a function of arrays is, if it is nnkit's or JAX's."""
    for name in CATEGORICAL + BINARY:
        if function is getattr(F, name) or function is getattr(jax.nn, name):
            return Squash(name, direct=True, logarithm=vars(log_softmax)["definition"])
    return None


def _over(axis: checks.Axis, name: str) -> Forward:
    checks.axis_option(axis)
    function = getattr(F, name)
    direct = axis in (-1, (-1,), [-1])
    squash = Squash(name, direct, logarithm=vars(log_softmax)["definition"])
    traits = Traits(masks=("where",), broadcasts=0, squash=squash)
    return Declared(lambda ctx, x, where=None: function(x, axis, where=where), traits)


@layer
def softmax(axis: checks.Axis = -1, *, name: str | None = None) -> Forward:
    """Probabilities over `axis`, called as `layer(x, where=keep)`.

    Where it ends a model, cross-entropy gets its logits.
    """
    return _over(axis, "softmax")


@layer
def log_softmax(axis: checks.Axis = -1, *, name: str | None = None) -> Forward:
    """The logarithm of `softmax`."""
    return _over(axis, "log_softmax")


@layer(rowwise=True)
def sigmoid(*, name: str | None = None) -> Forward:
    """`1 / (1 + exp(-x))`. Where it ends a model, a binary loss gets its logits."""
    return Declared(lambda ctx, x: F.sigmoid(x), Traits(squash=squash_of(F.sigmoid)))


@layer(rowwise=True)
def log_sigmoid(*, name: str | None = None) -> Forward:
    """`-log(1 + exp(-x))`."""
    return Declared(lambda ctx, x: F.log_sigmoid(x), Traits(squash=squash_of(F.log_sigmoid)))
