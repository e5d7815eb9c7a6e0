"""The vision transformer: a transformer encoder of an image's patches."""

import numpy as np

import nnkit as nk
from nnkit.layers.activations import Activation
from nnkit.models.families import links
from nnkit.models.families.blocks import EXACT_GELU, Outputs, feed_forward, pre_norm_block
from nnkit.models.families.config import Config
from nnkit.models.families.family import Architecture, Family, Head
from nnkit.models.families.heads import CLASSIFIER, image_outputs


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
    return image_outputs(x, pooled, classes)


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


def _with_class_token(table: np.ndarray, token: np.ndarray) -> list[np.ndarray]:
    """The builder pads the patches with a zero, so its position's vector is the whole token."""
    positions = table[0].astype(np.float64)
    positions[:1] += token[0].astype(np.float64)
    return [positions]


CLASS_TOKEN = links.Conversion(
    _with_class_token, lambda table: [table[None], np.zeros_like(table[None, :1])], computes=True
)
# The tensors that DINOv2 names alike.
COMMON = {
    "embeddings": [
        links.Link(("position_embeddings", "cls_token"), ("positions/table",), CLASS_TOKEN)
    ],
    "embeddings.patch_embeddings.projection": links.weights("patches/"),
    "encoder.layer.{}.attention": links.attention(
        "blocks/{}/attention", "attention.query attention.key attention.value output.dense"
    ),
    "layernorm": links.norm("norm"),
}
TENSORS = COMMON | {
    "encoder.layer.{}.layernorm_before": links.norm("blocks/{}/attention_norm"),
    "encoder.layer.{}.layernorm_after": links.norm("blocks/{}/mlp_norm"),
    "encoder.layer.{}.intermediate.dense": links.weights("blocks/{}/up/"),
    "encoder.layer.{}.output.dense": links.weights("blocks/{}/down/"),
    "pooler.dense": links.weights("pooler/"),
}
ARCHITECTURES = {
    "ViTModel": Architecture("pooled"),
    "ViTForImageClassification": Architecture("pooled", "vit.", CLASSIFIER),
}


def _configured(config: Config, head: Head) -> Outputs:
    options = config.options(OPTIONS)
    config.require({"head_dim": options.get("width", 768) // options.get("heads", 12)})
    return vit(
        classes=head.classes,
        pooler=head.pooler and head.classes is None,
        size=config.side("image_size", 224),
        patch=config.side("patch_size", 16),
        **options,
    )


VIT = Family(_configured, ARCHITECTURES, TENSORS, FIXED, spare=r"pooler\..*")
