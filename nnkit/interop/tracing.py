"""A module as a program of PyTorch's operations, with a symbol for the batch size."""

import logging
import os
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr
from io import StringIO
from typing import Any, NamedTuple

import jax

from nnkit.errors import BadValueError, NNKitError
from nnkit.graph.traversal import postorder
from nnkit.interop.examples import BATCH_FIRST, Example
from nnkit.interop.marks import Path
from nnkit.interop.stand_ins import standing_in, traceable
from nnkit.interop.torch_api import ExportedProgram, FxNode, Module, TorchTensor, torch

_ROOT = "root"  # the traced module holds the user's under this name
_MANY_ROWS = 1024  # a limit on the batch size above this is one of PyTorch's own kernels


class Trace(NamedTuple):
    program: ExportedProgram
    outputs: Any  # the tree structure of the module's result
    own_gradients: list[
        str
    ]  # the names of its `autograd.Function`s, whose `backward` no trace sees


class Caller(NamedTuple):
    """The call of a module."""

    path: Path
    call: str
    class_name: str

    def __str__(self) -> str:
        name = f"the module {'.'.join(self.path)!r}" if self.path else "the root module"
        return f"{name} ({self.class_name})"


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
        return _fixed_batch(
            "it works for one size of axis 0 only. Take that size as x.shape[0], and not as a "
            "number, int(...) or len(x)"
        )
    return BadValueError(f"PyTorch cannot trace {place}: {first_line}")


def _fixed_batch(reason: str) -> BadValueError:
    return BadValueError(f"The module's batch size is not free: {reason}. {BATCH_FIRST}")


def _check_batch_is_free(program: ExportedProgram) -> None:
    inputs = [node for node in program.graph.nodes if node.op == "placeholder"]
    size = inputs[-1].meta["val"].shape[0].node
    limits = program.range_constraints.get(size.expr)
    if limits is None or limits.lower > 2 or limits.upper < _MANY_ROWS:
        raise _fixed_batch("its code depends on the size of axis 0")


def _own_gradients(outputs: list[TorchTensor]) -> list[str]:
    ends = [output.grad_fn for output in outputs if output.grad_fn is not None]
    steps = postorder(ends, lambda step: [source for source, _ in step.next_functions if source])
    written = [
        step for step in steps if isinstance(step, torch.autograd.function.BackwardCFunction)
    ]
    return sorted({type(step).__name__.removesuffix("Backward") for step in written})


def trace(module: Module, example: Example, training: bool) -> Trace:
    notes = []

    class Holder(torch.nn.Module):  # type: ignore[misc]
        def forward(self, tensors: list[TorchTensor]) -> list[TorchTensor]:
            with standing_in():
                outputs, structure = jax.tree.flatten(example.call(getattr(self, _ROOT), tensors))
            notes.append((structure, _own_gradients(outputs)))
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
    return Trace(program, *notes[-1])
