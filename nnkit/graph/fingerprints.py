"""Comparing options, functions and optimizers, and telling those that can never change."""

import dataclasses
import hashlib
import sys
from collections.abc import Mapping
from enum import Enum
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Protocol, runtime_checkable

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec

_PLAIN = (
    *(type(None), type(...), bool, int, float, complex, str, bytes, slice),
    *(np.generic, np.dtype, Enum),
)
_LARGEST_DIGESTED = 1 << 20
# Their functions read nothing but their arguments and what they have captured.
_LIBRARIES = ("nnkit", "jax", "jaxlib", "optax", "numpy", "builtins", "ml_dtypes")


@runtime_checkable
class Identified(Protocol):
    def _identity(self) -> object:
        """What stands for this value when it is compared."""


class Same:
    """Compares by identity, and keeps its object alive so that no other takes its id."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


_COMPARABLE = (Same, CodeType, frozenset, jax.tree_util.PyTreeDef, Mesh, PartitionSpec)


def _global_names(code: CodeType) -> set[str]:
    nested = (_global_names(inner) for inner in code.co_consts if isinstance(inner, CodeType))
    return set(code.co_names).union(*nested)


def captured(function: FunctionType) -> list[object]:
    """The values in a function's closure."""
    values = []
    for cell in function.__closure__ or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:  # a variable that is not assigned yet
            values.append(None)
    return values


def _held(function: FunctionType) -> tuple[object, ...]:
    keyword_defaults = (function.__kwdefaults__ or {}).values()
    return (*captured(function), *(function.__defaults__ or ()), *keyword_defaults)


def _from_library(module: object) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def _is_record(value: object) -> bool:
    """Whether it is an object that its attributes define, such as a config or a user's callable."""
    if isinstance(value, type) or not hasattr(value, "__dict__"):
        return False
    if dataclasses.is_dataclass(value) or isinstance(value, SimpleNamespace):
        return True
    return callable(value) and not _from_library(type(value).__module__)


def fingerprint(value: object, _open: tuple[int, ...] = ()) -> object:
    """Equal for values that are equal now: data by value, a function by its code and what it reads.

    It can be the key of a cache only where `is_constant` holds.
    """
    if isinstance(value, _PLAIN):
        return type(value), repr(value)
    if id(value) in _open:
        return _open.index(id(value))
    inner = partial(fingerprint, _open=(*_open, id(value)))
    if hasattr(type(value), "_identity") and isinstance(value, Identified):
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
        value.nbytes <= _LARGEST_DIGESTED or not value.flags.writeable
    ):
        return value.dtype, value.shape, hashlib.sha256(value.tobytes()).digest()
    if isinstance(value, FunctionType):
        library = _from_library(value.__globals__.get("__name__"))
        names = [] if library else sorted(_global_names(value.__code__) & value.__globals__.keys())
        read = [value.__globals__[name] for name in names]
        # Of the functions that it calls, only those of a script or notebook are followed.
        prints = [
            Same(item)
            if callable(item) and getattr(item, "__module__", "") != "__main__"
            else inner(item)
            for item in read
        ]
        return value.__code__, inner(_held(value)), *prints
    if _is_record(value):
        return type(value), inner(vars(value))
    if callable(value) and hasattr(value, "__wrapped__"):  # such as a jitted function
        return type(value), inner(value.__wrapped__), inner(getattr(value, "__dict__", None))
    return value if isinstance(value, _COMPARABLE) else Same(value)


def _is_library_object(value: object) -> bool:
    """Whether a library exports it, as it does `jax.nn.relu` or `jnp.float32`."""
    if isinstance(value, ModuleType):
        return _from_library(value.__name__)
    module = getattr(value, "__module__", None)
    name = getattr(value, "__name__", "")
    return _from_library(module) and getattr(sys.modules.get(str(module)), name, None) is value


def is_constant(value: object, _kept: bool = False, _open: tuple[int, ...] = ()) -> bool:
    """Whether it will always do what its fingerprint says. A user's own code never counts.

    Lists and dicts count, since whoever takes them copies them, unless a function has `_kept` them.
    """
    if isinstance(value, _PLAIN) or id(value) in _open or _is_library_object(value):
        return True

    def all_constant(*items: object, kept: bool = _kept) -> bool:
        return all(is_constant(item, kept, (*_open, id(value))) for item in items)

    if isinstance(value, jax.Array):
        return not isinstance(value, jax.core.Tracer)
    if isinstance(value, np.ndarray):
        return not value.flags.writeable and value.base is None
    if isinstance(value, partial):
        return all_constant(value.func, *value.args, *value.keywords.values(), kept=True)
    if isinstance(value, FunctionType):
        library = _from_library(value.__globals__.get("__name__"))
        return library and all_constant(*_held(value), kept=True)
    if not _from_library(type(value).__module__):
        return False
    if hasattr(type(value), "_identity") and isinstance(value, Identified):
        return all_constant(value._identity(), kept=False)
    if isinstance(value, tuple):
        return all_constant(*value)
    if isinstance(value, list):
        return not _kept and all_constant(*value)
    if isinstance(value, Mapping):
        return not _kept and all_constant(*value.keys(), *value.values())
    if getattr(getattr(type(value), "__dataclass_params__", None), "frozen", False):
        return all_constant(*vars(value).values())
    return isinstance(value, Mesh | PartitionSpec)
