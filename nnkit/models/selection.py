"""Choosing the weights whose form is to change."""

from collections.abc import Sequence

import jax

from nnkit.compiler.state import ModelState, all_leaves, check_state
from nnkit.compiler.stores import Reader
from nnkit.graph.analysis import Graph
from nnkit.graph.naming import matches, matching

Where = str | Sequence[str]


def _declared(graph: Graph, state: ModelState) -> dict[str, int]:
    """The weights that can take any form, each with its number of axes: 2 for a stack of matrices."""
    Reader(graph, check_state(state)).check_layers()
    paths = {f"{step.owner}/{leaf}" for step in graph.steps for leaf in step.traits.matrices}
    stacked = {step.owner for step in graph.steps if step.traits.stacked}
    return {
        path: leaf.ndim - (path.rpartition("/")[0] in stacked)
        for path, (_, leaf) in all_leaves(state).items()
        if path in paths
    }


def _names(paths: Sequence[str]) -> list[str]:
    return [*dict.fromkeys(path.rpartition("/")[0] for path in paths), *paths]


def _matched(paths: Sequence[str], where: Where, noun: str) -> list[str]:
    """The paths that a glob matches, themselves or by their layer's name."""
    matched = matching(jax.tree.leaves([where]), _names(paths), noun)
    return [path for path in paths if matched & {path, path.rpartition("/")[0]}]


def matrices(graph: Graph, state: ModelState, where: Where) -> list[str]:
    paths = [path for path, axes in _declared(graph, state).items() if axes == 2]
    return _matched(paths, where, "dense, attention, swiglu, moe or embedding layer")


def kernels(graph: Graph, state: ModelState, where: Where) -> list[str]:
    """Matrices and the kernels of convolutions."""
    noun = "dense, attention, swiglu, moe, embedding or convolution layer"
    return _matched(list(_declared(graph, state)), where, noun)


def matrices_or_kernels(graph: Graph, state: ModelState, where: Where) -> list[str]:
    """For each glob, the matrices that it matches or, if there are none, the convolutions."""
    axes = _declared(graph, state)
    kernels(graph, state, where)  # refuses a glob that matches nothing
    chosen: set[str] = set()
    for glob in jax.tree.leaves([where]):
        hits = [path for path in axes if any(matches(glob, name) for name in _names([path]))]
        chosen.update([path for path in hits if axes[path] == 2] or hits)
    return [path for path in axes if path in chosen]
