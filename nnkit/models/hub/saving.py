"""`save_pretrained`: a model as a folder that transformers, sentence-transformers or peft loads."""

import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np
import safetensors.numpy
from jax.typing import DTypeLike
from safetensors import SafetensorError

from nnkit import checks
from nnkit.compiler.initialization import require_fit
from nnkit.compiler.programs import Program
from nnkit.compiler.state import ModelState, check_state, compute_dtype
from nnkit.errors import BadFileError, BadTypeError, BadValueError, NNKitError
from nnkit.functional.arrays import common_dtype
from nnkit.graph.graph import Graph
from nnkit.graph.nodes import Model
from nnkit.models.families.family import classifies
from nnkit.models.hub import folders
from nnkit.models.hub.folders import CONFIG, MODULES, TOKENIZER, WEIGHTS
from nnkit.models.hub.matching import Match, close, find_match
from nnkit.models.hub.peft.loading import Adapter, base_of
from nnkit.models.hub.peft.modules import LABELS
from nnkit.models.hub.peft.saving import AdapterFiles, adapter_files
from nnkit.models.hub.pretrained import ModelClass
from nnkit.models.hub.repository import JsonObject, Repository
from nnkit.models.hub.sentence_transformers import embedding_model, read_embedder, read_modules
from nnkit.models.vocabulary import token_embeddings
from nnkit.paths import StrPath, location
from nnkit.urls import Url

Files = dict[str, bytes]

_TOKENIZER_FILES = folders.TOKENIZER_FILES + folders.VOCABULARY_FILES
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
    merge: bool = True,
    labels: Iterable[str] | None = None,
    revision: str | None = None,
    subfolder: StrPath | None = None,
) -> None:
    """Write a folder that transformers and `from_pretrained` load.

    The config and the tokenizer or preprocessor come from `like`, the checkpoint that the model
    began as, with its `revision` and `subfolder`. `labels` names a classifier's classes, which
    otherwise keep `like`'s names if there are as many. Adapters are merged, and int8 is expanded.
    A checkpoint that is in `folder` is replaced as a whole or, if the save fails, not at all.

    With `merge=False` the folder is an adapter for `like`, which peft loads. It holds the LoRA
    adapters, a new head, and whatever else is trainable. The other weights must be those of `like`,
    which may be quantized or in half precision. If `like` is an adapter, its base is meant.

    The model must be one of transformers' architectures, or an encoder with a pooling that
    sentence-transformers has. One that was changed by surgery is compared with those on a random
    example, and refused if it computes something else.
    """
    checks.flags(merge=merge)
    target = location(folder)
    source = Repository(like, revision, subfolder)
    repository = base_of(source) if source.is_adapter else source
    config = _with_vocabulary_size(repository.json(CONFIG), Graph(model))
    original = ModelClass.of(repository.name, config)
    require_fit(Program(Graph(model)), check_state(state), None, "The state")
    if labels is None and source.is_adapter:
        labels = Adapter.read(source).labels
    if not merge:
        _save_adapter(target, adapter_files(repository, original, model, state), labels)
        return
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
    if source.is_adapter and source.has(TOKENIZER):
        files = _with_tokenizer(
            files, {n: source.read(n) for n in source.matching(_TOKENIZER_FILES)}
        )
    if tokenizer := _extended_tokenizer(target, files):
        files = _with_tokenizer(files, tokenizer)
    # The sentence-transformers files also fit a bare encoder, unless they are a reranker's.
    is_bare = not match.model_class.architecture.tensors
    keeps_modules = keeps_head or (is_bare and not classifies(original.name))
    if match.mismatches:
        files |= _embedding_files(repository, original, match, keeps_modules, files)
    elif keeps_modules:
        files |= _sentence_files(repository)

    _write(target, {CONFIG: _json(config, sort_keys=True)} | files, WEIGHTS, tensors, {})


def _write(
    target: Path | Url,
    files: Files,
    weights: str,
    tensors: dict[str, np.ndarray],
    metadata: dict[str, str],
) -> None:
    with folders.replacing(target) as draft:
        for name, content in files.items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).write_bytes(content)
        try:
            safetensors.numpy.save_file(tensors, draft / weights, {"format": "pt"} | metadata)
        except SafetensorError as error:
            raise OSError(str(error)) from error


def _save_adapter(target: Path | Url, adapter: AdapterFiles, labels: Iterable[str] | None) -> None:
    if isinstance(target, Path) and (folders.readable(target) / CONFIG).exists():
        raise BadValueError(
            f"{target} holds a whole model, which an adapter would replace. Save to another folder."
        )
    metadata = dict(adapter.metadata)
    if labels is not None:
        metadata[LABELS] = json.dumps(_label_names(labels, adapter.classes))
    files = {folders.ADAPTER_CONFIG: _json(adapter.config, sort_keys=True)}
    _write(target, files, folders.ADAPTER_WEIGHTS, adapter.tensors, metadata)


def _with_vocabulary_size(config: JsonObject, graph: Graph) -> JsonObject:
    """The config with as many tokens as the model has, which `resize_vocabulary` may have changed."""
    if len(sizes := list(token_embeddings(graph).values())) != 1:
        return config
    size = {"vocab_size": sizes[0]}
    if config.get("model_type") != "clip":
        return config | size
    sections = [key for key in ("text_config", "text_config_dict") if config.get(key)]
    return config | {key: config.get(key, {}) | size for key in sections or ["text_config"]}


def _with_tokenizer(files: Files, tokenizer: Files) -> Files:
    """The files, with those of another tokenizer in place of their own."""
    others = [name for name in files if not any(fnmatchcase(name, a) for a in _TOKENIZER_FILES)]
    return {name: files[name] for name in others} | tokenizer


def _extended_tokenizer(target: Path | Url, files: Files) -> Files:
    """The tokenizer that is in the folder already, if it is that of `files` with tokens added."""
    if not isinstance(target, Path):
        return {}
    with suppress(OSError, ValueError, LookupError, TypeError):
        own, theirs = json.loads((target / TOKENIZER).read_bytes()), json.loads(files[TOKENIZER])
        has_more = len(own["added_tokens"]) > len(theirs["added_tokens"])
        if has_more and own["model"]["vocab"] == theirs["model"]["vocab"]:
            paths = [path for pattern in _TOKENIZER_FILES for path in target.glob(pattern)]
            return {path.relative_to(target).as_posix(): path.read_bytes() for path in paths}
    return {}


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
    # An adapter may have untied the head. In T5 and BART, that key stands for more than this tie.
    family, architecture = match.model_class.family, match.model_class.architecture
    is_untied = architecture.tie is not None and not Graph(match.reference).ties
    if is_untied and family.ties(match.model_class.config) and not family.copies:
        config["tie_word_embeddings"] = False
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
    needed = [folders.TOKENIZER_CONFIG, TOKENIZER] if "ids" in inputs else []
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


def _json(value: object, sort_keys: bool = False) -> bytes:
    return (json.dumps(value, indent=2, sort_keys=sort_keys) + "\n").encode()
