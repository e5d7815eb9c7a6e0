"""The files of the sentence-transformers library, and the embedding model that they describe.

modules.json lists a chain of modules: the transformer, a pooling, and perhaps dense layers and a
normalization. Other files hold their settings. Each key is followed, refused or changes nothing.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import PurePosixPath

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import nnkit as nk
from nnkit import checks
from nnkit.compiler.state import ModelState
from nnkit.errors import BadFileError, listing
from nnkit.functional.arrays import is_floating, wide
from nnkit.graph.graph import Graph
from nnkit.graph.nodes import Layer
from nnkit.layers.activations import Activation
from nnkit.models.families.parts import EXACT_GELU
from nnkit.models.hub.folders import CONFIG, MODULES, WEIGHTS, parse_modules
from nnkit.models.hub.repository import JsonObject, Repository
from nnkit.storage.container import open_safetensors

_EMBEDDER, _RERANKER = "SentenceTransformer", "CrossEncoder"  # the library's two kinds of model
# The default of each kind: the transformer's task, which output is read, and its new name.
_DEFAULT_OUTPUTS = {
    _EMBEDDER: ("feature-extraction", "last_hidden_state", "token_embeddings"),
    _RERANKER: ("sequence-classification", "logits", "scores"),
}
_TRANSFORMER_FILES = [
    f"sentence_{name}_config.json"
    for name in "bert roberta distilbert camembert albert xlm-roberta xlnet".split()
]
_OLD_NAMES = {
    "model_args": "model_kwargs",
    "tokenizer_args": "processor_kwargs",
    "config_args": "config_kwargs",
}
_TRANSFORMER_KEYS = """
    transformer_task modality_config module_output_name max_seq_length do_lower_case
    model_kwargs processor_kwargs config_kwargs processing_kwargs
""".split()
# The last three act only in `encode_query` and `encode_document`, which a pipeline does not have.
_IDLE_KEYS = "backend cache_dir unpad_inputs query_length document_length query_expansion".split()
# The library overwrites these options of loading.
_HUB_KEYS = "trust_remote_code subfolder token cache_dir revision local_files_only".split()
_IDLE_MODEL_KEYS = """
    dtype torch_dtype attn_implementation device_map low_cpu_mem_usage use_safetensors
    add_pooling_layer
""".split()
# A tokenizer's other options name files or hosts, which a checkpoint's settings must not choose.
_TOKENIZER_KEYS = """
    model_max_length padding_side truncation_side do_lower_case strip_accents use_fast legacy
    tokenize_chinese_chars add_prefix_space trim_offsets add_bos_token add_eos_token bos_token
    eos_token unk_token sep_token pad_token cls_token mask_token split_special_tokens chat_template
    clean_up_tokenization_spaces model_input_names fix_mistral_regex
""".split()
_CALL_KEYS = """
    max_length add_special_tokens padding padding_side pad_to_multiple_of return_tensors
""".split()
_POOLING_KEYS = "pooling_mode include_prompt embedding_dimension word_embedding_dimension".split()
# The older form of a pooling config, in the order in which the vectors are concatenated.
_POOLING_FLAGS = {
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


@dataclass
class SentenceConfig:
    """All that the files say about how a checkpoint turns texts into embeddings or scores."""

    source: str  # the checkpoint's name, for messages
    config_changes: JsonObject  # to its config.json
    # From a text to tokens:
    prompts: dict[str, str]
    default_prompt: str
    chat_format: str | None  # "flat", "structured" or "auto", if texts go through a chat template
    template_options: JsonObject
    tokenizer_options: JsonObject
    lower_case: bool
    add_special_tokens: bool
    max_length: int | None
    # From the transformer to the result:
    output: tuple[str | int, ...]  # a path into the transformer's output, by transformers' names
    output_name: str
    truncate_dim: int | None
    pooling_modes: Sequence[str] = ()
    include_prompt: bool = True  # whether the pooling reads the prompt's tokens
    layers: list[Layer] = field(default_factory=list)  # after the pooling
    params: dict[str, dict[str, np.ndarray]] = field(default_factory=dict)  # of those layers
    activation: str | None = None  # of a reranker's scores: "Identity", "Sigmoid" or "Tanh"


def unsupported(source: str, what: str) -> BadFileError:
    return BadFileError(
        f"The sentence-transformers files of {source} ask for {what}, which nnkit does "
        "not implement. If your use does not need that, load a copy of the folder without it."
    )


def read_modules(repository: Repository) -> list[tuple[str, PurePosixPath]]:
    """The class name and the subfolder of each module. A checkpoint without the file has none."""
    if not repository.has(MODULES):
        return []
    return parse_modules(repository.read(MODULES), repository.name)


def read_embedder(repository: Repository, architecture: str) -> SentenceConfig:
    """The config of an embedding model, whose transformer is of the class `architecture`."""
    source = repository.name
    config = _read_settings(repository, _EMBEDDER)
    if not (modules := read_modules(repository)):  # then the library picks the pooling itself
        values = repository.json(CONFIG) | config.config_changes
        is_causal = architecture.endswith("ForCausalLM") and values.get("is_causal") is not False
        config.pooling_modes = ["lasttoken" if is_causal else "mean"]
        return config
    is_pooled = config.output == ("pooler_output",)
    if config.output_name != ("sentence_embedding" if is_pooled else "token_embeddings"):
        raise unsupported(source, f"{listing(config.output)} as {config.output_name!r}")
    start = ["Transformer"] if is_pooled else ["Transformer", "Pooling"]
    _check_modules(source, modules[: len(start)], start)
    if not is_pooled:
        _read_pooling(config, repository.json(str(modules[1][1] / CONFIG)))
    for kind, folder in modules[len(start) :]:
        _read_layer(config, repository, kind, folder)
    return config


def read_reranker(repository: Repository) -> SentenceConfig:
    source = repository.name
    config = _read_settings(repository, _RERANKER)
    if _model_settings(repository, _RERANKER) is not None:
        _check_modules(source, read_modules(repository), ["Transformer"])
    if config.output != ("logits",):
        raise unsupported(source, f"the method_output_name {listing(config.output)}")
    if (path := reranker_activation(repository)) is not None:
        known = ["Identity", "Sigmoid", "Tanh"]
        config.activation = _torch_class(source, "the activation_fn", path, known)
    return config


def reranker_activation(repository: Repository) -> str | None:
    """The PyTorch class that a reranker's files name for its scores. Other checkpoints name none."""
    config = repository.json(CONFIG)
    return (
        (_model_settings(repository, _RERANKER) or {}).get("activation_fn")
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
    )


def _section(
    source: str, where: str, values: object, known: Collection[str] | None = None
) -> JsonObject:
    """A JSON object without its nulls. If `known` is given, any other key raises."""
    if not isinstance(values, Mapping | None):
        raise BadFileError(f"{where} of {source} must be a JSON object, got {values!r}.")
    section = {key: value for key, value in (values or {}).items() if value is not None}
    if known and (unknown := {key: value for key, value in section.items() if key not in known}):
        raise unsupported(source, f"{unknown} in {where}")
    return section


def _torch_class(source: str, what: str, path: object, known: Collection[str]) -> str:
    """The name of a known class of PyTorch, from a path such as "torch.nn.Tanh"."""
    name = str(path).rpartition(".")[2]
    if name not in known or not str(path).startswith("torch."):
        raise unsupported(source, f"{what} {path!r}")
    return name


def _check_modules(source: str, modules: list[tuple[str, PurePosixPath]], kinds: list[str]) -> None:
    if modules and modules[0][1].parts:
        raise unsupported(source, f"a first module in the folder {str(modules[0][1])!r}")
    if (found := [kind for kind, _ in modules]) != kinds:
        raise unsupported(source, f"the modules {listing(found)}")


def _model_settings(repository: Repository, kind: str) -> JsonObject | None:
    """The settings of the whole model, or None if the checkpoint has no files for that kind."""
    if not repository.has(MODULES):
        return None
    settings = repository.optional_json("config_sentence_transformers.json")
    if (stored := settings.get("model_type", _EMBEDDER)) == kind:
        return settings
    if stored != _EMBEDDER:  # whose files often stay beside a classifier that was made from it
        raise unsupported(repository.name, f"a {stored} where the task needs a {kind}")
    return None


def _transformer_settings(repository: Repository) -> JsonObject:
    """The settings of the first module, by their newest names."""
    for file in _TRANSFORMER_FILES:
        if settings := repository.optional_json(file):
            settings |= {_OLD_NAMES[old]: settings.pop(old) for old in _OLD_NAMES.keys() & settings}
            return _section(repository.name, file, settings, _TRANSFORMER_KEYS + _IDLE_KEYS)
    return {}


def _read_settings(repository: Repository, kind: str) -> SentenceConfig:
    """What embedders and rerankers share: the settings of the model and of its transformer."""
    source = repository.name
    stored = _model_settings(repository, kind)
    model, settings = ({}, {}) if stored is None else (stored, _transformer_settings(repository))

    def loading_options(name: str, known: Collection[str] | None) -> JsonObject:
        _section(source, name, settings.get(name), known and [*known, *_HUB_KEYS])
        # Here a null is a value, which may override the checkpoint's.
        return {key: value for key, value in settings.get(name, {}).items() if key not in _HUB_KEYS}

    def size(name: str, *choices: object) -> int | None:
        return next((checks.integer(name, size) for size in choices if size is not None), None)

    task, output, output_name = _DEFAULT_OUTPUTS[kind]
    if settings.get("transformer_task", task) != task:
        raise unsupported(source, f"the transformer_task {settings['transformer_task']!r}")
    loading_options("model_kwargs", _IDLE_MODEL_KEYS)
    tokenizer_options = loading_options("processor_kwargs", _TOKENIZER_KEYS)
    call_options, template_options = _processing(source, settings.get("processing_kwargs"))
    method, chat_format = _text_method(source, settings.get("modality_config"))
    if method:
        output, output_name = method["method_output_name"], settings.get("module_output_name", "")
    prompts = dict.fromkeys(model.get("prompts") or (), "")
    prompts |= _section(source, "prompts", model.get("prompts"))
    if (default := model.get("default_prompt_name")) not in (None, "query", "document", *prompts):
        raise unsupported(source, f"a default prompt {default!r} that is none of its prompts")
    lengths = [call_options.get("max_length"), tokenizer_options.get("model_max_length")]
    return SentenceConfig(
        source,
        config_changes=loading_options("config_kwargs", None),
        prompts=prompts,
        default_prompt=prompts.get(default, ""),
        chat_format="auto" if stored is None else chat_format,
        template_options=template_options,
        tokenizer_options=tokenizer_options,
        lower_case=bool(settings.get("do_lower_case")),
        add_special_tokens=bool(call_options.get("add_special_tokens", True)),
        max_length=size("max_seq_length", *lengths, settings.get("max_seq_length")),
        output=tuple(output) if isinstance(output, list) else (output,),
        output_name=output_name,
        truncate_dim=size("truncate_dim", model.get("truncate_dim")),
    )


def _processing(source: str, values: object) -> tuple[JsonObject, JsonObject]:
    """From processing_kwargs: the options of each call of the tokenizer, and of the chat template."""
    sections = _section(source, "processing_kwargs", values)
    text, common, template = (
        _section(source, f"processing_kwargs[{name!r}]", sections.get(name))
        for name in ("text", "common", "chat_template")
    )
    text |= common
    if text.get("truncation") in (True, "longest_first"):
        del text["truncation"]
    if template.keys() & {"max_length", "truncation"} or not template.pop("restore_suffix", True):
        raise unsupported(source, f"the processing_kwargs {sections['chat_template']}")
    return _section(source, "processing_kwargs", text, _CALL_KEYS), template


def _text_method(source: str, values: object) -> tuple[JsonObject, str | None]:
    """From modality_config: how the transformer is called on a text, and its chat format, if any."""
    modalities = _section(source, "modality_config", values)
    name = "message" if "message" in modalities else "text"
    if modalities and name not in modalities:
        raise unsupported(source, f"the inputs {listing(modalities)}")
    known = ("method", "method_output_name", "format")
    method = _section(source, "modality_config", modalities.get(name), known)
    if method.get("method", "forward") != "forward":
        raise unsupported(source, f"the method {method['method']!r}")
    if modalities and "method_output_name" not in method:
        raise unsupported(source, "a method_output_name of None")
    return method, method.get("format", "auto") if name == "message" else None


def _read_pooling(config: SentenceConfig, values: JsonObject) -> None:
    """Set the config's pooling from the settings of that module."""
    values = _section(
        config.source, "the pooling's config", values, [*_POOLING_KEYS, *_POOLING_FLAGS]
    )
    flagged = [mode for flag, mode in _POOLING_FLAGS.items() if values.get(flag)]
    config.pooling_modes = jax.tree.leaves(values.get("pooling_mode") or flagged or "mean")
    config.include_prompt = values.get("include_prompt", True)
    if unknown := [mode for mode in config.pooling_modes if mode not in _POOLING_FLAGS.values()]:
        raise unsupported(config.source, f"the pooling {listing(unknown)}")


def _read_layer(
    config: SentenceConfig, repository: Repository, kind: str, folder: PurePosixPath
) -> None:
    """Add a module that follows the pooling to the config's layers."""
    source, file = repository.name, str(folder / CONFIG)
    # Most modules without weights have no config.
    options = repository.json(file) if kind == "Dense" or repository.glob(file) else {}
    names = {options.get("module_input_name"), options.get("module_output_name")}
    if names - {None, "sentence_embedding"}:
        raise unsupported(source, f"a {kind} module that is not of the sentence's vector")
    if kind == "Normalize":
        config.layers.append(nk.l2_normalize())
    elif kind == "Dense":
        path = options.get("activation_function", "torch.nn.Tanh")
        activation = _torch_class(source, "a dense module with the activation", path, _ACTIVATIONS)
        if options.get("use_residual"):
            raise unsupported(source, "a dense module with a residual")
        name = str(folder).lower()
        with open_safetensors(repository.fetch(str(folder / WEIGHTS))) as tensors:
            params = config.params[name] = {"kernel": tensors.tensor("linear.weight").T}
            if has_bias := "linear.bias" in tensors.entries:
                params["bias"] = tensors.tensor("linear.bias")
        units = params["kernel"].shape[1]
        layer = nk.dense(units, activation=_ACTIVATIONS[activation], use_bias=has_bias, name=name)
        config.layers.append(layer)
    elif kind != "Dropout":
        raise unsupported(source, f"the module {kind!r}")


def embedding_model(config: SentenceConfig, encoder: Mapping[str, nk.Node]) -> nk.Node:
    """A bare encoder with the checkpoint's modules after it, which give a vector for each text."""
    x, mask = nk.extract(encoder, (_transformer_output(config, encoder), "mask"))
    if not config.include_prompt:
        prompt_length = nk.input("prompt_length", (None,), "int32", optional=True)
        mask = nk.fallback(nk.fn(_after_prompt)(mask, prompt_length), mask)
    if vectors := [_pooled(mode, x, mask, config.include_prompt) for mode in config.pooling_modes]:
        x = vectors[0] if len(vectors) == 1 else nk.concatenate(*vectors)
    for layer in config.layers:
        x = x >> layer
    return x


def with_module_weights(config: SentenceConfig, state: ModelState) -> ModelState:
    """An encoder's state with the weights of the dense modules, unless it has its own for them."""
    dtype = next(leaf.dtype for leaf in jax.tree.leaves(state) if is_floating(leaf.dtype))
    held = {*state.params, *state.frozen, *state.buffers}
    params = {name: leaves for name, leaves in config.params.items() if name not in held}
    params = jax.tree.map(lambda leaf: jnp.asarray(leaf.astype(dtype)), params)
    return state | ModelState(params) if params else state


def _transformer_output(config: SentenceConfig, encoder: Mapping[str, nk.Node]) -> nk.Node | str:
    """The node that the modules read, or the name of the block that gives it."""
    match config.output:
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
    raise unsupported(config.source, f"the method_output_name {listing(config.output)}")


def _after_prompt(mask: Array, length: Array) -> Array:
    return mask & (jnp.arange(mask.shape[1], dtype=length.dtype)[None] >= length[:, None])


def _pooled(mode: str, hidden: nk.Node, mask: nk.Node, include_prompt: bool) -> nk.Node:
    """Built-in layers where they can do it, since a model with `nk.fn` cannot be saved whole."""
    if mode == "mean":
        return nk.global_avg_pool()(hidden, mask=mask)
    if mode == "max":
        return nk.global_max_pool()(hidden, mask=mask)
    if mode == "cls" and include_prompt:
        return hidden[:, 0]
    everything = nk.constant(np.ones((1, 1), bool))
    return nk.fn(partial(_weighted_pool, mode))(hidden, nk.fallback(mask, everything))


def _weighted_pool(mode: str, hidden: Array, mask: Array) -> Array:
    values = wide(hidden)
    keep = jnp.broadcast_to(mask, hidden.shape[:2]).astype(values.dtype)
    positions = keep * jnp.arange(1, keep.shape[1] + 1, dtype=keep.dtype)[None]
    if mode == "mean_sqrt_len_tokens":
        weights = keep / jnp.sqrt(jnp.maximum(keep.sum(1, keepdims=True), 1))
    elif mode == "weightedmean":
        weights = positions / jnp.maximum(positions.sum(1, keepdims=True), 1)
    elif mode == "lasttoken":
        weights = keep * jax.nn.one_hot(positions.argmax(1), keep.shape[1], dtype=keep.dtype)
    else:  # "cls": the first token after the prompt
        weights = jax.nn.one_hot(keep.argmax(1), keep.shape[1], dtype=keep.dtype)
    return (values * weights[..., None]).sum(1).astype(hidden.dtype)
