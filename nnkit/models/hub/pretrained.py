"""`from_pretrained`: a Hugging Face checkpoint as an ordinary model and state."""

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from nnkit import checks
from nnkit.compiler.initialization import drawer
from nnkit.compiler.keys import as_key
from nnkit.compiler.programs import Program
from nnkit.compiler.shapes import leaf_specs
from nnkit.compiler.state import ModelState, from_leaves
from nnkit.errors import BadFileError, BadValueError, listing
from nnkit.functional.arrays import is_floating, wide_dtype
from nnkit.graph.analysis import Graph
from nnkit.graph.nodes import Model
from nnkit.models.families import links
from nnkit.models.families.blocks import SMALL_NORMAL
from nnkit.models.families.family import Head, classifies
from nnkit.models.families.links import Link
from nnkit.models.hub.blueprint import Blueprint
from nnkit.models.hub.leaves import read_leaves
from nnkit.models.hub.repository import Repository
from nnkit.models.hub.tensors import Tensors
from nnkit.paths import StrPath
from nnkit.storage import tensor_files
from nnkit.weights.leaves import Spec

_POOLER = "pooler.dense.weight"


def from_pretrained(
    name_or_folder: StrPath,
    *,
    revision: str | None = None,
    dtype: DTypeLike = "float32",
    classes: int | None = None,
    head: str | None = None,
    fresh: bool = False,
    subfolder: StrPath | None = None,
) -> tuple[Model, ModelState]:
    """Load a checkpoint from a folder, or by name from the Hugging Face hub (the `hub` extra).

    The config decides the model, which is that of the builder named after its `model_type`. The
    weights must be safetensors. A key of the config that nnkit cannot follow raises.

    `classes` puts a fresh classifier on the body. `head` asks for another of the builder's heads,
    such as "tokens" with classes, or "answers", which starts fresh unless the checkpoint has it.
    Weights that it lacks of any other head, such as "vocabulary", start fresh only if `fresh`.
    """
    checks.flags(fresh=fresh)
    if classes is not None:
        checks.integer("classes", classes)
    repository = Repository(name_or_folder, revision, subfolder)
    return load(repository, dtype, classes=classes, head=head, fresh=fresh)


def load(
    repository: Repository,
    dtype: DTypeLike,
    *,
    classes: int | None = None,
    head: str | None = None,
    fresh: bool = False,
    bare: bool = False,
    config: Mapping[str, object] | None = None,
) -> tuple[Model, ModelState]:
    """`from_pretrained` of a repository. If `bare`, the checkpoint's head is left out.

    A `config` takes the place of its config.json.
    """
    if not is_floating(dtype := jnp.dtype(dtype)):
        raise BadValueError(f"dtype must be floating, got {dtype}. For int8, use models.quantize.")
    stored = Blueprint.of(repository, config)
    changes_head = classes is not None or head is not None
    wanted = stored.with_head(head, classes is not None) if changes_head else stored
    with ExitStack() as stack:
        shards = [stack.enter_context(tensor_files.opened(p)) for p in repository.weight_files()]
        tensors = Tensors(shards, [other.prefix for other in stored.family.architectures.values()])
        if bare or (not changes_head and _was_saved_bare(stored, tensors)):
            wanted = stored.bare()
        model = _model(wanted, tensors, classes)
        specs = _specs(wanted, model, dtype)
        if wanted.name != stored.name:
            _drop_other_head(stored, wanted, tensors)
        stored_links = _stored_links(
            wanted, tensors, specs, changes_head, classes is not None, fresh
        )
        _check_names(wanted, stored_links, tensors, lenient=wanted.name != stored.name)
        leaves = read_leaves(stored_links, tensors, specs)
    for path in specs.keys() - leaves.keys():
        leaves[path] = _fresh(path, specs[path])
    groups = {path: "buffers" if spec.is_buffer else "params" for path, spec in specs.items()}
    return model, from_leaves({path: (groups[path], leaves[path]) for path in specs}, ())


def _head_tensors(blueprint: Blueprint) -> dict[str, Link]:
    """The tensors that the head may have, each with its link."""
    tensors: dict[str, Link] = {}
    for module, module_links in blueprint.architecture.tensors.items():
        for link in links.inside(module, module_links):
            tensors |= dict.fromkeys(link.tensors, link)
    return tensors


def _was_saved_bare(stored: Blueprint, tensors: Tensors) -> bool:
    """sentence-transformers saves a body under the config of the language model that it was."""
    architecture = stored.architecture
    names = _head_tensors(stored)
    only_tied = architecture.tie is not None and len(architecture.tensors) == 1
    if architecture.head != "vocabulary" or tensors.had_prefix or only_tied:
        return False
    return not any(name in tensors for name in names)


def _model(blueprint: Blueprint, tensors: Tensors, classes: int | None) -> Model:
    _, config, family, name = blueprint
    architecture = blueprint.architecture
    for copy, original in {**family.copies, **architecture.copies}.items():
        if not tensors.merge(copy, original):
            raise BadFileError(
                f"The tensor {copy!r} differs from {original!r}, and nnkit keeps the two tied. "
                "Save the checkpoint with tied weights."
            )
    tie = architecture.tie
    tied = tie is not None and family.ties(config) and tensors.merge(*tie)
    if classes is None and classifies(name):
        classes = config.classes(family.classes)
    return blueprint.model(Head(architecture.head, classes, tied, pooler=_POOLER in tensors))


def _specs(blueprint: Blueprint, model: Model, dtype: DTypeLike) -> dict[str, Spec]:
    specs = leaf_specs(Program(Graph(model)))
    dtypes = {path: np.float32 if spec.is_buffer else dtype for path, spec in specs.items()}
    for link in blueprint.body_links({path: spec.shape for path, spec in specs.items()}):
        if link.conversion.widens:
            dtypes |= dict.fromkeys(link.leaves, wide_dtype(dtype))
    return {path: replace(spec, dtype=np.dtype(dtypes[path])) for path, spec in specs.items()}


def _drop_other_head(stored: Blueprint, wanted: Blueprint, tensors: Tensors) -> None:
    """Forget the stored head, apart from what the wanted one has under the same names."""
    tie = stored.architecture.tie
    if tie is not None and tie[1] not in tensors:
        tensors.merge(*tie)
    old, new = _head_tensors(stored), _head_tensors(wanted)
    tensors.drop(lambda name: name in old and old[name] != new.get(name))


def _stored_links(
    blueprint: Blueprint,
    tensors: Tensors,
    specs: dict[str, Spec],
    changes_head: bool,
    new_classes: bool,
    may_start_fresh: bool,
) -> list[Link]:
    """The links of the leaves that are read. The others start fresh."""
    shapes = {path: spec.shape for path, spec in specs.items()}
    head = blueprint.head_links(shapes)
    stored = []
    fresh = []
    for link in blueprint.body_links(shapes) + head:
        layer = link.leaves[0].rpartition("/")[0]
        absent = link.tensors[0] not in tensors
        if new_classes and layer == "classifier":
            tensors.drop(link.tensors.__contains__)
        elif absent and link.tensors[0] in blueprint.family.zeros:
            continue
        elif absent and changes_head and (link in head or layer == "pooler"):
            fresh.append(layer)
        else:
            stored.append(link)
    if fresh and not (may_start_fresh or new_classes or blueprint.architecture.head == "answers"):
        raise BadValueError(
            f"{blueprint.source} has no weights for {listing(dict.fromkeys(fresh))} of "
            f"head={blueprint.architecture.head!r}. Use a checkpoint that has this head, or pass "
            "fresh=True and train it."
        )
    return stored


def _check_names(
    blueprint: Blueprint, stored_links: Sequence[Link], tensors: Tensors, lenient: bool
) -> None:
    """If `lenient`, the head was changed, and may do without some of the stored body."""
    wanted: Collection[str] = {name for link in stored_links for name in link.tensors}
    missing = sorted(name for name in wanted if name not in tensors)
    unused = [n for n in tensors if n not in wanted and not re.fullmatch(blueprint.family.spare, n)]
    if lenient:
        parts = {name.partition(".")[0] for name in wanted}
        unused = [name for name in unused if name.partition(".")[0] in parts]
    if missing or unused:
        raise BadFileError(
            f"The weights of {blueprint.source} do not fit its config. "
            f"Missing tensors: {listing(missing)}. Unused tensors: {listing(unused)}."
        )


def _fresh(path: str, spec: Spec) -> Array:
    """A leaf of a new head. Small kernels leave the body's first gradients small."""
    init = SMALL_NORMAL if path.endswith("kernel") else spec.init
    value = drawer()(as_key(0), path, replace(spec, init=init, dtype=np.dtype(np.float32)), None)
    return value.astype(np.dtype(spec.dtype))
