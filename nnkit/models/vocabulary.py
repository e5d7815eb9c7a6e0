"""`resize_vocabulary`: more or fewer tokens in a model's embedding, and in the head that scores them."""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from nnkit import checks
from nnkit.compiler.initialization import check_memory
from nnkit.compiler.passes.folding import as_floats
from nnkit.compiler.state import ModelState, all_leaves, check_state, from_leaves
from nnkit.errors import BadValueError, listing
from nnkit.functional.arrays import wide
from nnkit.graph.definitions import with_options
from nnkit.graph.graph import Graph, Step
from nnkit.graph.nodes import Model, Node
from nnkit.graph.surgery import copy_model
from nnkit.graph.traversal import postorder
from nnkit.graph.weights import LeafSpec
from nnkit.initializers import zeros
from nnkit.weights.low_rank import DOWN, UP


def token_embeddings(graph: Graph) -> dict[str, int]:
    """The sizes of the embeddings named "tokens", as in every family, or else of all."""
    sizes = {
        step.owner: step.layer.options["vocab_size"]
        for step in graph.steps
        if step.traits.ids and "vocab_size" in step.layer.options
    }
    return {name: n for name, n in sizes.items() if name.rpartition("/")[2] == "tokens"} or sizes


def _stored(graph: Graph, path: str, axis: int) -> tuple[str, int]:
    """The leaf that holds a weight, and where that has the weight's first (0) or last (-1) axis."""
    tie = graph.ties.get(path)
    return (path, axis) if tie is None else (tie.target, -1 - axis if tie.transpose else axis)


def _vocabulary_layers(graph: Graph, state: ModelState, tokens: str, size: int) -> dict[str, str]:
    """The layers that have a row or a column for each token, with the option that counts those."""
    table = _stored(graph, f"{tokens}/table", 0)
    paths = [path.rpartition("/") for path in (*graph.ties, *all_leaves(state))]
    weighted = {layer for layer, _, _ in paths}
    dense = weighted - {
        layer for layer, _, name in paths if not name.startswith(("kernel", "bias"))
    }
    last = postorder(graph.outputs, lambda step: () if step.owner in weighted else step.sources)
    layers = {}
    for step in graph.steps:
        if step.traits.ids and _stored(graph, f"{step.owner}/table", 0) == table:
            layers[step.owner] = "vocab_size"
        elif step.owner in dense and step.layer.options.get("units") == size:
            is_head = step in last and step.owner.rpartition("/")[2] != "classifier"
            if is_head or _stored(graph, f"{step.owner}/kernel", -1) == table:
                layers[step.owner] = "units"
    return layers


def _resized(leaf: Array, axis: int, size: int) -> Array:
    leaf = jnp.moveaxis(leaf, axis, 0)
    if (more := size - len(leaf)) > 0:
        mean = wide(leaf).mean(0, keepdims=True).astype(leaf.dtype)
        leaf = jnp.concatenate([leaf, jnp.broadcast_to(mean, (more, *leaf.shape[1:]))])
    return jnp.moveaxis(leaf[:size], 0, axis)


def resize_vocabulary(model: Model, state: ModelState, size: int) -> tuple[Model, ModelState]:
    """Give a model `size` tokens. The old ones keep their weights, and new ones start at their mean.

    It resizes the embedding named "tokens", or else the only one, and the dense layer that scores
    the tokens: one that is tied to it, or a last layer with a unit for each. Ties and adapters
    stay, and frozen leaves stay frozen. A matrix that was quantized becomes frozen floats.

    >>> model = nk.models.gpt2(vocab_size=10, width=8, depth=1, heads=2)
    >>> model, state = nk.models.resize_vocabulary(model, nk.build(model)[0](0), 12)
    >>> nk.build(model)[1](state, np.array([[3, 11]])).shape
    (1, 2, 12)
    """
    graph, size = Graph(model), checks.integer("size", size)
    if len(embeddings := token_embeddings(graph)) != 1:
        raise BadValueError(
            f'resize_vocabulary needs one embedding, or one named "tokens"; the model has '
            f"{listing(embeddings)}. Resize a model before joining it with another."
        )
    [(tokens, old_size)] = embeddings.items()
    layers = _vocabulary_layers(graph, check_state(state), tokens, old_size)
    own = {"vocab_size": {"table": 0}, "units": {"kernel": -1, "bias": -1}}
    axes = dict(
        _stored(graph, f"{layer}/{leaf}", axis)
        for layer, option in layers.items()
        for leaf, axis in own[option].items()
    )
    if (table := _stored(graph, f"{tokens}/table", 0)[0]) not in all_leaves(state):
        raise BadValueError(f"The state has no leaf {table!r}. It may be from another model.")
    if size == old_size:
        return model, state
    graph, state = as_floats(graph, state, list(axes))
    axes |= {path + (UP if axis else DOWN): axis for path, axis in axes.items()}
    leaves = all_leaves(state)
    width = leaves[table][1].size // old_size
    check_memory({table: (LeafSpec((size, width), zeros(), dtype=leaves[table][1].dtype), None)})
    for path in axes.keys() & leaves.keys():
        group, leaf = leaves[path]
        if leaf.shape[axes[path]] != old_size:
            raise BadValueError(
                f"The model has {old_size} tokens, but {path!r} has the shape {leaf.shape}. "
                "The state may be from another model."
            )
        leaves[path] = group, _resized(leaf, axes[path], size)

    def edit(step: Step, node: Node) -> Node:
        if step.owner not in layers:
            return node
        return replace(node, layer=with_options(step.layer, **{layers[step.owner]: size}))

    return copy_model(graph, edit), from_leaves(leaves, state.frozen_buffers, state._metadata)
