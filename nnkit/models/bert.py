"""BERT: a transformer encoder of text."""

import numpy as np

import nnkit as nk
from nnkit import checks
from nnkit.errors import BadFileError, BadValueError
from nnkit.layers.activations import Activation
from nnkit.models import links
from nnkit.models.blocks import (
    EXACT_GELU,
    SMALL_NORMAL,
    Outputs,
    feed_forward,
    token_inputs,
    token_logits,
)
from nnkit.models.config import Config
from nnkit.models.family import Family, Tensors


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
) -> Outputs:
    """BERT, by default the base model. It takes segment ids as the optional input "types".

    Without `classes` it gives `{"hidden": ..., "pooled": ...}`, and with them their logits.
    With `head="tokens"` nothing is pooled, and logits are for each token; with
    `head="vocabulary"` they are for the token at each place.
    """
    checks.choice("head", head, ("pooled", "tokens", "vocabulary"))
    ids, mask = token_inputs()
    first_segment = nk.constant(np.zeros((1, 1), np.int32))
    segments = nk.fallback(nk.input("types", (None, None), optional=True), first_segment)

    def norm(name: str) -> nk.Layer:
        return nk.layer_norm(epsilon=epsilon, name=name)

    drop = nk.dropout(dropout)
    attend = nk.attention(
        heads, dropout=attention_dropout, kernel_init=SMALL_NORMAL, name="attention"
    )
    block = (
        nk.residual(attend.using(mask=mask) >> drop)
        >> norm("attention_norm")
        >> nk.residual(feed_forward(width, hidden, activation) >> drop)
        >> norm("mlp_norm")
    )
    x = (
        nk.add(
            ids >> nk.embedding(vocab_size, width, name="tokens"),
            segments >> nk.embedding(types, width, name="segments"),
        )
        >> nk.learned_positions(max_length, name="positions")
        >> norm("norm")
        >> drop
        >> nk.repeat(depth, block, name="blocks")
    )
    if head == "vocabulary":
        if classes is not None:
            raise BadValueError('head="vocabulary" takes no classes.')
        x = x >> nk.dense(width, activation=activation, name="transform") >> norm("head_norm")
        return token_logits(x, vocab_size, tied=True, use_bias=True)
    outputs = {"hidden": x}
    if head == "pooled":
        outputs["pooled"] = x[:, 0] >> nk.dense(width, activation="tanh", name="pooler")
    return outputs if classes is None else _classified(outputs, classes, dropout)


def _classified(outputs: dict[str, nk.Node], classes: int, dropout: float) -> nk.Node:
    features = outputs.get("pooled", outputs["hidden"])
    return features >> nk.dropout(dropout) >> nk.dense(classes, name="classifier")


OPTIONS = {
    "vocab_size": "vocab_size",
    "max_position_embeddings": "max_length",
    "type_vocab_size": "types",
    "hidden_size": "width",
    "num_hidden_layers": "depth",
    "num_attention_heads": "heads",
    "intermediate_size": "hidden",
    "hidden_act": "activation",
    "hidden_dropout_prob": "dropout",
    "attention_probs_dropout_prob": "attention_dropout",
    "layer_norm_eps": "epsilon",
}
FIXED = {
    "position_embedding_type": "absolute",
    "is_decoder": False,
    "is_causal": False,
    "add_cross_attention": False,
}
# The classifiers read the first key. The rest are left over from TensorFlow's checkpoints.
HARMLESS = """
    classifier_dropout directionality pooler_fc_size pooler_num_attention_heads pooler_num_fc_layers
    pooler_size_per_head pooler_type
""".split()
TENSORS = {
    "embeddings.word_embeddings": links.table("tokens"),
    "embeddings.token_type_embeddings": links.table("segments"),
    "embeddings.position_embeddings": links.table("positions"),
    "embeddings.LayerNorm": links.norm("norm"),
    "encoder.layer.{}.attention.self.query": links.weights("blocks/{}/attention/query_"),
    "encoder.layer.{}.attention.self.key": links.weights("blocks/{}/attention/key_"),
    "encoder.layer.{}.attention.self.value": links.weights("blocks/{}/attention/value_"),
    "encoder.layer.{}.attention.output.dense": links.weights("blocks/{}/attention/output_"),
    "encoder.layer.{}.attention.output.LayerNorm": links.norm("blocks/{}/attention_norm"),
    "encoder.layer.{}.intermediate.dense": links.weights("blocks/{}/up/"),
    "encoder.layer.{}.output.dense": links.weights("blocks/{}/down/"),
    "encoder.layer.{}.output.LayerNorm": links.norm("blocks/{}/mlp_norm"),
    "pooler.dense": links.weights("pooler/"),
    "classifier": links.weights("classifier/"),
    "cls.predictions.transform.dense": links.weights("transform/"),
    "cls.predictions.transform.LayerNorm": links.norm("head_norm"),
    "cls.predictions": links.weights("head/"),
}
TIES = {
    "cls.predictions.decoder.weight": "embeddings.word_embeddings.weight",
    "cls.predictions.decoder.bias": "cls.predictions.bias",
}
HEADS = {
    "BertModel": "pooled",
    "BertForSequenceClassification": "pooled",
    "BertForTokenClassification": "tokens",
    "BertForMaskedLM": "vocabulary",
}


def _require_ties(config: Config, tensors: Tensors) -> None:
    config.require({"tie_word_embeddings": True})
    for copy, original in TIES.items():
        if not tensors.can_tie(copy, original):
            raise BadFileError(
                f"The tensor {copy!r} differs from {original!r}, and nnkit's BERT keeps the two "
                "tied. Save the checkpoint with tied weights."
            )


def _configured(config: Config, tensors: Tensors) -> Outputs:
    architecture = config.architecture(list(HEADS))
    options = config.options(OPTIONS)
    head = HEADS[architecture]
    if head == "vocabulary":
        _require_ties(config, tensors)
    if architecture == "BertModel" and "pooler.dense.weight" not in tensors:
        head = "tokens"
    outputs = bert(**options, head=head)
    if not architecture.endswith("Classification"):
        return outputs
    assert isinstance(outputs, dict)
    dropout = config.get("classifier_dropout", options.get("dropout", 0.1))
    return _classified(outputs, config.classes(), dropout)


BERT = Family(
    _configured,
    FIXED,
    HARMLESS,
    TENSORS,
    prefix="bert.",
    spare=r"embeddings\.position_ids|pooler\..*|cls\.(seq_relationship|predictions\.decoder)\..*",
)
