"""RoBERTa and XLM-RoBERTa: BERT with positions that skip padding, and heads of their own."""

from typing import Any

import nnkit as nk
from nnkit.layers.activations import Activation
from nnkit.models.families import bert, encoders, links, parts
from nnkit.models.families.config import Config, Options
from nnkit.models.families.family import FAMILIES, Architecture, HeadSpec
from nnkit.models.families.parts import EXACT_GELU, Outputs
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
    ids, mask = parts.token_inputs()
    x = encoders.embed_with_segments(ids, vocab_size, types, width)
    x = x >> counted_positions(max_length, padding_id, name="positions").using(ids=ids)
    mlp = parts.mlp(width, hidden, activation)
    x = encoders.body(x, mask, depth, heads, mlp, dropout, attention_dropout, epsilon)
    rate = dropout if classifier_dropout is None else classifier_dropout
    return outputs(x, head, classes, vocab_size, width, epsilon, rate)


def xlm_roberta(*, vocab_size: int = 250002, **options: Any) -> Outputs:
    """XLM-RoBERTa, which is `roberta` with a vocabulary for a hundred languages."""
    return roberta(vocab_size=vocab_size, **options)


def outputs(
    x: nk.Node,
    head: str,
    classes: int | None,
    vocab_size: int,
    width: int,
    epsilon: float,
    dropout: float,
) -> Outputs:
    """RoBERTa's head on the hidden states `x`."""
    head = parts.check_head(head, classes)
    if head == "vocabulary":
        return parts.tie_head(encoders.masked_lm_head(x, vocab_size, width, EXACT_GELU, epsilon))
    if head != "pooled":
        return parts.token_outputs(x, head, classes, dropout)
    if classes is None:
        return {"hidden": x, "pooled": parts.pooler(x, width)}
    return x[:, 0] >> parts.tanh_classifier(width, classes, dropout)


OPTIONS = bert.OPTIONS | {"pad_token_id": "padding_id"}
CLASSIFIER = links.tanh_classifier("classifier")
MASKED_LM = {
    "lm_head.dense": links.linear("transform/"),
    "lm_head.layer_norm": links.norm("head_norm"),
    "lm_head": links.linear("head/"),
}
COPIES = {"lm_head.decoder.weight": encoders.TOKEN_TABLE, "lm_head.decoder.bias": "lm_head.bias"}


def architectures(name: str, prefix: str) -> dict[str, Architecture]:
    return encoders.architectures(name, prefix, CLASSIFIER, MASKED_LM, COPIES)


def derive(config: Config, head: HeadSpec, options: Options) -> Options:
    """A config's length includes the unused positions up to `padding_id`, which is 1 in MPNet."""
    max_length = options["max_length"] - options.get("padding_id", 1) - 1
    return encoders.derive(config, head, options) | {"max_length": max_length}


for model_type, name in {"roberta": "Roberta", "xlm-roberta": "XLMRoberta"}.items():
    FAMILIES[model_type] = encoders.family(
        roberta, OPTIONS, architectures(name, "roberta."), fixed=bert.FIXED, derive=derive
    )
