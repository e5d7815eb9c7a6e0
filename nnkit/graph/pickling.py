"""Help for `pickle`, which would recurse along a chain of nodes and cannot find JAX's functions."""

import operator
import pkgutil
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from nnkit.graph.naming import NodeLike
from nnkit.graph.traversal import postorder


@dataclass(frozen=True, eq=False)
class _NodeProxy:
    """Goes into a pickle in place of one node, and comes out of it as that node."""

    node: NodeLike

    def __reduce__(self) -> tuple[object, ...]:
        node = self.node
        sources = tuple(map(_proxy, node.sources))
        fields = (node.layer, sources, node.wiring, node.scope, node.slot, node.use, node.origin)
        return type(node), fields


def _proxy(node: NodeLike) -> _NodeProxy:
    """A node keeps one proxy, so that models in one pickle keep the nodes that they share."""
    return vars(node).setdefault("_proxy", _NodeProxy(node))


def reduced(root: NodeLike) -> tuple[object, ...]:
    """A node's `__reduce__`: the last item of a list of all its nodes, each after its sources."""
    nodes = postorder([root], lambda node: node.sources)
    return operator.getitem, (list(map(_proxy, nodes)), -1)


@dataclass(frozen=True)
class _ImportPath:
    path: str

    def __reduce__(self) -> tuple[object, ...]:
        return pkgutil.resolve_name, (self.path,)


def portable(option: object) -> object:
    """An option as it is to be pickled: one of JAX's functions goes by its import path."""
    name = str(getattr(option, "__name__", ""))
    for module in (jnp, jax.nn):
        if callable(option) and vars(module).get(name) is option:
            return _ImportPath(f"{module.__name__}:{name}")
    return option
