"""PyTorch, imported on first use, and every private name of it that the importer reads.

A new version of PyTorch may change any of these names. No other file uses one.
"""

import copy
import importlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from nnkit.errors import import_extra

# PyTorch's types. It is an extra, so the type checker does without it.
Module: TypeAlias = Any
TorchTensor: TypeAlias = Any
FxNode: TypeAlias = Any
FxGraphModule: TypeAlias = Any
ExportedProgram: TypeAlias = Any
Hook: TypeAlias = Callable[..., Any]

PACK_SEQUENCE = "_pack_padded_sequence"  # a function of `torch`
DETECT_CAUSAL_MASK = "_detect_is_causal_mask"  # a function of `torch.nn.modules.transformer`
HOOK_DICTS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


class _LazyTorch:
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # what inspects a module asks for these
            raise AttributeError(name)
        return getattr(import_extra("torch", "torch"), name)


if TYPE_CHECKING:
    torch: Any
else:
    torch = _LazyTorch()


def uncompiled(module: Module) -> Module:
    """The module inside what `torch.compile` returns."""
    return getattr(module, "_orig_mod", module)


def all_attributes(module: Module) -> dict[str, object]:
    return vars(module) | module._buffers | module._parameters


def has_cumulative_statistics(module: Module) -> bool:
    """Whether it is a batch norm whose running statistics are a plain average."""
    is_batch_norm = isinstance(module, torch.nn.modules.batchnorm._BatchNorm)
    return is_batch_norm and module.momentum is None and module.track_running_stats


def is_spectral_norm(module: Module) -> bool:
    """Whether it is the parametrization of `spectral_norm`, for a weight of several axes."""
    parametrization = torch.nn.utils.parametrizations._SpectralNorm
    return isinstance(module, parametrization) and hasattr(module, "_u")


def spectral_norm_operands(norm: Module, weight: TorchTensor) -> Sequence[TorchTensor]:
    """The weight as a matrix, and its left and right singular vectors."""
    return norm._reshape_weight_to_matrix(weight), norm._u, norm._v


def parameter_hooks(parameter: TorchTensor) -> tuple[list[Hook], bool]:
    """The hooks on its gradient, and whether any hook runs after the gradient is accumulated."""
    hooks = parameter._backward_hooks or {}
    return list(hooks.values()), bool(parameter._post_accumulate_grad_hooks)


def clone(tensor: TorchTensor) -> TorchTensor:
    """A copy of a tensor. That of a parameter has its attributes and its hooks."""
    if not isinstance(tensor, torch.nn.Parameter):
        return tensor.detach().clone()
    copied = copy.deepcopy(tensor)
    vars(copied).update(vars(tensor))
    copied._backward_hooks = tensor._backward_hooks
    copied._post_accumulate_grad_hooks = tensor._post_accumulate_grad_hooks
    return copied


def fake_tensor_class() -> type:
    """The class of the tensors in a trace, which have no values."""
    return torch._subclasses.FakeTensor


def holds_fake_tensor(tree: object) -> bool:
    return torch.utils._pytree.tree_any(lambda x: isinstance(x, fake_tensor_class()), tree)


def export_tracer_class() -> Any:
    return torch.fx.experimental.proxy_tensor._ModuleStackTracer


def compiler_switch() -> tuple[object, str]:
    """The module and name of a function for which None makes `torch.compile` run code eagerly."""
    return importlib.import_module("torch._dynamo.eval_frame"), "_callback_from_stance"


def schema(node: FxNode) -> Any:
    """The signature of the node's operator. None if the node calls no operator of PyTorch's."""
    return getattr(node.target, "_schema", None)


def sympy_expression(value: Any) -> Any:
    """That of a symbolic number or condition, and None for any other value."""
    is_symbolic = isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool)
    return value.node.expr if is_symbolic else None


def example_size(size: Any) -> int:
    """A traced size, as it was in the example."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


def trace_decomposed(
    operator: object, function: Callable[..., object], inputs: Callable[[], Sequence[object]]
) -> FxGraphModule:
    """Trace `function(*inputs())` on fake tensors, with PyTorch's decomposition for `operator`."""
    table = torch._decomp.decomposition_table
    decompositions = {operator: table[operator]} if operator in table else {}
    with torch._subclasses.FakeTensorMode(), torch.no_grad():
        return torch.fx.experimental.proxy_tensor.make_fx(function, decompositions)(*inputs())
