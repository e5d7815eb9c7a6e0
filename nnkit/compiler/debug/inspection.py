from nnkit.compiler.debug.activations import activations as activations  # noqa  # MOVED
from nnkit.compiler.debug.activations import activation_gradients as activation_gradients  # MOVED
