"""DistilBERT: a BERT of half the depth, without segments or a pooler."""

import nnkit as nk
from nnkit.layers.activations import Activation
from nnkit.models.families import encoders, links, parts
from nnkit.models.families.config import SIZES, TEXT, same_names
from nnkit.models.families.family import FAMILIES
from nnkit.models.families.parts import EXACT_GELU, Outputs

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
    head = parts.check_head(head, classes)
    ids, mask = parts.token_inputs()
    x = ids >> nk.embedding(vocab_size, width, name="tokens")
    x = x >> nk.learned_positions(max_length, name="positions")
    mlp = parts.mlp(width, hidden, activation)
    x = encoders.body(
        x, mask, depth, heads, mlp, dropout, attention_dropout, EPSILON, drops_attended=False
    )
    if head == "vocabulary":
        return parts.tie_head(encoders.masked_lm_head(x, vocab_size, width, activation, EPSILON))
    if head == "pooled" and classes is not None:
        summary = x[:, 0] >> nk.dense(width, activation="relu", name="summary")
        return summary >> parts.classifier(classes, classifier_dropout)
    if head == "answers":
        x = x >> nk.dropout(dropout if answers_dropout is None else answers_dropout)
    return parts.token_outputs(x, head, classes, dropout)


OPTIONS = same_names("activation dropout attention_dropout") | {
    "dim": "width",
    "n_layers": "depth",
    "n_heads": "heads",
    "hidden_dim": "hidden",
    "seq_classif_dropout": "classifier_dropout",
    "qa_dropout": "answers_dropout",
    **TEXT,
    **SIZES,
}
BLOCK = {
    "attention": links.attention("q_lin k_lin v_lin out_lin"),
    "sa_layer_norm": links.norm("attention_norm"),
    "ffn.lin1": links.linear("up/"),
    "ffn.lin2": links.linear("down/"),
    "output_layer_norm": links.norm("mlp_norm"),
}
TENSORS = encoders.EMBEDDINGS | links.blocks("transformer.layer", BLOCK)
CLASSIFIER = links.CLASSIFIER | {"pre_classifier": links.linear("summary/")}
MASKED_LM = {
    "vocab_transform": links.linear("transform/"),
    "vocab_layer_norm": links.norm("head_norm"),
    "vocab_projector": links.linear("head/"),
}
COPIES = {"vocab_projector.weight": encoders.TOKEN_TABLE}
ARCHITECTURES = encoders.architectures("DistilBert", "distilbert.", CLASSIFIER, MASKED_LM, COPIES)
FAMILIES["distilbert"] = encoders.family(
    distilbert, OPTIONS, ARCHITECTURES, tensors=TENSORS, defaults={"answers_dropout": 0.1}
)
