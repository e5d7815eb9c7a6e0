"""The rows of a family's table of tensors: which tensors of a module make which leaf of a layer.

In a name, `{}` stands for a number, such as a block's. The numbers in a leaf's path and in its
tensors' names are the same, in the same order.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

Conversion = Callable[..., np.ndarray]


def unchanged(tensor: np.ndarray) -> np.ndarray:
    return tensor


def outputs_last(tensor: np.ndarray) -> np.ndarray:
    """PyTorch's `(outputs, inputs, *window)` as nnkit's `(*window, inputs, outputs)`."""
    return np.moveaxis(tensor, (0, 1), (-1, -2))


class Link(NamedTuple):
    tensors: tuple[str, ...]
    leaf: str
    convert: Conversion = unchanged  # takes the tensors, and gives the leaf


LinksByModule = Mapping[str, Sequence[Link]]


def table(layer: str) -> list[Link]:
    return [Link(("weight",), f"{layer}/table")]


def weights(
    start: str, kernel: Conversion = outputs_last, bias: Conversion = unchanged
) -> list[Link]:
    """A kernel and a bias, whose paths have that `start`."""
    return [Link(("weight",), f"{start}kernel", kernel), Link(("bias",), f"{start}bias", bias)]


def norm(layer: str) -> list[Link]:
    leaves = {"weight": "scale", "bias": "bias", "running_mean": "mean", "running_var": "var"}
    return [Link((tensor,), f"{layer}/{leaf}") for tensor, leaf in leaves.items()]


def inside(module: str, links: Sequence[Link]) -> list[Link]:
    """The same links, to the tensors of `module`."""
    moved = []
    for link in links:
        tensors = tuple(f"{module}.{tensor}" for tensor in link.tensors)
        moved.append(link._replace(tensors=tensors))
    return moved


def find(modules: LinksByModule, path: str) -> Link:
    """The link of one leaf, with its tensors' full names."""
    for module, links in modules.items():
        for link in links:
            if match := re.fullmatch(link.leaf.replace("{}", r"(\d+)"), path):
                return inside(module.format(*match.groups()), [link._replace(leaf=path)])[0]
    raise AssertionError(f"The family's table has no row for {path!r}.")
