"""Passes for inference that work out norms, quantization, adapters and batch norms into plain weights."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array

from nnkit.compiler.state import Leaf, ModelState, all_leaves, from_leaves
from nnkit.functional.arrays import wide
from nnkit.graph.definitions import with_options
from nnkit.graph.graph import Graph, Step
from nnkit.graph.nodes import Node
from nnkit.graph.surgery import copy_model
from nnkit.graph.traits import Affine
from nnkit.graph.weights import WeightFormat
from nnkit.weights.int4 import Quantized
from nnkit.weights.low_rank import DOWN, base_format, with_base
from nnkit.weights.normalized import Norm
from nnkit.weights.plain import PLAIN, dense_weight


def _take_weight(leaves: dict[str, Leaf], path: str, format: WeightFormat) -> dict[str, Array]:
    """A weight's leaves by their suffixes. All but the main one are taken out of `leaves`."""
    return {"": leaves[path][1]} | {end: leaves.pop(path + end)[1] for end in format.suffixes}


def _rebuilt(
    graph: Graph, state: ModelState, formats: dict[str, WeightFormat], leaves: dict[str, Leaf]
) -> tuple[Graph, ModelState]:
    if formats == graph.formats:
        return graph, state
    marks = [
        path for path in state.frozen_buffers if path in leaves and leaves[path][0] == "buffers"
    ]
    return Graph(copy_model(graph, formats=formats)), from_leaves(leaves, marks, state._metadata)


def merge_norms(
    graph: Graph, state: ModelState, paths: Collection[str] | None = None
) -> tuple[Graph, ModelState]:
    """Store the result of each weight or spectral norm in its place: of all, or of `paths`."""
    leaves, formats = all_leaves(state), dict(graph.formats)
    for path, format in graph.formats.items():
        norm = base_format(format)
        if isinstance(norm, Norm) and path in leaves and (paths is None or path in paths):
            leaves[path] = leaves[path][0], dense_weight(norm, _take_weight(leaves, path, norm))
            formats[path] = with_base(format, PLAIN)
    return _rebuilt(graph, state, formats, leaves)


def as_floats(
    graph: Graph, state: ModelState, paths: Collection[str], widens: bool = False
) -> tuple[Graph, ModelState]:
    """Store these weights as plain floats, under their adapters if they have any.

    Those that were quantized are frozen and, if it `widens`, at least float32.
    """
    graph, state = merge_norms(graph, state, paths)
    leaves, formats = all_leaves(state), dict(graph.formats)
    for path, format in graph.formats.items():
        base = base_format(format)
        if isinstance(base, Quantized) and path in leaves and path in paths:
            parts = _take_weight(leaves, path, base)
            parts |= {end: wide(parts[end]) for end in base.suffixes if widens}
            leaves[path] = "frozen", dense_weight(base, parts)
            formats[path] = with_base(format, PLAIN)
    return _rebuilt(graph, state, formats, leaves)


def merge_adapters(graph: Graph, state: ModelState) -> tuple[Graph, ModelState]:
    """Add each LoRA adapter to its weight, if that is plain. The sum is at least float32."""
    leaves, formats = all_leaves(state), dict(graph.formats)
    for path, format in graph.formats.items():
        if base_format(format) == PLAIN and path + DOWN in leaves:
            parts = jax.tree.map(wide, _take_weight(leaves, path, format))
            with jax.default_matmul_precision("highest"):
                leaves[path] = leaves[path][0], dense_weight(format, parts)
            formats[path] = PLAIN
    return _rebuilt(graph, state, formats, leaves)


@jax.jit
def _folded(kernel: Array, bias: Array, affine: Affine) -> tuple[Array, Array]:
    scaled = wide(kernel) * jnp.broadcast_to(affine.gain, kernel.shape)
    shifted = (wide(bias) - affine.center) * affine.gain + affine.shift
    return scaled.astype(kernel.dtype), shifted.astype(kernel.dtype)


def fold_affines(graph: Graph, state: ModelState) -> tuple[Graph, ModelState]:
    """Put each affine layer into the linear one before it, where nothing else uses their weights."""
    leaves = all_leaves(state)
    views = [*graph.formats, *graph.ties, *(tie.target for tie in graph.ties.values())]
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

    return Graph(copy_model(graph, edit)), from_leaves(leaves, state.frozen_buffers)
