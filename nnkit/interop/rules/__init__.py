"""How each of PyTorch's operations is written with layers. Importing a file enters its rules."""

from nnkit.interop.rules import (  # noqa: F401
    arithmetic,
    attention,
    linear,
    normalization,
    recurrent,
    reductions,
    spatial,
)
from nnkit.interop.rules.calls import RULES
from nnkit.interop.rules.shapes import unviewed

__all__ = ["RULES", "unviewed"]
