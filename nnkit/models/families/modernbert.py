"""ModernBERT: an encoder with rotary positions, gated layers, and windows in most blocks."""

from collections.abc import Sequence

import nnkit as nk
from nnkit import checks
from nnkit.layers.activations import Activation
from nnkit.models.families import links, parts
from nnkit.models.families.config import SIZES, TEXT, Config, Options, read_two_ropes, read_windowed
from nnkit.models.families.family import FAMILIES, Architecture, Family, HeadSpec
from nnkit.models.families.parts import EXACT_GELU, Outputs, Rope


def modernbert(
    *,
    vocab_size: int = 50368,
    max_length: int = 8192,
    width: int = 768,
    depth: int = 22,
    heads: int = 12,
    hidden: int = 1152,
    rope: Rope = 160_000.0,
    window_rope: Rope = 10_000.0,
    window: int = 65,
    windowed: Sequence[bool] | None = None,
    activation: Activation = EXACT_GELU,
    attention_bias: bool = False,
    mlp_bias: bool = False,
    norm_bias: bool = False,
    dropout: float = 0.0,
    attention_dropout: float = 0.0,
    embedding_dropout: float = 0.0,
    epsilon: float = 1e-5,
    tied: bool = True,
    classes: int | None = None,
    head: str = "pooled",
    pooling: str = "cls",
    classifier_activation: Activation = EXACT_GELU,
    classifier_bias: bool = False,
    classifier_dropout: float = 0.0,
    vocabulary_bias: bool = True,
) -> Outputs:
    """ModernBERT, with the options of `bert`. Without `classes` it gives `{"hidden": ...}`.

    The `windowed` blocks, by default two in three, have the `window` and `window_rope`. A
    classifier's `pooling` is "cls", the first token, or the "mean" of the real ones.
    """
    head = parts.check_head(head, classes)
    checks.choice("pooling", pooling, ("cls", "mean"))
    ids, mask = parts.token_inputs()
    mlp = parts.gated_mlp(width, hidden, activation, dropout, mlp_bias)

    def norm(name: str) -> nk.Layer:
        return nk.layer_norm(epsilon=epsilon, use_bias=norm_bias, name=name)

    def block(variant: tuple[bool, bool]) -> nk.Fragment:
        is_first, has_window = variant
        attend = parts.attention(
            heads,
            rope=window_rope if has_window else rope,
            window=window if has_window else None,
            max_length=max_length,
            dropout=attention_dropout,
            use_bias=attention_bias,
        )
        branch = attend.using(mask=mask) >> nk.dropout(attention_dropout)
        attention = nk.residual(branch if is_first else norm("attention_norm") >> branch)
        return attention >> nk.residual(norm("mlp_norm") >> mlp)

    windowed = parts.check_windowed(windowed, depth, lambda index: index % 3 > 0)
    blocks = parts.stack(block, [(index == 0, flag) for index, flag in enumerate(windowed)])
    x = ids >> nk.embedding(vocab_size, width, name="tokens") >> norm("embedding_norm")
    x = x >> nk.dropout(embedding_dropout) >> blocks >> norm("norm")
    if head in ("pooled", "tokens") and classes is None:
        return {"hidden": x}
    if head == "pooled":
        x = x[:, 0] if pooling == "cls" else nk.global_avg_pool(name="pooled")(x, mask=mask)
    x = x >> nk.dense(
        width, activation=classifier_activation, use_bias=classifier_bias, name="transform"
    )
    x = x >> norm("head_norm")
    if head == "vocabulary":
        return parts.lm_head(x, vocab_size, tied, vocabulary_bias)
    return parts.token_outputs(x, head, classes, classifier_dropout)


_SAME_NAMES = """
    attention_bias mlp_bias norm_bias attention_dropout embedding_dropout classifier_activation
    classifier_bias classifier_dropout
"""
OPTIONS = TEXT | SIZES | {key: key for key in _SAME_NAMES.split()}
OPTIONS |= {
    "intermediate_size": "hidden",
    "hidden_activation": "activation",
    "mlp_dropout": "dropout",
    "norm_eps": "epsilon",
    "classifier_pooling": "pooling",
    "decoder_bias": "vocabulary_bias",
    "global_rope_theta": "rope",
    "local_rope_theta": "window_rope",
}
FIXED = {"is_causal": False, "partial_rotary_factor": 1}
BLOCK = {
    "attn_norm": links.norm("attention_norm"),
    "attn.Wqkv": links.fused(*links.QKV),
    "attn.Wo": links.linear("attention/output_"),
    "mlp_norm": links.norm("mlp_norm"),
    "mlp.Wi": links.fused("mlp/gate/", "mlp/up/"),
    "mlp.Wo": links.linear("mlp/down/"),
}
TENSORS = links.blocks("layers", BLOCK) | {
    "embeddings.tok_embeddings": links.embedding("tokens"),
    "embeddings.norm": links.norm("embedding_norm"),
    "final_norm": links.norm("norm"),
}
TRANSFORM = {"head.dense": links.linear("transform/"), "head.norm": links.norm("head_norm")}
CLASSIFIER = TRANSFORM | links.CLASSIFIER
MASKED_LM = TRANSFORM | {"decoder": links.linear("head/")}
ANSWERS = TRANSFORM | {"classifier": links.linear("answers/")}
TIE = ("decoder.weight", "embeddings.tok_embeddings.weight")
ARCHITECTURES = {
    "ModernBertModel": Architecture("tokens"),
    "ModernBertForSequenceClassification": Architecture("pooled", "model.", CLASSIFIER),
    "ModernBertForTokenClassification": Architecture("tokens", "model.", CLASSIFIER),
    "ModernBertForMaskedLM": Architecture("vocabulary", "model.", MASKED_LM, TIE),
    "ModernBertForQuestionAnswering": Architecture("answers", "model.", ANSWERS),
}


def _derive(config: Config, head: HeadSpec, options: Options) -> Options:
    config.require({"head_dim": options["width"] // options["heads"]})
    period = config.get("global_attn_every_n_layers", 3)
    return read_two_ropes(config, options, scales_windows=True) | {
        "window": config.get("sliding_window", config.get("local_attention", 128) // 2) + 1,
        "windowed": read_windowed(config, options["depth"], lambda index: index % period > 0),
    }


FAMILIES["modernbert"] = Family(modernbert, OPTIONS, ARCHITECTURES, TENSORS, FIXED, derive=_derive)
