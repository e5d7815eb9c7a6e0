"""DINOv2: a vision transformer for images of any size, with a learned scale on each branch."""

import math

import nnkit as nk
from nnkit.layers.activations import Activation
from nnkit.models.families import links, parts, vit
from nnkit.models.families.config import DROPOUTS, SIZES, Config, Options, read_patches
from nnkit.models.families.family import FAMILIES, Family, HeadSpec, image_architectures
from nnkit.models.families.parts import EXACT_GELU, Outputs
from nnkit.models.families.quirks import grid_positions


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
        mlp = parts.gated_mlp(width, hidden, "silu", use_bias=True)
    else:
        mlp = parts.mlp(width, hidden, activation)

    def sublayer(name: str, branch: nk.Fragment) -> nk.Fragment:
        norm = nk.layer_norm(epsilon=epsilon, name=f"{name}_norm")
        scale = nk.scale(scale_init=nk.initializers.full(layer_scale), name=f"{name}_scale")
        return nk.residual(norm >> branch >> scale >> nk.drop_path(drop_path))

    x = (
        nk.input("images", (None, None, None, channels))
        >> nk.conv(width, patch, strides=patch, name="patches")
        >> grid_positions(size // patch, name="positions")
        >> nk.dropout(dropout)
        >> nk.repeat(depth, sublayer("attention", attend) >> sublayer("mlp", mlp), name="blocks")
        >> nk.layer_norm(epsilon=epsilon, name="norm")
    )
    pooled = x[:, 0] if classes is None else nk.concatenate(x[:, 0], x[:, 1:] >> nk.mean(1))
    return parts.pooled_outputs(x, pooled, classes)


OPTIONS = {
    **SIZES,
    **DROPOUTS,
    "num_channels": "channels",
    "hidden_act": "activation",
    "use_swiglu_ffn": "gated",
    "qkv_bias": "attention_bias",
    "layerscale_value": "layer_scale",
    "drop_path_rate": "drop_path",
    "layer_norm_eps": "epsilon",
}
BLOCK = {
    "norm1": links.norm("attention_norm"),
    "attention": vit.BLOCK["attention"],
    "layer_scale1": links.single("lambda1", "attention_scale/scale"),
    "norm2": links.norm("mlp_norm"),
    "mlp.fc1": links.linear("up/"),
    "mlp.fc2": links.linear("down/"),
    "mlp.weights_in": links.fused("mlp/gate/", "mlp/up/"),
    "mlp.weights_out": links.linear("mlp/down/"),
    "layer_scale2": links.single("lambda1", "mlp_scale/scale"),
}
RENAMED = {
    "attention": vit.ATTENTION,
    "mlp.gate_proj": links.linear("mlp/gate/"),
    "mlp.up_proj": links.linear("mlp/up/"),
    "mlp.down_proj": links.linear("mlp/down/"),
}


def _derive(config: Config, head: HeadSpec, options: Options) -> Options:
    config.require({"head_dim": options["width"] // options["heads"]})
    hidden = int(options["width"] * config.get("mlp_ratio", 4))
    if options["gated"]:
        hidden = 8 * math.ceil(int(hidden * 2 / 3) / 8)
    return read_patches(config, 224, 14) | {"hidden": hidden}


FAMILIES["dinov2"] = Family(
    dinov2,
    OPTIONS,
    image_architectures("Dinov2", "dinov2."),
    vit.OUTSIDE_BLOCKS | links.blocks("encoder.layer", BLOCK),
    modules=vit.OUTSIDE_BLOCKS | links.blocks("encoder.layer", BLOCK | RENAMED),
    fixed={"is_causal": False},
    spare=r"embeddings\.mask_token",
    derive=_derive,
    complete=lambda config, tensors: config.update(use_mask_token=False),
)
