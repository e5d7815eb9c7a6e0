"""What the causal language models share: Llama's body, the heads, and their tables."""

from collections.abc import Callable, Sequence
from typing import Any

import nnkit as nk
from nnkit.layers.activations import Activation
from nnkit.models.families import heads, links
from nnkit.models.families.blocks import SMALL_NORMAL, Outputs, gated_feed_forward, stack
from nnkit.models.families.config import Config
from nnkit.models.families.family import Architecture, Family, Head
from nnkit.models.families.quirks import last_token
from nnkit.models.families.rope import checked_windowed, rope_of


def attention(heads: int, mask: nk.Node, **options: Any) -> nk.Fragment:
    attend = nk.attention(heads, causal=True, kernel_init=SMALL_NORMAL, name="attention", **options)
    return attend.using(mask=mask)


def mlp(width: int, hidden: int, activation: Activation, use_bias: bool = False) -> nk.Fragment:
    if activation == "silu" and not use_bias:
        return nk.swiglu(hidden, kernel_init=SMALL_NORMAL, name="mlp")
    return gated_feed_forward(width, hidden, activation, use_bias=use_bias)


def windows(window: int | None, windowed: Sequence[bool] | None, depth: int) -> list[int | None]:
    """Each block's window. By default all have one."""
    flags = checked_windowed(windowed, depth, lambda index: True)
    return [window if flag else None for flag in flags]


def body(
    attend: Callable[[int | None], nk.Fragment],
    mlp: nk.Fragment,
    windows: Sequence[int | None],
    epsilon: float,
) -> nk.Fragment:
    """Llama's blocks, one for each of `windows`, and its last norm."""

    def norm(name: str) -> nk.Layer:
        return nk.rms_norm(epsilon=epsilon, name=name)

    def block(window: int | None) -> nk.Fragment:
        attention_half = nk.residual(norm("attention_norm") >> attend(window))
        return attention_half >> nk.residual(norm("mlp_norm") >> mlp)

    return stack(block, windows) >> norm("norm")


def outputs(
    x: nk.Node,
    inputs: tuple[nk.Node, nk.Node],
    vocab_size: int,
    head: str | None,
    classes: int | None,
    tied: bool,
    padding_id: int | None,
    classifier_dropout: float,
) -> Outputs:
    head = heads.chosen(head, classes)
    if head == "vocabulary":
        return heads.token_logits(x, vocab_size, tied)
    if head != "pooled":
        return heads.per_token(x, head, classes, classifier_dropout)
    ids, mask = inputs
    pooled = last_token(padding_id=padding_id, name="pooled")(x, ids, mask=mask)
    if classes is None:
        return {"hidden": x, "pooled": pooled}
    return pooled >> nk.dense(classes, use_bias=False, name="classifier")


OPTIONS: dict[str, str] = {
    "vocab_size": "vocab_size",
    "max_position_embeddings": "max_length",
    "hidden_size": "width",
    "num_hidden_layers": "depth",
    "num_attention_heads": "heads",
    "num_key_value_heads": "kv_heads",
    "head_dim": "head_size",
    "intermediate_size": "hidden",
    "attention_dropout": "attention_dropout",
    "rms_norm_eps": "epsilon",
}
FIXED: dict[str, object] = {
    "is_causal": True,
    "partial_rotary_factor": 1,
    "token_classification_bias": True,
}
SCORE: links.LinksByModule = {"score": links.weights("classifier/")}


def _mlp_links(part: str) -> list[links.Link]:
    return links.weights(f"blocks/{{}}/mlp/{part}_") + links.weights(f"blocks/{{}}/mlp/{part}/")


TENSORS: dict[str, list[links.Link]] = {
    "embed_tokens": links.table("tokens"),
    "layers.{}.input_layernorm": links.norm("blocks/{}/attention_norm"),
    "layers.{}.self_attn": links.attention("blocks/{}/attention", "q_proj k_proj v_proj o_proj"),
    "layers.{}.self_attn.q_norm": links.single("weight", "blocks/{}/attention/query_scale"),
    "layers.{}.self_attn.k_norm": links.single("weight", "blocks/{}/attention/key_scale"),
    "layers.{}.post_attention_layernorm": links.norm("blocks/{}/mlp_norm"),
    "layers.{}.mlp.gate_proj": _mlp_links("gate"),
    "layers.{}.mlp.up_proj": _mlp_links("up"),
    "layers.{}.mlp.down_proj": _mlp_links("down"),
    "norm": links.norm("norm"),
}


def head_options(config: Config, head: Head) -> dict[str, Any]:
    options = {"head": head.name, "classes": head.classes, "tied": head.tied}
    rates = dict.fromkeys(["hidden_dropout", "classifier_dropout"], "classifier_dropout")
    return options | config.options({"pad_token_id": "padding_id", **rates})


def options(config: Config, head: Head, base: float, max_length: int) -> dict[str, Any]:
    """The options that all of Llama's kin have. `base` and `max_length` are the defaults."""
    given = config.options(OPTIONS | {"hidden_act": "activation"})
    if config.nullable("num_key_value_heads", 1) is None:
        given["kv_heads"] = None
    max_length = given.get("max_length", max_length)
    # As in transformers, the older spelling replaces the newer one whole.
    section = config.section("rope_scaling", "rope_parameters")
    section.require({"full_attention": None, "sliding_attention": None})
    if original := config.get("original_max_position_embeddings"):
        section = section.updated(Config({"original_max_position_embeddings": original}))
    rope = rope_of(section, config.get("rope_theta", base), max_length)
    if section.get("rope_type", section.get("type")) in ("linear", "yarn"):
        # These stretch the context, and a config that is edited to use them keeps its old length.
        original = section.get("original_max_position_embeddings", max_length)
        given["max_length"] = max(max_length, int(original * section.get("factor", 1)))
    return given | {"rope": rope} | head_options(config, head)


def architectures(name: str, answers_prefix: str = "model.") -> dict[str, Architecture]:
    tie = ("lm_head.weight", "embed_tokens.weight")
    return {
        f"{name}ForCausalLM": Architecture("vocabulary", "model.", heads.LM_HEAD, tie),
        f"{name}Model": Architecture("tokens"),
        f"{name}ForSequenceClassification": Architecture("pooled", "model.", SCORE),
        f"{name}ForTokenClassification": Architecture("tokens", "model.", SCORE),
        f"{name}ForQuestionAnswering": Architecture("answers", answers_prefix, heads.ANSWERS),
    }


def family(
    build: Callable[[Config, Head], Outputs],
    architectures: dict[str, Architecture],
    tensors: links.LinksByModule = TENSORS,
) -> Family:
    return Family(
        build,
        architectures,
        tensors,
        FIXED,
        spare=r".*rotary_emb\.inv_freq|lm_head\.weight",
        ties=lambda config: config.get("tie_word_embeddings", False),
    )
