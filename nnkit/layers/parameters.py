"""A learned array as a node."""

from nnkit import checks
from nnkit.checks import Ints
from nnkit.graph.context import Forward
from nnkit.graph.definitions import layer
from nnkit.graph.nodes import Node
from nnkit.initializers import InitializerLike
from nnkit.layers import common


@layer(rowwise=True)
def _parameter(shape: Ints, init: InitializerLike = "zeros", *, name: str | None = None) -> Forward:
    sizes = checks.integers("A size in shape", shape)
    value = common.parameter("value", init)
    return lambda ctx: value(ctx, sizes)


def parameter(shape: Ints, init: InitializerLike = "zeros", *, name: str | None = None) -> Node:
    """A node whose value is learned: a temperature of shape `()`, or a class token.

    `shape` is the whole shape. A first axis of size 1 serves every example in `add`, `multiply`
    and `concatenate`.

    Parameters: `value`, of that shape.

    >>> token = nk.parameter((1, 1, 8), nk.initializers.normal(0.02))
    >>> init, predict = nk.build(nk.concatenate(token, nk.input("x", (None, 4, 8)), axis=1))
    >>> predict(init(0), np.zeros((3, 4, 8))).shape
    (3, 5, 8)
    """
    return _parameter(shape, init, name=name)()
