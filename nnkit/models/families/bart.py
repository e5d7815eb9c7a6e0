"""BART: an encoder-decoder of BERT's blocks."""

from functools import partial

import numpy as np

import nnkit as nk
from nnkit.layers.activations import Activation
from nnkit.models.families import links, parts, seq2seq
from nnkit.models.families.config import TEXT
from nnkit.models.families.family import FAMILIES, Architecture, Family
from nnkit.models.families.parts import EXACT_GELU, Outputs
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
    decoder reads it after `start_id`, and the classifier reads its last `end_id`.

    `layer_drop` and `decoder_layer_drop` are the chances that a step of training skips a block.
    """
    head = parts.check_head(head, classes, seq2seq.HEADS)
    source, mask, ids = seq2seq.text_inputs(head, start_id)
    tokens = nk.shared(nk.embedding(vocab_size, width, name="tokens"))
    dropouts = (dropout, attention_dropout, activation_dropout)
    blocks = partial(seq2seq.blocks, parts.post_norm, width, activation, dropouts, mask=mask)

    def side(name: str, ids: nk.Node, body: nk.Fragment) -> nk.Node:
        x = parts.scaled(ids >> tokens, width**0.5) if scale_embedding else ids >> tokens
        positions = nk.learned_positions(max_length, name="positions")
        stem = positions >> nk.layer_norm(name="norm") >> nk.dropout(dropout)
        return x >> nk.block(stem >> body, name=name)

    encoded = side("encoder", source, blocks(depth, heads, hidden, layer_drop))
    sizes = (decoder_depth or depth, decoder_heads or heads, decoder_hidden or hidden)
    x = side("decoder", ids, blocks(*sizes, decoder_layer_drop, context=encoded))
    if head == "vocabulary":
        return parts.lm_head(x, vocab_size, tied, use_bias=True)
    if classes is None:
        return parts.token_outputs(x, head, None, 0.0)
    pooled = last_token(end_id=end_id, name="pooled")(x, source, mask=mask)
    return pooled >> parts.tanh_classifier(width, classes, classifier_dropout)


OPTIONS = seq2seq.OPTIONS | seq2seq.HEAD_OPTIONS | TEXT | {"scale_embedding": "scale_embedding"}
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
STEM = {
    "embed_positions": links.embedding("positions", OFFSET),
    "layernorm_embedding": links.norm("norm"),
}
TENSORS = {"shared": links.embedding("tokens")} | seq2seq.both_sides(STEM)
LM_HEAD = links.LM_HEAD | {"": links.single("final_logits_bias", "head/bias", ROW)}
ARCHITECTURES = {
    "BartForConditionalGeneration": Architecture("vocabulary", "model.", LM_HEAD, seq2seq.TIE),
    "BartModel": Architecture("decoder"),
    "BartForSequenceClassification": Architecture("pooled", "model.", seq2seq.CLASSIFIER),
    "BartForQuestionAnswering": Architecture("answers", "model.", links.ANSWERS),
}
FAMILIES["bart"] = Family(
    bart,
    OPTIONS,
    ARCHITECTURES,
    TENSORS,
    FIXED,
    spare=r"(en|de)coder\.version|lm_head\.weight|final_logits_bias",
    defaults={"decoder_depth": 12, "decoder_heads": 16, "decoder_hidden": 4096},
    copies=seq2seq.COPIES,
    zeros=["final_logits_bias"],
    classes=3,
)
