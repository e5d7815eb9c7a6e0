"""Reading the nodes of a traced `torch.fx` graph: their operators, arguments, sizes and modules."""

import os
import sys
from typing import Any, NamedTuple

from nnkit.interop.torch_api import FxNode, schema, sympy_expression, torch

Arguments = dict[str, Any]
Path = tuple[str, ...]  # of a module or a parameter, from the user's module

ROOT = "root"  # the traced module holds the user's under this name
BATCH = 10_000_019  # stands for the batch size: a prime, so it shows in any size that it is part of


class TranslationError(Exception):
    """An operation has no translation. A message continues "Cannot import the operation 'x' ..."."""


class Caller(NamedTuple):
    """The module in whose `forward` something happens."""

    path: Path = ()
    class_name: str = "Module"
    call: str = ""  # tells apart the calls of one module

    def __str__(self) -> str:
        name = f"the module {'.'.join(self.path)!r}" if self.path else "the root module"
        return f"{name} ({self.class_name})"


def path_of(traced_name: str) -> Path:
    return tuple(traced_name.split(".")[1:])


def caller_of(node: FxNode) -> Caller:
    """The innermost module that was running when the node was traced."""
    for call, (name, class_name) in reversed(node.meta.get("nn_module_stack", {}).items()):
        if name.partition(".")[0] == ROOT:
            return Caller(path_of(name), str(class_name).rpartition(".")[2], call)
    return Caller()


def is_user_file(file: str) -> bool:
    """Whether a source file is neither PyTorch's, nor this package's, nor generated."""
    libraries = sys.modules["torch"].__path__[0], os.path.dirname(__file__)
    return not file.startswith((*(folder + os.sep for folder in libraries), "<"))


def operator_name(node: FxNode) -> str:
    """`add` for `aten.add.Tensor` and `aten.add_.Tensor`. Empty for a node that is no call."""
    return str(getattr(node.target, "__name__", "")).partition(".")[0].strip("_")


def named_arguments(node: FxNode) -> Arguments:
    """The arguments of an operator with their defaults, in the order of its schema."""
    defaults = {argument.name: argument.default_value for argument in schema(node).arguments}
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)


def is_in_place(node: FxNode) -> bool:
    """Whether it changes a tensor's values. `squeeze_` and the like only give a new view."""
    is_mutable = bool(schema(node)) and schema(node).is_mutable
    return is_mutable and torch.Tag.inplace_view not in node.target.tags


def is_batched(size: object) -> bool:
    """Whether it is a multiple of the batch size."""
    return isinstance(size, int) and size != 0 and size % BATCH == 0


def sizes_of(traced: Any) -> Any:
    """A traced number or shape, with `BATCH` for the batch size."""
    if isinstance(traced, tuple | list):
        return tuple(map(sizes_of, traced))
    if (expression := sympy_expression(traced)) is None:
        return traced
    symbols = expression.free_symbols
    if any(not symbol.name.startswith("s") for symbol in symbols):
        raise TranslationError("whose result has a size or a number that depends on data")
    size = expression.subs(dict.fromkeys(symbols, BATCH))
    if not isinstance(traced, torch.SymInt) or (symbols and not is_batched(int(size))):
        raise TranslationError("that computes with the batch size, or takes a part of the batch")
    return int(size)
