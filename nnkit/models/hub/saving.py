"""`save_pretrained`: a model as a folder that transformers loads."""

import json
from collections.abc import Iterable

import numpy as np
import safetensors.numpy
from jax.typing import DTypeLike
from safetensors import SafetensorError

from nnkit.compiler.initialization import require_fit
from nnkit.compiler.programs import Program
from nnkit.compiler.state import ModelState, check_state, compute_dtype
from nnkit.errors import BadTypeError, BadValueError
from nnkit.functional.arrays import common_dtype
from nnkit.graph.analysis import Graph
from nnkit.graph.nodes import Model
from nnkit.models.families.family import classifies
from nnkit.models.hub import layout
from nnkit.models.hub.blueprint import Blueprint
from nnkit.models.hub.folders import replacing
from nnkit.models.hub.matching import Match, matched
from nnkit.models.hub.repository import Repository
from nnkit.models.hub.sentence_files import Files, copied_files, embedding_files
from nnkit.paths import StrPath, local_path

_LABEL_KEYS = ("id2label", "label2id", "num_labels", "_num_labels", "problem_type")
_RERANKER_KEYS = ("sentence_transformers", "sbert_ce_default_activation_function")


def save_pretrained(
    folder: StrPath,
    model: Model,
    state: ModelState,
    *,
    like: StrPath,
    labels: Iterable[str] | None = None,
    revision: str | None = None,
    subfolder: StrPath | None = None,
) -> None:
    """Write a folder that transformers and `from_pretrained` load.

    The config and the tokenizer or preprocessor come from `like`, the checkpoint that the model
    began as, with its `revision` and `subfolder`. `labels` names a classifier's classes, which
    otherwise keep `like`'s names if there are as many. Adapters are merged, and int8 is expanded.
    A checkpoint that is in `folder` is replaced as a whole or, if the save fails, not at all.

    The model must be one of transformers' architectures, or an encoder with a pooling that
    sentence-transformers has. One that was changed by surgery is compared with those on a random
    example, and refused if it computes something else.
    """
    target = local_path(folder)
    repository = Repository(like, revision, subfolder)
    original = Blueprint.of(repository)
    require_fit(Program(Graph(model)), check_state(state), None, "The state")
    match = matched(original, model, state)
    tensors = _tensors(match, compute_dtype(state) or np.float32)
    config = _config(repository.json("config.json"), original, match, labels)
    # transformers rounds every tensor to this dtype, so a narrower one would undo a fine-tuning.
    config["dtype"] = common_dtype([tensor.dtype for tensor in tensors.values()]).name
    original.family.complete(config, tensors)
    companions = _companions(repository, original, match)
    with replacing(target) as draft:
        (draft / layout.CONFIG).write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")
        for name, content in companions.items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).write_bytes(content)
        try:
            safetensors.numpy.save_file(tensors, draft / layout.WEIGHTS, {"format": "pt"})
        except SafetensorError as error:
            raise OSError(str(error)) from error


def _keeps_head(original: Blueprint, match: Match) -> bool:
    classes = original.config.classes(original.family.classes)
    return match.blueprint.name == original.name and match.classes in (None, classes)


def _narrowed(value: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """A tensor in the model's dtype, if that holds it exactly."""
    if value.dtype.itemsize <= np.dtype(dtype).itemsize:
        return value
    with np.errstate(over="ignore"):
        narrow = value.astype(dtype)
    return narrow if np.array_equal(narrow, value) else value


def _tensors(match: Match, dtype: DTypeLike) -> dict[str, np.ndarray]:
    blueprint = match.blueprint
    shapes = {path: leaf.shape for path, leaf in match.leaves.items()}
    parts = [
        (blueprint.architecture.prefix, blueprint.body_links(shapes)),
        ("", blueprint.head_links(shapes)),
    ]
    tensors = {}
    for prefix, links in parts:
        for link in links:
            values = link.conversion.save(*(np.asarray(match.leaves[p]) for p in link.leaves))
            for name, value in zip(link.tensors, values, strict=True):
                tensors[prefix + name] = np.asarray(_narrowed(value, dtype), order="C")
    return tensors


def _config(
    values: dict[str, object], original: Blueprint, match: Match, labels: Iterable[str] | None
) -> dict[str, object]:
    same_head = _keeps_head(original, match)
    outdated = ["torch_dtype", "auto_map", *(() if same_head else _LABEL_KEYS + _RERANKER_KEYS)]
    config = {key: value for key, value in values.items() if key not in outdated}
    config["architectures"] = [match.blueprint.name]
    if labels is None and match.classes is not None and not same_head:
        labels = [f"LABEL_{index}" for index in range(match.classes)]
    if labels is not None:
        names = _names(labels, match.classes)
        config["id2label"] = {str(index): name for index, name in enumerate(names)}
        config["label2id"] = {name: index for index, name in enumerate(names)}
    return config


def _names(labels: Iterable[str], classes: int | None) -> list[str]:
    if isinstance(labels, str | set | frozenset | dict) or not isinstance(labels, Iterable):
        raise BadTypeError(f"labels must list the classes' names in their order, got {labels!r}.")
    names = [str(label) for label in labels]
    if len(set(names)) != len(names) or len(names) != classes:
        raise BadValueError(
            f"The model has {classes or 'no'} classes, and labels must name each once; got {names}."
        )
    return names


def _companions(repository: Repository, original: Blueprint, match: Match) -> Files:
    """The files beside the config and the weights: those of `like` that still describe the model."""
    architecture = match.blueprint.architecture
    inputs = Graph(match.reference).inputs
    needed = [layout.TOKENIZER_CONFIG, "tokenizer.json"] if "ids" in inputs else []
    if "images" in inputs or ("source" in inputs and "source_mask" not in inputs):
        needed.append("preprocessor_config.json")
    names = repository.matching(layout.PREPROCESSING, needed=needed)
    if architecture.head == "vocabulary" and repository.has(layout.GENERATION):
        names.append(layout.GENERATION)
    files = {name: repository.read(name) for name in names}
    if match.mismatches:
        return files | embedding_files(repository, match, files, _keeps_modules(original, match))
    return files | copied_files(repository) if _keeps_modules(original, match) else files


def _keeps_modules(original: Blueprint, match: Match) -> bool:
    """Whether sentence-transformers' files stay, as for an encoder that was no reranker's."""
    is_body = not match.blueprint.architecture.tensors and not classifies(original.name)
    return is_body or _keeps_head(original, match)
