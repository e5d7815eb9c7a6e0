"""`save_pretrained`: a model as a folder that transformers loads."""

import json
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from nnkit.compiler.initialization import require_fit
from nnkit.compiler.programs import Program
from nnkit.compiler.state import ModelState, check_state
from nnkit.errors import BadTypeError, BadValueError, MissingFileError, file_errors, warn
from nnkit.graph.analysis import Graph
from nnkit.graph.nodes import Model
from nnkit.models.hub.blueprint import Blueprint
from nnkit.models.hub.matching import Match, matched
from nnkit.models.hub.repository import Repository
from nnkit.paths import StrPath, local_path
from nnkit.storage.container import atomically

_PREPARATION = """
    tokenizer.json tokenizer_config.json special_tokens_map.json added_tokens.json vocab.txt
    vocab.json merges.txt spiece.model sentencepiece.bpe.model tokenizer.model normalizer.json
    chat_template.jinja preprocessor_config.json processor_config.json
""".split()
_SENTENCES = ["modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"]
_LABEL_KEYS = ("id2label", "label2id", "num_labels", "_num_labels", "problem_type")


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

    The model must be one of transformers' architectures. One that was changed by surgery is
    compared with it on a random example, and refused if it computes something else.
    """
    target = local_path(folder)
    repository = Repository(like, revision, subfolder)
    original = Blueprint.of(repository)
    require_fit(Program(Graph(model)), check_state(state), None, "The state")
    match = matched(original, model, state)
    tensors = _tensors(match)
    config = _config(repository.json("config.json"), original, match, labels)
    config["dtype"] = max(tensors.values(), key=np.size).dtype.name
    original.family.complete(config, tensors)
    companions = _companions(repository, match)
    with file_errors("write", target):
        for name in ["config.json", *companions]:
            (target / name).parent.mkdir(parents=True, exist_ok=True)
    with atomically(target / "model.safetensors") as draft:
        try:
            safetensors.numpy.save_file(tensors, draft, {"format": "pt"})
        except SafetensorError as error:
            raise OSError(str(error)) from error
    for name, source in companions.items():
        with atomically(target / name) as draft:
            shutil.copyfile(source, draft)
    with atomically(target / "config.json") as draft:
        draft.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")


def _tensors(match: Match) -> dict[str, np.ndarray]:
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
                tensors[prefix + name] = np.asarray(value, order="C")
    return tensors


def _config(
    values: dict[str, object], original: Blueprint, match: Match, labels: Iterable[str] | None
) -> dict[str, object]:
    same_head = match.blueprint.name == original.name
    if match.classes is not None:
        same_head &= match.classes == original.config.classes(original.family.classes)
    outdated = ["torch_dtype", *(() if same_head else _LABEL_KEYS)]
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


def _companions(repository: Repository, match: Match) -> dict[str, Path]:
    """Those of `like`'s other files that still describe the model."""
    architecture = match.blueprint.architecture
    files = _present(repository, _PREPARATION)
    if not files and repository.folder is None:
        warn(
            f"No tokenizer or preprocessor of {repository.name} could be fetched, so the folder "
            "has none. If it should, check the connection and save again."
        )
    if architecture.head == "vocabulary":
        return files | _present(repository, ["generation_config.json"])
    if architecture.tensors:
        return files
    files |= _present(repository, _SENTENCES)
    if "modules.json" in files:
        modules = json.loads(files["modules.json"].read_bytes())
        for name in {PurePosixPath(module["path"]).name for module in modules} - {"", ".."}:
            files |= _present(repository, [f"{name}/config.json", f"{name}/model.safetensors"])
    return files


def _present(repository: Repository, names: Iterable[str]) -> dict[str, Path]:
    files = {}
    for name in names:
        with suppress(MissingFileError):
            files[name] = repository.fetch(name)
    return files
