"""Weight and spectral normalization, which change how a weight is stored and leave the layers."""

from nnkit.compiler.state import ModelState, all_leaves, from_leaves
from nnkit.errors import BadValueError
from nnkit.graph.graph import Graph
from nnkit.graph.nodes import Model
from nnkit.graph.surgery import copy_model
from nnkit.models.selection import Where, kernels
from nnkit.weights.low_rank import base_format
from nnkit.weights.normalized import (
    GAIN,
    VECTOR,
    Norm,
    SpectralNorm,
    WeightNorm,
    direction_and_gain,
    singular_vector,
)


def _normed(model: Model, state: ModelState, where: Where, norm: Norm) -> tuple[Model, list[str]]:
    """The new model, and the paths of the weights that have the norm."""
    graph = Graph(model)
    paths = kernels(graph, state, where)
    for path in filter(graph.formats.__contains__, paths):
        if isinstance(old := base_format(graph.formats[path]), Norm):
            raise BadValueError(f"{path!r} already has a {old.name} norm. Leave it out of where=.")
        raise BadValueError(
            f"{path!r} is quantized or has an adapter, and a norm acts on plain weights. "
            f"Call {norm.name}_norm before quantize and lora."
        )
    return copy_model(graph, formats=graph.formats | dict.fromkeys(paths, norm)), paths


def weight_norm(model: Model, state: ModelState, where: Where) -> tuple[Model, ModelState]:
    """Train the kernels that `where` matches as `gain * kernel / |kernel|`.

    The length is that of each output channel, over all axes but the last. The new leaf
    `kernel_gain` starts as that length, so the model starts as it was. PyTorch's default takes
    a transposed convolution's input channels instead, and an embedding's rows.

    >>> model = nk.models.mlp(4, [16], 3)
    >>> model, state = nk.models.weight_norm(model, nk.build(model)[0](0), "dense_0")
    >>> sorted(state.params["dense_0"])
    ['bias', 'kernel', 'kernel_gain']
    """
    model, paths = _normed(model, state, where, WeightNorm())
    leaves = all_leaves(state)
    for path in paths:
        group, kernel = leaves[path]
        direction, gain = direction_and_gain(kernel)
        leaves |= {path: (group, direction), path + GAIN: (group, gain)}
    return model, from_leaves(leaves, state.frozen_buffers, state._metadata)


def spectral_norm(model: Model, state: ModelState, where: Where) -> tuple[Model, ModelState]:
    """Divide the kernels that `where` matches by their largest singular value.

    A kernel counts as a matrix of all its other axes by its last. Each call of its layer takes
    one power iteration from the buffer `kernel_vector`, and in training keeps the result.
    PyTorch trains alike, but takes no iteration in inference.

    >>> model = nk.input("x", (None, 1)) >> nk.dense(1, kernel_init=nk.initializers.full(5))
    >>> model, state = nk.models.spectral_norm(model, nk.build(model)[0](0), "*")
    >>> nk.build(model)[1](state, [[3]]).tolist()
    [[3.0]]
    """
    model, paths = _normed(model, state, where, SpectralNorm())
    leaves = all_leaves(state)
    for path in paths:
        leaves[path + VECTOR] = "buffers", singular_vector(leaves[path][1])
    return model, from_leaves(leaves, state.frozen_buffers, state._metadata)
