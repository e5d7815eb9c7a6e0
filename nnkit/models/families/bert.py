"""BERT: a transformer encoder of text."""

import numpy as np

import nnkit as nk
from nnkit.layers.activations import Activation
from nnkit.models.families import encoders, links
from nnkit.models.families.blocks import (
    EXACT_GELU,
    SMALL_NORMAL,
    Outputs,
    feed_forward,
    post_norm_block,
    token_inputs,
)
from nnkit.models.families.config import Config
from nnkit.models.families.family import Architecture, Family, Head
from nnkit.models.families.heads import (
    CLASSIFIER,
    TEXT_HEADS,
    chosen,
    classifier,
    per_token,
    vocabulary_head,
    with_pooler,
    with_tied_head,
)


def bert(
    *,
    vocab_size: int = 30522,
    max_length: int = 512,
    types: int = 2,
    width: int = 768,
    depth: int = 12,
    heads: int = 12,
    hidden: int = 3072,
    activation: Activation = EXACT_GELU,
    dropout: float = 0.1,
    attention_dropout: float = 0.1,
    epsilon: float = 1e-12,
    classes: int | None = None,
    head: str = "pooled",
    classifier_dropout: float | None = None,
) -> Outputs:
    """BERT, by default the base model. It takes segment ids as the optional input "types".

    Without `classes` it gives `{"hidden": ..., "pooled": ...}`, and with them their logits.
    With `head="tokens"` nothing is pooled, and logits are for each token; with
    `head="vocabulary"` they are for the token at each place. `head="answers"` gives the logits
    `{"start": ..., "end": ...}` of a span, and `"pretraining"` `{"logits": ..., "next_sentence": ...}`.
    """
    head = chosen(head, classes, (*TEXT_HEADS, "pretraining"))
    ids, mask = token_inputs()
    attend = nk.attention(
        heads, dropout=attention_dropout, kernel_init=SMALL_NORMAL, name="attention"
    )
    mlp = feed_forward(width, hidden, activation)
    block = post_norm_block(attend.using(mask=mask), mlp, epsilon, dropout)
    x = (
        with_segments(ids, vocab_size, types, width)
        >> nk.learned_positions(max_length, name="positions")
        >> nk.layer_norm(epsilon=epsilon, name="norm")
        >> nk.dropout(dropout)
        >> nk.repeat(depth, block, name="blocks")
    )
    rate = dropout if classifier_dropout is None else classifier_dropout
    if head in ("tokens", "answers"):
        return per_token(x, head, classes, rate)
    if head == "pooled":
        outputs = with_pooler(x, width)
        return outputs if classes is None else outputs["pooled"] >> classifier(classes, rate)
    logits = x >> vocabulary_head(vocab_size, width, activation, epsilon)
    if head == "vocabulary":
        return with_tied_head(logits)
    follows = with_pooler(x, width)["pooled"] >> nk.dense(2, name="next_sentence")
    return with_tied_head({"logits": logits, "next_sentence": follows})


def with_segments(ids: nk.Node, vocab_size: int, types: int, width: int) -> nk.Node:
    """The vectors of the tokens, plus those of the optional input "types"."""
    first_segment = nk.constant(np.zeros((1, 1), np.int32))
    segments = nk.fallback(nk.input("types", (None, None), optional=True), first_segment)
    return nk.add(
        ids >> nk.embedding(vocab_size, width, name="tokens"),
        segments >> nk.embedding(types, width, name="segments"),
    )


OPTIONS = encoders.OPTIONS | {
    "type_vocab_size": "types",
    "classifier_dropout": "classifier_dropout",
}
FIXED = encoders.FIXED | {
    "position_embedding_type": "absolute",
    "is_decoder": False,
    "add_cross_attention": False,
}
VOCABULARY = {
    "cls.predictions.transform.dense": links.weights("transform/"),
    "cls.predictions.transform.LayerNorm": links.norm("head_norm"),
    "cls.predictions": links.weights("head/"),
}
PRETRAINING = VOCABULARY | {"cls.seq_relationship": links.weights("next_sentence/")}
COPIES = {
    "cls.predictions.decoder.weight": encoders.TABLE,
    "cls.predictions.decoder.bias": "cls.predictions.bias",
}
ARCHITECTURES = encoders.architectures("Bert", "bert.", CLASSIFIER, VOCABULARY, COPIES) | {
    "BertForPreTraining": Architecture("pretraining", "bert.", PRETRAINING, copies=COPIES)
}


def _configured(config: Config, head: Head) -> Outputs:
    options = config.options(OPTIONS)
    return bert(head=encoders.head_option(config, head), classes=head.classes, **options)


SPARE = encoders.SPARE + r"|cls\.(seq_relationship|predictions\.decoder)\..*"
BERT = Family(_configured, ARCHITECTURES, encoders.TENSORS, FIXED, SPARE)
