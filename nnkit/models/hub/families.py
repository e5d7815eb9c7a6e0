"""From a Hugging Face config to a model, and from our names of weights to theirs."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import nnkit as nk
from nnkit.errors import BadFileError, suggestion
from nnkit.models import language, vision

_ACTIVATIONS = {
    **dict.fromkeys(["gelu_new", "gelu_fast", "gelu_pytorch_tanh"], "gelu"),
    **dict.fromkeys(["silu", "swish"], "silu"),
    "gelu": nk.gelu(approximate=False),
    "relu": "relu",
}


class Config(dict[str, Any]):
    """An option that a config leaves out has transformers' default, which is also ours."""

    def options(self, **names: str) -> dict[str, Any]:
        """Our options, given their names in the config."""
        found = {
            ours: self[theirs] for ours, theirs in names.items() if self.get(theirs) is not None
        }
        if "activation" in found:
            found["activation"] = self.pick(names["activation"], _ACTIVATIONS, None)
        return found

    def pick(self, name: str, choices: Mapping[Any, Any], default: Any) -> Any:
        value = self.get(name, default)
        if not any(value == choice for choice in choices):
            raise BadFileError(
                f"The config has {name}={value!r}, which nnkit does not implement. "
                + suggestion(value, choices)
            )
        return choices[value]

    def require(self, **defaults: Any) -> None:
        """Refuse any other value of options that change the result."""
        for name, default in defaults.items():
            if self.get(name) not in (None, {}):
                self.pick(name, {default: None}, default)

    def head(self, choices: Mapping[str, Any]) -> Any:
        """What the config's architecture stands for. The first is the default."""
        name = (self.get("architectures") or list(choices))[0]
        return Config(architectures=name).pick("architectures", choices, None)

    @property
    def classes(self) -> int:
        return len(self.get("id2label") or ()) or int(self.get("num_labels", 2))


_SIZES = {"width": "hidden_size", "depth": "num_hidden_layers", "heads": "num_attention_heads"}
_SIZES["hidden"] = "intermediate_size"
_ENCODER = _SIZES | {
    "activation": "hidden_act",
    "dropout": "hidden_dropout_prob",
    "attention_dropout": "attention_probs_dropout_prob",
    "epsilon": "layer_norm_eps",
}
_TEXT = {"vocab_size": "vocab_size", "max_length": "max_position_embeddings"}


def _gpt2(config: Config, _: Collection[str]) -> Any:
    config.head({"GPT2LMHeadModel": None})
    config.require(
        scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False, add_cross_attention=False
    )
    options = config.options(
        vocab_size="vocab_size",
        max_length="n_positions",
        width="n_embd",
        depth="n_layer",
        heads="n_head",
        hidden="n_inner",
        activation="activation_function",
        dropout="resid_pdrop",
        attention_dropout="attn_pdrop",
        embedding_dropout="embd_pdrop",
        epsilon="layer_norm_epsilon",
        tied="tie_word_embeddings",
    )
    return language.gpt2(**options)


def _llama(config: Config, _: Collection[str]) -> Any:
    config.head({"LlamaForCausalLM": None})
    config = Config(
        config | (config.get("rope_scaling") or {}) | (config.get("rope_parameters") or {})
    )
    config.require(
        rope_type="default",
        type="default",
        partial_rotary_factor=1,
        hidden_act="silu",
        mlp_bias=False,
    )
    options = config.options(
        **_SIZES | _TEXT,
        kv_heads="num_key_value_heads",
        head_size="head_dim",
        rope="rope_theta",
        attention_bias="attention_bias",
        attention_dropout="attention_dropout",
        epsilon="rms_norm_eps",
        tied="tie_word_embeddings",
    )
    return language.llama(**options)


def _bert(config: Config, tensors: Collection[str]) -> Any:
    heads = {
        "BertModel": {"head": "pooled" if "pooler.dense.weight" in tensors else "tokens"},
        "BertForSequenceClassification": {"classes": config.classes},
        "BertForTokenClassification": {"classes": config.classes, "head": "tokens"},
        "BertForMaskedLM": {"head": "vocabulary"},
    }
    config.require(
        position_embedding_type="absolute",
        is_decoder=False,
        add_cross_attention=False,
        tie_word_embeddings=True,
    )
    options = config.options(**_ENCODER | _TEXT, types="type_vocab_size")
    return language.bert(**options, **config.head(heads))


def _vit(config: Config, tensors: Collection[str]) -> Any:
    classes = config.head({"ViTModel": None, "ViTForImageClassification": config.classes})
    config.require(qkv_bias=True, pooler_act="tanh")
    options = config.options(
        **_ENCODER, size="image_size", channels="num_channels", patch="patch_size"
    )
    pooler = classes is None and "pooler.dense.weight" in tensors
    return vision.vit(classes=classes, pooler=pooler, **options)


def _resnet(config: Config, _: Collection[str]) -> Any:
    config.require(hidden_act="relu", downsample_in_bottleneck=False)
    return vision.resnet(
        classes=config.head({"ResNetModel": None, "ResNetForImageClassification": config.classes}),
        bottleneck=config.pick("layer_type", {"bottleneck": True, "basic": False}, "bottleneck"),
        first_stride=2 if config.get("downsample_in_first_stage") else 1,
        **config.options(
            channels="num_channels", stem="embedding_size", widths="hidden_sizes", depths="depths"
        ),
    )


class Family(NamedTuple):
    model: Callable[[Config, Collection[str]], Any]
    prefix: str  # which the names of the body's tensors may have
    modules: dict[str, str]  # patterns replaced in turn in our dotted name, to give theirs
    spare: str  # tensors that checkpoints hold and transformers does not use either


FAMILIES = {
    "gpt2": Family(
        _gpt2,
        "transformer.",
        {
            "^tokens": "wte",
            "^positions": "wpe",
            "^norm": "ln_f",
            "^head": "lm_head",
            "^blocks": "h",
            "attention_norm": "ln_1",
            "mlp_norm": "ln_2",
            "attention.output": "attn.c_proj",
            r"attention.\w+": "attn.c_attn",
            "up$": "mlp.c_fc",
            "down$": "mlp.c_proj",
        },
        r"h\.\d+\.attn\.(masked_)?bias|lm_head\.weight",
    ),
    "llama": Family(
        _llama,
        "model.",
        {
            "^tokens": "embed_tokens",
            "^head": "lm_head",
            "^blocks": "layers",
            "attention_norm": "input_layernorm",
            r"attention\.(\w)\w+": r"self_attn.\1_proj",
            "mlp_norm": "post_attention_layernorm",
            r"mlp\.(\w+)": r"mlp.\1_proj",
        },
        r".*rotary_emb\.inv_freq|lm_head\.weight",
    ),
    "bert": Family(
        _bert,
        "bert.",
        {
            "^tokens": "embeddings.word_embeddings",
            "^segments": "embeddings.token_type_embeddings",
            "^positions": "embeddings.position_embeddings",
            "^norm": "embeddings.LayerNorm",
            "^pooler": "pooler.dense",
            "^transform": "cls.predictions.transform.dense",
            "^head_norm": "cls.predictions.transform.LayerNorm",
            "^head": "cls.predictions",
            "^blocks": "encoder.layer",
            r"attention\.(query|key|value)": r"attention.self.\1",
            r"attention\.output": "attention.output.dense",
            "attention_norm": "attention.output.LayerNorm",
            "mlp_norm": "output.LayerNorm",
            "up$": "intermediate.dense",
            "down$": "output.dense",
        },
        r"embeddings\.position_ids|pooler\..*|cls\.(seq_relationship|predictions\.decoder)\..*",
    ),
    "vit": Family(
        _vit,
        "vit.",
        {
            "^patches": "embeddings.patch_embeddings.projection",
            "^norm": "layernorm",
            "^pooler": "pooler.dense",
            "^blocks": "encoder.layer",
            r"attention\.(query|key|value)": r"attention.attention.\1",
            r"attention\.output": "attention.output.dense",
            "attention_norm": "layernorm_before",
            "mlp_norm": "layernorm_after",
            "up$": "intermediate.dense",
            "down$": "output.dense",
        },
        r"pooler\..*",
    ),
    "resnet": Family(
        _resnet,
        "resnet.",
        {
            "^stem": "embedder.embedder",
            "^classifier": "classifier.1",
            r"^stage_(\d+)\.(\d+)\.(\d)": r"stage_\1.\2.layer.\3",
            r"^stage_(\d+)": r"encoder.stages.\1.layers",
            "conv_0": "convolution",
            "batch_norm_0": "normalization",
        },
        r".*\.num_batches_tracked",
    ),
}
