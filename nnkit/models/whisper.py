"""Whisper: an encoder of log-mel spectrograms, and a decoder of text."""

import nnkit as nk
from nnkit.layers.activations import Activation
from nnkit.models import links, seq2seq
from nnkit.models.blocks import EXACT_GELU, Outputs, pre_norm
from nnkit.models.config import Config
from nnkit.models.family import Architecture, Family, Head
from nnkit.models.heads import CLASSIFIER, chosen, token_logits


def whisper(
    *,
    vocab_size: int = 51865,
    max_length: int = 448,
    frames: int = 3000,
    mels: int = 80,
    width: int = 384,
    depth: int = 4,
    heads: int = 6,
    hidden: int = 1536,
    decoder_depth: int | None = None,
    decoder_heads: int | None = None,
    decoder_hidden: int | None = None,
    activation: Activation = EXACT_GELU,
    dropout: float = 0.0,
    attention_dropout: float = 0.0,
    activation_dropout: float = 0.0,
    tied: bool = True,
    classes: int | None = None,
    head: str | None = None,
    classifier_width: int = 256,
) -> Outputs:
    """Whisper, by default the tiny one. "source" is `(batch, frames, mels)`, and "ids" the text so far.

    `head="decoder"` gives `{"hidden": ...}` in place of logits. With `classes` there is no decoder,
    and the logits are for the whole recording.
    """
    head = chosen(head, classes, ("vocabulary", "decoder", "pooled"))
    biases = ("query", "value", "output")
    blocks = seq2seq.Blocks(
        pre_norm, width, activation, dropout, attention_dropout, activation_dropout, biases
    )

    def body(length: int, stack: nk.Fragment) -> nk.Fragment:
        positions = nk.learned_positions(length, name="positions")
        return positions >> nk.dropout(dropout) >> stack >> nk.layer_norm(name="norm")

    encoder = (
        nk.conv(width, 3, padding=1, activation=EXACT_GELU, name="conv_0")
        >> nk.conv(width, 3, strides=2, padding=1, activation=EXACT_GELU, name="conv_1")
        >> body((frames + 1) // 2, blocks.encoder(depth, heads, hidden, None))
    )
    encoded = nk.input("source", (None, frames, mels)) >> nk.block(encoder, name="encoder")
    if head == "pooled":
        pooled = encoded >> nk.mean(1, name="pooled")
        if classes is None:
            return {"hidden": encoded, "pooled": pooled}
        summary = pooled >> nk.dense(classifier_width, name="summary")
        return summary >> nk.dense(classes, name="classifier")
    sizes = (decoder_depth or depth, decoder_heads or heads, decoder_hidden or hidden)
    x = nk.input("ids", (None, None)) >> nk.embedding(vocab_size, width, name="tokens")
    x = x >> nk.block(body(max_length, blocks.decoder(*sizes, encoded, None)), name="decoder")
    return token_logits(x, vocab_size, tied) if head == "vocabulary" else {"hidden": x}


OPTIONS = seq2seq.OPTIONS | {
    "max_target_positions": "max_length",
    "num_mel_bins": "mels",
    "classifier_proj_size": "classifier_width",
}
# transformers does not apply the first either. The masks are an augmentation for training.
HARMLESS = """
    scale_embedding median_filter_width apply_spec_augment mask_time_prob mask_time_length
    mask_time_min_masks mask_feature_prob mask_feature_length mask_feature_min_masks
""".split()
SIDE = seq2seq.BLOCK_TENSORS | {
    "conv1": links.weights("conv_0/"),
    "conv2": links.weights("conv_1/"),
    "embed_positions": links.table("positions"),
    "layer_norm": links.norm("norm"),
}
TENSORS = {"decoder.embed_tokens": links.table("tokens")} | seq2seq.both_sides(SIDE)
VOCABULARY = {"proj_out": links.weights("head/")}
TIE = ("proj_out.weight", "decoder.embed_tokens.weight")
ARCHITECTURES = {
    "WhisperForConditionalGeneration": Architecture("vocabulary", "model.", VOCABULARY, TIE),
    "WhisperModel": Architecture("decoder"),
    "WhisperForAudioClassification": Architecture(
        "pooled", "", CLASSIFIER | {"projector": links.weights("summary/")}
    ),
}


def _configured(config: Config, head: Head) -> Outputs:
    defaults = {"decoder_depth": 4, "decoder_heads": 6, "decoder_hidden": 1536}
    options = config.options(OPTIONS, defaults)
    options["frames"] = 2 * config.get("max_source_positions", 1500)
    return whisper(head=head.name, classes=head.classes, tied=head.tied, **options)


FIXED = {"use_weighted_layer_sum": False}
WHISPER = Family(_configured, ARCHITECTURES, TENSORS, FIXED, [*seq2seq.HARMLESS, *HARMLESS])
