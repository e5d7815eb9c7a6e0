"""The tables that BERT and its kin share."""

from collections.abc import Mapping

from nnkit.models.families import heads, links
from nnkit.models.families.config import Config
from nnkit.models.families.family import Architecture, Head
from nnkit.models.families.links import LinksByModule

OPTIONS = {
    "vocab_size": "vocab_size",
    "max_position_embeddings": "max_length",
    "hidden_size": "width",
    "num_hidden_layers": "depth",
    "num_attention_heads": "heads",
    "intermediate_size": "hidden",
    "hidden_act": "activation",
    "hidden_dropout_prob": "dropout",
    "attention_probs_dropout_prob": "attention_dropout",
    "layer_norm_eps": "epsilon",
}
FIXED = {"is_causal": False}
TABLE = "embeddings.word_embeddings.weight"
TENSORS = {
    "embeddings.word_embeddings": links.table("tokens"),
    "embeddings.token_type_embeddings": links.table("segments"),
    "embeddings.position_embeddings": links.table("positions"),
    "embeddings.LayerNorm": links.norm("norm"),
    "encoder.layer.{}.attention": links.attention(
        "blocks/{}/attention", "self.query self.key self.value output.dense"
    ),
    "encoder.layer.{}.attention.output.LayerNorm": links.norm("blocks/{}/attention_norm"),
    "encoder.layer.{}.intermediate.dense": links.weights("blocks/{}/up/"),
    "encoder.layer.{}.output.dense": links.weights("blocks/{}/down/"),
    "encoder.layer.{}.output.LayerNorm": links.norm("blocks/{}/mlp_norm"),
    "pooler.dense": links.weights("pooler/"),
}
SPARE = r"embeddings\.(position|token_type)_ids|pooler\..*"


def architectures(
    name: str,
    prefix: str,
    sequence: LinksByModule,
    vocabulary: LinksByModule,
    copies: Mapping[str, str],
) -> dict[str, Architecture]:
    """The five usual classes, given the tables of two heads and the copies that the second has."""
    return {
        f"{name}Model": Architecture("pooled"),
        f"{name}ForSequenceClassification": Architecture("pooled", prefix, sequence),
        f"{name}ForTokenClassification": Architecture("tokens", prefix, heads.CLASSIFIER),
        f"{name}ForMaskedLM": Architecture("vocabulary", prefix, vocabulary, copies=copies),
        f"{name}ForQuestionAnswering": Architecture("answers", prefix, heads.ANSWERS),
    }


def head_option(config: Config, head: Head) -> str:
    """The builder's `head`. These families always tie the head of the vocabulary."""
    if head.name in ("vocabulary", "pretraining"):
        config.require({"tie_word_embeddings": True})
    bare = head.name == "pooled" and head.classes is None
    return "tokens" if bare and not head.pooler else head.name
