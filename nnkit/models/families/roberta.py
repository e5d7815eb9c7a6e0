"""RoBERTa and XLM-RoBERTa: BERT with positions that skip padding, and heads of their own."""

from typing import Any

import nnkit as nk
from nnkit.layers.activations import Activation
from nnkit.models.families import encoders, links
from nnkit.models.families.bert import FIXED, OPTIONS, with_segments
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
    chosen,
    deep_classifier,
    deep_classifier_links,
    per_token,
    vocabulary_head,
    with_pooler,
    with_tied_head,
)
from nnkit.models.families.quirks import counted_positions


def roberta(
    *,
    vocab_size: int = 50265,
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
    padding_id: int = 1,
    classes: int | None = None,
    head: str = "pooled",
    classifier_dropout: float | None = None,
) -> Outputs:
    """RoBERTa, with the options of `bert`. Tokens of `padding_id` take no position."""
    ids, mask = token_inputs()
    attend = nk.attention(
        heads, dropout=attention_dropout, kernel_init=SMALL_NORMAL, name="attention"
    )
    mlp = feed_forward(width, hidden, activation)
    block = post_norm_block(attend.using(mask=mask), mlp, epsilon, dropout)
    x = (
        with_segments(ids, vocab_size, types, width)
        >> counted_positions(max_length, padding_id, name="positions").using(ids=ids)
        >> nk.layer_norm(epsilon=epsilon, name="norm")
        >> nk.dropout(dropout)
        >> nk.repeat(depth, block, name="blocks")
    )
    rate = dropout if classifier_dropout is None else classifier_dropout
    return roberta_outputs(x, head, classes, vocab_size, width, epsilon, rate)


def xlm_roberta(*, vocab_size: int = 250002, **options: Any) -> Outputs:
    """XLM-RoBERTa, which is `roberta` with a vocabulary for a hundred languages."""
    return roberta(vocab_size=vocab_size, **options)


def roberta_outputs(
    x: nk.Node,
    head: str,
    classes: int | None,
    vocab_size: int,
    width: int,
    epsilon: float,
    rate: float,
) -> Outputs:
    head = chosen(head, classes)
    if head == "vocabulary":
        return with_tied_head(x >> vocabulary_head(vocab_size, width, EXACT_GELU, epsilon))
    if head != "pooled":
        return per_token(x, head, classes, rate)
    if classes is None:
        return with_pooler(x, width)
    return x[:, 0] >> deep_classifier(width, classes, rate)


VOCABULARY = {
    "lm_head.dense": links.weights("transform/"),
    "lm_head.layer_norm": links.norm("head_norm"),
    "lm_head": links.weights("head/"),
}
COPIES = {"lm_head.decoder.weight": encoders.TABLE, "lm_head.decoder.bias": "lm_head.bias"}


def architectures(name: str, prefix: str) -> dict[str, Architecture]:
    sequence = deep_classifier_links("classifier")
    return encoders.architectures(name, prefix, sequence, VOCABULARY, COPIES)


def _configured(config: Config, head: Head) -> Outputs:
    options = config.options(OPTIONS)
    options["padding_id"] = config.get("pad_token_id", 1)
    options["max_length"] = options.get("max_length", 512) - options["padding_id"] - 1
    return roberta(head=encoders.head_option(config, head), classes=head.classes, **options)


ROBERTA = Family(
    _configured,
    architectures("Roberta", "roberta."),
    encoders.TENSORS,
    FIXED,
    spare=encoders.SPARE,
)
XLM_ROBERTA = ROBERTA._replace(architectures=architectures("XLMRoberta", "roberta."))
