"""DINOv2: a vision transformer for images of any size, with a learned scale on each branch."""

import numpy as np

import nnkit as nk
from nnkit.layers.activations import Activation
from nnkit.models.families import links
from nnkit.models.families.blocks import EXACT_GELU, Outputs, feed_forward, gated_feed_forward
from nnkit.models.families.config import Config
from nnkit.models.families.family import Architecture, Family, Head
from nnkit.models.families.heads import CLASSIFIER, image_outputs
from nnkit.models.families.quirks import grid_positions
from nnkit.models.families.vit import COMMON


def dinov2(
    *,
    classes: int | None = None,
    size: int = 224,
    channels: int = 3,
    patch: int = 14,
    width: int = 768,
    depth: int = 12,
    heads: int = 12,
    hidden: int = 3072,
    activation: Activation = EXACT_GELU,
    gated: bool = False,
    attention_bias: bool = True,
    layer_scale: float = 1.0,
    dropout: float = 0.0,
    attention_dropout: float = 0.0,
    drop_path: float = 0.0,
    epsilon: float = 1e-6,
) -> Outputs:
    """DINOv2, with the options of `vit`. The positions are for `size`, and are resized for others.

    Without `classes` it gives `{"hidden": ..., "pooled": ...}`, the second being the class token.
    A classifier reads that token beside the mean of the patches.
    """
    biases = attention_bias or ("output",)
    attend = nk.attention(heads, dropout=attention_dropout, use_bias=biases, name="attention")
    if gated:
        mlp = gated_feed_forward(width, hidden, "silu", use_bias=True)
    else:
        mlp = feed_forward(width, hidden, activation)

    def half(name: str, branch: nk.Fragment) -> nk.Fragment:
        norm = nk.layer_norm(epsilon=epsilon, name=f"{name}_norm")
        scale = nk.scale(scale_init=nk.initializers.full(layer_scale), name=f"{name}_scale")
        return nk.residual(norm >> branch >> scale >> nk.drop_path(drop_path))

    x = (
        nk.input("images", (None, None, None, channels))
        >> nk.conv(width, patch, strides=patch, name="patches")
        >> grid_positions(size // patch, name="positions")
        >> nk.dropout(dropout)
        >> nk.repeat(depth, half("attention", attend) >> half("mlp", mlp), name="blocks")
        >> nk.layer_norm(epsilon=epsilon, name="norm")
    )
    pooled = x[:, 0] if classes is None else nk.concatenate(x[:, 0], x[:, 1:] >> nk.mean(1))
    return image_outputs(x, pooled, classes)


OPTIONS = {
    "num_channels": "channels",
    "hidden_size": "width",
    "num_hidden_layers": "depth",
    "num_attention_heads": "heads",
    "hidden_act": "activation",
    "use_swiglu_ffn": "gated",
    "qkv_bias": "attention_bias",
    "layerscale_value": "layer_scale",
    "hidden_dropout_prob": "dropout",
    "attention_probs_dropout_prob": "attention_dropout",
    "drop_path_rate": "drop_path",
    "layer_norm_eps": "epsilon",
}
TENSORS = COMMON | {
    "encoder.layer.{}.norm1": links.norm("blocks/{}/attention_norm"),
    "encoder.layer.{}.layer_scale1": links.single("lambda1", "blocks/{}/attention_scale/scale"),
    "encoder.layer.{}.norm2": links.norm("blocks/{}/mlp_norm"),
    "encoder.layer.{}.mlp.fc1": links.weights("blocks/{}/up/"),
    "encoder.layer.{}.mlp.fc2": links.weights("blocks/{}/down/"),
    "encoder.layer.{}.mlp.weights_in": links.fused("blocks/{}/mlp/gate/", "blocks/{}/mlp/up/"),
    "encoder.layer.{}.mlp.weights_out": links.weights("blocks/{}/mlp/down/"),
    "encoder.layer.{}.layer_scale2": links.single("lambda1", "blocks/{}/mlp_scale/scale"),
}
ARCHITECTURES = {
    "Dinov2Model": Architecture("pooled"),
    "Dinov2ForImageClassification": Architecture("pooled", "dinov2.", CLASSIFIER),
}


def _configured(config: Config, head: Head) -> Outputs:
    options = config.options(OPTIONS)
    hidden = int(options.get("width", 768) * config.get("mlp_ratio", 4))
    if options.get("gated"):
        hidden = -(-int(hidden * 2 / 3) // 8) * 8
    config.require({"head_dim": options.get("width", 768) // options.get("heads", 12)})
    size = config.side("image_size", 224)
    patch = config.side("patch_size", 14)
    return dinov2(classes=head.classes, size=size, patch=patch, hidden=hidden, **options)


def _without_mask_token(config: dict[str, object], tensors: dict[str, np.ndarray]) -> None:
    config["use_mask_token"] = False


DINOV2 = Family(
    _configured,
    ARCHITECTURES,
    TENSORS,
    {"is_causal": False},
    spare=r"embeddings\.mask_token",
    complete=_without_mask_token,
)
