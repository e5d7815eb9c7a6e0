"""A Hugging Face config, which remembers the keys that were read."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeVar

from nnkit.errors import BadFileError, suggestion
from nnkit.layers.activations import Activation
from nnkit.models.blocks import EXACT_GELU
from nnkit.models.quirks import quick_gelu

T = TypeVar("T")

ACTIVATIONS: dict[str, Activation] = {
    "gelu": EXACT_GELU,
    "gelu_new": "gelu",
    "gelu_fast": "gelu",
    "gelu_pytorch_tanh": "gelu",
    "quick_gelu": quick_gelu(),
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
    "tanh": "tanh",
}

# Keys that any config may have. They change no output, unless a family reads them.
_BOOKKEEPING = """
    transformers_version transformers.js_config dtype torch_dtype name_or_path use_bfloat16
    torchscript tf_legacy_loss attn_implementation chunk_size_feed_forward gradient_checkpointing
    initializer_factor init_std unsloth_version unsloth_fixed
    initializer_range finetuning_task problem_type id2label label2id num_labels tokenizer_class
    return_dict output_attentions output_hidden_states output_past use_cache is_decoder
    is_encoder_decoder add_cross_attention cross_attention_hidden_size tie_encoder_decoder
    tie_word_embeddings sentence_transformers sbert_ce_default_activation_function
"""
_GENERATION = """
    bos_token_id eos_token_id eos_token_ids pad_token_id sep_token_id decoder_start_token_id prefix
    task_specific_params max_length min_length do_sample early_stopping num_beams num_beam_groups
    diversity_penalty temperature top_k top_p typical_p repetition_penalty length_penalty
    no_repeat_ngram_size encoder_no_repeat_ngram_size bad_words_ids num_return_sequences
    output_scores return_dict_in_generate forced_bos_token_id forced_eos_token_id suppress_tokens
    begin_suppress_tokens remove_invalid_values exponential_decay_length_penalty epsilon_cutoff
    eta_cutoff encoder_repetition_penalty forced_decoder_ids force_bos_token_to_be_generated
"""
_HARMLESS = frozenset(_BOOKKEEPING.split() + _GENERATION.split())


class Config:
    """A key that is absent or null has transformers' default, which is also the builder's."""

    def __init__(self, values: Mapping[str, object], prefix: str = "") -> None:
        self._values = {key: value for key, value in values.items() if value not in (None, {})}
        self._nulls = {key for key, value in values.items() if value is None}
        self._prefix = prefix  # of a section's keys, in messages
        self._read: set[str] = set()
        self._sections: list[Config] = []

    def get(self, key: str, default: object = None) -> Any:
        self._read.add(key)
        return self._values.get(key, default)

    def nullable(self, key: str, default: object) -> Any:
        """A key for which null means none, and not the default."""
        return self.get(key, None if key in self._nulls else default)

    def _refusal(self, key: str, value: object, advice: str) -> BadFileError:
        return BadFileError(
            f"The config has {self._prefix}{key}={value!r}, which nnkit does not implement. {advice}"
        )

    def one_of(self, key: str, value: object, choices: Collection[T]) -> T:
        """The choice that equals `value`, which the config has under `key`."""
        for choice in choices:
            if value == choice:
                return choice
        raise self._refusal(key, value, suggestion(value, choices))

    def choice(self, key: str, choices: Sequence[T]) -> T:
        """One of `choices`, by default the first."""
        return self.one_of(key, self.get(key, choices[0]), choices)

    def require(self, fixed: Mapping[str, object]) -> None:
        """Refuse any other value of these keys."""
        for key, value in fixed.items():
            self.choice(key, [value])

    def activation(self, key: str, name: str) -> Activation:
        return ACTIVATIONS[self.one_of(key, name, ACTIVATIONS)]

    def options(
        self, table: Mapping[str, str], defaults: Mapping[str, object] | None = None
    ) -> dict[str, Any]:
        """A builder's options, by a table from keys to options. A later key wins."""
        options = dict(defaults or {})
        for key, option in table.items():
            value = self.get(key)
            if value is None:
                continue
            options[option] = (
                self.activation(key, value) if option.endswith("activation") else value
            )
        return options

    def architecture(self, choices: Sequence[str]) -> str:
        """The name of transformers' class, by default the first of `choices`."""
        names = self.get("architectures") or choices
        return self.one_of("architectures", names[0], choices)

    def classes(self, default: int) -> int:
        return len(self.get("id2label", ())) or self.get("num_labels", default)

    def side(self, key: str, default: int) -> int:
        """The side of a square, which is written as a number or as a pair."""
        value = self.get(key, default)
        if not isinstance(value, list):
            return value
        if len(value) != 2 or value[0] != value[1]:
            raise self._refusal(key, value, "It must be square.")
        return value[0]

    def section(self, *keys: str) -> "Config":
        """The object under the first of `keys` that has one."""
        present = [key for key in keys if self.get(key) is not None]
        key = present[0] if present else keys[0]
        if not isinstance(values := self.get(key, {}), dict):
            raise self._refusal(key, values, "It must be an object.")
        self._sections.append(Config(values, f"{self._prefix}{key}."))
        return self._sections[-1]

    def updated(self, other: "Config") -> "Config":
        """A section with the keys of another over its own."""
        self._read.update(self._values)
        other._read.update(other._values)
        prefix = other._prefix if other._values else self._prefix
        self._sections.append(Config({**self._values, **other._values}, prefix))
        return self._sections[-1]

    def unknown(self, harmless: Collection[str] = ()) -> list[str]:
        """The keys that nothing has read, and that might change an output."""
        known = self._read | _HARMLESS | set(harmless)
        unread = [key for key in self._values if key not in known]
        keys = [self._prefix + key for key in unread if not key.startswith("_")]
        for section in self._sections:
            keys += section.unknown(harmless)
        return keys
