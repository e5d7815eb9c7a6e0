"""ModernBERT: an encoder with rotary positions, gated layers, and windows in most blocks."""

from collections.abc import Sequence

import nnkit as nk
from nnkit import checks
from nnkit.layers.activations import Activation
from nnkit.models.families import links
from nnkit.models.families.blocks import (
    EXACT_GELU,
    SMALL_NORMAL,
    Outputs,
    gated_feed_forward,
    stack,
    token_inputs,
)
from nnkit.models.families.config import Config
from nnkit.models.families.family import Architecture, Family, Head
from nnkit.models.families.heads import CLASSIFIER, chosen, per_token, token_logits
from nnkit.models.families.rope import Rope, checked_windowed, ropes_of, windowed_blocks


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
    head = chosen(head, classes)
    checks.choice("pooling", pooling, ("cls", "mean"))
    ids, mask = token_inputs()
    mlp = gated_feed_forward(width, hidden, activation, dropout, mlp_bias)

    def norm(name: str) -> nk.Layer:
        return nk.layer_norm(epsilon=epsilon, use_bias=norm_bias, name=name)

    def block(variant: tuple[bool, bool]) -> nk.Fragment:
        is_first, has_window = variant
        attend = nk.attention(
            heads,
            rope=window_rope if has_window else rope,
            window=window if has_window else None,
            max_length=max_length,
            dropout=attention_dropout,
            use_bias=attention_bias,
            kernel_init=SMALL_NORMAL,
            name="attention",
        )
        branch = attend.using(mask=mask) >> nk.dropout(attention_dropout)
        attention_half = nk.residual(branch if is_first else norm("attention_norm") >> branch)
        return attention_half >> nk.residual(norm("mlp_norm") >> mlp)

    flags = checked_windowed(windowed, depth, lambda index: index % 3 > 0)
    x = (
        ids
        >> nk.embedding(vocab_size, width, name="tokens")
        >> norm("embedding_norm")
        >> nk.dropout(embedding_dropout)
        >> stack(block, [(index == 0, flag) for index, flag in enumerate(flags)])
        >> norm("norm")
    )
    if head in ("pooled", "tokens") and classes is None:
        return {"hidden": x}
    if head == "pooled":
        x = x[:, 0] if pooling == "cls" else nk.global_avg_pool(name="pooled")(x, mask=mask)
    x = x >> nk.dense(
        width, activation=classifier_activation, use_bias=classifier_bias, name="transform"
    )
    x = x >> norm("head_norm")
    if head == "vocabulary":
        return token_logits(x, vocab_size, tied, vocabulary_bias)
    return per_token(x, head, classes, classifier_dropout)


_ALIKE = """
    vocab_size attention_bias mlp_bias norm_bias attention_dropout embedding_dropout
    classifier_activation classifier_bias classifier_dropout
"""
OPTIONS = {key: key for key in _ALIKE.split()} | {
    "max_position_embeddings": "max_length",
    "hidden_size": "width",
    "num_hidden_layers": "depth",
    "num_attention_heads": "heads",
    "intermediate_size": "hidden",
    "hidden_activation": "activation",
    "mlp_dropout": "dropout",
    "norm_eps": "epsilon",
    "classifier_pooling": "pooling",
    "decoder_bias": "vocabulary_bias",
}
FIXED = {"is_causal": False, "partial_rotary_factor": 1}
TENSORS = {
    "embeddings.tok_embeddings": links.table("tokens"),
    "embeddings.norm": links.norm("embedding_norm"),
    "layers.{}.attn_norm": links.norm("blocks/{}/attention_norm"),
    "layers.{}.attn.Wqkv": links.fused(
        *(f"blocks/{{}}/attention/{part}_" for part in ("query", "key", "value"))
    ),
    "layers.{}.attn.Wo": links.weights("blocks/{}/attention/output_"),
    "layers.{}.mlp_norm": links.norm("blocks/{}/mlp_norm"),
    "layers.{}.mlp.Wi": links.fused("blocks/{}/mlp/gate/", "blocks/{}/mlp/up/"),
    "layers.{}.mlp.Wo": links.weights("blocks/{}/mlp/down/"),
    "final_norm": links.norm("norm"),
}
TRANSFORM = {"head.dense": links.weights("transform/"), "head.norm": links.norm("head_norm")}
VOCABULARY = TRANSFORM | {"decoder": links.weights("head/")}
ANSWERS = TRANSFORM | {"classifier": links.weights("answers/")}
TIE = ("decoder.weight", "embeddings.tok_embeddings.weight")
ARCHITECTURES = {
    "ModernBertModel": Architecture("tokens"),
    "ModernBertForSequenceClassification": Architecture("pooled", "model.", TRANSFORM | CLASSIFIER),
    "ModernBertForTokenClassification": Architecture("tokens", "model.", TRANSFORM | CLASSIFIER),
    "ModernBertForMaskedLM": Architecture("vocabulary", "model.", VOCABULARY, TIE),
    "ModernBertForQuestionAnswering": Architecture("answers", "model.", ANSWERS),
}


def _configured(config: Config, head: Head) -> Outputs:
    options = config.options(OPTIONS)
    bases = (config.get("global_rope_theta", 160_000.0), config.get("local_rope_theta", 10_000.0))
    period = config.get("global_attn_every_n_layers", 3)
    pattern = [index % period > 0 for index in range(options.get("depth", 22))]
    config.require({"head_dim": options.get("width", 768) // options.get("heads", 12)})
    return modernbert(
        window=config.get("sliding_window", config.get("local_attention", 128) // 2) + 1,
        windowed=windowed_blocks(config, pattern),
        head=head.name,
        classes=head.classes,
        tied=head.tied,
        **ropes_of(config, bases, options.get("max_length", 8192), scales_windows=True),
        **options,
    )


MODERNBERT = Family(_configured, ARCHITECTURES, TENSORS, FIXED)
