"""What the decoder-only language models share: Llama's body, the heads, and their tables."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import nnkit as nk
from nnkit.layers.activations import Activation
from nnkit.models.families import links, parts
from nnkit.models.families.config import SIZES, TEXT, Config, Options, read_rope
from nnkit.models.families.family import Architecture, Family, HeadSpec
from nnkit.models.families.parts import SMALL_NORMAL, Outputs
from nnkit.models.families.quirks import last_token


def llama_like(
    *,
    vocab_size: int,
    width: int,
    depth: int,
    heads: int,
    hidden: int,
    attention_dropout: float,
    epsilon: float,
    tied: bool,
    classes: int | None,
    head: str | None,
    padding_id: int | None,
    classifier_dropout: float,
    activation: Activation = "silu",
    window: int | None = None,
    windowed: Sequence[bool] | None = None,
    attention_bias: bool | tuple[str, ...] = False,
    mlp_bias: bool = False,
    moe: Callable[[nk.Node], nk.Fragment] | None = None,
    **attention_options: Any,
) -> Outputs:
    """Llama, with every option of its variants. Their builders pass all theirs on, by `locals()`.

    `moe` takes the mask, and gives the layers that stand in for the MLP. Further options, such as
    `kv_heads` and `rope`, are those of `nk.attention`.
    """
    ids, mask = parts.token_inputs()
    feed_forward = moe(mask) if moe else mlp(width, hidden, activation, mlp_bias)
    norm = partial(nk.rms_norm, epsilon=epsilon)
    attention_options |= {"causal": True, "dropout": attention_dropout, "use_bias": attention_bias}

    def block(window: int | None) -> nk.Fragment:
        attend = parts.attention(heads, window=window, **attention_options).using(mask=mask)
        attention = nk.residual(norm(name="attention_norm") >> attend)
        return attention >> nk.residual(norm(name="mlp_norm") >> feed_forward)

    windowed = parts.check_windowed(windowed, depth, lambda index: True)
    blocks = parts.stack(block, [window if flag else None for flag in windowed])
    x = ids >> nk.embedding(vocab_size, width, name="tokens") >> blocks >> norm(name="norm")
    return outputs(x, ids, mask, vocab_size, head, classes, tied, padding_id, classifier_dropout)


def mlp(width: int, hidden: int, activation: Activation, use_bias: bool = False) -> nk.Fragment:
    """A gated MLP, as the single layer `nk.swiglu` where that has the options."""
    if activation == "silu" and not use_bias:
        return nk.swiglu(hidden, kernel_init=SMALL_NORMAL, name="mlp")
    return parts.gated_mlp(width, hidden, activation, use_bias=use_bias)


def outputs(
    x: nk.Node,
    ids: nk.Node,
    mask: nk.Node,
    vocab_size: int,
    head: str | None,
    classes: int | None,
    tied: bool,
    padding_id: int | None,
    dropout: float,
) -> Outputs:
    """The head on a decoder's hidden states `x`. "pooled" reads each row at its last real token."""
    head = parts.check_head(head, classes)
    if head == "vocabulary":
        return parts.lm_head(x, vocab_size, tied)
    if head != "pooled":
        return parts.token_outputs(x, head, classes, dropout)
    pooled = last_token(padding_id=padding_id, name="pooled")(x, ids, mask=mask)
    return parts.pooled_outputs(x, pooled, classes, use_bias=False)


HEAD_OPTIONS: dict[str, str] = {
    "pad_token_id": "padding_id",
    "hidden_dropout": "classifier_dropout",
    "classifier_dropout": "classifier_dropout",
}
OPTIONS: dict[str, str] = {
    **TEXT,
    **SIZES,
    **HEAD_OPTIONS,
    "num_key_value_heads": "kv_heads",
    "head_dim": "head_size",
    "intermediate_size": "hidden",
    "attention_dropout": "attention_dropout",
    "rms_norm_eps": "epsilon",
}
LLAMA_OPTIONS: dict[str, str] = OPTIONS | {"hidden_act": "activation"}
FIXED: dict[str, object] = {
    "is_causal": True,
    "partial_rotary_factor": 1,
    "token_classification_bias": True,
}
BLOCK = {
    "input_layernorm": links.norm("attention_norm"),
    "self_attn": links.attention("q_proj k_proj v_proj o_proj"),
    "self_attn.q_norm": links.single("weight", "attention/query_scale"),
    "self_attn.k_norm": links.single("weight", "attention/key_scale"),
    "post_attention_layernorm": links.norm("mlp_norm"),
    # The MLP is one `nk.swiglu`, or three dense layers.
    "mlp.gate_proj": links.linear("mlp/gate_") + links.linear("mlp/gate/"),
    "mlp.up_proj": links.linear("mlp/up_") + links.linear("mlp/up/"),
    "mlp.down_proj": links.linear("mlp/down_") + links.linear("mlp/down/"),
}
OUTSIDE_BLOCKS = {"embed_tokens": links.embedding("tokens"), "norm": links.norm("norm")}
TENSORS: links.LinksByModule = OUTSIDE_BLOCKS | links.blocks("layers", BLOCK)
SCORE: links.LinksByModule = {"score": links.linear("classifier/")}
TIE = ("lm_head.weight", "embed_tokens.weight")
CAUSAL_LM: Architecture = Architecture("vocabulary", "model.", links.LM_HEAD, TIE)


def derive(config: Config, head: HeadSpec, options: Options) -> Options:
    """`rope`, `max_length` and `kv_heads`, as the config of Llama or a variant gives them."""
    max_length = options["max_length"]
    # As in transformers, the older spelling replaces the newer one whole.
    section = config.section("rope_scaling", "rope_parameters")
    section.require({"full_attention": None, "sliding_attention": None})
    if original := config.get("original_max_position_embeddings"):
        section = section.updated(Config({"original_max_position_embeddings": original}))
    rope = read_rope(section, config.get("rope_theta", options["rope"]), max_length)
    if section.get("rope_type", section.get("type")) in ("linear", "yarn"):
        # These stretch the context, and a config that is edited to use them keeps its old length.
        original = section.get("original_max_position_embeddings", max_length)
        max_length = max(max_length, int(original * section.get("factor", 1)))
    kv_heads = config.nullable("num_key_value_heads", options["kv_heads"])
    return {"rope": rope, "max_length": max_length, "kv_heads": kv_heads}


def architectures(name: str, answers_prefix: str = "model.") -> dict[str, Architecture]:
    """The five classes that transformers has for Llama and each variant."""
    return {
        f"{name}ForCausalLM": CAUSAL_LM,
        f"{name}Model": Architecture("tokens"),
        f"{name}ForSequenceClassification": Architecture("pooled", "model.", SCORE),
        f"{name}ForTokenClassification": Architecture("tokens", "model.", SCORE),
        f"{name}ForQuestionAnswering": Architecture("answers", answers_prefix, links.ANSWERS),
    }


# `Family`, with Llama's fields as the defaults.
family: Callable[..., Family] = partial(
    Family,
    tensors=TENSORS,
    fixed=FIXED,
    spare=r".*rotary_emb\.inv_freq|lm_head\.weight",
    derive=derive,
    ties=lambda config: config.get("tie_word_embeddings", False),
)
