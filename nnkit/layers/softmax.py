"""The layers that turn logits into probabilities, or into their logarithms."""

import jax

from nnkit import checks
from nnkit import functional as F
from nnkit.compiler.passes.logits import BINARY, CATEGORICAL
from nnkit.graph.context import Forward
from nnkit.graph.definitions import layer
from nnkit.graph.traits import Declared, Squash, Traits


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
