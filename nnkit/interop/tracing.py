"""A module as a program of PyTorch's operations, with a symbol for the batch size."""

import logging
import os
import random
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr
from io import StringIO
from itertools import islice
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np

from nnkit.errors import BadValueError, NNKitError
from nnkit.interop.examples import BATCH_FIRST, Example
from nnkit.interop.gradients import Hooks, hook_factors
from nnkit.interop.marks import Path
from nnkit.interop.stand_ins import standing_in, traceable
from nnkit.interop.torch_api import ExportedProgram, FxNode, Module, TorchTensor, torch

_ROOT = "root"  # the traced module holds the user's under this name
_FEW_ROWS = range(1, 65)
_MANY_ROWS = 1024  # a limit on the batch size above this is one of PyTorch's own kernels
_MOST_ROWS = 2**16  # and a branch of the module's above this is there for a kernel


class Caller(NamedTuple):
    """The call of a module."""

    path: Path
    call: str
    class_name: str

    def __str__(self) -> str:
        name = f"the module {'.'.join(self.path)!r}" if self.path else "the root module"
        return f"{name} ({self.class_name})"


Attributes = dict[tuple[Caller, str], object]  # by module and name


class Trace(NamedTuple):
    """A program, and what the module's Python code did that the program does not show."""

    program: ExportedProgram
    outputs: Any  # the tree structure of the module's result
    changed: Attributes  # the attributes that it set, with their old values
    draws: bool  # whether it drew from the generator of `random` or of NumPy
    odd_sizes: set[int]  # batch sizes at which it would take another branch
    hooked: dict[FxNode, Caller]  # the values whose gradient a hook changes


def path_of(name: str) -> Path:
    return tuple(name.split(".")[1:])


def caller_of(node: FxNode) -> Caller:
    """The innermost module that was running."""
    for call, (name, class_name) in reversed(node.meta.get("nn_module_stack", {}).items()):
        if name.partition(".")[0] == _ROOT:
            return Caller(path_of(name), call, str(class_name).rpartition(".")[2])
    return Caller((), "", "Module")


@contextmanager
def in_mode(module: Module, training: bool) -> Iterator[None]:
    """A module that is training already keeps the parts that its user has put in eval mode."""
    fast_path = torch.backends.mha.get_fastpath_enabled()
    with ExitStack() as stack:
        for part in module.modules():
            stack.callback(setattr, part, "training", part.training)
        stack.callback(torch.backends.mha.set_fastpath_enabled, fast_path)
        torch.backends.mha.set_fastpath_enabled(False)  # it gives zeros at padded positions
        if not (training and module.training):
            module.train(training)
        yield


@contextmanager
def silenced() -> Iterator[None]:
    """PyTorch reports on its own workings, and prints the whole graph when it fails."""
    disabled = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
            yield
    finally:
        logging.disable(disabled)


def is_users(file: str) -> bool:
    """Whether a source file is neither PyTorch's, nor nnkit's importer, nor made on the fly."""
    libraries = (sys.modules["torch"].__path__[0], os.path.dirname(__file__))
    return not file.startswith((*(folder + os.sep for folder in libraries), "<"))


def place_of(error: BaseException, root: Module) -> str:
    """The innermost module and the last line outside PyTorch in an error's traceback."""
    paths = {id(vars(module)): name for name, module in root.named_modules()}
    caller = Caller((), "", type(root).__name__)
    line = ""
    for frame, number in traceback.walk_tb(error.__traceback__):
        module = frame.f_locals.get("self")
        if isinstance(module, torch.nn.Module) and (name := paths.get(id(vars(module)))):
            caller = Caller(tuple(name.split(".")), "", type(module).__name__)
        if is_users(frame.f_code.co_filename):
            line = f", at {frame.f_code.co_filename}:{number}"
    return f"{caller}{line}"


def _explained(error: Exception, module: Module) -> BadValueError:
    place = place_of(error, module)
    first_line = str(error).strip().partition("\n")[0]
    if "DataDependent" in type(error).__name__:
        return BadValueError(
            f"In {place}, control flow or a size depends on the values of a tensor, which a graph "
            "cannot follow. Compute both sides and choose with torch.where, or use a mask."
        )
    if "specialized" in str(error):
        return fixed_batch(
            "it works for one size of axis 0 only. Take that size as x.shape[0], and not as a "
            "number, int(...) or len(x)"
        )
    return BadValueError(f"PyTorch cannot trace {place}: {first_line}")


def fixed_batch(reason: str) -> BadValueError:
    return BadValueError(f"The module's batch size is not free: {reason}. {BATCH_FIRST}")


def _check_batch_is_free(program: ExportedProgram) -> None:
    inputs = [node for node in program.graph.nodes if node.op == "placeholder"]
    size = inputs[-1].meta["val"].shape[0].node
    limits = program.range_constraints.get(size.expr)
    if limits is None or limits.lower > 2 or limits.upper < _MANY_ROWS:
        raise fixed_batch("its code depends on the size of axis 0")


def _attributes(root: Module) -> Attributes:
    """The numbers and tensors of each module."""
    return {
        (Caller(path_of(path), "", type(module).__name__), name): value
        for path, module in root.named_modules(prefix=_ROOT)
        for name, value in (vars(module) | module._buffers | module._parameters).items()
        if isinstance(value, int | float | torch.Tensor)
    }


def _changed(before: Attributes, after: Attributes) -> Attributes:
    def differs(old: object, new: object) -> bool:
        return old is not new and (torch.is_tensor(old) or torch.is_tensor(new) or old != new)

    return {key: old for key, old in before.items() if differs(old, after.get(key, old))}


def _generators() -> object:
    _, keys, *rest = np.random.get_state()
    return random.getstate(), np.asarray(keys).tobytes(), rest


def _sizes_where(condition: Any, answer: bool) -> Iterator[int]:
    """Batch sizes with this answer to a SymPy condition: small ones, and those near its numbers."""
    numbers = {1} | {abs(int(atom)) for atom in condition.atoms() if atom.is_Number and atom}
    near = {a // b + step for a in numbers for b in numbers for step in (-1, 0, 1)}
    for size in sorted({*_FEW_ROWS, *near}):
        at_size = dict.fromkeys(condition.free_symbols, size)
        if 0 < size <= _MOST_ROWS and bool(condition.subs(at_size)) == answer:
            yield size


@contextmanager
def _noting_branches() -> Iterator[set[int]]:
    """For each test of the batch size in the module's own code, a size with the other answer.

    PyTorch answers for the example's size, and takes it for granted that no size is 1.
    """
    sizes: set[int] = set()
    answer = torch.SymBool.__bool__

    def noted(test: Any) -> bool:
        result = answer(test)
        files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe(1)))
        if is_users(next(file for file in files if file != answer.__code__.co_filename)):
            sizes.update(islice(_sizes_where(test.node.expr, not result), 1))
        return result

    with mock.patch.object(torch.SymBool, "__bool__", noted):
        yield sizes


def _hooked(program: ExportedProgram, hooks: Hooks) -> dict[FxNode, Caller]:
    """A hook that only watches does not count."""
    hooked = {}
    nodes = (node for block in program.graph_module.modules() for node in block.graph.nodes)
    for node in (node for node in nodes if node.target is torch.ops.nnkit.hook.default):
        traced = node.meta["val"]
        shape = [
            size.node.hint if isinstance(size, torch.SymInt) else size for size in traced.shape
        ]
        factors = hook_factors([hooks[node.args[1]]], torch.ones(shape, device=traced.device))
        if factors is None or (factors != 1).any():
            hooked[node.args[0]] = caller_of(node)
    return hooked


def trace(module: Module, example: Example, training: bool) -> Trace:
    notes = []
    hooks = Hooks()

    class Holder(torch.nn.Module):  # type: ignore[misc]
        def forward(self, tensors: list[TorchTensor]) -> list[TorchTensor]:
            root = getattr(self, _ROOT)
            before, generators = _attributes(root), _generators()
            with standing_in(hooks), hooks.noting(root), _noting_branches() as sizes:
                outputs, structure = jax.tree.flatten(example.call(root, tensors))
            changed = _changed(before, _attributes(root))
            notes.append((structure, changed, generators != _generators(), sizes))
            return outputs

    holder = Holder()
    holder.add_module(_ROOT, module)
    # PyTorch takes a size of 1 as fixed.
    tensors = [torch.cat([x] * (1 if len(x) > 1 else 2)) for x in example.tensors.values()]
    free = [{0: torch.export.Dim.DYNAMIC} for _ in tensors]
    try:
        with in_mode(module, training), traceable(module), silenced(), torch.enable_grad():
            program = torch.export.export(holder, (tensors,), dynamic_shapes=(free,), strict=False)
    except NNKitError:
        raise
    except Exception as error:  # the module's own code may raise anything
        raise _explained(error, module) from error
    _check_batch_is_free(program)
    return Trace(program, *notes[-1], _hooked(program, hooks))
