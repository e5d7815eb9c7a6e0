"""ConvNeXt: stages of wide depthwise convolutions, each followed by a transformer's MLP."""

from collections.abc import Sequence

import numpy as np

import nnkit as nk
from nnkit import checks
from nnkit.layers.activations import Activation
from nnkit.models.families import links, parts
from nnkit.models.families.config import Config, Options
from nnkit.models.families.family import FAMILIES, Family, HeadSpec, image_architectures
from nnkit.models.families.parts import EXACT_GELU, Outputs


def convnext(
    *,
    classes: int | None = 1000,
    channels: int = 3,
    patch: int = 4,
    widths: Sequence[int] = (96, 192, 384, 768),
    depths: Sequence[int] = (3, 3, 9, 3),
    activation: Activation = EXACT_GELU,
    layer_scale: float = 1e-6,
    drop_path: float = 0.0,
    epsilon: float = 1e-12,
) -> Outputs:
    """ConvNeXt, by default the tiny one. Without `classes` it gives `{"hidden": ..., "pooled": ...}`.

    Each branch's learned scale starts at `layer_scale`, and at 0 there is none. The rate of
    stochastic depth grows to `drop_path` in the last block. `epsilon` is the last norm's.
    """
    norm = nk.layer_norm(epsilon=1e-6, name="norm")
    rates = iter(np.linspace(0, drop_path, sum(depths)).tolist())
    x = nk.input("images", (None, None, None, channels))
    for stage, (width, depth) in enumerate(zip(widths, depths, strict=True)):
        if stage:
            downsample = norm >> nk.conv(width, 2, strides=2, name="conv")
        else:
            downsample = nk.conv(width, patch, strides=patch, name="conv") >> norm
        x = x >> nk.block(downsample, name=f"stage_{stage}/entry" if stage else "stem")
        depthwise = nk.conv(width, 7, padding=3, groups=width, name="conv")
        branch = depthwise >> norm >> parts.mlp(width, 4 * width, activation)
        if layer_scale > 0:
            branch = branch >> nk.scale(scale_init=nk.initializers.full(layer_scale), name="scale")
        for index in range(checks.layer_count("A depth", depth, minimum=0)):
            block = nk.residual(branch >> nk.drop_path(next(rates)))
            x = x >> nk.block(block, name=f"stage_{stage}/{index}")
    pooled = x >> nk.global_avg_pool() >> nk.layer_norm(epsilon=epsilon, name="pooled")
    return parts.pooled_outputs(x, pooled, classes)


OPTIONS = {
    "num_channels": "channels",
    "patch_size": "patch",
    "hidden_sizes": "widths",
    "depths": "depths",
    "hidden_act": "activation",
    "layer_scale_init_value": "layer_scale",
    "drop_path_rate": "drop_path",
    "layer_norm_eps": "epsilon",
}
TENSORS = {
    "embeddings.patch_embeddings": links.linear("stem/conv/"),
    "embeddings.layernorm": links.norm("stem/norm"),
    "encoder.stages.{}.downsampling_layer.0": links.norm("stage_{}/entry/norm"),
    "encoder.stages.{}.downsampling_layer.1": links.linear("stage_{}/entry/conv/"),
    "encoder.stages.{}.layers.{}": links.single("layer_scale_parameter", "stage_{}/{}/scale/scale"),
    "encoder.stages.{}.layers.{}.dwconv": links.linear("stage_{}/{}/conv/"),
    "encoder.stages.{}.layers.{}.layernorm": links.norm("stage_{}/{}/norm"),
    "encoder.stages.{}.layers.{}.pwconv1": links.linear("stage_{}/{}/up/"),
    "encoder.stages.{}.layers.{}.pwconv2": links.linear("stage_{}/{}/down/"),
    "layernorm": links.norm("pooled"),
}
ARCHITECTURES = image_architectures("ConvNext", "convnext.")


def _derive(config: Config, head: HeadSpec, options: Options) -> Options:
    stages = len(options["depths"])
    config.require({"num_stages": stages, "num_hidden_layers": stages})
    return {}


FAMILIES["convnext"] = Family(convnext, OPTIONS, ARCHITECTURES, TENSORS, derive=_derive)
