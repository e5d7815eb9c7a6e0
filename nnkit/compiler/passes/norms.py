"""Working out normalized weights once, where they will not change."""

from collections.abc import Collection

import jax

from nnkit.compiler.state import ModelState, all_leaves, from_leaves
from nnkit.graph.analysis import Graph
from nnkit.graph.copying import pinned
from nnkit.weights.norms import GAIN, VECTOR, WEIGHT, spectral_normed, weight_normed


def merge_norms(
    graph: Graph, state: ModelState, paths: Collection[str] | None = None
) -> tuple[Graph, ModelState]:
    """Store the result of each weight or spectral norm in its place: of all, or of `paths`."""
    leaves = all_leaves(state)
    forms = dict(graph.forms)
    for path, form in graph.forms.items():
        if form.norm and path in leaves and (paths is None or path in paths):
            group, kernel = leaves[path]
            if form.norm == WEIGHT:
                kernel = jax.jit(weight_normed)(kernel, leaves.pop(path + GAIN)[1])
            else:
                kernel, _ = jax.jit(spectral_normed)(kernel, leaves.pop(path + VECTOR)[1])
            leaves[path] = group, kernel
            forms[path] = form._replace(norm="")
    if forms == graph.forms:
        return graph, state
    return Graph(pinned(graph, forms=forms)), from_leaves(
        leaves, state.frozen_buffers, state._metadata
    )
