"""DistilBERT: a BERT of half the depth, without segments or a pooler."""

import nnkit as nk
from nnkit.layers.activations import Activation
from nnkit.models.families import encoders, links
from nnkit.models.families.blocks import (
    EXACT_GELU,
    SMALL_NORMAL,
    Outputs,
    feed_forward,
    post_norm,
    token_inputs,
)
from nnkit.models.families.config import Config
from nnkit.models.families.family import Family, Head
from nnkit.models.families.heads import (
    CLASSIFIER,
    chosen,
    classifier,
    per_token,
    vocabulary_head,
    with_tied_head,
)

EPSILON = 1e-12


def distilbert(
    *,
    vocab_size: int = 30522,
    max_length: int = 512,
    width: int = 768,
    depth: int = 6,
    heads: int = 12,
    hidden: int = 3072,
    activation: Activation = EXACT_GELU,
    dropout: float = 0.1,
    attention_dropout: float = 0.1,
    classes: int | None = None,
    head: str = "pooled",
    classifier_dropout: float = 0.2,
    answers_dropout: float | None = None,
) -> Outputs:
    """DistilBERT, with the options of `bert`. Without `classes` it gives `{"hidden": ...}`."""
    head = chosen(head, classes)
    ids, mask = token_inputs()
    attend = nk.attention(
        heads, dropout=attention_dropout, kernel_init=SMALL_NORMAL, name="attention"
    )
    attention_half = post_norm("attention", attend.using(mask=mask), EPSILON, 0.0)
    mlp_half = post_norm("mlp", feed_forward(width, hidden, activation), EPSILON, dropout)
    x = (
        ids
        >> nk.embedding(vocab_size, width, name="tokens")
        >> nk.learned_positions(max_length, name="positions")
        >> nk.layer_norm(epsilon=EPSILON, name="norm")
        >> nk.dropout(dropout)
        >> nk.repeat(depth, attention_half >> mlp_half, name="blocks")
    )
    if head == "vocabulary":
        return with_tied_head(x >> vocabulary_head(vocab_size, width, activation, EPSILON))
    if head == "pooled" and classes is not None:
        summary = x[:, 0] >> nk.dense(width, activation="relu", name="summary")
        return summary >> classifier(classes, classifier_dropout)
    if head == "answers":
        x = x >> nk.dropout(dropout if answers_dropout is None else answers_dropout)
    return per_token(x, head, classes, dropout)


OPTIONS = {
    "vocab_size": "vocab_size",
    "max_position_embeddings": "max_length",
    "dim": "width",
    "n_layers": "depth",
    "n_heads": "heads",
    "hidden_dim": "hidden",
    "activation": "activation",
    "dropout": "dropout",
    "attention_dropout": "attention_dropout",
    "seq_classif_dropout": "classifier_dropout",
    "qa_dropout": "answers_dropout",
    # Other spellings. They come last, as they win in transformers.
    "hidden_size": "width",
    "num_hidden_layers": "depth",
    "num_attention_heads": "heads",
}
TENSORS = {
    "embeddings.word_embeddings": links.table("tokens"),
    "embeddings.position_embeddings": links.table("positions"),
    "embeddings.LayerNorm": links.norm("norm"),
    "transformer.layer.{}.attention": links.attention(
        "blocks/{}/attention", "q_lin k_lin v_lin out_lin"
    ),
    "transformer.layer.{}.sa_layer_norm": links.norm("blocks/{}/attention_norm"),
    "transformer.layer.{}.ffn.lin1": links.weights("blocks/{}/up/"),
    "transformer.layer.{}.ffn.lin2": links.weights("blocks/{}/down/"),
    "transformer.layer.{}.output_layer_norm": links.norm("blocks/{}/mlp_norm"),
}
SEQUENCE = CLASSIFIER | {"pre_classifier": links.weights("summary/")}
VOCABULARY = {
    "vocab_transform": links.weights("transform/"),
    "vocab_layer_norm": links.norm("head_norm"),
    "vocab_projector": links.weights("head/"),
}
ARCHITECTURES = encoders.architectures(
    "DistilBert", "distilbert.", SEQUENCE, VOCABULARY, {"vocab_projector.weight": encoders.TABLE}
)


def _configured(config: Config, head: Head) -> Outputs:
    options = config.options(OPTIONS, {"answers_dropout": 0.1})
    return distilbert(head=encoders.head_option(config, head), classes=head.classes, **options)


DISTILBERT = Family(_configured, ARCHITECTURES, TENSORS, encoders.FIXED, encoders.SPARE)
