"""Arithmetic on nodes, `concatenate`, `split` and `fallback`.

In `add`, `subtract` and `multiply`, operands broadcast to the shape of one of them. Shapes that
would both have to grow, such as `(n, 1)` and `(n,)`, raise: say so with `broadcast_to`.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array

from nnkit import checks
from nnkit.checks import Ints
from nnkit.errors import BadTypeError, BadValueError
from nnkit.functional.arrays import common_dtype, floating, is_floating, wide
from nnkit.graph.context import Context, Forward
from nnkit.graph.definitions import layer
from nnkit.graph.nodes import Layer, Node
from nnkit.graph.traits import Declared, Traits, Values


def _alike(arrays: Sequence[Array]) -> list[Array]:
    dtypes = [x.dtype for x in arrays]
    dtype = common_dtype(dtypes) if any(map(is_floating, dtypes)) else jnp.int32
    return list(arrays) if len(set(dtypes)) == 1 else [x.astype(dtype) for x in arrays]


def _fold(operation: Callable[[Array, Array], Array]) -> Forward:
    def forward(ctx: Context, *operands: Array) -> Array:
        shapes = [x.shape for x in operands]
        if (shape := jnp.broadcast_shapes(*shapes)) not in shapes:
            raise BadValueError(
                f"Every operand would have to grow, to {shape}. If that is meant, use nk.broadcast_to."
            )
        return functools.reduce(operation, [jnp.broadcast_to(x, shape) for x in _alike(operands)])

    return Declared(forward, Traits(broadcasts=0))


def _joined(join: Layer, nodes: Sequence[object], least: int = 2) -> Node:
    if len(nodes) == 1 and isinstance(nodes[0], tuple | list):
        nodes = nodes[0]
    if len(nodes) < least:
        kind = join.short_kind
        raise BadTypeError(f"{kind} joins nodes, as in nk.{kind}(a, b); got {len(nodes)} of them.")
    return join(*nodes)


@layer(rowwise=True)
def _add(*, name: str | None = None) -> Forward:
    return _fold(operator.add)


def add(*nodes: Node | Sequence[Node], name: str | None = None) -> Node:
    """The sum of nodes, which may broadcast to the shape of one of them."""
    return _joined(_add(name=name), nodes)


@layer(rowwise=True)
def _subtract(*, name: str | None = None) -> Forward:
    return _fold(operator.sub)


def subtract(*nodes: Node | Sequence[Node], name: str | None = None) -> Node:
    """The first node less the others, broadcasting as in `add`."""
    return _joined(_subtract(name=name), nodes)


@layer(rowwise=True)
def _multiply(*, name: str | None = None) -> Forward:
    return _fold(operator.mul)


def multiply(*nodes: Node | Sequence[Node], name: str | None = None) -> Node:
    """The elementwise product of nodes, broadcasting as in `add`."""
    return _joined(_multiply(name=name), nodes)


@layer(rowwise=True)
def negative(*, name: str | None = None) -> Forward:
    """`-x`."""
    return lambda ctx, x: -floating(x)


def _for_each_example(part: Array, batch: tuple[int, ...]) -> Array:
    return jnp.broadcast_to(part, batch + part.shape[1:]) if part.shape[:1] == (1,) else part


@layer(rowwise=True)
def _concatenate(axis: int = -1, *, name: str | None = None) -> Forward:
    checks.integer("axis", axis, minimum=None)

    def forward(ctx: Context, *parts: Array) -> Array:
        batches = [part.shape[:1] for part in parts if part.shape[:1] != (1,)]
        if batches and checks.axes(axis, parts[0].ndim) != (0,):
            parts = tuple(_for_each_example(part, batches[0]) for part in parts)
        return jnp.concatenate(_alike(parts), axis)

    return Declared(forward, Traits(values=Values.MOVED))


def concatenate(*nodes: Node | Sequence[Node], axis: int = -1, name: str | None = None) -> Node:
    """Nodes side by side along `axis`. A batch of one, such as a class token, joins every example."""
    return _joined(_concatenate(axis, name=name), nodes, least=1)


@layer(rowwise=True)
def _split(parts: Ints, axis: int = -1, *, name: str | None = None) -> Forward:
    sizes = checks.integers("parts", parts)
    checks.integer("axis", axis, minimum=None)

    def forward(ctx: Context, x: Array) -> tuple[Array, ...]:
        length = x.shape[checks.axes(axis, x.ndim)[0]]
        if not isinstance(parts, tuple | list):
            checks.divides("parts", sizes[0], f"the size of axis {axis}", length)
            return tuple(jnp.split(x, sizes[0], axis))
        if sum(sizes) != length:
            raise BadValueError(
                f"The sizes {sizes} do not add up to {length}, that of axis {axis}."
            )
        return tuple(jnp.split(x, list(itertools.accumulate(sizes[:-1])), axis))

    return Declared(forward, Traits(values=Values.PICKED))


def split(node: Node, parts: Ints, *, axis: int = -1, name: str | None = None) -> tuple[Node, ...]:
    """Cut a node along `axis`, into `parts` equal pieces or pieces of the sizes listed."""
    pieces = _split(parts, axis, name=name)(node)
    count = len(parts) if isinstance(parts, Sequence) else parts
    return tuple(pieces[i] for i in range(checks.layer_count("parts", count)))


@layer(rowwise=True)
def _dot(*, name: str | None = None) -> Forward:
    product = _fold(operator.mul)

    def forward(ctx: Context, a: Array, b: Array) -> Array:
        a, b = map(floating, _alike([a, b]))
        if a.shape[-1:] != b.shape[-1:] or not a.ndim:
            raise BadValueError("The last axes must have one size.")
        return jnp.sum(product(ctx, wide(a), wide(b)), axis=-1).astype(a.dtype)

    return Declared(forward, Traits(broadcasts=1))


def dot(a: Node, b: Node, *, name: str | None = None) -> Node:
    """The dot product over the last axis. Other axes broadcast as in `add`."""
    return _dot(name=name)(a, b)


@layer(rowwise=True)
def _matmul(
    transpose_a: bool = False, transpose_b: bool = False, *, name: str | None = None
) -> Forward:
    checks.flags(transpose_a=transpose_a, transpose_b=transpose_b)

    def forward(ctx: Context, a: Array, b: Array) -> Array:
        a, b = map(floating, _alike([a, b]))
        a = a.mT if transpose_a and a.ndim > 1 else a
        b = b.mT if transpose_b and b.ndim > 1 else b
        if min(a.ndim, b.ndim) > 1:
            a, b = (jnp.expand_dims(x, range(max(a.ndim, b.ndim) - x.ndim)) for x in (a, b))
        return a @ b

    return Declared(forward, Traits(broadcasts=2))


def matmul(
    a: Node,
    b: Node,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    name: str | None = None,
) -> Node:
    """`a @ b` as in NumPy, where either side may first have its last two axes swapped."""
    return _matmul(transpose_a, transpose_b, name=name)(a, b)


@layer(rowwise=True)
def _fallback(*, name: str | None = None) -> Forward:
    def forward(ctx: Context, *choices: object) -> object:
        return next((x for x in choices if x is not None), None)

    return Declared(forward, Traits(takes_absent=True, values=Values.MOVED))


def fallback(*nodes: Node | Sequence[Node], name: str | None = None) -> Node:
    """The first of the nodes that no absent optional input has switched off."""
    return _joined(_fallback(name=name), nodes)
