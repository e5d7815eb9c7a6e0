"""T5: an encoder-decoder with RMS norms, no biases, and a learned score for each distance."""

from functools import partial

import nnkit as nk
from nnkit.layers.activations import Activation
from nnkit.models.families import links, parts, seq2seq
from nnkit.models.families.config import SIZES, Config, Options
from nnkit.models.families.family import FAMILIES, Architecture, Family, HeadSpec
from nnkit.models.families.parts import Outputs
from nnkit.models.families.quirks import last_token, narrowed, widened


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
    head = parts.check_head(head, classes, (*seq2seq.HEADS, "tokens"))
    source, mask, ids = seq2seq.text_inputs(head, start_id)
    tokens = nk.shared(nk.embedding(vocab_size, width, name="tokens"))
    drop = nk.dropout(dropout)
    wide = partial(widened, active=wide_residual)
    attend = partial(parts.attention, heads, head_size=head_size, scale=1.0, use_bias=False)
    if gated:
        mlp = parts.gated_mlp(width, hidden, activation, dropout, wrap_down=wide)
    else:
        up = nk.dense(hidden, activation=activation, use_bias=False, name="up")
        mlp = up >> drop >> wide(nk.dense(width, use_bias=False, name="down"))

    def norm(name: str) -> nk.Fragment:
        return narrowed(nk.rms_norm(epsilon=epsilon, name=name), wide_residual)

    def sublayer(name: str, branch: nk.Fragment) -> nk.Fragment:
        return nk.residual(norm(f"{name}_norm") >> branch >> drop)

    def attention(name: str, causal: bool, **arguments: nk.Node) -> nk.Fragment:
        return sublayer(name, attend(causal=causal, dropout=dropout, name=name).using(**arguments))

    def side(x: nk.Node, encoded: nk.Node | None = None) -> nk.Node:
        is_decoder = encoded is not None
        bias = x >> nk.relative_position_bias(
            heads, buckets=buckets, max_distance=max_distance, causal=is_decoder, name="distances"
        )
        if encoded is None:
            block = attention("attention", False, bias=bias, mask=mask)
        else:
            block = attention("attention", True, bias=bias)
            block = block >> attention("cross_attention", False, context=encoded, mask=mask)
        count = (decoder_depth or depth) if is_decoder else depth
        blocks = nk.repeat(count, block >> sublayer("mlp", mlp), name="blocks")
        return x >> drop >> wide(blocks) >> norm("norm") >> drop

    encoded = source >> tokens >> nk.block(side, name="encoder")
    if head == "tokens":
        return parts.token_outputs(encoded, head, classes, classifier_dropout)
    x = nk.block(side, name="decoder")(ids >> tokens, encoded)
    if head == "vocabulary":
        return parts.lm_head(parts.scaled(x, width**-0.5) if scale_output else x, vocab_size, tied)
    if classes is None:
        return parts.token_outputs(x, head, None, 0.0)
    pooled = last_token(end_id=end_id, name="pooled")(x, source, mask=mask)
    return pooled >> parts.tanh_classifier(width, classes, classifier_dropout)


OPTIONS = seq2seq.HEAD_OPTIONS | {
    "vocab_size": "vocab_size",
    "d_model": "width",
    "num_layers": "depth",
    "num_heads": "heads",
    "d_kv": "head_size",
    "head_dim": "head_size",
    "d_ff": "hidden",
    "relative_attention_num_buckets": "buckets",
    "relative_attention_max_distance": "max_distance",
    "dropout_rate": "dropout",
    "layer_norm_epsilon": "epsilon",
    "tie_word_embeddings": "scale_output",  # in T5, that is all that this key does
    "scale_decoder_outputs": "scale_output",
    **SIZES,
}


def _side(name: str, mlp: str) -> links.LinksByModule:
    """The table of the encoder or the decoder, whose blocks have their MLP in the module `mlp`."""
    block = {
        "layer.0.layer_norm": links.norm("attention_norm"),
        "layer.0.SelfAttention": links.attention("q k v o"),
        "layer.1.layer_norm": links.norm("cross_attention_norm"),
        "layer.1.EncDecAttention": links.attention("q k v o", "cross_attention"),
        f"{mlp}.layer_norm": links.norm("mlp_norm"),  # in the encoder, in place of the row above
        f"{mlp}.DenseReluDense.wi": links.linear("up/"),
        f"{mlp}.DenseReluDense.wi_0": links.linear("mlp/gate/"),
        f"{mlp}.DenseReluDense.wi_1": links.linear("mlp/up/"),
        f"{mlp}.DenseReluDense.wo": links.linear("down/") + links.linear("mlp/down/"),
    }
    side = links.blocks("block", block) | {
        "block.0.layer.0.SelfAttention.relative_attention_bias": links.embedding("distances"),
        "final_layer_norm": links.norm("norm"),
    }
    return links.within(name, name, side)


TENSORS = {"shared": links.embedding("tokens")}
TENSORS |= _side("encoder", "layer.1") | _side("decoder", "layer.2")
ARCHITECTURES = {
    "T5ForConditionalGeneration": Architecture("vocabulary", "", links.LM_HEAD, seq2seq.TIE),
    "T5WithLMHeadModel": Architecture("vocabulary", "", links.LM_HEAD, seq2seq.TIE),
    "T5Model": Architecture("decoder"),
    "T5EncoderModel": Architecture("tokens"),
    "T5ForSequenceClassification": Architecture("pooled", "transformer.", seq2seq.CLASSIFIER),
    "T5ForTokenClassification": Architecture("tokens", "transformer.", links.CLASSIFIER),
    "T5ForQuestionAnswering": Architecture("answers", "", links.ANSWERS),
}


def _derive(config: Config, head: HeadSpec, options: Options) -> Options:
    if head.name == "tokens":
        config.require({"is_decoder": False})
    mlp = config.get("feed_forward_proj", "relu")
    activation = "gelu_new" if mlp == "gated-gelu" else mlp.removeprefix("gated-")
    return {
        "activation": config.activation("feed_forward_proj", activation),
        "gated": mlp.startswith("gated-"),
        **config.options({"dense_act_fn": "activation", "is_gated_act": "gated"}),
        "decoder_depth": config.get("num_decoder_layers", config.get("num_layers", 6)),
        "wide_residual": True,
    }


FAMILIES["t5"] = Family(
    t5,
    OPTIONS,
    ARCHITECTURES,
    TENSORS,
    seq2seq.FIXED,
    spare=r".*EncDecAttention\.relative_attention_bias\.weight|lm_head\.weight",
    derive=_derive,
    copies=seq2seq.COPIES,
    ties=lambda config: True,
)
