"""Tracing a module with `torch.export`, with a symbol for the batch size."""

import builtins
import random
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from types import FrameType
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np

from nnkit.errors import BadValueError, NNKitError
from nnkit.interop import torch_api
from nnkit.interop.custom_ops import Interceptor, declare_operators, hook_factors
from nnkit.interop.example import Example, fixed_batch_error
from nnkit.interop.fx_nodes import ROOT, Caller, caller_of, path_of
from nnkit.interop.isolation import Copies, export_in_this_thread, patched, silenced
from nnkit.interop.torch_api import ExportedProgram, FxNode, Hook, Module, TorchTensor, torch

_SMALL_BATCHES = range(1, 65)
_KERNEL_LIMIT = 1024  # a limit on the batch size above this is one of PyTorch's own kernels
_LARGEST_BATCH = 2**16  # and a branch of the module's above this is there for a kernel

Attributes = dict[tuple[Caller, str], object]  # by module and name


class Trace(NamedTuple):
    """An exported program, and what the module's Python code did that the program does not show."""

    program: ExportedProgram
    outputs: Any  # the tree structure of the module's result
    changed: Attributes  # the attributes that it set, with their old values
    draws: bool  # whether it drew from the generator of `random` or of NumPy
    branch_sizes: set[int]  # batch sizes at which it would take another branch
    hooked: dict[FxNode, Caller]  # the values whose gradient a hook changes


@contextmanager
def _explained(example: Example) -> Iterator[None]:
    try:
        yield
    except NNKitError:
        raise
    except Exception as error:  # the module's own code may raise anything
        if "DataDependent" in type(error).__name__:
            raise BadValueError(
                f"In {example.locate(error)}, control flow or a size depends on the values of a "
                "tensor, which a graph cannot follow. Compute both sides and choose with "
                "torch.where, or use a mask."
            ) from error
        if "specialized" in str(error):
            raise fixed_batch_error(
                "it works for one size of axis 0 only. Take that size as x.shape[0], and not as a "
                "number, int(...) or len(x)"
            ) from error
        first_line = str(error).strip().partition("\n")[0]
        raise BadValueError(
            f"PyTorch cannot trace {example.locate(error)}: {first_line}"
        ) from error


def _attributes(root: Module) -> Attributes:
    """The numbers and tensors of each module."""
    return {
        (Caller(path_of(path), type(module).__name__), name): value
        for path, module in root.named_modules(prefix=ROOT)
        for name, value in torch_api.all_attributes(module).items()
        if isinstance(value, int | float | torch.Tensor)
    }


def _differs(old: object, new: object) -> bool:
    return old is not new and (torch.is_tensor(old) or torch.is_tensor(new) or old != new)


def _random_states() -> object:
    _, keys, *rest = np.random.get_state()
    return random.getstate(), np.asarray(keys).tobytes(), rest


def _sizes_where(condition: Any, answer: bool) -> Iterator[int]:
    """Batch sizes with this answer to a SymPy condition: small ones, and those near its numbers."""
    numbers = {1} | {abs(int(atom)) for atom in condition.atoms() if atom.is_Number and atom}
    near = {a // b + step for a in numbers for b in numbers for step in (-1, 0, 1)}
    for size in sorted({*_SMALL_BATCHES, *near}):
        at_size = dict.fromkeys(condition.free_symbols, size)
        if 0 < size <= _LARGEST_BATCH and bool(condition.subs(at_size)) == answer:
            yield size


def _is_user_code(frame: FrameType) -> bool:
    """Whether the frame is the user's. One in `torch/__init__.py` counts as its caller."""
    while frame.f_globals.get("__name__") == "torch" and frame.f_back:
        frame = frame.f_back
    return not frame.f_globals.get("__name__", "").startswith(("torch.", "nnkit.interop."))


@contextmanager
def _symbolic_batch_size() -> Iterator[set[int]]:
    """Let the user's code take `len` of a batch, and note its tests of the batch size.

    Python's `len` must return an int, which would fix the size. PyTorch answers a test for the
    example's size, and assumes that no size is 1. The set gets a size with the other answer.
    """
    sizes: set[int] = set()
    answer, length = torch.SymBool.__bool__, len
    fake_tensor, thread = torch_api.fake_tensor_class(), threading.get_ident()

    def noted(test: Any) -> bool:
        result = answer(test)
        if _is_user_code(sys._getframe(1)):
            sizes.update(islice(_sizes_where(torch_api.sympy_expression(test), not result), 1))
        return result

    def symbolic_length(x: Any, /) -> Any:  # called too often to go through `patched`
        is_traced = type(x) is fake_tensor and threading.get_ident() == thread
        if is_traced and x.dim() and _is_user_code(sys._getframe(1)):
            return x.shape[0]
        return length(x)

    with (
        patched(torch.SymBool, "__bool__", noted),
        mock.patch.object(builtins, "len", symbolic_length),
    ):
        yield sizes


def _markers(program: ExportedProgram, name: str) -> Iterator[FxNode]:
    """The calls of a custom operator, also those inside blocks such as `no_grad`."""
    target = getattr(torch.ops.nnkit, name).default
    for block in program.graph_module.modules():
        yield from block.graph.find_nodes(op="call_function", target=target)


def _connect_backward_markers(program: ExportedProgram) -> None:
    """Let whatever reads an output of an `autograd.Function` read its marker instead."""
    for marker in _markers(program, "custom_backward"):
        output = marker.args[0]
        marker.meta["val"] = output.meta["val"]  # later views share this one's memory
        for reader in [user for user in output.users if user > marker]:
            reader.replace_input_with(output, marker)


def _hooked_values(program: ExportedProgram, hooks: list[Hook]) -> dict[FxNode, Caller]:
    """The values whose gradient a hook changes. A hook that only watches does not count."""
    hooked = {}
    for marker in _markers(program, "hook"):
        x = marker.meta["val"]
        ones = torch.ones([*map(torch_api.example_size, x.shape)], device=x.device)
        factors = hook_factors([hooks[marker.args[1]]], ones)
        if factors is None or (factors != 1).any():
            hooked[marker.args[0]] = caller_of(marker)
    return hooked


def trace(example: Example, copies: Copies, training: bool) -> Trace:
    """Trace the module in one mode. It must have `private_attributes`, which made `copies`."""
    declare_operators()
    interceptor = Interceptor()
    # The name of each parameter, by the id of its copy and by that of the original.
    names = {id(x): name for name, x in example.module.named_parameters()}
    names |= {key: names[id(x)] for key, x in copies.by_id.items() if id(x) in names}
    new_attributes = [(part, interceptor.attributes(part)) for part in example.module.modules()]
    notes = []

    class Holder(torch.nn.Module):  # type: ignore[misc]
        def forward(self, tensors: list[TorchTensor]) -> list[TorchTensor]:
            fakes = dict(example.module.named_parameters(remove_duplicate=False))
            # PyTorch would print the whole graph for an error that it caught itself.
            with _explained(example), ExitStack() as stack:
                for part, attributes in new_attributes:
                    stack.enter_context(mock.patch.dict(vars(part), attributes))
                before, states = _attributes(example.module), _random_states()
                stack.enter_context(interceptor.active({key: fakes[names[key]] for key in names}))
                with _symbolic_batch_size() as sizes:
                    result = example.call(getattr(self, ROOT), tensors)
                after = _attributes(example.module)
            outputs, structure = jax.tree.flatten(result)
            changed = {key: x for key, x in before.items() if _differs(x, after.get(key, x))}
            notes.append((structure, changed, states != _random_states(), sizes))
            return outputs

    holder = Holder()
    holder.add_module(ROOT, example.module)
    # PyTorch takes a size of 1 as fixed.
    tensors = [torch.cat([x] * (1 if len(x) > 1 else 2)) for x in example.tensors.values()]
    free = [{0: torch.export.Dim.DYNAMIC} for _ in tensors]
    mode = example.in_mode(training)
    with _explained(example), mode, torch.enable_grad(), export_in_this_thread(), silenced():
        program = torch.export.export(holder, (tensors,), dynamic_shapes=(free,), strict=False)
    copies.check_originals()
    _connect_backward_markers(program)
    batch_size = program.graph.find_nodes(op="placeholder")[-1].meta["val"].shape[0]
    limits = program.range_constraints.get(torch_api.sympy_expression(batch_size))
    if limits is None or limits.lower > 2 or limits.upper < _KERNEL_LIMIT:
        raise fixed_batch_error("its code depends on the size of axis 0")
    return Trace(program, *notes[-1], _hooked_values(program, interceptor.hooks))
