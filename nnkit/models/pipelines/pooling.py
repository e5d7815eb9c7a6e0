"""The modules of a sentence-transformers checkpoint, as layers after its encoder."""

import json
from collections.abc import Callable
from pathlib import PurePosixPath
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import nnkit as nk
from nnkit.compiler.state import ModelState
from nnkit.errors import BadFileError, file_errors, listing
from nnkit.functional.arrays import is_floating, wide
from nnkit.layers.activations import Activation
from nnkit.models.blocks import EXACT_GELU
from nnkit.models.pipelines.checkpoint import Checkpoint, Json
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


def modules_of(checkpoint: Checkpoint) -> list[Module]:
    """Those that modules.json lists, or none."""
    if not checkpoint.has("modules.json"):
        return []
    path = checkpoint.repository.fetch("modules.json")
    with file_errors("read", path):
        text = path.read_bytes()
    try:
        entries = json.loads(text)
        return [Module(entry["type"].rpartition(".")[2], entry["path"]) for entry in entries]
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise BadFileError(f"{path} is not a list of modules: {error!r}") from None


def _shares(mode: str, keep: Array) -> Array:
    """Each token's weight in the pooled vector."""
    places = jnp.broadcast_to(jnp.arange(1, keep.shape[1] + 1, dtype=keep.dtype), keep.shape)
    if mode == "mean_sqrt_len_tokens":
        return keep / jnp.sqrt(jnp.maximum(keep.sum(1, keepdims=True), 1))
    if mode == "weightedmean":
        return keep * places / jnp.maximum((keep * places).sum(1, keepdims=True), 1)
    chosen = (keep * places if mode == "lasttoken" else keep).argmax(1)
    return jax.nn.one_hot(chosen, keep.shape[1], dtype=keep.dtype)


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
    flagged = [mode for flag, mode in _FLAGS.items() if config.get(flag)]
    modes = jax.tree.leaves(config.get("pooling_mode") or flagged or "mean")
    if unknown := [mode for mode in modes if mode not in _FLAGS.values()]:
        raise _refusal(checkpoint, f"the pooling {listing(unknown)}")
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
    activation = str(config.get("activation_function", "Tanh")).rpartition(".")[2]
    if activation not in _ACTIVATIONS:
        raise _refusal(checkpoint, f"a dense module with the activation {activation!r}")
    if config.get("use_residual"):
        raise _refusal(checkpoint, "a dense module with a residual")
    ends = {config.get("module_input_name"), config.get("module_output_name")}
    if ends - {None, "sentence_embedding"}:
        raise _refusal(checkpoint, "a dense module that is not of the sentence's vector")
    name = module.folder.lower()
    path = checkpoint.repository.fetch(module.file("model.safetensors"))
    with tensor_files.opened(path) as tensors:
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


def _refusal(checkpoint: Checkpoint, what: str) -> BadFileError:
    return BadFileError(
        f"{checkpoint.name} makes its embeddings with {what}, which nnkit does not implement."
    )


def with_pooling(
    checkpoint: Checkpoint, encoder: dict[str, nk.Node], state: ModelState
) -> tuple[nk.Node, ModelState]:
    """The model from tokens to one vector for each text."""
    hidden, mask = nk.extract(encoder, (encoder["hidden"], "mask"))
    modules = modules_of(checkpoint)
    if not modules:  # sentence-transformers' choice for a checkpoint without its files
        mode = "lasttoken" if checkpoint.architecture.endswith("ForCausalLM") else "mean"
        return _pooled(mode, hidden, mask, from_start=True), state
    roles = [module.role for module in modules]
    if roles[:2] != ["Transformer", "Pooling"]:
        raise _refusal(checkpoint, f"the modules {listing(roles)}")
    config = checkpoint.repository.json(modules[1].file("config.json"))
    x = _pooling(checkpoint, config, hidden, mask)
    for module in modules[2:]:
        if module.role == "Normalize":
            x = x >> nk.l2_normalize()
        elif module.role == "Dense":
            x, state = _dense(checkpoint, module, x, state)
        elif module.role != "Dropout":
            raise _refusal(checkpoint, f"the module {module.role!r}")
    return x, state
