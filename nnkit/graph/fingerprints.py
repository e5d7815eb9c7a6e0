"""Hashable stand-ins that are equal when two values would trace to the same program."""

import hashlib
from collections.abc import Mapping
from functools import partial
from types import CodeType, FunctionType
from typing import Any

import numpy as np

_PLAIN = (type(None), bool, int, float, complex, str, bytes, np.generic, np.dtype, slice)
_LARGEST_DIGESTED = 1 << 20


class _Same:
    """Compares by identity, and keeps its object alive so that the identity stays its own."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


def _global_names(code: CodeType) -> set[str]:
    nested = (_global_names(inner) for inner in code.co_consts if isinstance(inner, CodeType))
    return set(code.co_names).union(*nested)


def captured(function: FunctionType) -> list[Any]:
    values = []
    for cell in function.__closure__ or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:  # a variable that is not assigned yet
            values.append(None)
    return values


def fingerprint(value: Any, _open: tuple[int, ...] = ()) -> Any:
    """Data compares by value, and a function by its code and the values that it reads.

    So `optax.adam(1e-3)` made twice is one optimizer, and a loss that reads a global number is
    another loss once that number has changed. Anything else compares by identity.
    """
    if isinstance(value, _PLAIN):
        return type(value), repr(value)
    if id(value) in _open:
        return _open.index(id(value))
    inner = partial(fingerprint, _open=(*_open, id(value)))
    if hasattr(type(value), "_identity"):
        return type(value), inner(value._identity())
    if isinstance(value, tuple | list):
        return type(value), *map(inner, value)
    if isinstance(value, Mapping):
        return dict, *((inner(key), inner(item)) for key, item in value.items())
    if isinstance(value, partial):
        return partial, inner(value.func), inner(value.args), inner(value.keywords)
    if isinstance(value, np.ndarray) and (
        value.nbytes <= _LARGEST_DIGESTED or not value.flags.writeable
    ):
        return value.dtype, value.shape, hashlib.sha256(value.tobytes()).digest()
    if isinstance(value, FunctionType):
        names = sorted(_global_names(value.__code__) & value.__globals__.keys())
        read = [value.__globals__[name] for name in names]
        # Follow only the helpers of a script or notebook: those of libraries do not change.
        read = [
            _Same(item)
            if callable(item) and getattr(item, "__module__", "") != "__main__"
            else inner(item)
            for item in read
        ]
        own = [captured(value), value.__defaults__, value.__kwdefaults__]
        return value.__code__, inner(own), *read
    if getattr(getattr(type(value), "__dataclass_params__", None), "frozen", False):
        return type(value), inner(vars(value))
    return _Same(value)
