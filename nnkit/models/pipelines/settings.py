"""How to generate: a checkpoint's generation_config.json, under the options of a call."""

from collections.abc import Collection, Mapping
from typing import Any

from jax import Array

from nnkit import checks
from nnkit.errors import BadTypeError, BadValueError, listing, suggestion, warn
from nnkit.models.generation.editing import Process
from nnkit.models.generation.rules import Rules, checked_rules
from nnkit.models.pipelines.checkpoint import Checkpoint, Json
from nnkit.models.pipelines.constraints import token_ids

_FILE = "generation_config.json"
_OLD_MAX_LENGTH = 20  # which older transformers wrote into configs that set none
_SAMPLING = ("temperature", "top_k", "top_p", "min_p")
# The keys that are followed, with transformers' defaults.
_DEFAULTS: Json = {
    "do_sample": False,
    "temperature": 1.0,
    "top_k": 50,
    "num_beams": 1,
    "length_penalty": 1.0,
    "early_stopping": False,
    "num_return_sequences": 1,
} | dict.fromkeys(
    """
    top_p min_p repetition_penalty max_length max_new_tokens min_length min_new_tokens
    bos_token_id eos_token_id decoder_start_token_id forced_bos_token_id forced_eos_token_id
    suppress_tokens begin_suppress_tokens bad_words_ids no_repeat_ngram_size
    """.split()
)
# The keys that are not, with the value at which they do nothing.
_IDLE: Json = {
    "typical_p": 1.0,
    "epsilon_cutoff": 0.0,
    "eta_cutoff": 0.0,
    "diversity_penalty": 0.0,
    "num_beam_groups": 1,
    "encoder_repetition_penalty": 1.0,
    "encoder_no_repeat_ngram_size": 0,
    "guidance_scale": 1.0,
    "penalty_alpha": 0.0,
    "remove_invalid_values": False,
    "renormalize_logits": False,
    "token_healing": False,
    "condition_on_prev_tokens": False,
}
# These change no token.
_HARMLESS = """
    transformers_version pad_token_id use_cache cache_implementation cache_config compile_config
    disable_compile low_memory output_attentions output_hidden_states output_scores output_logits
    return_dict_in_generate num_assistant_tokens num_assistant_tokens_schedule is_assistant
    assistant_confidence_threshold assistant_lookbehind target_lookbehind prefill_chunk_size
""".split()
_SPELLINGS = {"beams": "num_beams", "stop_token": "eos_token_id"}  # those of `generate`
_COUNTS = ("max_length", "max_new_tokens", "min_length", "min_new_tokens", "no_repeat_ngram_size")


def stored_settings(checkpoint: Checkpoint, also_followed: Collection[str] = ()) -> Json:
    """The checkpoint's settings, with a warning of those that are not followed."""
    followed = {*_DEFAULTS, *also_followed}
    if checkpoint.has(_FILE):
        stored = checkpoint.optional(_FILE)
    else:  # older checkpoints keep them in their config
        stored = {key: checkpoint.config.get(key) for key in [*followed, *_IDLE]}
        if stored["max_length"] == _OLD_MAX_LENGTH:
            del stored["max_length"]
    stored = {key: value for key, value in stored.items() if value not in (None, [], {})}
    ignored = [
        key
        for key, value in stored.items()
        if key not in followed and key not in _HARMLESS and key[:1] != "_"
        if value != _IDLE.get(key)
    ]
    if stored.get("do_sample") and stored.get("num_beams", 1) > 1:
        ignored.append("do_sample")
    if ignored:
        warn(
            f"The generation settings of {checkpoint.name} have keys that nnkit does not follow: "
            f"{listing(ignored, limit=len(ignored))}. Its text may differ from transformers'."
        )
    return {key: value for key, value in stored.items() if key in followed and key not in ignored}


def _given(options: Mapping[str, Any], others: Collection[str]) -> Json:
    """The options of a call by transformers' names, with what they imply."""
    given = {_SPELLINGS.get(name, name): value for name, value in options.items()}
    for name in given:
        if name not in _DEFAULTS and name != "pad_token_id":
            known = [*others, *_DEFAULTS]
            raise BadTypeError(f"This task has no option {name!r}. {suggestion(name, known)}")
    if any(given.get(name) is not None for name in _SAMPLING):
        given.setdefault("do_sample", given.get("temperature") != 0)
    if given.get("do_sample"):
        given.setdefault("num_beams", 1)
    elif given.get("num_beams") not in (None, 1):
        given.setdefault("do_sample", False)
    if given.get("max_length") is not None:
        given.setdefault("max_new_tokens", None)
    return given


def settings_for(stored: Json, options: Mapping[str, Any], others: Collection[str]) -> Json:
    """All the settings of a call. An option of None takes back what the checkpoint says."""
    merged = stored | _given(options, others)
    settings = _DEFAULTS | {key: value for key, value in merged.items() if value is not None}
    checks.flags(do_sample=settings["do_sample"])
    checks.integer("num_beams", settings["num_beams"])
    for name in _COUNTS:
        if settings[name] is not None:
            checks.integer(name, settings[name], minimum=0)
    copies = checks.integer("num_return_sequences", settings["num_return_sequences"])
    if copies > 1 and not settings["do_sample"]:
        raise BadValueError(
            f"num_return_sequences={copies} needs do_sample=True: a search gives its best text "
            "alone. Else give num_return_sequences=1."
        )
    return settings


def rules_of(settings: Json, key: Array, process: Process) -> Rules:
    """How `generate` is to choose tokens."""
    options = {"stop_token": token_ids("eos_token_id", settings["eos_token_id"]).tolist()}
    if settings["repetition_penalty"] != 1:
        options["repetition_penalty"] = settings["repetition_penalty"]
    if settings["do_sample"]:
        options |= {name: settings[name] or None for name in _SAMPLING}
        options |= {"temperature": settings["temperature"], "key": key}
    if settings["num_beams"] > 1:
        options["beams"] = settings["num_beams"]
        options |= {name: settings[name] for name in ["length_penalty", "early_stopping"]}
    return checked_rules(process=process, **options)
