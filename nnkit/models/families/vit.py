"""The vision transformer: a transformer encoder of an image's patches."""

import numpy as np

import nnkit as nk
from nnkit.layers.activations import Activation
from nnkit.models.families import links, parts
from nnkit.models.families.config import DROPOUTS, TRANSFORMER, Config, Options, read_patches
from nnkit.models.families.family import FAMILIES, Family, HeadSpec, image_architectures
from nnkit.models.families.parts import EXACT_GELU, Outputs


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
    mlp = parts.mlp(width, hidden, activation)
    x = (
        nk.input("images", (None, size, size, channels))
        >> nk.conv(width, patch, strides=patch, name="patches")
        >> nk.reshape((-1, width))
        >> nk.pad([(1, 0)])
        >> nk.learned_positions((size // patch) ** 2 + 1, name="positions")
        >> nk.dropout(dropout)
        >> parts.pre_norm_blocks(depth, attend, mlp, epsilon, dropout)
        >> nk.layer_norm(epsilon=epsilon, name="norm")
    )
    return parts.pooled_outputs(x, parts.pooler(x, width) if pooler else x[:, 0], classes)


def _add_class_token(table: np.ndarray, token: np.ndarray) -> list[np.ndarray]:
    """The builder pads the patches with a zero, so the first position's row must include the token."""
    positions = table[0].astype(np.float64)
    positions[:1] += token[0].astype(np.float64)
    return [positions]


OPTIONS = TRANSFORMER | DROPOUTS | {"num_channels": "channels"}
FIXED = {"qkv_bias": True, "pooler_act": "tanh", "is_causal": False}
CLASS_TOKEN = links.Conversion(
    _add_class_token, lambda table: [table[None], np.zeros_like(table[None, :1])], computes=True
)
POSITIONS = links.Link(("position_embeddings", "cls_token"), ("positions/table",), CLASS_TOKEN)
OUTSIDE_BLOCKS: links.LinksByModule = {
    "embeddings": [POSITIONS],
    "embeddings.patch_embeddings.projection": links.linear("patches/"),
    "layernorm": links.norm("norm"),
}
BLOCK: links.LinksByModule = {
    "layernorm_before": links.norm("attention_norm"),
    "attention": links.attention("attention.query attention.key attention.value output.dense"),
    "layernorm_after": links.norm("mlp_norm"),
    "intermediate.dense": links.linear("up/"),
    "output.dense": links.linear("down/"),
}
TENSORS = OUTSIDE_BLOCKS | links.blocks("encoder.layer", BLOCK) | links.POOLER
ATTENTION = links.attention("q_proj k_proj v_proj o_proj")
RENAMED = {"attention": ATTENTION, "mlp.fc1": links.linear("up/"), "mlp.fc2": links.linear("down/")}
MODULES = OUTSIDE_BLOCKS | links.blocks("layers", BLOCK | RENAMED) | links.POOLER
ARCHITECTURES = image_architectures("ViT", "vit.")
SPARE = r"pooler\..*"


def _derive(config: Config, head: HeadSpec, options: Options) -> Options:
    config.require({"head_dim": options["width"] // options["heads"]})
    return read_patches(config, 224, 16) | {"pooler": head.pooler and head.classes is None}


FAMILIES["vit"] = Family(
    vit, OPTIONS, ARCHITECTURES, TENSORS, FIXED, SPARE, _derive, modules=MODULES
)
