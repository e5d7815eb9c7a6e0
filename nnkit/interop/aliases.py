"""Operations in place: a write to a view changes its base, and so every other view of that."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from nnkit.interop.torch_api import FxNode, torch

_MAY_GIVE_SELF = ("contiguous", "to", "type_as")


def _storages(node: FxNode) -> set[Hashable]:
    value = node.meta.get("val")
    tensors = value if isinstance(value, tuple | list) else [value]
    storages = [x.untyped_storage() for x in tensors if torch.is_tensor(x)]
    return set(map(torch.multiprocessing.reductions.StorageWeakRef, storages))


def is_in_place(node: FxNode) -> bool:
    """Whether it changes values. `squeeze_` and the like only give a new view."""
    schema = getattr(node.target, "_schema", None)
    return bool(schema and schema.is_mutable and torch.Tag.inplace_view not in node.target.tags)


@dataclass
class Aliases:
    """The values of one graph, of which some share their memory."""

    values: dict[FxNode, Any]
    view: Callable[[FxNode], object]  # computes a view from its base's value
    unview: Callable[[FxNode], object]  # computes the base from a changed view's value
    _bases: dict[FxNode, FxNode] = field(default_factory=dict)
    _families: dict[FxNode, list[FxNode]] = field(default_factory=dict)

    def lineage(self, node: FxNode) -> list[FxNode]:
        """The node, its base, and so on to the one that owns the memory."""
        chain = [node]
        while chain[-1] in self._bases:
            chain.append(self._bases[chain[-1]])
        return chain

    def original(self, node: FxNode) -> FxNode:
        """The first node that stands for the same tensor, and not only for a view of its memory."""
        for link in self.lineage(node):
            if not is_in_place(link) and getattr(link.target, "_opname", "") not in _MAY_GIVE_SELF:
                break
        return link

    def note(self, node: FxNode) -> None:
        base = node.args[0] if node.args else None
        if node.target is torch.ops.aten.lift_fresh_copy.default:
            return  # a copy, though its trace shares memory
        if isinstance(base, torch.fx.Node) and _storages(node) & _storages(base):
            self._bases[node] = base
            self._families.setdefault(self.lineage(node)[-1], []).append(node)

    def spread(self, written: FxNode) -> None:
        """Take the new value of an operation in place to all that shares its memory."""
        chain = self.lineage(written)
        for node in chain[:-1]:
            value = self.values[node] if is_in_place(node) else self.unview(node)
            self.values[self._bases[node]] = value
        for node in self._families.get(chain[-1], ()):
            if node not in chain:
                base = self._bases[node]
                self.values[node] = self.values[base] if is_in_place(node) else self.view(node)
