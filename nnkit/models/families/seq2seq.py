"""What the encoder-decoders share: their inputs, the blocks of BART and Whisper, and the tables."""

from collections.abc import Callable

import numpy as np

import nnkit as nk
from nnkit.layers.activations import Activation
from nnkit.models.families import links, parts
from nnkit.models.families.config import SIZES
from nnkit.models.families.quirks import layer_drop

HEADS = ("vocabulary", "decoder", "pooled", "answers")


def text_inputs(head: str, start_id: int) -> tuple[nk.Node, nk.Node, nk.Node]:
    """The encoder's ids and mask, and the decoder's ids.

    Heads that read a single text take it as "ids", and the decoder gets it shifted right.
    """
    if head in ("vocabulary", "decoder"):
        return *parts.token_inputs("source", "source_mask"), nk.input("ids", (None, None))
    ids, mask = parts.token_inputs()
    start = nk.constant(np.full((1, 1), start_id, np.int32))
    return ids, mask, nk.concatenate(start, ids, axis=1)[:, :-1]


def blocks(
    normed: Callable[[str, nk.Fragment, float, float], nk.Fragment],
    width: int,
    activation: Activation,
    dropouts: tuple[float, float, float],
    depth: int,
    heads: int,
    hidden: int,
    skip_rate: float,
    use_bias: bool | tuple[str, ...] = True,
    **source: nk.Node,
) -> nk.Fragment:
    """The blocks of BART, for which `normed` is `post_norm`, or of Whisper, with `pre_norm`.

    `source` has what attention needs of the encoder's side: its `mask`, if any, and in a decoder its
    output as `context`. A step of training skips each block at the `skip_rate`.
    """
    dropout, attention_dropout, activation_dropout = dropouts

    def attention(name: str, causal: bool, **arguments: nk.Node) -> nk.Fragment:
        attend = parts.attention(
            heads, causal=causal, dropout=attention_dropout, use_bias=use_bias, name=name
        )
        return normed(name, attend.using(**arguments), 1e-5, dropout)

    if "context" in source:
        block = attention("attention", True) >> attention("cross_attention", False, **source)
    else:
        block = attention("attention", False, **source)
    mlp = parts.mlp(width, hidden, activation, activation_dropout)
    block = block >> normed("mlp", mlp, 1e-5, dropout)
    skip = layer_drop(skip_rate, name="layer_drop")
    return nk.repeat(depth, (lambda x: skip(x, x >> block)) if skip_rate else block, name="blocks")


OPTIONS: dict[str, str] = {
    "vocab_size": "vocab_size",
    "d_model": "width",
    "encoder_layers": "depth",
    "encoder_attention_heads": "heads",
    "encoder_ffn_dim": "hidden",
    "decoder_layers": "decoder_depth",
    "decoder_attention_heads": "decoder_heads",
    "decoder_ffn_dim": "decoder_hidden",
    "activation_function": "activation",
    "dropout": "dropout",
    "attention_dropout": "attention_dropout",
    "activation_dropout": "activation_dropout",
    "encoder_layerdrop": "layer_drop",
    "decoder_layerdrop": "decoder_layer_drop",
    **SIZES,
}
HEAD_OPTIONS: dict[str, str] = {
    "classifier_dropout": "classifier_dropout",
    "decoder_start_token_id": "start_id",
    "eos_token_id": "end_id",
}
FIXED: dict[str, object] = {"is_causal": None}  # transformers would apply it to both sides
BLOCK = {
    "self_attn": links.attention("q_proj k_proj v_proj out_proj"),
    "self_attn_layer_norm": links.norm("attention_norm"),
    "encoder_attn": links.attention("q_proj k_proj v_proj out_proj", "cross_attention"),
    "encoder_attn_layer_norm": links.norm("cross_attention_norm"),
    "fc1": links.linear("up/"),
    "fc2": links.linear("down/"),
    "final_layer_norm": links.norm("mlp_norm"),
}
CLASSIFIER: links.LinksByModule = links.tanh_classifier("classification_head")
# In BART and T5, both sides and the head use the table "shared".
SHARED = "shared.weight"
COPIES: dict[str, str] = {f"{side}.embed_tokens.weight": SHARED for side in ("encoder", "decoder")}
TIE = ("lm_head.weight", SHARED)


def both_sides(modules: links.LinksByModule) -> links.LinksByModule:
    """The table of an encoder and a decoder, which each have these modules and the `BLOCK`s."""
    side = modules | links.blocks("layers", BLOCK)
    return links.within("encoder", "encoder", side) | links.within("decoder", "decoder", side)
