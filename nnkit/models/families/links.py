"""The rows of a family's table of tensors: which tensors of a module are which leaves of a layer.

In a name, `{}` stands for a number, such as a block's. The numbers in a leaf's path and in its
tensors' names are the same, in the same order. `*` counts along the first axis of the leaf.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

Arrays = Sequence[np.ndarray]


class Conversion(NamedTuple):
    load: Callable[..., Arrays]  # takes the tensors, and gives the leaves
    save: Callable[..., Arrays]  # the other way
    computes: bool = False  # it does more than move values, so they are rounded after it
    widens: bool = False  # the leaves are at least float32, as they would lose digits


UNCHANGED = Conversion(lambda *tensors: tensors, lambda *leaves: leaves)
# PyTorch has `(outputs, inputs, *window)`, and nnkit `(*window, inputs, outputs)`.
OUTPUTS_LAST = Conversion(
    lambda tensor: [np.moveaxis(tensor, (0, 1), (-1, -2))],
    lambda leaf: [np.moveaxis(leaf, (-1, -2), (0, 1))],
)


class Link(NamedTuple):
    tensors: tuple[str, ...]
    leaves: tuple[str, ...]
    conversion: Conversion = UNCHANGED


LinksByModule = Mapping[str, Sequence[Link]]


def single(tensor: str, leaf: str, conversion: Conversion = UNCHANGED) -> list[Link]:
    return [Link((tensor,), (leaf,), conversion)]


def table(layer: str, conversion: Conversion = UNCHANGED) -> list[Link]:
    return single("weight", f"{layer}/table", conversion)


def weights(start: str, kernel: Conversion = OUTPUTS_LAST) -> list[Link]:
    """A kernel and a bias, whose paths have that `start`."""
    return single("weight", f"{start}kernel", kernel) + single("bias", f"{start}bias")


def fused(*starts: str, kernel: Conversion = OUTPUTS_LAST) -> list[Link]:
    """`weights` of equal shapes, whose outputs one module holds side by side."""

    def parted(whole: Conversion) -> Conversion:
        return Conversion(
            lambda tensor: np.split(whole.load(tensor)[0], len(starts), axis=-1),
            lambda *leaves: whole.save(np.concatenate(leaves, axis=-1)),
        )

    return [
        Link(("weight",), tuple(f"{start}kernel" for start in starts), parted(kernel)),
        Link(("bias",), tuple(f"{start}bias" for start in starts), parted(UNCHANGED)),
    ]


def norm(layer: str) -> list[Link]:
    leaves = {"weight": "scale", "bias": "bias", "running_mean": "mean", "running_var": "var"}
    return [Link((tensor,), (f"{layer}/{leaf}",)) for tensor, leaf in leaves.items()]


def attention(layer: str, modules: str) -> list[Link]:
    """`modules` names the projections of the query, key, value and output, with spaces between."""
    links = []
    for module, part in zip(modules.split(), ("query", "key", "value", "output"), strict=True):
        links += inside(module, weights(f"{layer}/{part}_"))
    return links


def inside(module: str, links: Sequence[Link]) -> list[Link]:
    """The same links, to the tensors of `module`."""
    moved = []
    for link in links:
        tensors = tuple(f"{module}.{tensor}".lstrip(".") for tensor in link.tensors)
        moved.append(link._replace(tensors=tensors))
    return moved


def within(module: str, scope: str, modules: LinksByModule) -> dict[str, list[Link]]:
    """The same table, for tensors in `module` and leaves in `scope`."""

    def scoped(link: Link) -> Link:
        return link._replace(leaves=tuple(f"{scope}/{leaf}" for leaf in link.leaves))

    return {
        f"{module}.{name}".lstrip("."): list(map(scoped, links)) for name, links in modules.items()
    }


def _numbered(link: Link, numbers: Sequence[str], count: int) -> Link:
    tensors = [tensor.format(*numbers) for tensor in link.tensors]
    if "*" in tensors[0]:
        tensors = [tensors[0].replace("*", str(index)) for index in range(count)]
    leaves = [leaf.format(*numbers) for leaf in link.leaves]
    return Link(tuple(tensors), tuple(leaves), link.conversion)


def covering(modules: LinksByModule, shapes: Mapping[str, tuple[int, ...]]) -> list[Link]:
    """The links of those of the leaves that the table has, each once and with full names."""
    chosen = {}
    for module, links in modules.items():
        for link in inside(module, links):
            pattern = re.compile(link.leaves[0].replace("{}", r"(\d+)"))
            for path, shape in shapes.items():
                if match := pattern.fullmatch(path):
                    chosen[path] = _numbered(link, match.groups(), shape[0] if shape else 0)
    return list(chosen.values())
