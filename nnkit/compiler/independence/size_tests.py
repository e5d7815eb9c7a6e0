"""Finding where a user's code branches on a symbolic size.

A comparison such as `size < 32` raises on a symbol. But a symbol equals no number and is always
true, so `size == 32` and `if size % 2` take one path for every size, and leave no sign in the traced
program. A trace function (`sys.settrace`) sees them, without any change to JAX.
"""

import math
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from numbers import Real
from types import FrameType
from typing import Any

import jax

# These compare sizes only to check them, or to choose among forms with one result.
_TRUSTED = {"jax", "jaxlib", "nnkit", "opt_einsum"}
_HELPERS = {"numpy", *sys.stdlib_module_names}  # what they do counts as their caller's
_INSTALLED = (sysconfig.get_path("purelib"), sysconfig.get_path("platlib"))
_ARITHMETIC = "add radd sub rsub floordiv rfloordiv mod rmod divmod rdivmod"
_METHODS = {f"__{name}__" for name in f"eq ne hash {_ARITHMETIC}".split()}


def _can_be_zero(size: Any) -> bool:
    with suppress(jax.errors.InconclusiveDimensionOperation):
        return not (size > 0 or size < 0)
    return True


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _symbolic(*sizes: Any) -> list[object]:
    return [size for size in sizes if jax.export.is_symbolic_dim(size)]


@dataclass
class SizeTests:
    """What code has done with symbolic sizes. A formula is in JAX's text, as `mod(n, 2)`."""

    exact: list[str] = field(default_factory=list)  # each comparison with one size, and its line
    zeros: set[str] = field(default_factory=set)  # computed formulas that are false at some size


class _Watcher:
    """The function for `sys.settrace`. It looks at each call of a symbolic size's operators."""

    def __init__(self) -> None:
        self.tests = SizeTests()

    def __call__(self, frame: FrameType, event: str, _: object) -> Any:
        code, caller = frame.f_code, frame.f_back
        if code.co_name not in _METHODS or not code.co_argcount or caller is None:
            return None
        while _package(caller) in _HELPERS and caller.f_back:
            caller = caller.f_back
        if _package(caller) in _TRUSTED:
            return None
        size, *others = (frame.f_locals[name] for name in code.co_varnames[: code.co_argcount])
        if not _symbolic(size):
            return None
        line = f"{caller.f_code.co_filename}:{caller.f_lineno}"
        if code.co_name in ("__eq__", "__ne__"):
            self._compared(size, others[0], line)
        elif code.co_name != "__hash__":
            return self._computed
        elif not line.startswith(_INSTALLED):  # libraries keep caches by shape
            self.tests.exact.append(f"{line} looks up the size {size} in a set or a dict")
        return None

    def _compared(self, size: Any, other: Any, line: str) -> None:
        if isinstance(other, Real) and other % 1 == 0:
            other = math.floor(other)
        elif not _symbolic(other) or other.scope is not size.scope:
            return
        if _symbolic(gap := size - other) and _can_be_zero(gap):
            self.tests.exact.append(f"{line} tests whether the size {size} is {other}")

    def _computed(self, frame: FrameType, event: str, result: object) -> Any:
        if event == "return":
            sizes = _symbolic(*result) if isinstance(result, tuple) else _symbolic(result)
            self.tests.zeros.update(str(size) for size in sizes if _can_be_zero(size))
        return self._computed


@contextmanager
def size_tests() -> Iterator[SizeTests]:
    """Collect this thread's tests of symbolic sizes. A debugger is suspended within the block."""
    watcher, before = _Watcher(), sys.gettrace()
    sys.settrace(watcher)
    try:
        yield watcher.tests
    finally:
        sys.settrace(before)
