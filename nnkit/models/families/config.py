"""Reading a Hugging Face config.json into a builder's options. Values are checked as they are read."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from nnkit import checks
from nnkit.errors import BadFileError, BadTypeError, NNKitError, suggestion
from nnkit.layers.activations import Activation
from nnkit.models.families.parts import EXACT_GELU, Rope
from nnkit.models.families.quirks import quick_gelu

T = TypeVar("T")
Check = Callable[[str, Any], object]
Options = dict[str, Any]  # a builder's keyword arguments

# Tables from transformers' usual keys to the builders' options. Where a family has its own key for a
# size, as GPT-2 has `n_embd`, transformers lets the usual one win, so SIZES comes last in its table.
SIZES = {"hidden_size": "width", "num_hidden_layers": "depth", "num_attention_heads": "heads"}
TRANSFORMER = SIZES | {
    "intermediate_size": "hidden",
    "hidden_act": "activation",
    "layer_norm_eps": "epsilon",
}
TEXT = {"vocab_size": "vocab_size", "max_position_embeddings": "max_length"}
DROPOUTS = {"hidden_dropout_prob": "dropout", "attention_probs_dropout_prob": "attention_dropout"}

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


def _instance(kind: type, noun: str) -> Check:
    def check(key: str, value: object) -> None:
        if not isinstance(value, kind):
            raise BadTypeError(f"{key} must be {noun}, got {value!r}.")

    return check


# The type and range of each key, in whichever family reads it.
_KEYS_BY_CHECK: dict[Check, str] = {
    checks.integer: """
        vocab_size type_vocab_size max_position_embeddings
        max_source_positions max_target_positions n_positions hidden_size dim d_model n_embd
        embedding_size intermediate_size hidden_dim d_ff n_inner encoder_ffn_dim decoder_ffn_dim
        num_attention_heads num_key_value_heads num_heads n_heads n_head encoder_attention_heads
        decoder_attention_heads head_dim d_kv num_local_experts num_experts num_experts_per_tok
        relative_attention_num_buckets relative_attention_max_distance num_channels num_mel_bins
        projection_dim classifier_proj_size local_attention global_attn_every_n_layers
        sliding_window_pattern mask_time_length mask_feature_length
    """,
    partial(checks.integer, minimum=0): """
        num_hidden_layers num_layers num_decoder_layers n_layers n_layer encoder_layers
        decoder_layers num_labels mask_time_min_masks mask_feature_min_masks
    """,
    partial(checks.integer, minimum=None): "sliding_window max_window_layers",
    checks.integers: "image_size patch_size",
    partial(checks.integers, minimum=0): "hidden_sizes depths",
    partial(checks.integers, minimum=None): "pad_token_id eos_token_id decoder_start_token_id",
    checks.positive: """
        layer_norm_eps layer_norm_epsilon rms_norm_eps norm_eps rope_theta rope_local_base_freq
        global_rope_theta local_rope_theta factor low_freq_factor high_freq_factor mlp_ratio
        query_pre_attn_scalar final_logit_softcapping original_max_position_embeddings
    """,
    partial(checks.number, low=0, ends="[)"): """
        attention_factor beta_fast beta_slow mscale mscale_all_dim layerscale_value
        layer_scale_init_value router_aux_loss_coef router_jitter_noise mask_time_prob
        mask_feature_prob
    """,
    lambda key, value: checks.rate(value, key): """
        dropout dropout_rate attention_dropout activation_dropout embedding_dropout mlp_dropout
        hidden_dropout classifier_dropout qa_dropout seq_classif_dropout hidden_dropout_prob
        attention_probs_dropout_prob resid_pdrop attn_pdrop embd_pdrop drop_path_rate
        encoder_layerdrop decoder_layerdrop
    """,
    _instance(bool, "true or false"): """
        tie_word_embeddings attention_bias mlp_bias norm_bias classifier_bias decoder_bias qkv_bias
        scale_embedding scale_decoder_outputs is_gated_act use_sliding_window use_swiglu_ffn
        downsample_in_first_stage apply_spec_augment truncate
    """,
    _instance(list, "a list"): "architectures layer_types",
    _instance(dict, "an object"): "id2label",
    _instance(str, "a string"): "feed_forward_proj",
}
_CHECKS = {key: check for check, keys in _KEYS_BY_CHECK.items() for key in keys.split()}


class Config:
    """A config.json, or a section of one. A key that is absent or null has its default.

    A family must read every key that changes transformers' results, in training or in inference,
    and either follow it or refuse it. Keys that no one reads are ignored.
    """

    def __init__(self, values: Mapping[str, object], prefix: str = "") -> None:
        self._values = {key: value for key, value in values.items() if value not in (None, {})}
        self._nulls = {key for key, value in values.items() if value is None}
        self._prefix = prefix  # the section's path, for messages

    def get(self, key: str, default: object = None) -> Any:
        if key not in self._values:
            return default
        if key in _CHECKS:
            try:
                _CHECKS[key](key, self._values[key])
            except NNKitError as error:
                raise BadFileError(f"In config.json, {self._prefix}{error}") from None
        return self._values[key]

    def nullable(self, key: str, default: object) -> Any:
        """`get` for a key whose null means None, and not the default."""
        return self.get(key, None if key in self._nulls else default)

    def _refusal(self, key: str, value: object, advice: str) -> BadFileError:
        return BadFileError(
            f"The config has {self._prefix}{key}={value!r}, which nnkit does not implement. {advice}"
        )

    def one_of(self, key: str, value: object, choices: Collection[T]) -> T:
        """The choice that equals `value`. If there is none, the error names `key`."""
        for choice in choices:
            if value == choice:
                return choice
        advice = "It must be absent." if list(choices) == [None] else suggestion(value, choices)
        raise self._refusal(key, value, advice)

    def choice(self, key: str, choices: Sequence[T]) -> T:
        """The key's value, which must be one of `choices`, and by default is the first."""
        return self.one_of(key, self.get(key, choices[0]), choices)

    def require(self, fixed: Mapping[str, object]) -> None:
        """Refuse any other value of these keys."""
        for key, value in fixed.items():
            self.choice(key, [value])

    def activation(self, key: str, name: str) -> Activation:
        return ACTIVATIONS[self.one_of(key, name, ACTIVATIONS)]

    def options(self, table: Mapping[str, str]) -> Options:
        """The options that the config sets, by a table from keys to options. A later key wins."""
        return {
            option: self.activation(key, value) if option.endswith("activation") else value
            for key, option in table.items()
            if (value := self.get(key)) is not None
        }

    def architecture(self, choices: Sequence[str]) -> str:
        """The name of transformers' class, by default the first of `choices`."""
        names = self.get("architectures") or choices
        return self.one_of("architectures", names[0], choices)

    def classes(self, default: int) -> int:
        return self.get("num_labels") or len(self.get("id2label", ())) or default

    def side(self, key: str, default: int) -> int:
        """The side of a square, which is written as a number or as a pair."""
        value = self.get(key, default)
        if not isinstance(value, list):
            return value
        if len(value) != 2 or value[0] != value[1]:
            raise self._refusal(key, value, "It must be square.")
        return value[0]

    def section(self, *keys: str) -> "Config":
        """The object under the first of `keys` that is present, or an empty one."""
        key = next((key for key in keys if key in self._values), keys[0])
        if not isinstance(values := self.get(key, {}), dict):
            raise self._refusal(key, values, "It must be an object.")
        return Config(values, f"{self._prefix}{key}.")

    def updated(self, other: "Config") -> "Config":
        """This section, with the keys of another in place of its own."""
        prefix = (other._values and other._prefix) or self._prefix
        return Config({**self._values, **other._values}, prefix)


def same_names(keys: str) -> dict[str, str]:
    """The table for keys, separated by spaces, that are spelled as their options are."""
    return {key: key for key in keys.split()}


def read_patches(config: Config, size: int, patch: int) -> Options:
    """The sides of a vision transformer's image and patches, given their defaults."""
    return {"size": config.side("image_size", size), "patch": config.side("patch_size", patch)}


_ROPE_KEYS = {
    "default": "",
    "linear": "factor",
    "llama3": "factor low_freq_factor high_freq_factor original_max_position_embeddings",
    "yarn": """
        factor original_max_position_embeddings attention_factor beta_fast beta_slow mscale
        mscale_all_dim truncate
    """,
}
_LAYER_TYPES = ("full_attention", "sliding_attention")


def read_rope(section: Config, base: float, max_length: int) -> Rope:
    """The option `rope`, from a section such as `rope_parameters`. `base` is its default base."""
    section.require({"partial_rotary_factor": 1})
    old_spelling = section.choice("type", list(_ROPE_KEYS))
    kind = section.one_of("rope_type", section.get("rope_type", old_spelling), _ROPE_KEYS)
    base = section.get("rope_theta", base)
    if kind == "default":
        return base
    rope = section.options(same_names(_ROPE_KEYS[kind]))
    if kind != "linear":
        original = rope.setdefault("original_max_position_embeddings", max_length)
    if kind == "yarn":
        rope.setdefault("factor", max_length / original)
    return {"rope_type": kind, "rope_theta": base, **rope}


def read_two_ropes(config: Config, options: Options, scales_windows: bool) -> Options:
    """`rope` and `window_rope`, from sections for each type of layer. `options` has their bases."""
    full, sliding = map(config.section("rope_parameters").section, _LAYER_TYPES)
    scaling = config.section("rope_scaling")
    sections = {
        "rope": full.updated(scaling),
        "window_rope": sliding.updated(scaling) if scales_windows else sliding,
    }
    return {
        option: read_rope(section, options[option], options["max_length"])
        for option, section in sections.items()
    }


def read_windowed(config: Config, depth: int, default: Callable[[int], bool]) -> list[bool]:
    """Whether each block has a sliding window: by `layer_types`, or else `default(index)`."""
    if (names := config.get("layer_types")) is None:
        return [default(index) for index in range(depth)]
    if len(names) != depth:
        raise BadFileError(f"In config.json, layer_types has {len(names)} of {depth} layers.")
    return [config.one_of("layer_types", name, _LAYER_TYPES) != "full_attention" for name in names]
