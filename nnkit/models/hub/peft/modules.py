"""The modules of a transformers model, as peft names them, and the layout of their adapters.

peft keeps an adapter as `A`, `(rank, inputs, *window)`, and `B`, `(outputs, rank, *ones)`, however
the module stores its own weight. A fused module has one adapter for what are several leaves here.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import numpy as np
from jax import Array

from nnkit.compiler.state import ModelState, all_leaves
from nnkit.graph.graph import Graph
from nnkit.models.families.links import OUTPUTS_LAST, Link, covering, inside
from nnkit.models.hub.pretrained import ModelClass, Tensors
from nnkit.models.hub.repository import Repository
from nnkit.storage.container import open_safetensors
from nnkit.weights.low_rank import base_format
from nnkit.weights.plain import dense_weight

Shapes = Mapping[str, tuple[int, ...]]

ROOT = "base_model.model."  # starts the name of every tensor in an adapter's file
HEAD = "head/kernel"  # the weight that may be tied to the table of tokens
LINEAR = (".lora_A.weight", ".lora_B.weight")  # end the names of an adapter's two tensors
EMBEDDING = (".lora_embedding_A", ".lora_embedding_B")
# Keys of the metadata of a file that nnkit wrote. Their values are JSON.
SAMPLES, LABELS = "nnkit.samples", "nnkit.labels"


class Factors(NamedTuple):
    """The adapter of one weight, which adds `alpha / rank * down @ up`."""

    down: np.ndarray
    up: np.ndarray
    alpha: float

    @property
    def rank(self) -> int:
        return len(self.up)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.down.shape[:-1], self.up.shape[-1])

    def transposed(self) -> "Factors":
        return Factors(self.up.T, self.down.T, self.alpha)

    @staticmethod
    def from_peft(a: np.ndarray, b: np.ndarray, alpha: float) -> "Factors":
        return Factors(OUTPUTS_LAST.load(a)[0], b.reshape(len(b), -1).T, alpha)

    def to_peft(self) -> tuple[np.ndarray, np.ndarray]:
        [a] = OUTPUTS_LAST.save(self.down)
        return a, self.up.T.reshape(-1, self.rank, *[1] * (a.ndim - 2))


def split(whole: Factors, count: int) -> list[Factors | None]:
    """The adapters of a fused module's parts. Each has all of `down`, unless `join` made them."""
    ups = np.split(whole.up, count, axis=-1)
    feeds = np.array([up.any(axis=-1) for up in ups])
    if count == 1 or (feeds.sum(axis=0) != 1).any():
        return [whole._replace(up=up) for up in ups]
    return [
        Factors(whole.down[..., own], up[own], whole.alpha * int(own.sum()) / whole.rank)
        if own.any()
        else None
        for up, own in zip(ups, feeds, strict=True)
    ]


def join(parts: Sequence[Factors | None]) -> Factors:
    """One adapter for a fused module. Its rank is the sum of its parts', unless they share `down`."""
    present = [part for part in parts if part is not None]
    first = present[0]
    scale = first.alpha / first.rank
    ups = [
        first.up[:0]
        if part is None
        else part.up * np.float32(part.alpha / part.rank / scale if scale else 1)
        for part in parts
    ]
    if all(part is not None and np.array_equal(part.down, first.down) for part in parts):
        return first._replace(up=np.hstack(ups))
    up = np.block([[a if a is b else np.zeros_like(a) for b in ups] for a in ups])
    down = np.concatenate([part.down for part in present], axis=-1)
    return Factors(down, up, first.alpha * len(up) / first.rank)


def base_weight(graph: Graph, leaves: Mapping[str, Array], path: str) -> Array:
    """A weight as floats, without its adapter."""
    if (tie := graph.ties.get(path)) is not None:
        target = base_weight(graph, leaves, tie.target)
        return target.T if tie.transpose else target
    if path not in graph.formats:
        return leaves[path]
    base = base_format(graph.formats[path])
    return dense_weight(base, {end: leaves[path + end] for end in ("", *base.suffixes)})


def weight_shapes(graph: Graph, state: ModelState) -> dict[str, tuple[int, ...]]:
    """The shape that each layer sees of its weights, whether they are quantized, adapted or tied."""
    leaves = {path: leaf for path, (_, leaf) in all_leaves(state).items()}
    shapes = {path: leaf.shape for path, leaf in leaves.items()}
    for path, format in graph.formats.items():
        base = base_format(format)
        parts = {end: leaves[path + end] for end in ("", *base.suffixes)}
        shapes[path] = dense_weight.eval_shape(base, parts).shape
        for end in format.suffixes:
            del shapes[path + end]
    for view, tie in graph.ties.items():
        shapes[view] = shapes[tie.target][:: -1 if tie.transpose else 1]
    return shapes


def module_of(link: Link) -> str:
    return link.tensors[0].rpartition(".")[0]


def is_weight(link: Link) -> bool:
    return link.tensors[0].endswith(".weight")


def module_links(
    model_class: ModelClass, shapes: Shapes, prefix: str, renamed: bool = True
) -> list[Link]:
    """A link for each module that computes with a leaf, so a tied leaf has several.

    The body's names start with `prefix`. Unless `renamed`, they are those of transformers 4.
    """
    family, architecture = model_class.family, model_class.architecture
    body = covering((renamed and family.modules) or family.tensors, shapes)
    sides = {link.tensors[0].partition(".")[0] for link in body}
    links = []
    for link in body:
        copies = [name for name, original in family.copies.items() if original == link.tensors[0]]
        users = [
            link._replace(tensors=(name,)) for name in copies if name.partition(".")[0] in sides
        ]
        links += inside(prefix.removesuffix("."), users or [link])
    # The head of a masked language model is a module that its checkpoints store only as copies.
    names = {HEAD if name.endswith("weight") else "head/bias": name for name in architecture.copies}
    for link in covering(architecture.tensors, shapes):
        links.append(link._replace(tensors=(names.get(link.leaves[0], link.tensors[0]),)))
    return links


@contextmanager
def stored_tensors(base: Repository, model_class: ModelClass) -> Iterator[Tensors]:
    """The tensors of a checkpoint, with those that are tied under one name."""
    family, architecture = model_class.family, model_class.architecture
    with ExitStack() as stack:
        shards = [stack.enter_context(open_safetensors(path)) for path in base.weight_files()]
        tensors = Tensors(shards, [other.prefix for other in family.architectures.values()])
        for copy, original in {**family.copies, **architecture.copies}.items():
            tensors.tie(copy, original)
        if architecture.tie is not None and family.ties(model_class.config):
            tensors.tie(*architecture.tie)
        yield tensors
