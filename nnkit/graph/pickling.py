"""What `pickle` needs help with: long chains of nodes, and JAX's functions."""

import pkgutil
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from nnkit.graph.naming import Wired
from nnkit.graph.traversal import postorder

Reduced = tuple[object, ...]


@dataclass(frozen=True, eq=False)
class _Link:
    """Stands for one node in a pickle, and comes out of it as that node."""

    node: Wired

    def __reduce__(self) -> Reduced:
        node = self.node
        sources = tuple(map(_link, node.sources))
        fields = (node.layer, sources, node.wiring, node.scope, node.slot, node.use, node.origin)
        return type(node), fields


def _link(node: Wired) -> _Link:
    """Always the same one, so that models in one pickle keep the nodes that they share."""
    return vars(node).setdefault("_link", _Link(node))


def _last(nodes: list[Wired]) -> Wired:
    return nodes[-1]


def reduced(root: Wired) -> Reduced:
    """A node as the list of all that it reaches. Sources go first, so that pickle never recurses."""
    return _last, ([_link(node) for node in postorder([root], lambda node: node.sources)],)


@dataclass(frozen=True)
class _Named:
    path: str

    def __reduce__(self) -> Reduced:
        return pkgutil.resolve_name, (self.path,)


def portable(option: object) -> object:
    """An option, or its name if it is one of JAX's functions, most of which do not pickle."""
    name = str(getattr(option, "__name__", ""))
    for module in (jnp, jax.nn):
        if callable(option) and vars(module).get(name) is option:
            return _Named(f"{module.__name__}:{name}")
    return option
