"""PyTorch, imported when it is first used."""

from typing import TYPE_CHECKING, Any, TypeAlias

from nnkit.errors import import_extra

# PyTorch's types. It is an extra, so the type checker does without it.
Module: TypeAlias = Any
TorchTensor: TypeAlias = Any
FxNode: TypeAlias = Any
FxGraphModule: TypeAlias = Any
ExportedProgram: TypeAlias = Any


class _Torch:
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # what inspects a module asks for these
            raise AttributeError(name)
        return getattr(import_extra("torch", "torch"), name)


if TYPE_CHECKING:
    torch: Any
else:
    torch = _Torch()
