"""`save_pretrained`: a model as a folder that transformers and sentence-transformers load."""

import json
from collections.abc import Callable, Iterable

import numpy as np
import safetensors.numpy
from jax.typing import DTypeLike
from safetensors import SafetensorError

from nnkit.compiler.initialization import require_fit
from nnkit.compiler.programs import Program
from nnkit.compiler.state import ModelState, check_state, compute_dtype
from nnkit.errors import BadFileError, BadTypeError, BadValueError, NNKitError
from nnkit.functional.arrays import common_dtype
from nnkit.graph.graph import Graph
from nnkit.graph.nodes import Model
from nnkit.models.families.family import classifies
from nnkit.models.hub import folders
from nnkit.models.hub.folders import CONFIG, MODULES, WEIGHTS
from nnkit.models.hub.matching import Match, close, find_match
from nnkit.models.hub.pretrained import ModelClass
from nnkit.models.hub.repository import JsonObject, Repository
from nnkit.models.hub.sentence_transformers import embedding_model, read_embedder, read_modules
from nnkit.paths import StrPath, location

Files = dict[str, bytes]

# The keys of a config that describe its head.
_HEAD_KEYS = """
    id2label label2id num_labels _num_labels problem_type sentence_transformers
    sbert_ce_default_activation_function
""".split()
# The poolings that a user's model is compared with, by sentence-transformers' names.
_POOLINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "mean_tokens": lambda hidden: hidden.mean(1),
    "cls_token": lambda hidden: hidden[:, 0],
    "lasttoken": lambda hidden: hidden[:, -1],
    "max_tokens": lambda hidden: hidden.max(1),
}
_FORWARD = {"method": "forward", "method_output_name": "last_hidden_state"}
# What sentence-transformers assumes of a tokenizer with a chat template, where it has no files.
_CHAT_SETTINGS = {
    "modality_config": {"text": _FORWARD, "message": _FORWARD},
    "module_output_name": "token_embeddings",
}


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
    target = location(folder)
    repository = Repository(like, revision, subfolder)
    config = repository.json(CONFIG)
    original = ModelClass.of(repository.name, config)
    require_fit(Program(Graph(model)), check_state(state), None, "The state")
    match = find_match(original, model, state)
    keeps_head = match.model_class.name == original.name and match.classes in (
        None,
        original.classes,
    )

    tensors = _tensors(match, compute_dtype(state) or np.float32)
    config = _config(config, match, keeps_head, labels)
    # transformers rounds every tensor to this dtype, so a narrower one would undo a fine-tuning.
    config["dtype"] = common_dtype([tensor.dtype for tensor in tensors.values()]).name
    original.family.complete(config, tensors)

    files = _preprocessing_files(repository, match)
    # The sentence-transformers files also fit a bare encoder, unless they are a reranker's.
    is_bare = not match.model_class.architecture.tensors
    keeps_modules = keeps_head or (is_bare and not classifies(original.name))
    if match.mismatches:
        files |= _embedding_files(repository, original, match, keeps_modules, files)
    elif keeps_modules:
        files |= _sentence_files(repository)

    with folders.replacing(target) as draft:
        (draft / CONFIG).write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")
        for name, content in files.items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).write_bytes(content)
        try:
            safetensors.numpy.save_file(tensors, draft / WEIGHTS, {"format": "pt"})
        except SafetensorError as error:
            raise OSError(str(error)) from error


def _tensors(match: Match, dtype: DTypeLike) -> dict[str, np.ndarray]:
    """The weights by transformers' names and in its layout."""
    leaves = match.reference_leaves
    body, head = match.model_class.links(leaves)
    tensors = {}
    for prefix, links in [(match.model_class.architecture.prefix, body), ("", head)]:
        for link in links:
            values = link.conversion.save(*(np.asarray(leaves[path]) for path in link.leaves))
            for name, value in zip(link.tensors, values, strict=True):
                tensors[prefix + name] = np.asarray(_narrowed(value, dtype), order="C")
    return tensors


def _narrowed(value: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """A tensor in the model's dtype, if that holds it exactly."""
    if value.dtype.itemsize <= np.dtype(dtype).itemsize:
        return value
    with np.errstate(over="ignore"):
        narrow = value.astype(dtype)
    return narrow if np.array_equal(narrow, value) else value


def _config(
    original: JsonObject, match: Match, keeps_head: bool, labels: Iterable[str] | None
) -> JsonObject:
    outdated = ["torch_dtype", "auto_map", *([] if keeps_head else _HEAD_KEYS)]
    config = {key: value for key, value in original.items() if key not in outdated}
    config["architectures"] = [match.model_class.name]
    if labels is None and match.classes is not None and not keeps_head:
        labels = [f"LABEL_{index}" for index in range(match.classes)]
    if labels is not None:
        names = _label_names(labels, match.classes)
        config["id2label"] = {str(index): name for index, name in enumerate(names)}
        config["label2id"] = {name: index for index, name in enumerate(names)}
    return config


def _label_names(labels: Iterable[str], classes: int | None) -> list[str]:
    if isinstance(labels, str | set | frozenset | dict) or not isinstance(labels, Iterable):
        raise BadTypeError(f"labels must list the classes' names in their order, got {labels!r}.")
    names = [str(label) for label in labels]
    if len(set(names)) != len(names) or len(names) != classes:
        raise BadValueError(
            f"The model has {classes or 'no'} classes, and labels must name each once; got {names}."
        )
    return names


def _preprocessing_files(repository: Repository, match: Match) -> Files:
    """The tokenizer and the preprocessor of `like` and, for a language model, how it generates."""
    inputs = Graph(match.reference).inputs
    needed = [folders.TOKENIZER_CONFIG, "tokenizer.json"] if "ids" in inputs else []
    if "images" in inputs or ("source" in inputs and "source_mask" not in inputs):
        needed.append("preprocessor_config.json")
    names = repository.matching(folders.PREPROCESSING_FILES, needed=needed)
    is_language_model = match.model_class.architecture.head == "vocabulary"
    if is_language_model and repository.has(folders.GENERATION_CONFIG):
        names.append(folders.GENERATION_CONFIG)
    return {name: repository.read(name) for name in names}


def _sentence_files(repository: Repository) -> Files:
    """The sentence-transformers settings and modules of `like`, as they are."""
    names = repository.matching(folders.SENTENCE_FILES, needed=[MODULES])
    subfolders = [path.name for _, path in read_modules(repository)]
    if any(subfolders[:1]) or ".." in subfolders:
        raise BadFileError(
            f"{MODULES} of {repository.name} takes its encoder from another folder, "
            "which would keep the old weights. Give that folder as subfolder=."
        )
    for subfolder in filter(None, subfolders):
        patterns = [f"{subfolder}/{name}" for name in (CONFIG, WEIGHTS, "*")]
        needed = patterns[:1] if subfolder.endswith(("Pooling", "Dense")) else []
        names += repository.matching(patterns, needed=needed)
    return {name: repository.read(name) for name in names}


def _embedding_files(
    repository: Repository, original: ModelClass, match: Match, keeps_modules: bool, others: Files
) -> Files:
    """The sentence-transformers files for a model that pools its encoder's output.

    They are those of `like` if these give the model's embeddings, and else new ones.
    """
    files = _sentence_files(repository) if keeps_modules else {}
    modules = read_modules(repository) if files else []
    # Without modules, the name of a causal model's class picks the pooling, and that name changes.
    keeps_pooling = keeps_modules and (modules or not original.name.endswith("CausalLM"))
    if keeps_pooling and _pools_alike(repository, original, match):
        for subfolder in (str(path) for kind, path in modules if kind == "Dense"):
            files.pop(f"{subfolder}/pytorch_model.bin", None)
            files[f"{subfolder}/{WEIGHTS}"] = _dense_weights(match, subfolder.lower())
        return files
    files = {name: content for name, content in files.items() if "/" not in name}
    tokenizer_config = repository.optional_json(folders.TOKENIZER_CONFIG)
    if not modules and ("chat_template.jinja" in others or tokenizer_config.get("chat_template")):
        files["sentence_bert_config.json"] = _json(_CHAT_SETTINGS)
    return files | _new_modules(match)


def _pools_alike(repository: Repository, original: ModelClass, match: Match) -> bool:
    """Whether the modules of `like`, with the model's weights, give the model's embeddings."""
    assert isinstance(match.reference, dict)
    try:
        config = read_embedder(repository, original.name)
        embedder = embedding_model(config, match.reference)
    except BadFileError:  # modules that nnkit does not implement
        return False
    if embedder == match.model:
        return True
    try:
        expected = match.outputs(embedder, match.model_leaves | match.reference_leaves)
    except (NNKitError, KeyError):  # the modules have weights that the model lacks
        return False
    return close(match.outputs(match.model, match.model_leaves), expected)


def _dense_weights(match: Match, layer: str) -> bytes:
    tensors = {"linear.weight": np.asarray(match.model_leaves[f"{layer}/kernel"].T, order="C")}
    if f"{layer}/bias" in match.model_leaves:
        tensors["linear.bias"] = np.asarray(match.model_leaves[f"{layer}/bias"])
    return safetensors.numpy.save(tensors, {"format": "pt"})


def _new_modules(match: Match) -> Files:
    """The modules for the pooling that the model turns out to have."""
    vectors = match.outputs(match.model, match.model_leaves)
    hidden = match.outputs(match.reference, match.reference_leaves)["hidden"]
    for mode, pool in _POOLINGS.items():
        pooled = pool(hidden)
        unit = pooled / np.linalg.norm(pooled, axis=-1, keepdims=True)
        if close(vectors, pooled) or close(vectors, unit):
            kinds = ["Transformer", "Pooling", *([] if close(vectors, pooled) else ["Normalize"])]
            modules = [
                {"idx": index, "name": str(index), "path": f"{index}_{kind}" if index else ""}
                | {"type": f"sentence_transformers.models.{kind}"}
                for index, kind in enumerate(kinds)
            ]
            flags = {f"pooling_mode_{other}": other == mode for other in _POOLINGS}
            pooling = flags | {"word_embedding_dimension": hidden.shape[-1]}
            return {MODULES: _json(modules), f"1_Pooling/{CONFIG}": _json(pooling)}
    raise BadValueError(
        f"The model is none of transformers' architectures for the config of "
        f"{match.model_class.source}, nor its encoder with a pooling of sentence-transformers:\n"
        f"{match.mismatches}To save the encoder alone, give the model that from_pretrained gave, "
        "with this state. To keep the whole model, use nk.save."
    )


def _json(value: object) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()
