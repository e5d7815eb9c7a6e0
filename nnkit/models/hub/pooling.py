"""The modules of a sentence-transformers checkpoint, as layers after its encoder."""

import json
import re
from collections.abc import Callable
from pathlib import PurePosixPath
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import nnkit as nk
from nnkit.compiler.state import ModelState
from nnkit.errors import BadFileError, listing
from nnkit.functional.arrays import is_floating, wide
from nnkit.graph.analysis import Graph
from nnkit.layers.activations import Activation
from nnkit.models.families.blocks import EXACT_GELU
from nnkit.models.hub.checkpoint import Checkpoint, Json
from nnkit.models.hub.layout import MODULES
from nnkit.models.hub.sentence_config import (
    EMBEDDER,
    known_keys,
    refusal,
    sentence_config,
)
from nnkit.storage import tensor_files

# The older form of a pooling config, in the order in which the vectors are joined.
_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_POOLING_KEYS = (
    "pooling_mode",
    "include_prompt",
    "embedding_dimension",
    "word_embedding_dimension",
)
_SENTENCE = "sentence_embedding"
_ACTIVATIONS: dict[str, Activation | None] = {
    "Identity": None,
    "Tanh": "tanh",
    "ReLU": "relu",
    "GELU": EXACT_GELU,
    "Sigmoid": "sigmoid",
}


class Module(NamedTuple):
    role: str  # the name of sentence-transformers' class
    folder: str

    def file(self, name: str) -> str:
        return str(PurePosixPath(self.folder, name))


def _role(path: str) -> str:
    """A class of the checkpoint's own keeps its whole path, so it is none of the known ones."""
    return path.rpartition(".")[2] if path.startswith("sentence_transformers.") else path


def modules_of(checkpoint: Checkpoint) -> list[Module]:
    """Those that modules.json lists, or none."""
    if not checkpoint.has(MODULES):
        return []
    text = checkpoint.repository.read(MODULES)
    try:
        entries = json.loads(text)
        modules = [Module(_role(entry["type"]), entry["path"]) for entry in entries]
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise BadFileError(
            f"{MODULES} of {checkpoint.name} is not a list of modules: {error!r}"
        ) from None
    if modules and modules[0].folder not in ("", "."):
        raise refusal(checkpoint, f"a first module in the folder {modules[0].folder!r}")
    return modules


def _shares(mode: str, keep: Array) -> Array:
    """Each token's weight in the pooled vector."""
    places = jnp.broadcast_to(jnp.arange(1, keep.shape[1] + 1, dtype=keep.dtype), keep.shape)
    if mode == "mean_sqrt_len_tokens":
        return keep / jnp.sqrt(jnp.maximum(keep.sum(1, keepdims=True), 1))
    if mode == "weightedmean":
        return keep * places / jnp.maximum((keep * places).sum(1, keepdims=True), 1)
    if mode == "lasttoken":
        return keep * jax.nn.one_hot((keep * places).argmax(1), keep.shape[1], dtype=keep.dtype)
    return jax.nn.one_hot(keep.argmax(1), keep.shape[1], dtype=keep.dtype)


def _weighted_sum(mode: str) -> Callable[[Array, Array], Array]:
    def pool(hidden: Array, mask: Array) -> Array:
        values = wide(hidden)
        keep = jnp.broadcast_to(mask, hidden.shape[:2]).astype(values.dtype)
        return (values * _shares(mode, keep)[..., None]).sum(1).astype(hidden.dtype)

    return pool


def _after_prompt(mask: Array, length: Array) -> Array:
    return mask & (jnp.arange(mask.shape[1], dtype=length.dtype)[None] >= length[:, None])


def _pooled(mode: str, hidden: nk.Node, mask: nk.Node, from_start: bool) -> nk.Node:
    if mode == "mean":
        return nk.global_avg_pool()(hidden, mask=mask)
    if mode == "max":
        return nk.global_max_pool()(hidden, mask=mask)
    if mode == "cls" and from_start:
        return hidden[:, 0]
    everything = nk.constant(np.ones((1, 1), bool))
    return nk.fn(_weighted_sum(mode))(hidden, nk.fallback(mask, everything))


def _pooling(checkpoint: Checkpoint, config: Json, hidden: nk.Node, mask: nk.Node) -> nk.Node:
    config = known_keys(checkpoint, "the pooling's config", config, [*_POOLING_KEYS, *_FLAGS])
    flagged = [mode for flag, mode in _FLAGS.items() if config.get(flag)]
    modes = jax.tree.leaves(config.get("pooling_mode") or flagged or "mean")
    if unknown := [mode for mode in modes if mode not in _FLAGS.values()]:
        raise refusal(checkpoint, f"the pooling {listing(unknown)}")
    from_start = config.get("include_prompt", True)
    if not from_start:
        skipped = nk.input("prompt_length", (None,), "int32", optional=True)
        mask = nk.fallback(nk.fn(_after_prompt)(mask, skipped), mask)
    vectors = [_pooled(mode, hidden, mask, from_start) for mode in modes]
    return vectors[0] if len(vectors) == 1 else nk.concatenate(*vectors)


def _dense(
    checkpoint: Checkpoint, module: Module, x: nk.Node, state: ModelState
) -> tuple[nk.Node, ModelState]:
    config: Json = checkpoint.repository.json(module.file("config.json"))
    path = str(config.get("activation_function", "torch.nn.Tanh"))
    activation = path.rpartition(".")[2]
    if activation not in _ACTIVATIONS or not path.startswith("torch."):
        raise refusal(checkpoint, f"a dense module with the activation {path!r}")
    if config.get("use_residual"):
        raise refusal(checkpoint, "a dense module with a residual")
    name = module.folder.lower()
    file = checkpoint.repository.fetch(module.file("model.safetensors"))
    with tensor_files.opened(file) as tensors:
        leaves = {"kernel": tensors.tensor("linear.weight").T}
        if "linear.bias" in tensors.entries:
            leaves["bias"] = tensors.tensor("linear.bias")
    layer = nk.dense(
        leaves["kernel"].shape[1],
        activation=_ACTIVATIONS[activation],
        use_bias="bias" in leaves,
        name=name,
    )
    dtype = next(leaf.dtype for leaf in jax.tree.leaves(state) if is_floating(leaf.dtype))
    weights = {leaf: jnp.asarray(array.astype(dtype)) for leaf, array in leaves.items()}
    is_held = any(name in group for group in (state.params, state.frozen, state.buffers))
    return x >> layer, state if is_held else state | ModelState(params={name: weights})


def _transformer_output(
    checkpoint: Checkpoint, encoder: dict[str, nk.Node], path: tuple[str | int, ...]
) -> nk.Node | str:
    """The node, or the block's name, for a path into transformers' output."""
    match path:
        case ("last_hidden_state",):
            return encoder["hidden"]
        case ("pooler_output",) if "pooled" in encoder:
            return encoder["pooled"]
        case ("hidden_states", int(index)):
            names = Graph(encoder["hidden"]).by_name
            *_, last = filter(None, (re.match(r"(.*blocks)/(\d+)/", name) for name in names))
            depth = int(last[2]) + 1
            blocks = index if index >= 0 else depth + 1 + index
            if 0 < blocks <= depth:
                return encoder["hidden"] if blocks == depth else f"{last[1]}/{blocks - 1}"
    raise refusal(checkpoint, f"the method_output_name {listing(path)}")


def with_pooling(
    checkpoint: Checkpoint, encoder: dict[str, nk.Node], state: ModelState
) -> tuple[nk.Node, ModelState]:
    """The model from tokens to one vector for each text."""
    config = sentence_config(checkpoint, EMBEDDER)
    x, mask = nk.extract(encoder, (_transformer_output(checkpoint, encoder, config.output), "mask"))
    modules = modules_of(checkpoint)
    if not modules:  # sentence-transformers' choice for a checkpoint without its files
        is_causal = checkpoint.architecture.endswith("ForCausalLM")
        is_causal &= checkpoint.config.get("is_causal") is not False
        return _pooled("lasttoken" if is_causal else "mean", x, mask, from_start=True), state
    is_pooled = config.output == ("pooler_output",)
    if config.output_name != (_SENTENCE if is_pooled else "token_embeddings"):
        raise refusal(checkpoint, f"{listing(config.output)} as {config.output_name!r}")
    roles = [module.role for module in modules]
    first = ["Transformer"] if is_pooled else ["Transformer", "Pooling"]
    if roles[: len(first)] != first:
        raise refusal(checkpoint, f"the modules {listing(roles)}")
    if not is_pooled:
        x = _pooling(
            checkpoint, checkpoint.repository.json(modules[1].file("config.json")), x, mask
        )
    for module in modules[len(first) :]:
        file = module.file("config.json")  # which most modules without weights lack
        is_needed = module.role == "Dense" or checkpoint.repository.glob(file)
        options = checkpoint.optional(file) if is_needed else {}
        if {options.get("module_input_name"), options.get("module_output_name")} - {
            None,
            _SENTENCE,
        }:
            raise refusal(
                checkpoint, f"a {module.role} module that is not of the sentence's vector"
            )
        if module.role == "Normalize":
            x = x >> nk.l2_normalize()
        elif module.role == "Dense":
            x, state = _dense(checkpoint, module, x, state)
        elif module.role != "Dropout":
            raise refusal(checkpoint, f"the module {module.role!r}")
    return x, state
