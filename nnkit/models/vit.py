"""The vision transformer: a transformer encoder of an image's patches."""

import numpy as np

import nnkit as nk
from nnkit.layers.activations import Activation
from nnkit.models import links
from nnkit.models.blocks import EXACT_GELU, Outputs, feed_forward, pre_norm_block
from nnkit.models.config import Config
from nnkit.models.family import Family, Tensors


def vit(
    *,
    classes: int | None = 1000,
    size: int = 224,
    channels: int = 3,
    patch: int = 16,
    width: int = 768,
    depth: int = 12,
    heads: int = 12,
    hidden: int = 3072,
    activation: Activation = EXACT_GELU,
    dropout: float = 0.0,
    attention_dropout: float = 0.0,
    epsilon: float = 1e-12,
    pooler: bool = False,
) -> Outputs:
    """A vision transformer, by default ViT-B/16. The first position's vector is the class token.

    Without `classes` it gives `{"hidden": ..., "pooled": ...}`. `pooler` puts a tanh layer on
    the class token.
    """
    attend = nk.attention(heads, dropout=attention_dropout, name="attention")
    block = pre_norm_block(attend, feed_forward(width, hidden, activation), epsilon, dropout)
    x = (
        nk.input("images", (None, size, size, channels))
        >> nk.conv(width, patch, strides=patch, name="patches")
        >> nk.reshape((-1, width))
        >> nk.pad([(1, 0)])
        >> nk.learned_positions((size // patch) ** 2 + 1, name="positions")
        >> nk.dropout(dropout)
        >> nk.repeat(depth, block, name="blocks")
        >> nk.layer_norm(epsilon=epsilon, name="norm")
    )
    pooled = x[:, 0]
    if pooler:
        pooled = pooled >> nk.dense(width, activation="tanh", name="pooler")
    if classes is None:
        return {"hidden": x, "pooled": pooled}
    return pooled >> nk.dense(classes, name="classifier")


OPTIONS = {
    "num_channels": "channels",
    "hidden_size": "width",
    "num_hidden_layers": "depth",
    "num_attention_heads": "heads",
    "intermediate_size": "hidden",
    "hidden_act": "activation",
    "hidden_dropout_prob": "dropout",
    "attention_probs_dropout_prob": "attention_dropout",
    "layer_norm_eps": "epsilon",
}
FIXED = {"qkv_bias": True, "pooler_act": "tanh", "is_causal": False}
# Where either of the last two would matter, a tensor has a shape that is refused.
HARMLESS = "encoder_stride pooler_output_size head_dim".split()


def _with_class_token(table: np.ndarray, token: np.ndarray) -> np.ndarray:
    """The builder pads the patches with a zero, so its position's vector is the whole token."""
    positions = table[0].astype(np.float64)
    positions[:1] += token[0].astype(np.float64)
    return positions


TENSORS = {
    "embeddings": [
        links.Link(("position_embeddings", "cls_token"), "positions/table", _with_class_token)
    ],
    "embeddings.patch_embeddings.projection": links.weights("patches/"),
    "encoder.layer.{}.layernorm_before": links.norm("blocks/{}/attention_norm"),
    "encoder.layer.{}.attention.attention.query": links.weights("blocks/{}/attention/query_"),
    "encoder.layer.{}.attention.attention.key": links.weights("blocks/{}/attention/key_"),
    "encoder.layer.{}.attention.attention.value": links.weights("blocks/{}/attention/value_"),
    "encoder.layer.{}.attention.output.dense": links.weights("blocks/{}/attention/output_"),
    "encoder.layer.{}.layernorm_after": links.norm("blocks/{}/mlp_norm"),
    "encoder.layer.{}.intermediate.dense": links.weights("blocks/{}/up/"),
    "encoder.layer.{}.output.dense": links.weights("blocks/{}/down/"),
    "layernorm": links.norm("norm"),
    "pooler.dense": links.weights("pooler/"),
    "classifier": links.weights("classifier/"),
}


def _configured(config: Config, tensors: Tensors) -> Outputs:
    architecture = config.architecture(["ViTModel", "ViTForImageClassification"])
    options = config.options(OPTIONS)
    options["size"] = config.side("image_size", 224)
    options["patch"] = config.side("patch_size", 16)
    if architecture == "ViTModel":
        return vit(classes=None, pooler="pooler.dense.weight" in tensors, **options)
    return vit(classes=config.classes(), **options)


VIT = Family(_configured, FIXED, HARMLESS, TENSORS, prefix="vit.", spare=r"pooler\..*")
