"""BART: an encoder-decoder of BERT's blocks."""

import numpy as np

import nnkit as nk
from nnkit.layers.activations import Activation
from nnkit.models.families import links, seq2seq
from nnkit.models.families.blocks import EXACT_GELU, Outputs, post_norm, times
from nnkit.models.families.config import Config
from nnkit.models.families.family import Architecture, Family, Head
from nnkit.models.families.heads import (
    ANSWERS,
    LM_HEAD,
    chosen,
    deep_classifier,
    deep_classifier_links,
    per_token,
    token_logits,
)
from nnkit.models.families.quirks import last_token


def bart(
    *,
    vocab_size: int = 50265,
    max_length: int = 1024,
    width: int = 1024,
    depth: int = 12,
    heads: int = 16,
    hidden: int = 4096,
    decoder_depth: int | None = None,
    decoder_heads: int | None = None,
    decoder_hidden: int | None = None,
    activation: Activation = EXACT_GELU,
    dropout: float = 0.1,
    attention_dropout: float = 0.0,
    activation_dropout: float = 0.0,
    layer_drop: float = 0.0,
    decoder_layer_drop: float = 0.0,
    scale_embedding: bool = False,
    tied: bool = True,
    classes: int | None = None,
    head: str | None = None,
    classifier_dropout: float = 0.0,
    start_id: int = 2,
    end_id: int = 2,
) -> Outputs:
    """BART, by default the large one. From "source" and "ids" it gives logits for each next id.

    The decoder's sizes default to the encoder's. `head="decoder"` gives `{"hidden": ...}`. With
    `classes`, or `head="answers"`, it takes one text as "ids" and "mask", as `bert` does: the
    decoder reads it after `start_id`, and classes are told at its last `end_id`.

    `layer_drop` and `decoder_layer_drop` are the chances that a step of training skips a block.
    """
    head = chosen(head, classes, seq2seq.HEADS)
    source, mask, ids = seq2seq.text_inputs(head, start_id)
    tokens = nk.shared(nk.embedding(vocab_size, width, name="tokens"))
    blocks = seq2seq.Blocks(
        post_norm, width, activation, dropout, attention_dropout, activation_dropout
    )

    def side(name: str, ids: nk.Node, body: nk.Fragment) -> nk.Node:
        x = times(ids >> tokens, width**0.5) if scale_embedding else ids >> tokens
        positions = nk.learned_positions(max_length, name="positions")
        entry = positions >> nk.layer_norm(name="norm") >> nk.dropout(dropout)
        return x >> nk.block(entry >> body, name=name)

    encoded = side("encoder", source, blocks.encoder(depth, heads, hidden, layer_drop, mask))
    sizes = (decoder_depth or depth, decoder_heads or heads, decoder_hidden or hidden)
    x = side("decoder", ids, blocks.decoder(*sizes, decoder_layer_drop, encoded, mask))
    if head == "vocabulary":
        return token_logits(x, vocab_size, tied, use_bias=True)
    if classes is None:
        return per_token(x, head, None, 0.0)
    pooled = last_token(end_id=end_id, name="pooled")(x, source, mask=mask)
    return pooled >> deep_classifier(width, classes, classifier_dropout)


OPTIONS = seq2seq.OPTIONS | {
    "max_position_embeddings": "max_length",
    "scale_embedding": "scale_embedding",
    "classifier_dropout": "classifier_dropout",
    "decoder_start_token_id": "start_id",
    "eos_token_id": "end_id",
}
FIXED = seq2seq.FIXED | {
    "normalize_before": False,
    "normalize_embedding": True,
    "add_final_layer_norm": False,
    "static_position_embeddings": False,
    "extra_pos_embeddings": 2,
}
# No position reads the first two rows of a stored table.
OFFSET = links.Conversion(lambda table: [table[2:]], lambda leaf: [np.pad(leaf, ((2, 0), (0, 0)))])
ROW = links.Conversion(lambda row: [row[0]], lambda leaf: [leaf[None]])
ENTRY = {
    "embed_positions": links.table("positions", OFFSET),
    "layernorm_embedding": links.norm("norm"),
}
TENSORS = {"shared": links.table("tokens")} | seq2seq.both_sides(ENTRY | seq2seq.BLOCK_TENSORS)
VOCABULARY = LM_HEAD | {"": links.single("final_logits_bias", "head/bias", ROW)}
ARCHITECTURES = {
    "BartForConditionalGeneration": Architecture("vocabulary", "model.", VOCABULARY, seq2seq.TIE),
    "BartModel": Architecture("decoder"),
    "BartForSequenceClassification": Architecture(
        "pooled", "model.", deep_classifier_links("classification_head")
    ),
    "BartForQuestionAnswering": Architecture("answers", "model.", ANSWERS),
}


def _configured(config: Config, head: Head) -> Outputs:
    defaults = {"decoder_depth": 12, "decoder_heads": 16, "decoder_hidden": 4096}
    options = config.options(OPTIONS, defaults)
    return bart(head=head.name, classes=head.classes, tied=head.tied, **options)


BART = Family(
    _configured,
    ARCHITECTURES,
    TENSORS,
    FIXED,
    spare=r"(en|de)coder\.version|lm_head\.weight|final_logits_bias",
    copies=seq2seq.COPIES,
    zeros=["final_logits_bias"],
    classes=3,
)
