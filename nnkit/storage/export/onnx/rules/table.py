"""All the rules."""

from nnkit.storage.export.onnx.rules import (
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

_FAMILIES = (control, elementwise, indexing, nodes, products, reductions, shapes, standard, windows)

RULES = {name: rule for family in _FAMILIES for name, rule in family.RULES.items()}
