"""T5: an encoder-decoder with RMS norms, no biases, and a learned score for each distance."""

from functools import partial

import nnkit as nk
from nnkit.layers.activations import Activation
from nnkit.models.families import links, quirks, seq2seq
from nnkit.models.families.blocks import SMALL_NORMAL, Outputs, gated_feed_forward, times
from nnkit.models.families.config import Config
from nnkit.models.families.family import Architecture, Family, Head
from nnkit.models.families.heads import (
    ANSWERS,
    CLASSIFIER,
    LM_HEAD,
    chosen,
    deep_classifier,
    deep_classifier_links,
    per_token,
    token_logits,
)
from nnkit.models.families.quirks import last_token


def t5(
    *,
    vocab_size: int = 32128,
    width: int = 512,
    depth: int = 6,
    decoder_depth: int | None = None,
    heads: int = 8,
    head_size: int = 64,
    hidden: int = 2048,
    activation: Activation = "relu",
    gated: bool = False,
    buckets: int = 32,
    max_distance: int = 128,
    dropout: float = 0.1,
    epsilon: float = 1e-6,
    tied: bool = True,
    scale_output: bool = True,
    wide_residual: bool = False,
    classes: int | None = None,
    head: str | None = None,
    classifier_dropout: float = 0.0,
    start_id: int = 0,
    end_id: int = 1,
) -> Outputs:
    """T5, by default the small one, with the inputs and heads of `bart`.

    `head="tokens"` is the encoder alone, as in `bert`. Flan-T5 is `gated` with "gelu", and neither
    `tied` nor with `scale_output`, which divides the decoder's output by the root of `width`.

    The published models outgrow float16 between their blocks. With `wide_residual`, the residual
    stream and the last product of each feed-forward layer are float32 where the rest is float16.
    """
    head = chosen(head, classes, (*seq2seq.HEADS, "tokens"))
    source, mask, ids = seq2seq.text_inputs(head, start_id)
    tokens = nk.shared(nk.embedding(vocab_size, width, name="tokens"))
    drop = nk.dropout(dropout)
    up = nk.dense(hidden, activation=activation, use_bias=False, name="up")

    widened = partial(quirks.widened, active=wide_residual)

    def norm(name: str) -> nk.Fragment:
        return quirks.narrowed(nk.rms_norm(epsilon=epsilon, name=name), active=wide_residual)

    plain_mlp = up >> drop >> widened(nk.dense(width, use_bias=False, name="down"))
    gated_mlp = gated_feed_forward(width, hidden, activation, dropout, around_down=widened)
    mlp = gated_mlp if gated else plain_mlp

    def half(name: str, branch: nk.Fragment) -> nk.Fragment:
        return nk.residual(norm(f"{name}_norm") >> branch >> drop)

    def attention(name: str, causal: bool, **given: nk.Node) -> nk.Fragment:
        attend = nk.attention(
            heads,
            causal=causal,
            head_size=head_size,
            scale=1.0,
            dropout=dropout,
            use_bias=False,
            kernel_init=SMALL_NORMAL,
            name=name,
        )
        return half(name, attend.using(**given))

    def side(x: nk.Node, encoded: nk.Node | None = None) -> nk.Node:
        bias = x >> nk.relative_position_bias(
            heads,
            buckets=buckets,
            max_distance=max_distance,
            causal=encoded is not None,
            name="distances",
        )
        if encoded is None:
            count = depth
            mixing = attention("attention", False, bias=bias, mask=mask)
        else:
            count = decoder_depth or depth
            cross = attention("cross_attention", False, context=encoded, mask=mask)
            mixing = attention("attention", True, bias=bias) >> cross
        x = x >> drop >> widened(nk.repeat(count, mixing >> half("mlp", mlp), name="blocks"))
        return x >> norm("norm") >> drop

    encoded = source >> tokens >> nk.block(side, name="encoder")
    if head == "tokens":
        return per_token(encoded, head, classes, classifier_dropout)
    x = nk.block(side, name="decoder")(ids >> tokens, encoded)
    if head == "vocabulary":
        return token_logits(times(x, width**-0.5) if scale_output else x, vocab_size, tied)
    if classes is None:
        return per_token(x, head, None, 0.0)
    pooled = last_token(end_id=end_id, name="pooled")(x, source, mask=mask)
    return pooled >> deep_classifier(width, classes, classifier_dropout)


OPTIONS = {
    "vocab_size": "vocab_size",
    "d_model": "width",
    "num_layers": "depth",
    "num_decoder_layers": "decoder_depth",
    "num_heads": "heads",
    "d_kv": "head_size",
    "d_ff": "hidden",
    "dense_act_fn": "activation",
    "is_gated_act": "gated",
    "relative_attention_num_buckets": "buckets",
    "relative_attention_max_distance": "max_distance",
    "dropout_rate": "dropout",
    "layer_norm_epsilon": "epsilon",
    "scale_decoder_outputs": "scale_output",
    "classifier_dropout": "classifier_dropout",
    "decoder_start_token_id": "start_id",
    "eos_token_id": "end_id",
    # Other spellings. They come last, as they win in transformers.
    "hidden_size": "width",
    "num_hidden_layers": "depth",
    "num_attention_heads": "heads",
    "head_dim": "head_size",
}


def _side(mlp: str) -> dict[str, list[links.Link]]:
    return {
        "block.0.layer.0.SelfAttention.relative_attention_bias": links.table("distances"),
        "block.{}.layer.0.layer_norm": links.norm("blocks/{}/attention_norm"),
        "block.{}.layer.0.SelfAttention": links.attention("blocks/{}/attention", "q k v o"),
        "block.{}.layer.1.layer_norm": links.norm("blocks/{}/cross_attention_norm"),
        "block.{}.layer.1.EncDecAttention": links.attention("blocks/{}/cross_attention", "q k v o"),
        f"{mlp}.layer_norm": links.norm("blocks/{}/mlp_norm"),
        f"{mlp}.DenseReluDense.wi": links.weights("blocks/{}/up/"),
        f"{mlp}.DenseReluDense.wi_0": links.weights("blocks/{}/mlp/gate/"),
        f"{mlp}.DenseReluDense.wi_1": links.weights("blocks/{}/mlp/up/"),
        f"{mlp}.DenseReluDense.wo": links.weights("blocks/{}/down/")
        + links.weights("blocks/{}/mlp/down/"),
        "final_layer_norm": links.norm("norm"),
    }


TENSORS = {
    "shared": links.table("tokens"),
    **links.within("encoder", "encoder", _side("block.{}.layer.1")),
    **links.within("decoder", "decoder", _side("block.{}.layer.2")),
}
ARCHITECTURES = {
    "T5ForConditionalGeneration": Architecture("vocabulary", "", LM_HEAD, seq2seq.TIE),
    "T5WithLMHeadModel": Architecture("vocabulary", "", LM_HEAD, seq2seq.TIE),
    "T5Model": Architecture("decoder"),
    "T5EncoderModel": Architecture("tokens"),
    "T5ForSequenceClassification": Architecture(
        "pooled", "transformer.", deep_classifier_links("classification_head")
    ),
    "T5ForTokenClassification": Architecture("tokens", "transformer.", CLASSIFIER),
    "T5ForQuestionAnswering": Architecture("answers", "", ANSWERS),
}


def _configured(config: Config, head: Head) -> Outputs:
    if head.name == "tokens":
        config.require({"is_decoder": False})
    form = config.get("feed_forward_proj", "relu")
    activation = "gelu_new" if form == "gated-gelu" else form.removeprefix("gated-")
    options = {
        "activation": config.activation("feed_forward_proj", activation),
        "decoder_depth": config.get("num_layers", 6),
        "wide_residual": True,
        "gated": form.startswith("gated-"),
        "scale_output": config.get("tie_word_embeddings", True),
        **config.options(OPTIONS),
    }
    return t5(head=head.name, classes=head.classes, tied=head.tied, **options)


T5 = Family(
    _configured,
    ARCHITECTURES,
    TENSORS,
    seq2seq.FIXED,
    spare=r".*EncDecAttention\.relative_attention_bias\.weight|lm_head\.weight",
    copies=seq2seq.COPIES,
    ties=lambda config: True,  # here `tie_word_embeddings` only scales the output
)
