"""Which of transformers' architectures a model is, whatever was done to it since it was loaded."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from nnkit import initializers
from nnkit.compiler.build import build
from nnkit.compiler.programs import Program
from nnkit.compiler.shapes import leaf_specs
from nnkit.compiler.state import ModelState, all_leaves, from_leaves
from nnkit.errors import BadValueError, NNKitError, listing
from nnkit.graph.analysis import Graph
from nnkit.graph.copying import pinned
from nnkit.graph.nodes import Model
from nnkit.graph.surgery import extract
from nnkit.models.family import Head, classifies
from nnkit.models.hub.blueprint import Blueprint
from nnkit.weights.int8 import STEP
from nnkit.weights.leaves import Spec, assembled

Leaves = dict[str, Array]


class Match(NamedTuple):
    blueprint: Blueprint
    classes: int | None
    leaves: Leaves  # under the names of the family's builder


def _plain_leaves(graph: Graph, specs: Mapping[str, Spec], state: ModelState) -> Leaves:
    """Each weight as one floating array: adapters merged, int8 expanded, norms worked out."""
    stored = {path: value for path, (_, value) in all_leaves(state).items()}

    def plain(path: str) -> Array:
        if path not in graph.forms:
            return stored[path]
        spec = Spec(specs[path].shape, initializers.zeros())
        with jax.default_matmul_precision("highest"):
            return assembled(graph.forms[path], spec, lambda end, _: stored[path + end]).dense()

    # Surgery may have left a layer out of the model, such as a pooler, that transformers needs.
    retired = {path: stored[path] for path in ("pooler/kernel", "pooler/bias") if path in stored}
    if (steps := stored.get("pooler/kernel" + STEP)) is not None:
        kernel = retired["pooler/kernel"].astype(steps.dtype) * steps
        retired["pooler/kernel"] = kernel if steps.shape[0] == 1 else kernel.T
    return retired | {path: plain(path) for path in specs}


def _candidates(like: Blueprint, graph: Graph, leaves: Leaves) -> Iterator[tuple[Blueprint, Head]]:
    kernels = [leaf for path, leaf in leaves.items() if path.endswith("kernel")]
    for name in dict.fromkeys([like.name, *like.family.architectures]):
        blueprint = like._replace(name=name)
        classes = kernels[-1].shape[-1] if kernels and classifies(name) else None
        tied = "head/kernel" in graph.ties and like.family.ties(like.config)
        yield blueprint, Head(blueprint.architecture.head, classes, tied, "pooler/kernel" in leaves)


def _renamed(graph: Graph, leaves: Leaves, specs: Mapping[str, Spec]) -> Leaves | str:
    """The leaves under the names of `specs`, or why they do not fit.

    Layers that the user named are paired, in order, with those that are missing.
    """
    known = dict(leaves)
    for view, tie in graph.ties.items():
        if view in specs:
            known[view] = leaves[tie.target].T if tie.transpose else leaves[tie.target]
    missing = [path for path in specs if path not in known]
    extra = [p for p in leaves if p not in specs and p.rpartition("/")[0] in graph.owners]
    if [specs[path].shape for path in missing] == [leaves[path].shape for path in extra]:
        known |= {new: leaves[old] for new, old in zip(missing, extra, strict=True)}
    elif missing or extra:
        return f"it lacks {listing(missing)}, and has besides {listing(extra)}"
    for path, spec in specs.items():
        if known[path].shape != spec.shape:
            return f"{path!r} has the shape {known[path].shape}, and not {spec.shape}"
    return {path: known[path] for path in specs}


def _body(model: Model, reference: Model) -> Model:
    """For a bare reference, the model without what follows its hidden states, such as pooling."""
    if not isinstance(reference, dict) or "hidden" not in reference:
        return model
    name = Graph(reference["hidden"]).steps[-1].name
    return extract(model, name) if name in Graph(model).by_name else model


def _example(model: Model) -> dict[str, np.ndarray]:
    """Two rows of random inputs."""
    random = np.random.default_rng(0)
    example = {}
    for name, spec in Program(Graph(model)).inputs.specs.items():
        if spec.optional or spec.shape is None:
            continue
        free = 4 if spec.feeds.tables else 64
        shape = [2, *(size or free for size in spec.shape[1:])]
        count = min((table.traits.ids or 1 for table in spec.feeds.tables), default=0)
        example[name] = random.integers(count, size=shape) if count else random.normal(size=shape)
    return example


def _agree(model: Model, reference: Model, leaves: Leaves, renamed: Leaves) -> bool:
    """Whether each output of a model is one of the reference's, on a random example."""

    def outputs(model: Model, leaves: Leaves) -> list[np.ndarray]:
        specs = leaf_specs(Program(Graph(model)))
        state = {p: ("buffers" if s.is_buffer else "params", leaves[p]) for p, s in specs.items()}
        result = build(model)[1](from_leaves(state, ()), _example(reference))
        return [np.asarray(output, np.float32) for output in jax.tree.leaves(result)]

    def close(a: np.ndarray, b: np.ndarray) -> bool:
        return a.shape == b.shape and np.allclose(a, b, rtol=0, atol=rounding * np.abs(b).max())

    rounding = 1e-4 if all(leaf.dtype.itemsize >= 4 for leaf in leaves.values()) else 0.03
    expected = outputs(reference, renamed)
    try:
        return all(any(close(a, b) for b in expected) for a in outputs(model, leaves))
    except NNKitError:  # it takes other inputs
        return False


def matched(like: Blueprint, model: Model, state: ModelState) -> Match:
    """The architecture of `like`'s family that computes what the model does."""
    graph = Graph(model)
    plain = pinned(graph, forms={})
    leaves = _plain_leaves(graph, leaf_specs(Program(Graph(plain))), state)
    reasons = {}
    for blueprint, head in _candidates(like, graph, leaves):
        reference = blueprint.model(head)
        renamed = _renamed(graph, leaves, leaf_specs(Program(Graph(reference))))
        if isinstance(renamed, str):
            reasons[blueprint.name] = renamed
        elif plain == reference or _agree(_body(plain, reference), reference, leaves, renamed):
            return Match(blueprint, head.classes, renamed)
        else:
            reasons[blueprint.name] = "its weights fit, but it computes other outputs"
    raise BadValueError(
        f"The model is none of transformers' architectures for the config of {like.source}:\n"
        + "".join(f"  {name}: {reason}\n" for name, reason in reasons.items())
        + "Make a new head with from_pretrained(..., classes=), or keep this model with nk.save."
    )
