"""The layers that make an imported model train as its module does, or refuse to."""

from typing import NoReturn

import jax
import jax.numpy as jnp
from jax import Array

from nnkit import checks
from nnkit.errors import BadValueError
from nnkit.functional.arrays import wide
from nnkit.graph.context import Context, Forward
from nnkit.graph.definitions import layer
from nnkit.graph.traits import Declared, Traits, Values


@layer(rowwise=True, positionwise=True)
def training_guard(reason: str, *, of_gradient: bool = False, name: str | None = None) -> Forward:
    """Pass the first input on, and raise in training mode.

    With `of_gradient` it raises instead where any of its inputs is differentiated, in either mode.
    """
    checks.flags(of_gradient=of_gradient)

    def refuse(*_: object) -> NoReturn:
        raise BadValueError(
            f"The imported model cannot be trained as its PyTorch module is: {reason} To train it "
            'differently on purpose, use nk.remove(model, "*training_guard*").'
        )

    first = jax.custom_jvp(lambda x, *_: x)
    first.defjvp(refuse)

    def forward(ctx: Context, x: Array, *others: Array) -> Array:
        if of_gradient:
            return first(x, *others)
        return refuse() if ctx.training else x

    return Declared(forward, Traits(values=Values.CHANGED if of_gradient else Values.UNTOUCHED))


@layer
def singular_value(iterations: int, epsilon: float, *, name: str | None = None) -> Forward:
    """A matrix's largest singular value as PyTorch's spectral norm finds it: `left @ matrix @ right`.

    Buffers: `left` `(rows,)` and `right` `(columns,)`, which power iteration improves in training.
    """
    checks.integer("iterations", iterations, minimum=0)

    def unit(vector: Array) -> Array:
        return jax.lax.stop_gradient(vector / jnp.maximum(jnp.linalg.norm(vector), epsilon))

    def forward(ctx: Context, matrix: Array) -> Array:
        exact = wide(matrix)
        left = ctx.buffer("left", matrix.shape[:1], "ones").astype(exact.dtype)
        right = ctx.buffer("right", matrix.shape[1:], "ones").astype(exact.dtype)
        if ctx.training and not ctx.frozen:
            for _ in range(iterations):
                left = unit(exact @ right)
                right = unit(left @ exact)
            ctx.update("left", left)
            ctx.update("right", right)
        return (left @ exact @ right).astype(matrix.dtype)

    return forward


@jax.custom_jvp
def scale_gradient(x: Array, factors: Array) -> Array:
    return x


scale_gradient.defjvps(lambda tangent, _, x, factors: tangent * factors.astype(x.dtype), None)


@jax.custom_jvp
def straight_through(value: Array, original: Array) -> Array:
    """`value`, whose gradient goes to `original`."""
    return value


straight_through.defjvps(None, lambda tangent, value, *_: tangent.astype(value.dtype))


def scale_gradient_by_frequency(rows: Array, ids: Array, size: int) -> Array:
    """An embedding's rows, each with its gradient divided by how often the batch has its id."""

    def scaled(given: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
        rows, ids = given
        counts = jnp.bincount(ids.ravel(), length=size)[ids]
        return rows, tangents[0] / counts[..., None].astype(rows.dtype)

    function = jax.custom_jvp(lambda rows, _: rows)  # so that in inference no row reads another
    function.defjvp(scaled)
    return function(rows, ids)
