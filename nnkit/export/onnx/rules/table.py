"""All the rules."""

from nnkit.export.onnx.rules import (
    bits,
    control,
    elementwise,
    indexing,
    nodes,
    products,
    reductions,
    shapes,
    standard,
    windows,
)

_FAMILIES = (
    bits,
    control,
    elementwise,
    indexing,
    nodes,
    products,
    reductions,
    shapes,
    standard,
    windows,
)

RULES = {name: rule for family in _FAMILIES for name, rule in family.RULES.items()}
