"""Passes for inference that change the weights along with the graph."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array

from nnkit.compiler.state import ModelState, all_leaves, from_leaves
from nnkit.functional.arrays import wide
from nnkit.graph.analysis import Graph, Step
from nnkit.graph.copying import pinned
from nnkit.graph.definitions import with_options
from nnkit.graph.nodes import Node
from nnkit.graph.pins import Form
from nnkit.graph.traits import Affine
from nnkit.weights.low_rank import DOWN, UP, LowRank
from nnkit.weights.weight import Plain


def merge_adapters(graph: Graph, state: ModelState) -> tuple[Graph, ModelState]:
    """Add each LoRA adapter to its weight, unless that is int8. The sum is at least float32."""
    leaves = all_leaves(state)
    forms = dict(graph.forms)
    for path, form in graph.forms.items():
        if form.rank and not form.int8 and path + DOWN in leaves:
            group, base = leaves[path]
            down = wide(leaves.pop(path + DOWN)[1])
            up = wide(leaves.pop(path + UP)[1])
            with jax.default_matmul_precision("highest"):
                merged = LowRank(Plain(wide(base)), down, up, form.alpha / form.rank).dense()
            leaves[path] = group, merged
            forms[path] = Form()
    merged_state = from_leaves(leaves, state.frozen_buffers, state._metadata)
    return Graph(pinned(graph, forms=forms)), merged_state


@jax.jit
def _folded(kernel: Array, bias: Array, affine: Affine) -> tuple[Array, Array]:
    scaled = wide(kernel) * jnp.broadcast_to(affine.gain, kernel.shape)
    shifted = (wide(bias) - affine.center) * affine.gain + affine.shift
    return scaled.astype(kernel.dtype), shifted.astype(kernel.dtype)


def fold_affines(graph: Graph, state: ModelState) -> tuple[Graph, ModelState]:
    """Put each affine layer into the linear one before it, where nothing else uses their weights."""
    leaves = all_leaves(state)
    views = [*graph.forms, *graph.ties, *(tie.target for tie in graph.ties.values())]
    spoken_for = {path.rpartition("/")[0] for path in views}
    spoken_for |= {step.owner for step in graph.steps if step.use}

    def fold(step: Step, linear: Step, affine: Callable[[Mapping[str, Array]], Affine]) -> None:
        held: dict[str, Array] = {}
        for group in (state.params, state.frozen, state.buffers):
            held |= {
                name: leaves.pop(f"{step.owner}/{name}")[1] for name in group.get(step.owner, ())
            }
        kernel_path = f"{linear.owner}/{linear.traits.linear_in}"
        bias_path = f"{linear.owner}/bias"
        group_name, kernel = leaves[kernel_path]
        bias = leaves[bias_path][1] if bias_path in leaves else jnp.zeros((), kernel.dtype)
        kernel, bias = _folded(kernel, bias, affine(held))
        leaves.update({kernel_path: (group_name, kernel), bias_path: (group_name, bias)})

    def edit(step: Step, node: Node) -> Node:
        if step.traits.affine is None:
            return node
        linear = step.sources[0]
        shared = len(graph.readers[linear]) > 1 or {step.owner, linear.owner} & spoken_for
        if shared or linear.traits.linear_in is None:
            return node
        fold(step, linear, step.traits.affine)
        return replace(node.sources[0], layer=with_options(linear.layer, use_bias=True))

    return Graph(pinned(graph, edit)), from_leaves(leaves, state.frozen_buffers)
