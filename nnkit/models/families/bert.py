"""BERT: a transformer encoder of text."""

import nnkit as nk
from nnkit.layers.activations import Activation
from nnkit.models.families import encoders, links, parts
from nnkit.models.families.family import FAMILIES, Architecture
from nnkit.models.families.parts import EXACT_GELU, Outputs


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
    head = parts.check_head(head, classes, (*parts.TEXT_HEADS, "pretraining"))
    ids, mask = parts.token_inputs()
    x = encoders.embed_with_segments(ids, vocab_size, types, width)
    x = x >> nk.learned_positions(max_length, name="positions")
    mlp = parts.mlp(width, hidden, activation)
    x = encoders.body(x, mask, depth, heads, mlp, dropout, attention_dropout, epsilon)
    rate = dropout if classifier_dropout is None else classifier_dropout
    if head in ("tokens", "answers"):
        return parts.token_outputs(x, head, classes, rate)
    pooled = parts.pooler(x, width)
    if classes is not None:
        return pooled >> parts.classifier(classes, rate)
    if head == "pooled":
        return {"hidden": x, "pooled": pooled}
    logits = encoders.masked_lm_head(x, vocab_size, width, activation, epsilon)
    both = {"logits": logits, "next_sentence": pooled >> nk.dense(2, name="next_sentence")}
    return parts.tie_head(logits if head == "vocabulary" else both)


OPTIONS: dict[str, str] = encoders.OPTIONS | {
    "type_vocab_size": "types",
    "classifier_dropout": "classifier_dropout",
}
FIXED: dict[str, object] = encoders.FIXED | {
    "position_embedding_type": "absolute",
    "is_decoder": False,
    "add_cross_attention": False,
}
MASKED_LM = {
    "cls.predictions.transform.dense": links.linear("transform/"),
    "cls.predictions.transform.LayerNorm": links.norm("head_norm"),
    "cls.predictions": links.linear("head/"),
}
PRETRAINING = MASKED_LM | {"cls.seq_relationship": links.linear("next_sentence/")}
COPIES = {
    "cls.predictions.decoder.weight": encoders.TOKEN_TABLE,
    "cls.predictions.decoder.bias": "cls.predictions.bias",
}
ARCHITECTURES = encoders.architectures("Bert", "bert.", links.CLASSIFIER, MASKED_LM, COPIES) | {
    "BertForPreTraining": Architecture("pretraining", "bert.", PRETRAINING, copies=COPIES)
}
SPARE = encoders.SPARE + r"|cls\.(seq_relationship|predictions\.decoder)\..*"
FAMILIES["bert"] = encoders.family(bert, OPTIONS, ARCHITECTURES, fixed=FIXED, spare=SPARE)
