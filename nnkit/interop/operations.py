"""The layers of an imported model that no public layer stands for.

A file names an operation by its key in `OPERATIONS`, so no key may go or change its meaning.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from nnkit import checks
from nnkit import functional as F
from nnkit.compiler.context import LayerContext
from nnkit.functional.arrays import root, wide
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


OPERATIONS: dict[str, Callable[..., Array]] = {
    **{name: getattr(jnp, name) for name in _FROM_NUMPY},
    "abs": lambda x: jnp.where(x == 0, 0, jnp.abs(x)),  # with PyTorch's slope of 0 at 0
    "cast": lambda x, dtype: x.astype(dtype),
    "conv": F.conv,
    "conv_transpose": F.conv_transpose,
    "einsum": lambda *operands, equation: jnp.einsum(equation, *operands),
    "erf": jax.lax.erf,
    "expand": _expand,
    "integer_power": lambda x, exponent: x**exponent,
    "logsumexp": jax.nn.logsumexp,
    "norm": _norm,
    "put": _put,
    "reshape": _reshape,
    "roll": jnp.roll,
    "row_numbers": _row_numbers,
    "rsqrt": jax.lax.rsqrt,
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
