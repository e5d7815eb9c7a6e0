"""Rewrites for inference that change the weights along with the graph."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from nnkit.compiler.planning import readers_of
from nnkit.compiler.specs import DOWN, UP, adapter
from nnkit.compiler.state import ModelState, all_leaves, from_leaves
from nnkit.functional.arrays import wide
from nnkit.graph.analysis import Form, Graph, Step
from nnkit.graph.copying import pinned
from nnkit.graph.definitions import with_options
from nnkit.graph.nodes import Model, Node

# Layers that are linear in a kernel whose last axis is their output's.
_KERNELS = {
    "nnkit.dense": "kernel",
    "nnkit.conv": "kernel",
    "nnkit.conv_transpose": "kernel",
    "nnkit.depthwise_conv": "kernel",
    "nnkit.separable_conv": "pointwise_kernel",
}


def merge_adapters(graph: Graph, state: ModelState) -> tuple[Model, ModelState]:
    """Add each LoRA adapter to its weight, unless that is int8."""
    leaves, forms = all_leaves(state), dict(graph.forms)
    for path, form in graph.forms.items():
        if form.rank and not form.int8 and path + DOWN in leaves:
            (group, weight), (_, down), (_, up) = (
                leaves[path],
                *map(leaves.pop, (path + DOWN, path + UP)),
            )
            with jax.default_matmul_precision("highest"):
                merged = wide(weight) + adapter(form, wide(down), wide(up))
            leaves[path], forms[path] = (group, merged.astype(weight.dtype)), Form()
    return pinned(graph, forms=forms), from_leaves(leaves, state.frozen_buffers)


@jax.jit
def _folded(kernel: Any, bias: Any, norm: dict[str, Any], epsilon: float) -> tuple[Any, Any]:
    norm = jax.tree.map(wide, norm)
    gain = norm.get("scale", 1) * jax.lax.rsqrt(norm["var"] + epsilon)
    shift = (wide(bias) - norm["mean"]) * gain + norm.get("bias", 0)
    scaled = wide(kernel) * jnp.broadcast_to(gain, kernel.shape)
    return scaled.astype(kernel.dtype), shift.astype(kernel.dtype)


def fold_batch_norms(graph: Graph, state: ModelState) -> tuple[Model, ModelState]:
    """Put each batch norm into the layer before it, where nothing else uses that layer's weights."""
    readers, leaves = readers_of(graph), all_leaves(state)
    views = [*graph.forms, *graph.ties, *(tie.target for tie in graph.ties.values())]
    spoken_for = {path.rpartition("/")[0] for path in views}
    spoken_for |= {step.owner for step in graph.steps if step.use}

    def edit(step: Step, node: Node) -> Node:
        if step.kind != "nnkit.batch_norm" or (before := step.sources[0]).kind not in _KERNELS:
            return node
        path, own = f"{before.owner}/{_KERNELS[before.kind]}", {step.owner, before.owner}
        if before.layer.options["activation"] or len(readers[before]) > 1 or own & spoken_for:
            return node
        names = [
            name for name in ("mean", "var", "scale", "bias") if f"{step.owner}/{name}" in leaves
        ]
        norm = {name: leaves.pop(f"{step.owner}/{name}")[1] for name in names}
        (group, kernel), (_, bias) = leaves[path], leaves.get(f"{before.owner}/bias", (None, 0))
        kernel, bias = _folded(
            kernel, jnp.asarray(bias, kernel.dtype), norm, step.layer.options["epsilon"]
        )
        leaves.update({path: (group, kernel), f"{before.owner}/bias": (group, bias)})
        return replace(node.sources[0], layer=with_options(before.layer, use_bias=True))

    return pinned(graph, edit), from_leaves(leaves, state.frozen_buffers)


def for_inference(graph: Graph, state: ModelState) -> tuple[Graph, ModelState]:
    for rewrite in (merge_adapters, fold_batch_norms):
        model, state = rewrite(graph, state)
        graph = Graph(model)
    return graph, state
