"""The layers of an imported model that no public layer stands for.

A file names an operation by its key in `OPERATIONS`, so no key may go or change its meaning.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnkit import checks
from nnkit import functional as F
from nnkit.compiler.context import LayerContext
from nnkit.functional.arrays import lenient, root, wide
from nnkit.graph.context import Context, Forward
from nnkit.graph.definitions import layer
from nnkit.graph.traits import Declared, Traits, Values
from nnkit.interop import training_layers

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


def _row_numbers(batch: Array, times: int) -> Array:
    return jnp.arange(times * batch.shape[0], dtype=jnp.int32)


def _take(x: Array, *indices: Array, axes: Sequence[int]) -> Array:
    """NumPy's indexing, with one array for each of `axes`. A float that is out of range is NaN."""
    by_axis = dict(zip(axes, indices, strict=True))
    key = tuple(by_axis.get(axis, slice(None)) for axis in range(x.ndim))
    return x.at[key].get(mode="fill")


def _put(x: Array, part: Array, key: tuple[slice, ...]) -> Array:
    return x.at[key].set(part)


def _norm(x: Array, order: float, axis: Sequence[int], keepdims: bool) -> Array:
    powers = (wide(x) * jnp.sign(wide(x))) ** order
    return root(powers.sum(axis, keepdims=keepdims), order).astype(x.dtype)


def _exact_divide(x: Array, y: Array) -> Array:
    """XLA would multiply by the reciprocal of a constant, and give 41 / 41 as 0.99999994."""
    return x / jax.lax.optimization_barrier(jnp.broadcast_arrays(x, y)[1])


def _in_int64(*inputs: Array, steps: Sequence[Sequence[Any]], dtype: Any) -> Array:
    """The last of `steps`, each `(function, the numbers of earlier values, options)`."""
    with jax.enable_x64(True), lenient():
        values = [x.astype(np.int64) for x in inputs]
        for function, operands, options in steps:
            values.append(INT64_STEPS[function](*(values[at] for at in operands), **options))
        return values[-1].astype(dtype)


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
    "put": _put,
    "reshape": _reshape,
    "roll": jnp.roll,
    "row_numbers": _row_numbers,
    "rsqrt": jax.lax.rsqrt,
    "scale_gradient": training_layers.scale_gradient,
    "scale_gradient_by_frequency": training_layers.scale_gradient_by_frequency,
    "straight_through": training_layers.straight_through,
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

    def forward(ctx: Context, query: Array, key: Array, value: Array, **hiding: Any) -> Array:
        rate = dropout if ctx.training else 0.0
        dropout_key = ctx.key() if rate else None
        return F.attention(
            query,
            key,
            value,
            causal=causal,
            scale=scale,
            dropout=rate,
            dropout_key=dropout_key,
            **hiding,
        )

    return Declared(forward, Traits(masks=("mask",), positionwise=False, draws_by_row=True))
