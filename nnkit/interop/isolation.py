"""Keeping an import from touching the user's module, and from disturbing other threads.

The importer switches a module's mode, and `torch.export` puts fake tensors in place of its weights.
So in the importing thread each module reads and writes a private copy of its attributes. A copy of
the module itself would not do: closures and hooks would go on referring to the original.
"""

import copy
import inspect
import logging
import threading
import warnings
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from typing import Any
from unittest import mock

from nnkit.errors import BadTypeError, BadValueError
from nnkit.interop import torch_api
from nnkit.interop.torch_api import Module, torch

IMPORT_LOCK = threading.RLock()  # `torch.export` keeps its state in globals
_CONTAINERS = (dict, OrderedDict, defaultdict, list, set, deque)


class _PerThread:
    """A function or method that is `here` in the thread that made it, and `elsewhere` in others."""

    def __init__(self, here: Any, elsewhere: Any) -> None:
        self.here, self.elsewhere, self.thread = here, elsewhere, threading.get_ident()

    def _chosen(self) -> Any:
        return self.here if threading.get_ident() == self.thread else self.elsewhere

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self._chosen().__get__(instance, owner)

    def __call__(self, *args: object, **named: object) -> Any:
        return self._chosen()(*args, **named)


@contextmanager
def patched(owner: object, name: str, replacement: object) -> Iterator[None]:
    """Replace a library's function or method for this thread alone. Hold `IMPORT_LOCK` meanwhile."""
    patch = _PerThread(replacement, inspect.getattr_static(owner, name))
    try:
        with mock.patch.object(owner, name, patch):
            yield
    finally:
        patch.here = patch.elsewhere  # for whoever has kept a reference to it


@contextmanager
def silenced() -> Iterator[None]:
    """Drop this thread's logs and warnings, in which PyTorch reports on its own workings."""
    in_this_thread = SimpleNamespace(match=_PerThread(lambda text: True, lambda text: False))
    filters: Any = warnings.filters
    filters.insert(0, ignore := ("ignore", in_this_thread, Warning, None, 0))
    try:
        with patched(logging.Logger, "isEnabledFor", lambda logger, level: False):
            yield
    finally:
        with suppress(ValueError):  # another thread may have reset the filters
            filters.remove(ignore)


@contextmanager
def export_in_this_thread() -> Iterator[None]:
    """`torch.export` sends every thread's modules through its tracer. Let the others' pass by."""
    initialize = torch_api.export_tracer_class().__init__

    def call_untraced(_: Module, forward: Callable[..., Any], args: Any, named: Any) -> object:
        return forward(*args, **named)

    def initialize_per_thread(tracer: Any, *args: object, **named: object) -> None:
        initialize(tracer, *args, **named)
        tracer.call_module = _PerThread(tracer.call_module, call_untraced)
        tracer.getattr = _PerThread(tracer.getattr, lambda name, value, cache: value)

    with patched(torch_api.export_tracer_class(), "__init__", initialize_per_thread):
        yield


class Copies:
    """Copies of modules' tensors and containers. What the modules share, the copies share."""

    def __init__(self) -> None:
        self.by_id: dict[int, Any] = {}  # each under the id of its original
        self._originals: list[Any] = []

    def of(self, value: Any) -> Any:
        is_tensor = torch.is_tensor(value) and not torch.nn.parameter.is_lazy(value)
        if id(value) not in self.by_id and (is_tensor or type(value) in _CONTAINERS):
            self._originals.append(value)
            copied = torch_api.clone(value) if is_tensor else copy.copy(value)
            self.by_id[id(value)] = copied
            if isinstance(copied, dict | list):
                for key in list(copied) if isinstance(copied, dict) else range(len(copied)):
                    copied[key] = self.of(copied[key])
        return self.by_id.get(id(value), value)

    def check_originals(self) -> None:
        """Raise if a trace wrote to an original container, since the module read the copy."""
        for original in (x for x in self._originals if type(x) in _CONTAINERS):
            items = list(original.values() if isinstance(original, dict) else original)
            if torch_api.holds_fake_tensor(items):
                raise BadValueError(
                    f"A hook or closure writes to a {type(original).__name__} that is also an "
                    "attribute of the module. Let it go through the module, as in self.features."
                )


@contextmanager
def private_attributes(root: Module) -> Iterator[Copies]:
    """In this thread, `root` and its submodules have copies of their attributes meanwhile."""
    copies = Copies()
    shadows = {id(module): torch.nn.Module() for module in root.modules()}  # they hold the copies
    with torch.inference_mode(False):
        for module in root.modules():
            shadows[id(module)].__dict__ = copies.of(dict(vars(module)))
    set_attribute, delete_attribute = torch.nn.Module.__setattr__, torch.nn.Module.__delattr__

    def holder(module: Module, name: str) -> Module:
        """A property runs on the module itself, and reaches the shadow through its attributes."""
        is_property = inspect.isdatadescriptor(getattr(type(module), name, None))
        return module if is_property else shadows.get(id(module), module)

    def get_attribute(module: Module, name: str) -> object:
        shadow = holder(module, name)
        is_copied = name == "__dict__" or name in object.__getattribute__(shadow, "__dict__")
        return object.__getattribute__(shadow if is_copied else module, name)

    with (
        patched(*torch_api.compiler_switch(), lambda _: None),  # compiled code reads the originals
        patched(torch.nn.Module, "__getattribute__", get_attribute),
        patched(torch.nn.Module, "__setattr__", lambda m, n, x: set_attribute(holder(m, n), n, x)),
        patched(torch.nn.Module, "__delattr__", lambda m, n: delete_attribute(holder(m, n), n)),
    ):
        for module in root.modules():
            if vars(module) is not vars(shadows[id(module)]):
                raise BadTypeError(f"{type(module).__name__}.__getattribute__ must call super().")
        yield copies
