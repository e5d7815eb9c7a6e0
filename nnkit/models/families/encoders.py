"""What the text encoders like BERT share: its body, its heads, and their tables."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

import nnkit as nk
from nnkit.layers.activations import Activation
from nnkit.models.families import links, parts
from nnkit.models.families.config import DROPOUTS, TEXT, TRANSFORMER, Config, Options
from nnkit.models.families.family import Architecture, Family, HeadSpec
from nnkit.models.families.links import LinksByModule


def embed_with_segments(ids: nk.Node, vocab_size: int, types: int, width: int) -> nk.Node:
    """The embeddings of the tokens, plus those of the optional input "types"."""
    first_segment = nk.constant(np.zeros((1, 1), np.int32))
    segments = nk.fallback(nk.input("types", (None, None), optional=True), first_segment)
    tokens = ids >> nk.embedding(vocab_size, width, name="tokens")
    return nk.add(tokens, segments >> nk.embedding(types, width, name="segments"))


def body(
    x: nk.Node,
    mask: nk.Node,
    depth: int,
    heads: int,
    mlp: nk.Fragment,
    dropout: float,
    attention_dropout: float,
    epsilon: float,
    position_bias: nk.Layer | None = None,
    drops_attended: bool = True,
) -> nk.Node:
    """BERT from its embeddings `x` to its hidden states.

    All blocks share one `position_bias`. `drops_attended` applies `dropout` to attention's output.
    """
    x = x >> nk.layer_norm(epsilon=epsilon, name="norm") >> nk.dropout(dropout)
    bias = {} if position_bias is None else {"bias": x >> position_bias}
    attend = parts.attention(heads, dropout=attention_dropout).using(mask=mask, **bias)
    block = parts.post_norm("attention", attend, epsilon, dropout if drops_attended else 0.0)
    block = block >> parts.post_norm("mlp", mlp, epsilon, dropout)
    return x >> nk.repeat(depth, block, name="blocks")


def masked_lm_head(
    x: nk.Node, vocab_size: int, width: int, activation: Activation, epsilon: float
) -> nk.Node:
    """BERT's logits of the vocabulary at each position, to which the caller applies `tie_head`."""
    x = x >> nk.dense(width, activation=activation, name="transform")
    x = x >> nk.layer_norm(epsilon=epsilon, name="head_norm")
    return parts.lm_head(x, vocab_size, tied=False, use_bias=True)


OPTIONS: dict[str, str] = TEXT | TRANSFORMER | DROPOUTS
FIXED: dict[str, object] = {"is_causal": False}
TOKEN_TABLE = "embeddings.word_embeddings.weight"
BLOCK = {
    "attention": links.attention("self.query self.key self.value output.dense"),
    "attention.output.LayerNorm": links.norm("attention_norm"),
    "intermediate.dense": links.linear("up/"),
    "output.dense": links.linear("down/"),
    "output.LayerNorm": links.norm("mlp_norm"),
}
EMBEDDINGS: LinksByModule = {
    "embeddings.word_embeddings": links.embedding("tokens"),
    "embeddings.token_type_embeddings": links.embedding("segments"),
    "embeddings.position_embeddings": links.embedding("positions"),
    "embeddings.LayerNorm": links.norm("norm"),
}
TENSORS: LinksByModule = EMBEDDINGS | links.blocks("encoder.layer", BLOCK) | links.POOLER
SPARE = r"embeddings\.(position|token_type)_ids|pooler\..*"


def derive(config: Config, head: HeadSpec, options: Options) -> Options:
    """The option `head`, which is "tokens" for a checkpoint that has neither classes nor a pooler."""
    if head.name in ("vocabulary", "pretraining"):
        config.require({"tie_word_embeddings": True})  # these builders always tie
    lacks_pooler = head.name == "pooled" and head.classes is None and not head.pooler
    return {"head": "tokens" if lacks_pooler else head.name}


def architectures(
    name: str,
    prefix: str,
    classifier: LinksByModule,
    masked_lm: LinksByModule,
    copies: Mapping[str, str],
) -> dict[str, Architecture]:
    """transformers' five classes for an encoder, given the tables of the heads that vary."""
    return {
        f"{name}Model": Architecture("pooled"),
        f"{name}ForSequenceClassification": Architecture("pooled", prefix, classifier),
        f"{name}ForTokenClassification": Architecture("tokens", prefix, links.CLASSIFIER),
        f"{name}ForMaskedLM": Architecture("vocabulary", prefix, masked_lm, copies=copies),
        f"{name}ForQuestionAnswering": Architecture("answers", prefix, links.ANSWERS),
    }


# `Family`, with BERT's fields as the defaults.
family: Callable[..., Family] = partial(
    Family, tensors=TENSORS, fixed=FIXED, spare=SPARE, derive=derive
)
