"""`remat=`: putting the blocks of a finished model under `nk.remat`."""

from collections.abc import Sequence

from nnkit.errors import BadTypeError, BadValueError
from nnkit.graph.graph import Graph
from nnkit.graph.naming import matches, matching
from nnkit.graph.scopes import Construct, Scope, lineage
from nnkit.graph.surgery import copy_model

Remat = bool | str | Sequence[str]


def _blocks(graph: Graph) -> dict[Scope, str]:
    """The blocks, repeats and iterations of a graph, with their full names."""
    names: dict[Scope, str] = {}
    for step in graph.steps:
        prefix = ""
        for scope in lineage(step.node.scope):
            if scope.construct.is_named:
                names[scope] = f"{prefix}{graph.scope_names.get(scope, scope.name)}"
                prefix = f"{names[scope]}/"
    kinds = (Construct.BLOCK, Construct.REPEAT, Construct.ITERATION, Construct.BIDIRECTIONAL)
    return {scope: name for scope, name in names.items() if scope.construct in kinds}


def _is_iteration(scope: Scope, name: str) -> bool:
    """Blocks that differ, as in a model with windows in some, are numbered like iterations."""
    return scope.construct is Construct.ITERATION or name.rpartition("/")[2].isdecimal()


def checked_remat(graph: Graph, remat: object) -> bool | tuple[str, ...]:
    """The option in a form that can be a key. It raises if that would recompute nothing."""
    if isinstance(remat, bool):
        if remat and not any(_is_iteration(*block) for block in _blocks(graph).items()):
            raise BadValueError(
                "remat=True recomputes the iterations of nk.repeat, and this model has none. "
                "Give globs of the names of its nk.blocks."
            )
        return remat
    if not isinstance(remat, str | Sequence):
        raise BadTypeError(f"remat must be True, False or globs of blocks, got {remat!r}.")
    globs = (remat,) if isinstance(remat, str) else tuple(remat)
    matching(globs, list(_blocks(graph).values()), "block or repeat")
    return globs


def with_remat(graph: Graph, remat: bool | tuple[str, ...]) -> Graph:
    """A glob that matches a repeat stands for its iterations, and `*` for no block within them."""
    if not remat:
        return graph
    blocks = _blocks(graph)
    if remat is True:
        chosen = {scope for scope, name in blocks.items() if _is_iteration(scope, name)}
    else:
        chosen = {a for a, name in blocks.items() if any(matches(glob, name) for glob in remat)}
        iterations = {a for a in blocks if a.parent in chosen and _is_iteration(a, blocks[a])}
        chosen = (chosen - {scope.parent for scope in iterations}) | iterations
        chosen = {scope for scope in chosen if chosen.isdisjoint(lineage(scope.parent))}
    return Graph(copy_model(graph, recomputed=chosen))
