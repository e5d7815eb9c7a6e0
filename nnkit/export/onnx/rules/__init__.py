"""The ONNX rule for each JAX operation, by the name of its primitive."""

from nnkit.export.onnx.rules import control, convolution, elementwise, indexing, reductions, shapes

RULES = {
    name: rule
    for module in (control, convolution, elementwise, indexing, reductions, shapes)
    for name, rule in module.RULES.items()
}
