"""The files with which sentence-transformers makes a saved encoder give a model's embeddings."""

import json
from collections.abc import Callable, Mapping
from pathlib import PurePosixPath

import numpy as np
import safetensors.numpy

from nnkit.compiler.state import ModelState, nested
from nnkit.errors import BadFileError, BadValueError, NNKitError
from nnkit.models.hub import layout
from nnkit.models.hub.checkpoint import Checkpoint
from nnkit.models.hub.matching import Match, close, outputs
from nnkit.models.hub.pooling import modules_of, with_pooling
from nnkit.models.hub.repository import Repository

Files = dict[str, bytes]

# Of hidden states without padding, under the flags of sentence-transformers' `Pooling`.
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


def copied_files(repository: Repository) -> Files:
    """A checkpoint's settings and modules, as they are."""
    names = repository.matching(layout.SENTENCE_SETTINGS, needed=[layout.MODULES])
    if layout.MODULES in names:
        try:
            modules = json.loads(repository.read(layout.MODULES))
            folders = [PurePosixPath(module["path"]).name for module in modules]
        except (ValueError, TypeError, KeyError) as error:
            raise BadFileError(
                f"{layout.MODULES} of {repository.name} is not a list of modules: {error!r}"
            ) from None
        if any(folders[:1]) or ".." in folders:
            raise BadFileError(
                f"{layout.MODULES} of {repository.name} takes its encoder from another folder, "
                "which would keep the old weights. Give that folder as subfolder=."
            )
        for folder in filter(None, folders):
            files = [f"{folder}/{name}" for name in (layout.CONFIG, layout.WEIGHTS, "*")]
            needed = files[:1] if folder.endswith(("Pooling", "Dense")) else []
            names += repository.matching(files, needed=needed)
    return {name: repository.read(name) for name in names}


def embedding_files(
    repository: Repository, match: Match, files: Mapping[str, bytes], keeps_modules: bool
) -> Files:
    """For a model that pools its encoder's output. `files` are the others that are saved."""
    checkpoint = Checkpoint(repository)
    copies = copied_files(repository) if keeps_modules else {}
    try:
        modules = modules_of(checkpoint) if copies else []
    except BadFileError:  # no library can run them
        return copies
    # Without modules, the name of a causal model's class picks the pooling, and that name changes.
    keeps_pooling = keeps_modules and (modules or not checkpoint.architecture.endswith("CausalLM"))
    if keeps_pooling and _pools_alike(checkpoint, match):
        for folder in (module.folder for module in modules if module.role == "Dense"):
            copies.pop(f"{folder}/pytorch_model.bin", None)
            copies[f"{folder}/{layout.WEIGHTS}"] = _dense_weights(match, folder.lower())
        return copies
    settings = {name: content for name, content in copies.items() if "/" not in name}
    has_template = "chat_template.jinja" in files or checkpoint.optional(
        layout.TOKENIZER_CONFIG
    ).get("chat_template")
    if not modules and has_template:
        settings["sentence_bert_config.json"] = _json(_CHAT_SETTINGS)
    return settings | _new_modules(match)


def _pools_alike(checkpoint: Checkpoint, match: Match) -> bool:
    """Whether the checkpoint's modules, with the model's weights, give the model's embeddings."""
    assert isinstance(match.reference, dict)
    state = ModelState(nested(match.model_leaves.items()))
    try:
        embedder, _ = with_pooling(checkpoint, match.reference, state)
    except BadFileError:  # modules that nnkit does not implement
        return False
    if embedder == match.model:
        return True
    try:
        expected = outputs(embedder, match.model_leaves | match.leaves, match.reference)
    except (NNKitError, KeyError):  # it has weights that the model lacks
        return False
    return close(outputs(match.model, match.model_leaves, match.reference), expected)


def _dense_weights(match: Match, layer: str) -> bytes:
    tensors = {"linear.weight": np.asarray(match.model_leaves[f"{layer}/kernel"].T, order="C")}
    if f"{layer}/bias" in match.model_leaves:
        tensors["linear.bias"] = np.asarray(match.model_leaves[f"{layer}/bias"])
    return safetensors.numpy.save(tensors, {"format": "pt"})


def _new_modules(match: Match) -> Files:
    """The modules for the pooling that the model turns out to have."""
    vectors = outputs(match.model, match.model_leaves, match.reference)
    hidden = outputs(match.reference, match.leaves, match.reference)["hidden"]
    for mode, pool in _POOLINGS.items():
        pooled = pool(hidden)
        unit = pooled / np.linalg.norm(pooled, axis=-1, keepdims=True)
        if close(vectors, pooled) or close(vectors, unit):
            roles = ["Transformer", "Pooling", *([] if close(vectors, pooled) else ["Normalize"])]
            modules = [
                {"idx": index, "name": str(index), "path": f"{index}_{role}" if index else ""}
                | {"type": f"sentence_transformers.models.{role}"}
                for index, role in enumerate(roles)
            ]
            flags = {f"pooling_mode_{other}": other == mode for other in _POOLINGS}
            pooling = flags | {"word_embedding_dimension": hidden.shape[-1]}
            return {layout.MODULES: _json(modules), f"1_Pooling/{layout.CONFIG}": _json(pooling)}
    raise BadValueError(
        f"The model is none of transformers' architectures for the config of "
        f"{match.blueprint.source}, nor its encoder with a pooling of sentence-transformers:\n"
        f"{match.mismatches}To save the encoder alone, give the model that from_pretrained gave, "
        "with this state. To keep the whole model, use nk.save."
    )


def _json(value: object) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()
