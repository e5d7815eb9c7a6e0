"""Gemma 3's language model: windows in most blocks, and a norm on both sides of each branch."""

from collections.abc import Sequence

import numpy as np

import nnkit as nk
from nnkit.functional.arrays import wide_dtype
from nnkit.layers.activations import Activation
from nnkit.models.families import decoders, links, parts
from nnkit.models.families.config import Config, Options, read_two_ropes, read_windowed
from nnkit.models.families.family import FAMILIES, Architecture, Family, HeadSpec
from nnkit.models.families.parts import Outputs, Rope
from nnkit.models.families.quirks import narrowed, widened


def gemma3_text(
    *,
    vocab_size: int = 262208,
    max_length: int = 131072,
    width: int = 2304,
    depth: int = 26,
    heads: int = 8,
    kv_heads: int | None = 4,
    head_size: int | None = 256,
    hidden: int = 9216,
    rope: Rope = 1_000_000.0,
    window_rope: Rope = 10_000.0,
    window: int | None = 4096,
    windowed: Sequence[bool] | None = None,
    attention_scale: float = 256**-0.5,
    attention_bias: bool = False,
    attention_dropout: float = 0.0,
    activation: Activation = "gelu",
    softcap: float | None = None,
    epsilon: float = 1e-6,
    tied: bool = True,
    wide_residual: bool = False,
    classes: int | None = None,
    head: str | None = None,
    padding_id: int | None = None,
    classifier_dropout: float = 0.1,
) -> Outputs:
    """Gemma 3 for text, with the options of `llama`. `softcap` bounds the logits of the vocabulary.

    The `windowed` blocks, by default five in six, have the `window` and `window_rope`. With
    `wide_residual`, the residual stream is float32 where the rest is float16, as in `t5`.
    """
    ids, mask = parts.token_inputs()
    mlp = decoders.mlp(width, hidden, activation)

    def norm(name: str) -> nk.Fragment:
        return narrowed(nk.rms_norm(epsilon=epsilon, name=name), wide_residual)

    def sublayer(name: str, branch: nk.Fragment) -> nk.Fragment:
        output_norm = nk.rms_norm(epsilon=epsilon, name=f"{name}_output_norm")
        after = widened(output_norm, wide_residual, f"{name}_wide")
        return nk.residual(norm(f"{name}_norm") >> branch >> after)

    def block(has_window: bool) -> nk.Fragment:
        attend = parts.attention(
            heads,
            causal=True,
            kv_heads=kv_heads,
            head_size=head_size,
            rope=window_rope if has_window else rope,
            window=window if has_window else None,
            max_length=max_length,
            scale=attention_scale,
            qk_norm=epsilon,
            dropout=attention_dropout,
            use_bias=attention_bias,
        )
        return sublayer("attention", attend.using(mask=mask)) >> sublayer("mlp", mlp)

    windowed = parts.check_windowed(windowed, depth, lambda index: index % 6 < 5)
    x = parts.scaled(ids >> nk.embedding(vocab_size, width, name="tokens"), width**0.5)
    x = x >> widened(parts.stack(block, windowed), wide_residual) >> norm("norm")
    if softcap is not None and parts.check_head(head, classes) == "vocabulary":
        logits = parts.lm_head(x, vocab_size, tied)
        return parts.scaled(parts.scaled(logits, 1 / softcap) >> nk.tanh(), softcap)
    return decoders.outputs(
        x, ids, mask, vocab_size, head, classes, tied, padding_id, classifier_dropout
    )


OPTIONS = decoders.OPTIONS | {
    "hidden_activation": "activation",
    "attention_bias": "attention_bias",
    "final_logit_softcapping": "softcap",
    "rope_theta": "rope",
    "rope_local_base_freq": "window_rope",
}
FIXED = decoders.FIXED | {"use_bidirectional_attention": False}
# A checkpoint holds each norm's scale less one.
PLUS_ONE = links.Conversion(
    lambda tensor: [tensor.astype(np.float32) + 1],
    lambda leaf: [leaf.astype(wide_dtype(leaf.dtype)) - 1],
    computes=True,
    widens=True,
)
SCALES = {
    "layers.{}.input_layernorm": "blocks/{}/attention_norm/scale",
    "layers.{}.self_attn.q_norm": "blocks/{}/attention/query_scale",
    "layers.{}.self_attn.k_norm": "blocks/{}/attention/key_scale",
    "layers.{}.post_attention_layernorm": "blocks/{}/attention_output_norm/scale",
    "layers.{}.pre_feedforward_layernorm": "blocks/{}/mlp_norm/scale",
    "layers.{}.post_feedforward_layernorm": "blocks/{}/mlp_output_norm/scale",
    "norm": "norm/scale",
}
TENSORS = decoders.TENSORS | {
    module: links.single("weight", leaf, PLUS_ONE) for module, leaf in SCALES.items()
}
ARCHITECTURES = {
    "Gemma3ForCausalLM": decoders.CAUSAL_LM,
    "Gemma3TextModel": Architecture("tokens"),
    "Gemma3TextForSequenceClassification": Architecture("pooled", "model.", decoders.SCORE),
}


def _derive(config: Config, head: HeadSpec, options: Options) -> Options:
    period = config.get("sliding_window_pattern", 6)
    return read_two_ropes(config, options, scales_windows=False) | {
        "window": config.nullable("sliding_window", options["window"]),
        "windowed": read_windowed(config, options["depth"], lambda index: (index + 1) % period > 0),
        "attention_scale": config.get("query_pre_attn_scalar", 256) ** -0.5,
        "wide_residual": True,
    }


FAMILIES["gemma3_text"] = Family(
    gemma3_text, OPTIONS, ARCHITECTURES, TENSORS, FIXED, spare=r"lm_head\.weight", derive=_derive
)
