"""Whisper: an encoder of log-mel spectrograms, and a decoder of text."""

from functools import partial

import nnkit as nk
from nnkit.layers.activations import Activation
from nnkit.models.families import links, parts, seq2seq
from nnkit.models.families.config import Config, Options
from nnkit.models.families.family import FAMILIES, Architecture, Family, HeadSpec
from nnkit.models.families.parts import EXACT_GELU, Outputs
from nnkit.models.families.quirks import span_masks

Masks = tuple[float, int, int]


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
    layer_drop: float = 0.0,
    decoder_layer_drop: float = 0.0,
    time_masks: Masks | None = None,
    mel_masks: Masks | None = None,
    tied: bool = True,
    classes: int | None = None,
    head: str | None = None,
    classifier_width: int = 256,
) -> Outputs:
    """Whisper, by default the tiny one. "source" is `(batch, frames, mels)`, and "ids" the text so far.

    `head="decoder"` gives `{"hidden": ...}` in place of logits. With `classes` there is no decoder,
    and the logits are for the whole recording.

    `layer_drop` is that of `bart`. `time_masks` and `mel_masks` are SpecAugment's, for training:
    each is `(share, length, fewest)`, and zeroes spans of that length over about that share of its axis.
    """
    head = parts.check_head(head, classes, ("vocabulary", "decoder", "pooled"))
    dropouts = (dropout, attention_dropout, activation_dropout)
    biases = ("query", "value", "output")
    blocks = partial(seq2seq.blocks, parts.pre_norm, width, activation, dropouts, use_bias=biases)

    def body(length: int, stack: nk.Fragment) -> nk.Fragment:
        positions = nk.learned_positions(length, name="positions")
        return positions >> nk.dropout(dropout) >> stack >> nk.layer_norm(name="norm")

    encoder = (
        nk.conv(width, 3, padding=1, activation=EXACT_GELU, name="conv_0")
        >> nk.conv(width, 3, strides=2, padding=1, activation=EXACT_GELU, name="conv_1")
        >> body((frames + 1) // 2, blocks(depth, heads, hidden, layer_drop))
    )
    source = nk.input("source", (None, frames, mels))
    for axis, name, masks in ((1, "time_masks", time_masks), (2, "mel_masks", mel_masks)):
        if masks is not None:
            source = source >> span_masks(axis, *masks, name=name)
    encoded = source >> nk.block(encoder, name="encoder")
    if head == "pooled":
        pooled = encoded >> nk.mean(1, name="pooled")
        if classes is not None:
            pooled = pooled >> nk.dense(classifier_width, name="summary")
        return parts.pooled_outputs(encoded, pooled, classes)
    sizes = (decoder_depth or depth, decoder_heads or heads, decoder_hidden or hidden)
    decoder = body(max_length, blocks(*sizes, decoder_layer_drop, context=encoded))
    x = nk.input("ids", (None, None)) >> nk.embedding(vocab_size, width, name="tokens")
    x = x >> nk.block(decoder, name="decoder")
    return parts.lm_head(x, vocab_size, tied) if head == "vocabulary" else {"hidden": x}


OPTIONS = seq2seq.OPTIONS | {
    "max_target_positions": "max_length",
    "num_key_value_heads": "heads",
    "num_mel_bins": "mels",
    "classifier_proj_size": "classifier_width",
}
DEFAULTS = {"decoder_depth": 4, "decoder_heads": 6, "decoder_hidden": 1536}
FIXED = seq2seq.FIXED | {"use_weighted_layer_sum": False}
SIDE = {
    "conv1": links.linear("conv_0/"),
    "conv2": links.linear("conv_1/"),
    "embed_positions": links.embedding("positions"),
    "layer_norm": links.norm("norm"),
}
TENSORS = {"decoder.embed_tokens": links.embedding("tokens")} | seq2seq.both_sides(SIDE)
LM_HEAD = {"proj_out": links.linear("head/")}
CLASSIFIER = links.CLASSIFIER | {"projector": links.linear("summary/")}
TIE = ("proj_out.weight", "decoder.embed_tokens.weight")
ARCHITECTURES = {
    "WhisperForConditionalGeneration": Architecture("vocabulary", "model.", LM_HEAD, TIE),
    "WhisperModel": Architecture("decoder"),
    "WhisperForAudioClassification": Architecture("pooled", "", CLASSIFIER),
}


def _masks(config: Config, axis: str, share: float, fewest: int) -> Masks | None:
    share = config.get(f"mask_{axis}_prob", share)
    length = config.get(f"mask_{axis}_length", 10)
    return (share, length, config.get(f"mask_{axis}_min_masks", fewest)) if share else None


def _derive(config: Config, head: HeadSpec, options: Options) -> Options:
    derived = {"frames": 2 * config.get("max_source_positions", 1500)}
    if config.get("apply_spec_augment") and head.name != "pooled":  # as in transformers
        derived["time_masks"] = _masks(config, "time", 0.05, 2)
        derived["mel_masks"] = _masks(config, "feature", 0.0, 0)
    return derived


FAMILIES["whisper"] = Family(
    whisper, OPTIONS, ARCHITECTURES, TENSORS, FIXED, derive=_derive, defaults=DEFAULTS
)
