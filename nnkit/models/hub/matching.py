"""Finding which of transformers' classes a model is, even after surgery, LoRA or quantization.

Each class of the family is built as a reference. The model matches one if its weights fit, and
it is the same graph or gives the same outputs on a random example.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from nnkit import initializers
from nnkit.compiler.build import build
from nnkit.compiler.programs import Program
from nnkit.compiler.shapes import leaf_specs
from nnkit.compiler.state import ModelState, all_leaves
from nnkit.errors import BadValueError, NNKitError, listing
from nnkit.functional.arrays import common_dtype
from nnkit.graph.graph import Graph
from nnkit.graph.nodes import Model, Node
from nnkit.graph.surgery import copy_model, extract
from nnkit.graph.weights import LeafSpec
from nnkit.models.families.family import HeadSpec, classifies
from nnkit.models.hub.pretrained import ModelClass, as_state
from nnkit.weights.int4 import stored_int4
from nnkit.weights.quantized import STEP

FlatLeaves = dict[str, Array]  # by their paths
# Layer options that show only in a text longer than the example, so they are compared directly.
_LONG_RANGE_OPTIONS = {"window", "rope", "max_distance"}


class Match(NamedTuple):
    """A user's model beside the reference that the family builds for one of its classes."""

    model_class: ModelClass
    classes: int | None
    reference: Model
    reference_leaves: FlatLeaves  # the model's weights, under the reference's names
    model: Model  # with plain weights
    model_leaves: FlatLeaves
    # Set if only the model's encoder is the reference: why the whole is none of the classes.
    mismatches: str = ""

    def outputs(self, model: Model, leaves: FlatLeaves) -> Any:
        """A model's outputs in float32, on a random example of the reference's inputs."""
        state = as_state(leaf_specs(Program(Graph(model))), leaves)
        predict = build(model, precision="float32")[1]
        return jax.device_get(predict(state, _example(self.reference)))


def find_match(like: ModelClass, model: Model, state: ModelState) -> Match:
    """The class of `like`'s family that computes what the model does, or else its encoder."""
    graph = Graph(model)
    plain = copy_model(graph, formats={})
    leaves = _plain_leaves(graph, leaf_specs(Program(Graph(plain))), state)
    match = _search(like, dict.fromkeys([like.name, *like.family.architectures]), plain, leaves)
    if isinstance(match, Match):
        return match
    if (encoder := _text_encoder(like, plain)) is not None:
        body = _search(like, [like.bare().name], encoder, leaves)
        if isinstance(body, Match):
            return body._replace(model=plain, mismatches=match)
    raise BadValueError(
        f"The model is none of transformers' architectures for the config of {like.source}:\n"
        f"{match}Make a new head with from_pretrained(..., classes=), or keep this model with nk.save."
    )


def exact_match(
    like: ModelClass, model: Model, shapes: Mapping[str, tuple[int, ...]]
) -> tuple[ModelClass, int | None] | None:
    """The class with the model's own graph, if any, and its number of labels. It reads no weight."""
    plain = copy_model(graph := Graph(model), formats={})
    names = dict.fromkeys([like.name, *like.family.architectures])
    for candidate, classes, reference in _references(like, names, graph, shapes):
        if reference == plain:
            return candidate, classes
    return None


def _references(
    like: ModelClass, names: Iterable[str], graph: Graph, shapes: Mapping[str, tuple[int, ...]]
) -> Iterator[tuple[ModelClass, int | None, Model]]:
    """Each named class, with as many labels as the model would have, and its model."""
    kernels = [shape for path, shape in shapes.items() if path.endswith("kernel")]
    last = shapes.get("classifier/kernel") or (kernels[-1] if kernels else None)
    tied = "head/kernel" in graph.ties and like.family.ties(like.config)
    for name in names:
        candidate = like._replace(name=name)
        classes = last[-1] if last and classifies(name) else None
        head = HeadSpec(candidate.architecture.head, classes, tied, "pooler/kernel" in shapes)
        yield candidate, classes, candidate.build(head)


def _search(
    like: ModelClass, names: Iterable[str], model: Model, leaves: FlatLeaves
) -> Match | str:
    """The first of the named classes that the model is, or for each a line on why it is not."""
    graph = Graph(model)
    shapes = {path: leaf.shape for path, leaf in leaves.items()}
    reasons = ""
    for candidate, classes, reference in _references(like, names, graph, shapes):
        name = candidate.name
        renamed = _renamed(graph, leaves, leaf_specs(Program(Graph(reference))))
        if isinstance(renamed, str):
            reasons += f"  {name}: {renamed}\n"
            continue
        match = Match(candidate, classes, reference, renamed, model, leaves)
        if (difference := _difference(match)) is None:
            return match
        reasons += f"  {name}: {difference}\n"
    return reasons


def _plain_leaves(graph: Graph, specs: Mapping[str, LeafSpec], state: ModelState) -> FlatLeaves:
    """Each weight as one floating array: adapters merged, int8 expanded, norms worked out."""
    stored = {path: value for path, (_, value) in all_leaves(state).items()}

    def plain(path: str) -> Array:
        if path not in graph.formats:
            return stored[path]
        spec = LeafSpec(specs[path].shape, initializers.zeros())
        with jax.default_matmul_precision("highest"):
            weight = graph.formats[path].load(
                spec, lambda end, _: stored[path + end], lambda *_: None
            )
            return weight.astype(common_dtype([a.dtype for a in jax.tree.leaves(weight)])).dense()

    # Surgery may have left a layer out of the model, such as a pooler, that transformers needs.
    pooler = {path: stored[path] for path in ("pooler/kernel", "pooler/bias") if path in stored}
    if (packed := stored_int4(stored, "pooler/kernel")) is not None:
        pooler["pooler/kernel"] = packed.dense()
    elif (steps := stored.get("pooler/kernel" + STEP)) is not None:
        kernel = pooler["pooler/kernel"].astype(steps.dtype) * steps
        pooler["pooler/kernel"] = kernel if steps.shape[0] == 1 else kernel.T
    return pooler | {path: plain(path) for path in specs}


def _renamed(graph: Graph, leaves: FlatLeaves, specs: Mapping[str, LeafSpec]) -> FlatLeaves | str:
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


def _example(model: Model) -> dict[str, np.ndarray]:
    """Two rows of random inputs."""
    random = np.random.default_rng(0)
    example = {}
    for name, spec in Program(Graph(model)).inputs.specs.items():
        if spec.optional or spec.shape is None:
            continue
        free = 4 if spec.uses.tables else 64
        shape = [2, *(size or free for size in spec.shape[1:])]
        count = min((table.traits.ids or 1 for table in spec.uses.tables), default=0)
        example[name] = random.integers(count, size=shape) if count else random.normal(size=shape)
    return example


def close(actual: np.ndarray, expected: np.ndarray) -> bool:
    """Whether two outputs differ by no more than rounding."""
    rounding = 1e-4 * np.abs(expected).max()
    return actual.shape == expected.shape and np.allclose(actual, expected, rtol=0, atol=rounding)


def _difference(match: Match) -> str | None:
    """Why the model, whose weights fit the reference, is not the reference."""
    if match.model == match.reference:
        return None
    steps = Graph(match.model).by_name
    for step in Graph(match.reference).steps:
        ours = steps[step.name].layer.options if step.name in steps else {}
        for option in ours.keys() & step.layer.options.keys() & _LONG_RANGE_OPTIONS:
            if ours[option] != (expected := step.layer.options[option]):
                return f"{step.name!r} has {option}={ours[option]!r}, and not {expected!r}"
    expected = jax.tree.leaves(match.outputs(match.reference, match.reference_leaves))
    try:
        actual = jax.tree.leaves(match.outputs(match.model, match.model_leaves))
    except NNKitError:
        return "its weights fit, but it takes other inputs"
    if all(any(close(a, b) for b in expected) for a in actual):
        return None
    return "its weights fit, but it computes other outputs"


def _text_encoder(like: ModelClass, model: Model) -> Model | None:
    """The part of a model with one output that gives its hidden states, if the family reads text."""
    head = like.bare().architecture.head
    reference = like.bare().build(HeadSpec(head)) if head in ("tokens", "pooled") else None
    if not isinstance(model, Node) or not isinstance(reference, dict):
        return None
    hidden = Graph(reference["hidden"])
    name = hidden.steps[-1].name
    return extract(model, name) if "ids" in hidden.inputs and name in Graph(model).by_name else None
