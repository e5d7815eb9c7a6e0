"""Applying a function to tensors that broadcast."""

from collections.abc import Sequence

import numpy as np

from nnkit.interop.operations import FLOAT
from nnkit.interop.rules.calls import Value
from nnkit.interop.tensors import (
    Tensor,
    as_tensor,
    common_order,
    computed,
    dtype_name,
    is_batched,
    shape_of,
)
from nnkit.layers.arithmetic import add, multiply, subtract

_JOINS = {"add": add, "multiply": multiply, "subtract": subtract}


def dtype_of(value: Value) -> str:
    if isinstance(value, Tensor):
        return value.dtype
    return dtype_name(value.dtype if hasattr(value, "dtype") else np.asarray(value).dtype)


def promoted(values: Sequence[Value]) -> str:
    dtypes = [dtype_of(value) for value in values]
    if FLOAT in dtypes:
        return FLOAT
    return dtypes[0] if len(set(dtypes)) == 1 else "int32"


def apply(
    function: str, *values: Value, dtype: str | None = None, gives: str | None = None
) -> Tensor:
    """One of the operations on values of any kind, each as `dtype`. A condition stays as it is."""
    dtype = dtype or promoted(values[1:] if function == "where" else values)
    ndim = max(len(shape_of(value)) for value in values)
    order = common_order(values, ndim)
    dtypes = ["bool" if function == "where" else dtype] + [dtype] * (len(values) - 1)
    tensors = [as_tensor(value, kind, order) for value, kind in zip(values, dtypes, strict=True)]
    if function in ("add", "multiply"):  # surgery takes a layer's first input for the main one
        tensors.sort(key=lambda x: not any(map(is_batched, x.shape)))
    columns = zip(*(x.shape for x in tensors), strict=True)
    shape = tuple(min(sizes) and max(sizes) for sizes in columns)
    nodes = [x.ordered(order) for x in tensors]
    if function in _JOINS and shape in [x.shape for x in tensors]:
        return Tensor(_JOINS[function](*nodes), order, shape, dtype)
    return Tensor(computed(function, *nodes), order, shape, gives or dtype)


def compared(function: str, *values: Value) -> Tensor:
    return apply(function, *values, gives="bool")


def scaled(x: Value, factor: Value) -> Value:
    return x if isinstance(factor, int | float) and factor == 1 else apply("multiply", x, factor)


def affine(x: Tensor, scale: Value, shift: Value, trailing: int = 0) -> Tensor:
    """`x * scale + shift`, where either may be None, and each lacks this many last axes."""
    for function, value in (("multiply", scale), ("add", shift)):
        if value is not None:
            shape = (*value.shape, *[1] * trailing)
            value = value.reshaped(shape) if isinstance(value, Tensor) else value.reshape(shape)
            x = apply(function, x, value)
    return x
