"""Comparing layers, options and functions by value, and telling which of them can never change.

Two models are equal if their fingerprints are. They share compiled code only if they are constant.
"""

import dataclasses
import hashlib
import sys
from collections.abc import Callable, Mapping
from enum import Enum
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec

_PLAIN = (
    *(type(None), type(...), bool, int, float, complex, str, bytes, slice),
    *(np.generic, np.dtype, Enum),
)
_MAX_HASHED_BYTES = 1 << 20  # a larger array that can be written to is compared by identity
# The functions of these libraries read nothing but their arguments and what they have captured.
_LIBRARIES = ("nnkit", "jax", "jaxlib", "optax", "numpy", "builtins", "ml_dtypes")


class ById:
    """A key that compares an object by identity, and keeps it alive so that no other takes its id."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ById) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


_COMPARABLE = (ById, CodeType, frozenset, jax.tree_util.PyTreeDef, Mesh, PartitionSpec)


def _global_names(code: CodeType) -> set[str]:
    nested = (_global_names(inner) for inner in code.co_consts if isinstance(inner, CodeType))
    return set(code.co_names).union(*nested)


def closure_values(function: FunctionType) -> list[object]:
    """The values in a function's closure."""
    values = []
    for cell in function.__closure__ or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:  # a variable that is not assigned yet
            values.append(None)
    return values


def _bound_values(function: FunctionType) -> tuple[object, ...]:
    """A function's closure and its default arguments."""
    keyword_defaults = (function.__kwdefaults__ or {}).values()
    return (*closure_values(function), *(function.__defaults__ or ()), *keyword_defaults)


def _from_library(module: object) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def _is_record(value: object) -> bool:
    """Whether an object is defined by its attributes, such as a config or a user's callable."""
    if isinstance(value, type) or not hasattr(value, "__dict__"):
        return False
    if dataclasses.is_dataclass(value) or isinstance(value, SimpleNamespace):
        return True
    return callable(value) and not _from_library(type(value).__module__)


def _function_fingerprint(function: FunctionType, inner: Callable[[object], object]) -> object:
    """A function's code and bound values and, for a user's function, the globals that it reads."""
    code, namespace = function.__code__, function.__globals__
    is_library = _from_library(namespace.get("__name__"))
    names = [] if is_library else sorted(_global_names(code) & namespace.keys())
    # Of the functions that it calls, only those of a script or notebook are followed.
    read = []
    for item in (namespace[name] for name in names):
        is_imported = callable(item) and getattr(item, "__module__", "") != "__main__"
        read.append(ById(item) if is_imported else inner(item))
    return code, inner(_bound_values(function)), *read


def fingerprint(value: Any, _parents: tuple[int, ...] = ()) -> object:
    """A hashable value that is equal for values that are equal now.

    Data counts by value, a function by its code and what it reads, and an object with a method
    `_identity` by what that returns. It can be the key of a cache only where `is_constant` holds.
    """
    if isinstance(value, _PLAIN):
        return type(value), repr(value)
    if id(value) in _parents:  # a cycle
        return _parents.index(id(value))
    inner = partial(fingerprint, _parents=(*_parents, id(value)))
    if hasattr(type(value), "_identity"):
        return type(value), inner(value._identity())
    if isinstance(value, tuple | list):
        return type(value), *map(inner, value)
    if isinstance(value, Mapping):
        return dict, *((inner(key), inner(item)) for key, item in value.items())
    if isinstance(value, partial):
        return partial, inner(value.func), inner(value.args), inner(value.keywords)
    if isinstance(value, MethodType):
        return MethodType, inner(value.__func__), inner(value.__self__)
    if isinstance(value, np.ndarray) and (
        value.nbytes <= _MAX_HASHED_BYTES or not value.flags.writeable
    ):
        return value.dtype, value.shape, hashlib.sha256(value.tobytes()).digest()
    if isinstance(value, FunctionType):
        return _function_fingerprint(value, inner)
    if _is_record(value):
        return type(value), inner(vars(value))
    if callable(value) and hasattr(value, "__wrapped__"):  # such as a jitted function
        return type(value), inner(value.__wrapped__), inner(getattr(value, "__dict__", None))
    return value if isinstance(value, _COMPARABLE) else ById(value)


def _is_library_object(value: object) -> bool:
    """Whether a library exports this very object, such as `jax.nn.relu` or `jnp.float32`."""
    if isinstance(value, ModuleType):
        return _from_library(value.__name__)
    module = getattr(value, "__module__", None)
    name = getattr(value, "__name__", "")
    return _from_library(module) and getattr(sys.modules.get(str(module)), name, None) is value


def is_constant(value: Any, _captured: bool = False, _parents: tuple[int, ...] = ()) -> bool:
    """Whether a value can never change its behaviour. A user's own code always can.

    Lists and dicts count as constant, since nnkit copies those that it is given, unless a
    function has captured them.
    """
    if isinstance(value, _PLAIN) or id(value) in _parents or _is_library_object(value):
        return True

    def all_constant(*items: object, captured: bool = _captured) -> bool:
        return all(is_constant(item, captured, (*_parents, id(value))) for item in items)

    if isinstance(value, jax.Array):
        return not isinstance(value, jax.core.Tracer)
    if isinstance(value, np.ndarray):
        return not value.flags.writeable and value.base is None
    if isinstance(value, partial):
        return all_constant(value.func, *value.args, *value.keywords.values(), captured=True)
    if isinstance(value, FunctionType):
        library = _from_library(value.__globals__.get("__name__"))
        return library and all_constant(*_bound_values(value), captured=True)
    if not _from_library(type(value).__module__):
        return False
    if hasattr(type(value), "_identity"):
        return all_constant(value._identity(), captured=False)
    if isinstance(value, tuple):
        return all_constant(*value)
    if isinstance(value, list):
        return not _captured and all_constant(*value)
    if isinstance(value, Mapping):
        return not _captured and all_constant(*value.keys(), *value.values())
    if getattr(getattr(type(value), "__dataclass_params__", None), "frozen", False):
        return all_constant(*vars(value).values())
    return isinstance(value, Mesh | PartitionSpec)
