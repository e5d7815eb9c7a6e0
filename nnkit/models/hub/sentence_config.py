"""The settings files of sentence-transformers. Each key is followed, refused or changes nothing."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from nnkit import checks
from nnkit.errors import BadFileError, import_extra, listing
from nnkit.models.hub.checkpoint import Checkpoint, Json
from nnkit.models.hub.layout import MODULES

EMBEDDER, RERANKER = "SentenceTransformer", "CrossEncoder"
_MODEL_FILE = "config_sentence_transformers.json"
_TRANSFORMER_FILES = [
    f"sentence_{name}_config.json"
    for name in "bert roberta distilbert camembert albert xlm-roberta xlnet".split()
]
_OLD_NAMES = {
    "model_args": "model_kwargs",
    "tokenizer_args": "processor_kwargs",
    "config_args": "config_kwargs",
}
# For each kind of model: its transformer's task, what that gives, and the name that this gets.
_USUAL = {
    EMBEDDER: ("feature-extraction", "last_hidden_state", "token_embeddings"),
    RERANKER: ("sequence-classification", "logits", "scores"),
}
_TRANSFORMER_KEYS = """
    transformer_task modality_config module_output_name max_seq_length do_lower_case
    model_kwargs processor_kwargs config_kwargs processing_kwargs
""".split()
# The last three act only in `encode_query` and `encode_document`, which a pipeline does not have.
_IDLE_KEYS = "backend cache_dir unpad_inputs query_length document_length query_expansion".split()
_HUB_KEYS = "trust_remote_code subfolder token cache_dir revision local_files_only".split()
_IDLE_MODEL_KEYS = """
    dtype torch_dtype attn_implementation device_map low_cpu_mem_usage use_safetensors
    add_pooling_layer
""".split()
# Others name files or hosts, which a checkpoint's settings must not choose.
_TOKENIZER_KEYS = """
    model_max_length padding_side truncation_side do_lower_case strip_accents use_fast legacy
    tokenize_chinese_chars add_prefix_space trim_offsets add_bos_token add_eos_token bos_token
    eos_token unk_token sep_token pad_token cls_token mask_token split_special_tokens chat_template
    clean_up_tokenization_spaces model_input_names fix_mistral_regex
""".split()
_PADDING_KEYS = ("padding", "padding_side", "pad_to_multiple_of", "return_tensors")


class SentenceConfig(NamedTuple):
    """How a checkpoint turns texts into embeddings or scores, apart from its later modules."""

    max_length: int | None
    lower_case: bool
    add_special_tokens: bool
    tokenizer_options: Json
    config_changes: Json
    chat_format: str | None  # "flat", "structured" or "auto", if texts go through a chat template
    template_options: Json
    output: tuple[str | int, ...]  # the path to the transformer's output, by transformers' names
    output_name: str
    prompts: dict[str, str]
    default_prompt: str
    truncate_dim: int | None


def refusal(checkpoint: Checkpoint, what: str) -> BadFileError:
    return BadFileError(
        f"The sentence-transformers files of {checkpoint.name} ask for {what}, which nnkit does "
        "not implement. If your use does not need that, load a copy of the folder without it."
    )


def known_keys(checkpoint: Checkpoint, where: str, values: object, known: Collection[str]) -> Json:
    """The values that are set. Raise if there is one with another key."""
    values = _section(checkpoint, where, values)
    if unknown := {key: value for key, value in values.items() if key not in known}:
        raise refusal(checkpoint, f"{unknown} in {where}")
    return values


def _section(checkpoint: Checkpoint, where: str, values: object) -> Json:
    if not isinstance(values, Mapping | None):
        raise BadFileError(f"{where} of {checkpoint.name} must be a JSON object, got {values!r}.")
    return {key: value for key, value in (values or {}).items() if value is not None}


def model_settings(checkpoint: Checkpoint, kind: str) -> Json | None:
    """Those of the whole model, or None if the checkpoint has no such files for that kind."""
    if not checkpoint.has(MODULES):
        return None
    settings = checkpoint.optional(_MODEL_FILE)
    if (stored := settings.get("model_type", EMBEDDER)) == kind:
        return settings
    if stored != EMBEDDER:  # whose files often stay beside a classifier that was made from it
        raise refusal(checkpoint, f"a {stored} where the task needs a {kind}")
    return None


def _transformer_settings(checkpoint: Checkpoint) -> Json:
    file = next((file for file in _TRANSFORMER_FILES if checkpoint.optional(file)), None)
    stored = checkpoint.optional(file) if file else {}
    settings = stored | {new: stored.pop(old) for old, new in _OLD_NAMES.items() if old in stored}
    known = [*_TRANSFORMER_KEYS, *_IDLE_KEYS, *_OLD_NAMES]
    return known_keys(checkpoint, file or "", settings, known)


def _loading_options(checkpoint: Checkpoint, settings: Json, name: str) -> Json:
    """Without those that sentence-transformers overwrites."""
    _section(checkpoint, name, settings.get(name))
    return {key: value for key, value in settings.get(name, {}).items() if key not in _HUB_KEYS}


def _processing(checkpoint: Checkpoint, settings: Json) -> tuple[Json, Json]:
    """The options of each call of the tokenizer, and of the chat template."""
    sections = _section(checkpoint, "processing_kwargs", settings.get("processing_kwargs"))
    text, common, template = (
        _section(checkpoint, f"processing_kwargs[{name!r}]", sections.get(name))
        for name in ("text", "common", "chat_template")
    )
    text |= common
    if text.get("truncation") in (True, "longest_first"):
        del text["truncation"]
    known = ["max_length", "add_special_tokens", *_PADDING_KEYS]
    if template.keys() & {"max_length", "truncation"} or not template.pop("restore_suffix", True):
        raise refusal(checkpoint, f"the processing_kwargs {sections['chat_template']}")
    return known_keys(checkpoint, "processing_kwargs", text, known), template


def _method(checkpoint: Checkpoint, settings: Json) -> tuple[Json, str | None]:
    """How the transformer is called on a text, and the format of its chat, if it is put in one."""
    modalities = _section(checkpoint, "modality_config", settings.get("modality_config"))
    name = "message" if "message" in modalities else "text"
    if modalities and name not in modalities:
        raise refusal(checkpoint, f"the inputs {listing(modalities)}")
    known = ("method", "method_output_name", "format")
    method = known_keys(checkpoint, "modality_config", modalities.get(name), known)
    if method.get("method", "forward") != "forward":
        raise refusal(checkpoint, f"the method {method['method']!r}")
    if modalities and "method_output_name" not in method:
        raise refusal(checkpoint, "a method_output_name of None")
    return method, method.get("format", "auto") if name == "message" else None


def _size(name: str, *choices: Any) -> int | None:
    """The first that is set."""
    size = next((size for size in choices if size is not None), None)
    return None if size is None else checks.integer(name, size)


def sentence_config(checkpoint: Checkpoint, kind: str) -> SentenceConfig:
    stored = model_settings(checkpoint, kind)
    model, settings = ({}, {}) if stored is None else (stored, _transformer_settings(checkpoint))
    task, output, output_name = _USUAL[kind]
    if settings.get("transformer_task", task) != task:
        raise refusal(checkpoint, f"the transformer_task {settings['transformer_task']!r}")
    model_options, tokenizer_options, config_changes = (
        _loading_options(checkpoint, settings, name) for name in _OLD_NAMES.values()
    )
    known_keys(checkpoint, "model_kwargs", model_options, _IDLE_MODEL_KEYS)
    known_keys(checkpoint, "processor_kwargs", tokenizer_options, _TOKENIZER_KEYS)
    text, template_options = _processing(checkpoint, settings)
    method, chat_format = _method(checkpoint, settings)
    if method:
        output, output_name = method["method_output_name"], settings.get("module_output_name", "")
    prompts = dict.fromkeys(model.get("prompts") or (), "")
    prompts |= _section(checkpoint, "prompts", model.get("prompts"))
    if (default := model.get("default_prompt_name")) not in (None, "query", "document", *prompts):
        raise refusal(checkpoint, f"a default prompt {default!r} that is none of its prompts")
    lengths = [text.get("max_length"), tokenizer_options.get("model_max_length")]
    return SentenceConfig(
        max_length=_size("max_seq_length", *lengths, settings.get("max_seq_length")),
        lower_case=bool(settings.get("do_lower_case")),
        add_special_tokens=bool(text.get("add_special_tokens", True)),
        tokenizer_options=tokenizer_options,
        config_changes=config_changes,
        chat_format="auto" if stored is None else chat_format,
        template_options=template_options,
        output=tuple(output) if isinstance(output, list) else (output,),
        output_name=output_name,
        prompts=prompts,
        default_prompt=prompts.get(default, ""),
        truncate_dim=_size("truncate_dim", model.get("truncate_dim")),
    )


def apply_to(checkpoint: Checkpoint, config: SentenceConfig) -> None:
    """Change the checkpoint's config and tokenizer, before anything is loaded."""
    checkpoint.config |= config.config_changes
    checkpoint.tokenizer_options = config.tokenizer_options
    tokenizer = checkpoint.tokenizer
    if config.lower_case:
        if not tokenizer.is_fast:
            raise refusal(checkpoint, "do_lower_case with a tokenizer that has no tokenizer.json")
        # As a normalizer, it leaves special tokens as they are.
        normalizers = import_extra("tokenizers.normalizers", "pipelines")
        backend = tokenizer.backend_tokenizer
        others = [] if backend.normalizer is None else [backend.normalizer]
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *others])
