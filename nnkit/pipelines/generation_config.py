"""How a pipeline generates: a checkpoint's generation_config.json, under the options of a call.

The settings keep transformers' names. `as_sampling_params` translates them for `generate`, and
`token_rules.py` applies those that ban or force tokens.
"""

import secrets
from collections.abc import Collection

import jax
import numpy as np
from jax import Array

from nnkit import checks
from nnkit.compiler.keys import as_key
from nnkit.errors import BadFileError, BadValueError
from nnkit.generation.logits_processors import Process
from nnkit.generation.params import (
    MOST_BEAMS,
    MOST_NEW_TOKENS,
    SamplingParams,
    limited,
    sampling_params,
)
from nnkit.models.hub.folders import GENERATION_CONFIG
from nnkit.models.hub.repository import JsonObject
from nnkit.pipelines.base import Assets, shown, unknown_option

_OLD_MAX_LENGTH = 20  # which older transformers wrote into configs that set none
_MAX_SAMPLES = 1 << 16  # of one prompt
_SAMPLING = ["temperature", "top_k", "top_p", "min_p"]
_COUNTS = ["max_new_tokens", "min_length", "min_new_tokens", "no_repeat_ngram_size"]
TOKEN_LISTS = """
    eos_token_id forced_bos_token_id forced_eos_token_id suppress_tokens begin_suppress_tokens
""".split()
_OTHERS = """
    max_length repetition_penalty bos_token_id decoder_start_token_id bad_words_ids stop_strings
""".split()
# The keys that are followed, with transformers' defaults.
_DEFAULTS: JsonObject = dict.fromkeys(_SAMPLING + _COUNTS + TOKEN_LISTS + _OTHERS) | {
    "do_sample": False,
    "temperature": 1.0,
    "top_k": 50,
    "num_beams": 1,
    "length_penalty": 1.0,
    "early_stopping": False,
    "num_return_sequences": 1,
}
# The keys that are refused where they act, with the value at which they never do. Any other key
# changes no token in transformers either, as a test checks.
_NOT_FOLLOWED_IN_SAMPLING: JsonObject = {
    "typical_p": 1.0,
    "epsilon_cutoff": 0.0,
    "eta_cutoff": 0.0,
    "top_h": None,
    "assistant_ensemble_weight": None,
}
_NOT_FOLLOWED_WITH_BEAMS: JsonObject = {
    "diversity_penalty": 0.0,
    "num_beam_groups": 1,
    "renormalize_logits": False,
}
_NEVER_FOLLOWED: JsonObject = {
    "encoder_repetition_penalty": 1.0,
    "encoder_no_repeat_ngram_size": 0,
    "guidance_scale": 1.0,
    "penalty_alpha": 0.0,
    "token_healing": False,
    "condition_on_prev_tokens": False,
    "force_unique_generate_call": False,
    "return_token_timestamps": False,
} | dict.fromkeys(
    """
    max_time sequence_bias exponential_decay_length_penalty watermarking_config
    dola_layers constraints force_words_ids compression_ratio_threshold logprob_threshold
    no_speech_threshold
    """.split()
)
_NOT_FOLLOWED = _NOT_FOLLOWED_IN_SAMPLING | _NOT_FOLLOWED_WITH_BEAMS | _NEVER_FOLLOWED
_UNSET: tuple[object, ...] = (None, [], {})
_ALIASES = {"beams": "num_beams", "stop_token": "eos_token_id"}  # the names in `generate`


def read_generation_config(assets: Assets, also_followed: Collection[str] = ()) -> JsonObject:
    """Those of the checkpoint's settings that can change a text."""
    has_file = assets.repository.has(GENERATION_CONFIG)  # older checkpoints use their config.json
    stored = assets.repository.json(GENERATION_CONFIG) if has_file else dict(assets.config)
    if not has_file and stored.get("max_length") == _OLD_MAX_LENGTH:
        del stored["max_length"]
    keys = {*_DEFAULTS, *_NOT_FOLLOWED, *also_followed}
    return {key: value for key, value in stored.items() if key in keys and value not in _UNSET}


def settings_for(
    stored: JsonObject, options: JsonObject, task_options: Collection[str]
) -> JsonObject:
    """All the settings of a call, checked. An option of None takes back what the checkpoint says."""
    given = {_ALIASES.get(name, name): value for name, value in options.items()}
    for name in given:
        if name not in {*_DEFAULTS, *_NOT_FOLLOWED, "pad_token_id"}:
            raise unknown_option(name, [*task_options, *_DEFAULTS])
    # What the call asks for turns off the checkpoint's settings that contradict it.
    if any(given.get(name) is not None for name in _SAMPLING):
        given.setdefault("do_sample", given.get("temperature") != 0)
    if given.get("do_sample"):
        given.setdefault("num_beams", 1)
    elif given.get("num_beams") not in (None, 1):
        given.setdefault("do_sample", False)
    if given.get("max_length") is not None:
        given.setdefault("max_new_tokens", None)
    merged = stored | given
    settings = _DEFAULTS | {key: value for key, value in merged.items() if value is not None}

    checks.flags(do_sample=settings["do_sample"])
    beams = limited("num_beams", settings["num_beams"], MOST_BEAMS)
    _check_followed(settings, given)
    if beams == 1 and given.get("length_penalty") not in (None, 1):
        raise BadValueError(
            f"length_penalty={given['length_penalty']!r} ranks the results of beam search, and "
            "there is one beam. Give num_beams=4, say, or leave it out."
        )
    for name in _COUNTS:
        if settings[name] is not None:
            limited(name, settings[name], MOST_NEW_TOKENS, minimum=0)
    if settings["max_length"] is not None:  # a checkpoint may name its whole context
        most = MOST_NEW_TOKENS if "max_length" in given else 2**31
        limited("max_length", settings["max_length"], most, minimum=0)
    copies = limited("num_return_sequences", settings["num_return_sequences"], _MAX_SAMPLES)
    if copies > 1 and not settings["do_sample"]:
        raise BadValueError(
            f"num_return_sequences={copies} needs do_sample=True: a search gives its best text "
            "alone. Else give num_return_sequences=1."
        )
    settings["stop_strings"] = _stop_strings(settings["stop_strings"])
    return settings | {name: token_ids(name, settings[name]) for name in TOKEN_LISTS}


def _stop_strings(value: object) -> list[str]:
    strings = [value] if isinstance(value, str) else [] if value is None else value
    if not isinstance(strings, Collection) or not all(isinstance(s, str) and s for s in strings):
        raise BadValueError(
            f"stop_strings must be a string or a list of them, none empty; got {shown(value)}."
        )
    return list(strings)


def _check_followed(settings: JsonObject, given: Collection[str]) -> None:
    """Raise if a setting that nnkit does not follow would change the text."""
    samples, has_beams = settings["do_sample"], settings["num_beams"] > 1
    idle = _NEVER_FOLLOWED | (_NOT_FOLLOWED_IN_SAMPLING if samples else {})
    idle |= _NOT_FOLLOWED_WITH_BEAMS if has_beams else {}
    acting = [key for key in idle if settings.get(key) not in (*_UNSET, idle[key])]
    if samples and has_beams:
        acting.append("do_sample")
    if acting:
        by_call = any(key in given for key in acting)
        values = ", ".join(f"{key}={settings[key]!r}" for key in acting)
        raise (BadValueError if by_call else BadFileError)(
            f"{'The call asks' if by_call else 'The generation settings of the checkpoint ask'} for "
            f"{values}, which nnkit does not follow{' with beams' * has_beams}. To generate "
            f"without, give {', '.join(f'{key}=None' for key in acting)} in the call."
        )


def token_ids(name: str, value: object) -> list[int]:
    """A setting of None, one id or several, as a list."""
    ids = value.tolist() if isinstance(value, np.ndarray) else value
    tokens = () if ids is None else checks.integers(name, ids, minimum=0)
    return [limited(name, token, 2**31 - 1, minimum=0) for token in tokens]


def sampling_key(key: Array | int | None) -> Array:
    """The caller's key, or else a new one from the operating system."""
    if key is not None:
        return as_key(key)
    return jax.random.fold_in(as_key(secrets.randbits(32)), secrets.randbits(31))


def as_sampling_params(
    settings: JsonObject, key: Array | None, process: Process | None
) -> SamplingParams:
    options = {"stop_token": settings["eos_token_id"]}
    if settings["repetition_penalty"] != 1:
        options["repetition_penalty"] = settings["repetition_penalty"]
    if settings["do_sample"]:
        options |= {name: settings[name] for name in _SAMPLING} | {"key": key}
        # To transformers, a top_k of 0 keeps every token, and a top_p of 0 the likeliest.
        options |= {"top_k": 1, "top_p": None} if settings["top_p"] == 0 else {}
        options["top_k"] = options["top_k"] or None
    if settings["num_beams"] > 1:
        options["beams"] = settings["num_beams"]
        options |= {name: settings[name] for name in ["length_penalty", "early_stopping"]}
    return sampling_params(process=process, **options)
