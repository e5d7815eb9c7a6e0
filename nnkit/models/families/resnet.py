"""ResNet: stages of residual blocks of convolutions."""

from collections.abc import Sequence

import numpy as np

import nnkit as nk
from nnkit import checks
from nnkit.models.families import links
from nnkit.models.families.blocks import Outputs
from nnkit.models.families.config import Config
from nnkit.models.families.family import Architecture, Family, Head
from nnkit.models.families.heads import image_outputs


def resnet(
    *,
    classes: int | None = 1000,
    channels: int = 3,
    stem: int = 64,
    widths: Sequence[int] = (256, 512, 1024, 2048),
    depths: Sequence[int] = (3, 4, 6, 3),
    bottleneck: bool = True,
    first_stride: int = 1,
) -> Outputs:
    """ResNet, by default with 50 layers. Without `classes` it gives `{"hidden": ..., "pooled": ...}`."""
    x = nk.input("images", (None, None, None, channels))
    x = x >> _conv_norm("stem", stem, 7, 2) >> nk.relu() >> nk.max_pool(3, strides=2, padding=1)
    input_width = stem
    for stage, (width, depth) in enumerate(zip(widths, depths, strict=True)):
        stride = 2 if stage else first_stride
        for index in range(checks.layer_count("A depth", depth, minimum=0)):
            x = x >> _block(f"stage_{stage}/{index}", input_width, width, stride, bottleneck)
            input_width = width
            stride = 1
    return image_outputs(x, x >> nk.global_avg_pool(name="pooled"), classes)


def _conv_norm(name: str, width: int, size: int, stride: int = 1) -> nk.Fragment:
    conv = nk.conv(
        width, size, strides=stride, padding=size // 2, use_bias=False, kernel_init="he_normal"
    )
    return nk.block(conv >> nk.batch_norm(), name=name)


def _block(name: str, input_width: int, width: int, stride: int, bottleneck: bool) -> nk.Fragment:
    if bottleneck:
        branch = (
            _conv_norm("0", width // 4, 1)
            >> nk.relu()
            >> _conv_norm("1", width // 4, 3, stride)
            >> nk.relu()
            >> _conv_norm("2", width, 1)
        )
    else:
        branch = _conv_norm("0", width, 3, stride) >> nk.relu() >> _conv_norm("1", width, 3)
    keeps_shape = input_width == width and stride == 1
    skip = nk.identity() if keeps_shape else _conv_norm("shortcut", width, 1, stride)
    return nk.block(lambda x: nk.add(x >> branch, x >> skip) >> nk.relu(), name=name)


OPTIONS = {
    "num_channels": "channels",
    "embedding_size": "stem",
    "hidden_sizes": "widths",
    "depths": "depths",
}
FIXED = {"hidden_act": "relu", "downsample_in_bottleneck": False}


def _conv_norm_links(block: str) -> list[links.Link]:
    convolution = links.inside("convolution", links.weights(f"{block}/conv_0/"))
    normalization = links.inside("normalization", links.norm(f"{block}/batch_norm_0"))
    return convolution + normalization


TENSORS = {
    "embedder.embedder": _conv_norm_links("stem"),
    "encoder.stages.{}.layers.{}.layer.{}": _conv_norm_links("stage_{}/{}/{}"),
    "encoder.stages.{}.layers.{}.shortcut": _conv_norm_links("stage_{}/{}/shortcut"),
}
CLASSIFIER = {"classifier.1": links.weights("classifier/")}
ARCHITECTURES = {
    "ResNetModel": Architecture("pooled"),
    "ResNetForImageClassification": Architecture("pooled", "resnet.", CLASSIFIER),
}


def _configured(config: Config, head: Head) -> Outputs:
    return resnet(
        classes=head.classes,
        bottleneck=config.choice("layer_type", ["bottleneck", "basic"]) == "bottleneck",
        first_stride=2 if config.get("downsample_in_first_stage") else 1,
        **config.options(OPTIONS),
    )


def _with_counters(config: dict[str, object], tensors: dict[str, np.ndarray]) -> None:
    for name in [name for name in tensors if name.endswith(".running_var")]:
        tensors[name.replace("running_var", "num_batches_tracked")] = np.zeros((), np.int64)


SPARE = r".*\.num_batches_tracked"
RESNET = Family(_configured, ARCHITECTURES, TENSORS, FIXED, SPARE, complete=_with_counters)
