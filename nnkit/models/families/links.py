"""The mapping between a checkpoint's tensors and a model's leaves. It serves loading and saving.

A family's table gives the links of each of transformers' modules. In a name, `{}` stands for a
number, such as a block's: a leaf and its tensors have the same numbers in the same order. `*`
numbers tensors that are stacked along the leaf's first axis. A table may name leaves that a model
lacks, such as optional biases; `covering` picks the links that apply.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np


class Conversion(NamedTuple):
    """How the values of tensors become those of leaves, and back."""

    load: Callable[..., Sequence[np.ndarray]]  # takes the tensors, and gives the leaves
    save: Callable[..., Sequence[np.ndarray]]  # the other way
    computes: bool = False  # it does arithmetic, so values are cast after it and not before
    widens: bool = False  # the leaves are at least float32, as they would lose digits


UNCHANGED = Conversion(lambda *tensors: tensors, lambda *leaves: leaves)
# A kernel is `(outputs, inputs, *window)` in PyTorch, and `(*window, inputs, outputs)` in nnkit.
OUTPUTS_LAST = Conversion(
    lambda tensor: [np.moveaxis(tensor, (0, 1), (-1, -2))],
    lambda leaf: [np.moveaxis(leaf, (-1, -2), (0, 1))],
)


class Link(NamedTuple):
    """Tensors, and the leaves that hold the same weights. Most often there is one of each."""

    tensors: tuple[str, ...]
    leaves: tuple[str, ...]
    conversion: Conversion = UNCHANGED


LinksByModule = dict[str, list[Link]]


def single(tensor: str, leaf: str, conversion: Conversion = UNCHANGED) -> list[Link]:
    return [Link((tensor,), (leaf,), conversion)]


def embedding(layer: str, conversion: Conversion = UNCHANGED) -> list[Link]:
    return single("weight", f"{layer}/table", conversion)


def linear(prefix: str, kernel: Conversion = OUTPUTS_LAST) -> list[Link]:
    """A dense layer or a convolution, whose leaves are `prefix + "kernel"` and `prefix + "bias"`."""
    return single("weight", f"{prefix}kernel", kernel) + single("bias", f"{prefix}bias")


def fused(*prefixes: str, kernel: Conversion = OUTPUTS_LAST) -> list[Link]:
    """Several `linear` of one shape, which the checkpoint concatenates along their outputs."""

    def split(whole: Conversion) -> Conversion:
        return Conversion(
            lambda tensor: np.split(whole.load(tensor)[0], len(prefixes), axis=-1),
            lambda *leaves: whole.save(np.concatenate(leaves, axis=-1)),
        )

    return [
        Link(("weight",), tuple(f"{prefix}kernel" for prefix in prefixes), split(kernel)),
        Link(("bias",), tuple(f"{prefix}bias" for prefix in prefixes), split(UNCHANGED)),
    ]


def norm(layer: str) -> list[Link]:
    leaves = {"weight": "scale", "bias": "bias", "running_mean": "mean", "running_var": "var"}
    return [Link((tensor,), (f"{layer}/{leaf}",)) for tensor, leaf in leaves.items()]


def attention(modules: str, layer: str = "attention") -> list[Link]:
    """An attention layer. `modules` names its query, key, value and output projections."""
    pairs = zip(modules.split(), ("query", "key", "value", "output"), strict=True)
    return [link for module, part in pairs for link in inside(module, linear(f"{layer}/{part}_"))]


def inside(module: str, links: Sequence[Link]) -> list[Link]:
    """The same links, with `module` before the names of their tensors."""
    return [
        link._replace(tensors=tuple(f"{module}.{name}".lstrip(".") for name in link.tensors))
        for link in links
    ]


def within(module: str, scope: str, modules: LinksByModule) -> LinksByModule:
    """The same table, for tensors in `module` and leaves in `scope`."""

    def scoped(link: Link) -> Link:
        return link._replace(leaves=tuple(f"{scope}/{leaf}" for leaf in link.leaves))

    return {
        f"{module}.{name}".lstrip("."): list(map(scoped, links)) for name, links in modules.items()
    }


def blocks(module: str, block: LinksByModule) -> LinksByModule:
    """The table of one transformer block, for every block in the list `module`."""
    return within(f"{module}.{{}}", "blocks/{}", block)


def _numbered(link: Link, numbers: Sequence[str], count: int) -> Link:
    tensors = [tensor.format(*numbers) for tensor in link.tensors]
    if "*" in tensors[0]:
        tensors = [tensors[0].replace("*", str(index)) for index in range(count)]
    leaves = [leaf.format(*numbers) for leaf in link.leaves]
    return Link(tuple(tensors), tuple(leaves), link.conversion)


def covering(modules: LinksByModule, shapes: Mapping[str, tuple[int, ...]]) -> list[Link]:
    """The table's links for the leaves in `shapes`, with full names. For a leaf, a later row wins."""
    chosen = {}
    for module, links in modules.items():
        for link in inside(module, links):
            pattern = re.compile(link.leaves[0].replace("{}", r"(\d+)"))
            for path, shape in shapes.items():
                if match := pattern.fullmatch(path):
                    chosen[path] = _numbered(link, match.groups(), shape[0] if shape else 0)
    return list(chosen.values())


QKV = ("attention/query_", "attention/key_", "attention/value_")  # for `fused`
# The tables of the heads that most families name alike.
CLASSIFIER = {"classifier": linear("classifier/")}
POOLER = {"pooler.dense": linear("pooler/")}
ANSWERS = {"qa_outputs": linear("answers/")}
LM_HEAD = {"lm_head": linear("head/")}


def tanh_classifier(module: str) -> LinksByModule:
    return {f"{module}.dense": linear("summary/"), f"{module}.out_proj": linear("classifier/")}
