"""The layers that only imported models have. They need no PyTorch.

A file names an operation by its key in `OPERATIONS`, so no key may go or change its meaning.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnkit import checks
from nnkit import functional as F
from nnkit.compiler.context import LayerContext
from nnkit.errors import BadValueError
from nnkit.functional.arrays import lenient, safe_root, wide
from nnkit.graph.context import Context, Forward
from nnkit.graph.definitions import layer
from nnkit.graph.traits import Declared, Traits, Values

FLOAT = "float"  # stands for the model's compute dtype

_FROM_NUMPY = """
    add all any arccos arcsin arctan arctan2 argmax argmin argsort bitwise_and bitwise_not bitwise_or
    bitwise_xor ceil cos cosh cumprod cumsum divide equal expm1 floor floor_divide fmod greater
    greater_equal isinf isnan less less_equal log log10 log1p log2 max maximum min minimum multiply
    negative not_equal power prod remainder round sign sin sinh sqrt subtract sum take_along_axis
    tan trunc where
""".split()


def _reshape(x: Array, shape: Sequence[int]) -> Array:
    return x.reshape(shape)


def _expand(x: Array, batch: Array, shape: Sequence[int]) -> Array:
    """A negative size is that many times the length of `batch`."""
    return jnp.broadcast_to(x, [size if size >= 0 else -size * batch.shape[0] for size in shape])


def _take(x: Array, *indices: Array, axes: Sequence[int]) -> Array:
    """NumPy's indexing, with one array for each of `axes`. A float that is out of range is NaN."""
    by_axis = dict(zip(axes, indices, strict=True))
    key = tuple(by_axis.get(axis, slice(None)) for axis in range(x.ndim))
    return x.at[key].get(mode="fill")


def _norm(x: Array, order: float, axis: Sequence[int], keepdims: bool) -> Array:
    powers = (wide(x) * jnp.sign(wide(x))) ** order
    return safe_root(powers.sum(axis, keepdims=keepdims), order).astype(x.dtype)


def _exact_divide(x: Array, y: Array) -> Array:
    """XLA would multiply by the reciprocal of a constant, and give 41 / 41 as 0.99999994."""
    return x / jax.lax.optimization_barrier(jnp.broadcast_arrays(x, y)[1])


def _in_int64(*inputs: Array, steps: Sequence[Sequence[Any]], dtype: Any) -> Array:
    """Run `steps` in 64 bits. Each is `(function, indices of inputs or earlier steps, options)`."""
    with jax.enable_x64(True), lenient():
        values = [x.astype(np.int64) for x in inputs]
        for function, operands, options in steps:
            values.append(INT64_STEPS[function](*(values[at] for at in operands), **options))
        return values[-1].astype(dtype)


@jax.custom_jvp
def _scale_gradient(x: Array, factors: Array) -> Array:
    return x


@jax.custom_jvp
def _straight_through(value: Array, original: Array) -> Array:
    """`value`, whose gradient goes to `original`."""
    return value


_scale_gradient.defjvps(lambda tangent, _, x, factors: tangent * factors.astype(x.dtype), None)
_straight_through.defjvps(None, lambda tangent, value, *_: tangent.astype(value.dtype))


def _scale_gradient_by_frequency(rows: Array, ids: Array, size: int) -> Array:
    """An embedding's rows, each with its gradient divided by how often the batch has its id."""

    def scaled(given: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
        rows, ids = given
        counts = jnp.bincount(ids.ravel(), length=size)[ids]
        return rows, tangents[0] / counts[..., None].astype(rows.dtype)

    function = jax.custom_jvp(lambda rows, _: rows)  # so that in inference no row reads another
    function.defjvp(scaled)
    return function(rows, ids)


_INT64_FROM_NUMPY = """
    abs add bitwise_and bitwise_or bitwise_xor cumsum equal floor_divide fmod greater greater_equal
    left_shift less less_equal maximum minimum multiply negative not_equal power remainder
    right_shift subtract sum
""".split()
INT64_STEPS: dict[str, Callable[..., Array]] = {
    **{name: getattr(jnp, name) for name in _INT64_FROM_NUMPY},
    "constant": lambda value: jnp.asarray(np.array(value, np.int64)),
    "reshape": _reshape,
    "trunc_divide": lambda x, y: jax.lax.div(*jnp.broadcast_arrays(x, y)),
}

OPERATIONS: dict[str, Callable[..., Array]] = {
    **{name: getattr(jnp, name) for name in _FROM_NUMPY},
    "abs": lambda x: jnp.where(x == 0, 0, jnp.abs(x)),  # with PyTorch's slope of 0 at 0
    "cast": lambda x, dtype: x.astype(dtype),
    "conv": F.conv,
    "conv_transpose": F.conv_transpose,
    "einsum": lambda *operands, equation: jnp.einsum(equation, *operands),
    "erf": jax.lax.erf,
    "exact_divide": _exact_divide,
    "expand": _expand,
    "int64": _in_int64,
    "integer_power": lambda x, exponent: x**exponent,
    "logsumexp": jax.nn.logsumexp,
    "norm": _norm,
    "put": lambda x, part, key: x.at[key].set(part),
    "reshape": _reshape,
    "roll": jnp.roll,
    "row_numbers": lambda batch, times: jnp.arange(times * batch.shape[0], dtype=jnp.int32),
    "rsqrt": jax.lax.rsqrt,
    "scale_gradient": _scale_gradient,
    "scale_gradient_by_frequency": _scale_gradient_by_frequency,
    "straight_through": _straight_through,
    "take": _take,
}


@layer
def operation(
    function: str, arguments: Mapping[str, Any] | None = None, *, name: str | None = None
) -> Forward:
    """One of `OPERATIONS` on the layer's inputs, with fixed `arguments` by keyword."""
    compute = OPERATIONS[checks.choice("function", function, OPERATIONS)]

    def forward(ctx: LayerContext, *operands: Array) -> Array:
        named = dict(arguments or {})
        if named.get("dtype") == FLOAT:
            named["dtype"] = ctx.dtype
        return compute(*operands, **named)

    return Declared(forward, Traits(values=Values.MOVED if compute is _reshape else Values.CHANGED))


@layer(rowwise=True)
def dot_product_attention(
    *,
    causal: bool = False,
    scale: float | None = None,
    dropout: float = 0.0,
    name: str | None = None,
) -> Forward:
    """`functional.attention`, called as `layer(query, key, value, mask=m, bias=b)`."""
    checks.flags(causal=causal)
    checks.rate(dropout, "dropout")
    attend = partial(F.attention, causal=causal, scale=scale)

    def forward(ctx: Context, query: Array, key: Array, value: Array, **masks: Any) -> Array:
        rate = dropout if ctx.training else 0.0
        dropout_key = ctx.key() if rate else None
        return attend(query, key, value, dropout=rate, dropout_key=dropout_key, **masks)

    return Declared(forward, Traits(masks=("mask",), positionwise=False, draws_by_row=True))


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
